"""Reads a body of OpenAI's chat API."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from sfumato.errors import OptionError
from sfumato.params import MAX_ALTERNATIVES
from sfumato.server.apis.history import string, text_of, unknown
from sfumato.server.apis.responses_tools import allowing, has_grammar
from sfumato.server.apis.vllm import VllmBody
from sfumato.server.bodies import MAX_IGNORED, Effort, Part, thinking
from sfumato.server.request import Chat, GenerationRequest, without_billing_line
from sfumato.text.fields import expect, objects
from sfumato.text.messages import read_tools

Count = Annotated[int, Field(ge=0)]
Limit = Annotated[int, Field(ge=-1)]
_CALLABLE = ("function", "custom")


class Reasoning(Part):
    """OpenRouter's."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None


class TemplateSwitches(Part):
    """vLLM's and llama.cpp's. No template is run, so this is the only one."""

    enable_thinking: bool | None = None


class ChatBody(VllmBody):
    messages: list[dict[str, Any]] = Field(min_length=1, examples=[[{"role": "user", "content": "Hello!"}]])
    max_completion_tokens: Limit | None = None
    n_predict: Limit | None = Field(None, description="llama.cpp's. 0 only fills the cache.")
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    functions: list[dict[str, Any]] | None = Field(None, description="The earlier form of `tools`.")
    function_call: str | dict[str, Any] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: TemplateSwitches | None = None
    think: bool | Effort | None = Field(None, description="Ollama's.")
    thinking_token_budget: Limit | None = None
    include_reasoning: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="It is added unless the last message is continued.")
    echo: bool | None = Field(None, description="A continued message comes back whole.")
    truncate_prompt_tokens: Limit | None = None
    diffusing: bool | None = Field(None, description="Each streamed `content` is the whole text so far, as a draft.")


@dataclass(frozen=True)
class Reading:
    chat: Chat
    request: GenerationRequest
    custom: set[str]  # the names of tools that take free text
    echoed: str  # what comes before the reply's own text


def read(body: ChatBody) -> Reading:
    continues = bool(body.continue_final_message)
    tools, custom, unused = _tools(body)
    chat = Chat(without_billing_line(body.messages), *_chosen(body, tools), None, *_thinking(body), continues)
    unused += body.unused() + unknown(body.chat_template_kwargs or TemplateSwitches(), "chat_template_kwargs")
    unused += ["diffusing"] * bool(body.diffusing and not body.stream) + ["echo"] * bool(body.echo and not continues)
    unused += ["add_generation_prompt"] * (body.add_generation_prompt is continues)
    unused += ["thinking_token_budget"] * (body.thinking_token_budget is not None and not chat.think)
    most, limits = body.truncate_prompt_tokens, (body.max_completion_tokens, body.max_tokens, body.n_predict)
    request = GenerationRequest(
        chat,
        body,
        next((limit for limit in limits if limit is not None), None),
        body.stop,
        logprobs=(body.top_logprobs or 0) if body.logprobs or body.top_logprobs else None,
        drafts=bool(body.diffusing and body.stream),
        unused=unused,
        options=body.options() | ({} if most is None else {"truncate_prompt_tokens": most}),
        only_prefill=body.n_predict == 0,  # llama.vim's, while its user types an instruction
    )
    where = f"messages[{len(body.messages) - 1}].content"
    return Reading(
        chat, request, custom, text_of(body.messages[-1].get("content"), where) if body.echo and continues else ""
    )


def _tools(body: ChatBody) -> tuple[list[dict[str, Any]], set[str], list[str]]:
    """As functions; the names of those that were custom; and what was ignored."""
    if body.functions and body.tools:
        raise OptionError("functions and tools cannot go together: give only one of them")
    tools, custom, unused = [], set[str](), set[str]()
    for tool, where in objects(body.tools or [{"function": one} for one in body.functions or ()], "tools"):
        if isinstance(kind := tool.get("type"), str) and kind not in _CALLABLE and "function" not in tool:
            unused.add(f"tools.{kind:.40}")  # one that another provider runs, such as web_search
            continue
        tools.append(tool)
        if kind == "custom":
            custom.add(_name(tool, where))
            unused.update(["tools.format"] * has_grammar(tool["custom"]))
    return read_tools(tools), custom, sorted(unused)[:MAX_IGNORED]


def _chosen(body: ChatBody, tools: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], object]:
    choice = body.function_call if body.tool_choice is None else body.tool_choice
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        where = "tool_choice.allowed_tools"
        allowed = expect(choice.get("allowed_tools"), dict, where)
        listed = objects(allowed.get("tools"), f"{where}.tools")
        names = {_name(tool, path) for tool, path in listed if tool.get("type", "function") in _CALLABLE}
        return allowing(tools, names, string(allowed, "mode", where))
    if isinstance(choice, dict) and choice.get("type") == "custom":
        return tools, {"name": _name(choice, "tool_choice")}
    return tools, choice


def _name(tool: dict[str, Any], where: str) -> str:
    kind = tool.get("type", "function")
    return string(expect(tool.get(kind), dict, f"{where}.{kind}"), "name", f"{where}.{kind}")


def _thinking(body: ChatBody) -> tuple[bool, int | None]:
    given, switches = body.reasoning or Reasoning(), body.chat_template_kwargs or TemplateSwitches()
    if given.max_tokens and given.enabled is not False:
        return True, given.max_tokens
    if False in (given.enabled, switches.enable_thinking, body.think):
        return False, None
    switch = next(
        filter(None, (body.reasoning_effort, given.effort, body.think, given.enabled, switches.enable_thinking)), None
    )
    think, budget = thinking(switch) if isinstance(switch, str) else (bool(switch), None)
    return think, budget if body.thinking_token_budget in (None, -1) else body.thinking_token_budget
