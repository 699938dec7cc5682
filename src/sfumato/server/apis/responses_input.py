"""Reads a body of OpenAI's Responses API."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from sfumato.errors import PromptError
from sfumato.params import MAX_ALTERNATIVES
from sfumato.server.apis.history import History, parts, string, text_of, unknown
from sfumato.server.apis.responses_tools import Toolbox, name_in
from sfumato.server.bodies import MAX_IGNORED, Effort, Part, SamplingBody, thinking
from sfumato.server.errors import ApiError, invalid
from sfumato.server.request import Chat
from sfumato.text.fields import expect, objects, optional

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_LOGPROBS = "message.output_text.logprobs"
_STATELESS = "this server stores nothing: send the whole conversation in input, with store set to false"
# Tools that OpenAI defines, by the type of their calls' items: the fields that hold a call's arguments.
_DEFINED = {
    **dict.fromkeys(("computer_call", "local_shell_call", "shell_call"), ("action", "actions")),
    **dict.fromkeys(("code_interpreter_call", "program"), ("code",)),
    "apply_patch_call": ("operation",),
    "file_search_call": ("queries",),
    "clock_call": (),
}
_OUTCOMES = ("output", "outputs", "result", "results", "error")


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class TextConfig(Part):
    format: TextFormat | None = None


class Reasoning(Part):
    effort: Effort | None = None


class Configuration(Part):
    """What a `configuration_update` item may change for the rest of a conversation."""

    text: TextConfig | None = None
    reasoning: Reasoning | None = None


class ResponsesBody(SamplingBody):
    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    text: TextConfig | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    metadata: dict[str, str] | None = None
    stop: str | list[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None

    @property
    def logprobs(self) -> int | None:
        return (self.top_logprobs or 0) if self.top_logprobs or _LOGPROBS in (self.include or ()) else None


@dataclass(frozen=True)
class Reading:
    chat: Chat
    toolbox: Toolbox
    after_result: bool
    unused: list[str]
    notes: list[str]


def read(body: ResponsesBody) -> Reading:
    for name in _STATEFUL:
        if (body.model_extra or {}).get(name):
            raise ApiError(400, f"{name} is not supported, since {_STATELESS}", "unsupported_parameter", name)
    history, toolbox = History(), Toolbox()
    toolbox.add(body.tools, "tools")
    history.say("system", body.instructions or "")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    text, reasoning = body.text or TextConfig(), body.reasoning or Reasoning()
    unused = unknown(text, "text") + unknown(reasoning, "reasoning")
    unused += ["include"] * bool({*(body.include or ())} - {_LOGPROBS})
    for item, where in objects(items, "input"):
        if item.get("type") == "configuration_update":
            update = _configuration(item, where)
            text, reasoning = update.text or text, update.reasoning or reasoning
            toolbox.update(optional(item.get("tools"), dict, f"{where}.tools"), f"{where}.tools")
        else:
            _add(history, toolbox, item, where)
    if not (messages := history.messages()):
        raise PromptError("input is empty")
    chat = Chat(messages, *toolbox.chosen(body.tool_choice), _schema(text.format), *thinking(reasoning.effort))
    unused += sorted(toolbox.unused | history.unused)[:MAX_IGNORED]
    return Reading(chat, toolbox, "tool_responses" in messages[-1], unused, sorted(history.notes))


def _configuration(item: dict[str, Any], where: str) -> Configuration:
    try:
        return Configuration.model_validate(item)
    except ValidationError as error:
        raise PromptError(f"{where}.{invalid(error).message}") from None


def _add(history: History, toolbox: Toolbox, item: dict[str, Any], where: str) -> None:
    untyped = "item_reference" if "id" in item and "role" not in item else "message"
    match kind := optional(item.get("type"), str, f"{where}.type") or untyped:
        case "message":
            if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
                raise PromptError(
                    f"{where}.role must be 'user', 'assistant', 'system' or 'developer', not {role!r:.40}"
                )
            for part, path in parts(item.get("content"), f"{where}.content"):
                history.add(role, part, path)
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            history.think(text_of(item.get(key), f"{where}.{key}"))
        case "function_call":
            history.call(string(item, "call_id", where), name_in(item, where), item.get("arguments"))
        case "custom_tool_call":
            arguments = {"input": string(item, "input", where)}
            history.call(string(item, "call_id", where), name_in(item, where), arguments)
        case "function_call_output" | "custom_tool_call_output":
            history.result(_call_id(item, where), item.get("output"), f"{where}.output")
        case "additional_tools" | "tool_search_output":
            toolbox.add(item.get("tools"), f"{where}.tools")
        case "current_time_reminder":
            history.say("system", f"The time is {string(item, 'current_time', where)}.")
        case "item_reference":
            raise PromptError(f"{where} refers to a stored item, but {_STATELESS}")
        case "compaction_trigger":
            raise PromptError(f"{where} asks for compaction, which this server does not do; ask for a summary")
        case _ if kind == "mcp_call" or kind.removesuffix("_output") in _DEFINED:
            _add_defined(history, kind, item, where)
        case _:  # from a turn with another provider, such as a search, whose findings are in the text after it
            history.unused.add(f"input.{kind:.40}")


def _add_defined(history: History, kind: str, item: dict[str, Any], where: str) -> None:
    """The model cannot call these, but should know what was done. One that OpenAI ran holds its own result."""
    call_id, outcome = _call_id(item, where), {key: item[key] for key in _OUTCOMES if item.get(key) is not None}
    if kind == "mcp_call":
        history.call(call_id, string(item, "name", where), item.get("arguments"))
    elif kind in _DEFINED:
        history.call(call_id, kind.removesuffix("_call"), {key: item[key] for key in _DEFINED[kind] if key in item})
    if kind.endswith("_output") or "call_id" not in item:
        history.record(call_id, outcome | {"status": item.get("status")})


def _call_id(item: dict[str, Any], where: str) -> str:
    """A local shell's output has it under `id`."""
    key = "call_id" if item.get("call_id") else "id"
    return optional(item.get(key), str, f"{where}.{key}")


def _schema(form: TextFormat | None) -> dict[str, Any] | None:
    if form is None or form.type == "text":
        return None
    return {"type": "object"} if form.type == "json_object" else expect(form.schema_, dict, "text.format.schema")
