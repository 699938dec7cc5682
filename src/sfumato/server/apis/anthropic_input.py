"""Reads a body of Anthropic's Messages API."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from sfumato.errors import OptionError, PromptError
from sfumato.server.apis.history import History, parts, string, text_of, unknown
from sfumato.server.bodies import MAX_IGNORED, Body, Effort, Part, SamplingBody, thinking
from sfumato.server.request import Chat, without_billing_line
from sfumato.text.fields import expect, objects, optional

Content = str | list[dict[str, Any]]


class AnthropicMessage(Part):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None


class AnthropicToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Part):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputFormat(Part):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(Body):
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The earlier name of `output_config.format`.")


class MessagesBody(CountBody, SamplingBody):
    max_tokens: Annotated[int, Field(ge=0)] | None = Field(None, description="0 only fills the cache.")
    stop_sequences: list[str] | None = None


@dataclass(frozen=True)
class Reading:
    chat: Chat
    unused: list[str]
    notes: list[str]


def read(body: CountBody) -> Reading:
    _refuse_stateful(body)
    history, declared = History(), objects(body.tools, "tools")
    history.say("system", text_of(body.system, "system"))
    last_question = max((at for at, message in enumerate(body.messages) if message.role == "user"), default=-1)
    for index, message in enumerate(body.messages):
        history.unused.update(unknown(message, "messages"))
        is_cleared = message.clear_at == "next_user_message" and index < last_question
        for block, where in parts(message.content, f"messages[{index}].content"):
            if block.get("type") in ("tool_addition", "tool_removal"):
                history.say(message.role, _tool_change(block, where, declared))
            elif block.get("type") == "compaction":
                if summary := optional(block.get("content"), str, f"{where}.content"):  # none, if it failed
                    history.summarise(summary)
                for change, path in objects(block.get("tool_changes"), f"{where}.tool_changes"):
                    history.say("system", _tool_change(change, path, declared))
            elif not is_cleared:
                _add(history, message.role, block, where)
    messages = list(without_billing_line(history.messages()))
    continues = bool(messages) and body.messages[-1].role == messages[-1]["role"] == "assistant"
    continues = continues and "tool_calls" not in messages[-1]
    if all(message["role"] == "system" for message in messages[: len(messages) - continues]):
        raise PromptError("messages holds no text from the user")

    config, switch = body.output_config or OutputConfig(), body.thinking or Thinking(type="disabled")
    functions, unused = {}, unknown(config, "output_config") + unknown(switch, "thinking")
    for tool, where in declared:
        if (kind := optional(tool.get("type"), str, f"{where}.type")) in ("", "custom"):
            function = _function(tool, where)
            functions[function["name"]] = function
        else:  # one that Anthropic runs or defines
            unused.append(f"tools.{kind:.40}")
    tools = [{"type": "function", "function": function} for function in functions.values()]
    form, think = config.format or body.output_format, switch.type != "disabled"
    budget = None
    if think:
        budget = thinking(config.effort)[1] if switch.budget_tokens is None else switch.budget_tokens
    if config.effort and (not think or switch.budget_tokens is not None):
        unused.append("output_config.effort")
    if continues and form:
        raise OptionError("a last message of the assistant's cannot be continued with a format")
    chat = Chat(messages, tools, _choice(body.tool_choice), form.schema_ if form else None, think, budget, continues)
    return Reading(chat, sorted({*unused, *history.unused})[:MAX_IGNORED], sorted(history.notes))


def _refuse_stateful(body: CountBody) -> None:
    match body.model_extra:
        case {"thread": {"type": "continue"}}:
            raise OptionError("thread cannot be continued, since this server stores nothing: send all the messages")
        case {"compaction": dict()}:
            raise OptionError("compaction is not supported; ask for a summary in a message")


def _add(history: History, role: str, block: dict[str, Any], where: str) -> None:
    match role, kind := string(block, "type", where):
        case "assistant", "thinking":
            history.think(string(block, "thinking", where))
        case "assistant", "tool_use" | "server_tool_use" | "mcp_tool_use":
            history.call(string(block, "id", where), string(block, "name", where), block.get("input"))
        case _, "tool_result" | "mcp_tool_result":
            opening = "Error: " if block.get("is_error") or block.get("status") == "failed" else ""
            history.result(string(block, "tool_use_id", where), block.get("content"), f"{where}.content", opening)
        case _ if kind.endswith("_tool_result"):  # of a tool that Anthropic ran in an earlier turn
            history.record(string(block, "tool_use_id", where), block.get("content"))
        case _, "redacted_thinking":
            pass  # only Anthropic can read it
        case _, "mcp_tool_listing" | "fallback":  # only Anthropic has a use for these
            history.unused.add(f"messages.{kind}")
        case _, "thinking" | "tool_use" | "server_tool_use" | "mcp_tool_use":
            raise PromptError(f"{where} is a {kind} block, which does not belong in a message of the {role}'s")
        case _:
            history.add(role, block, where)


def _function(tool: dict[str, Any], where: str) -> dict[str, Any]:
    return {
        "name": string(tool, "name", where),
        "description": optional(tool.get("description"), str, f"{where}.description"),
        "parameters": optional(tool.get("input_schema"), dict, f"{where}.input_schema"),
        "strict": optional(tool.get("strict"), bool, f"{where}.strict"),
    }


def _tool_change(block: dict[str, Any], where: str, declared: list[tuple[dict[str, Any], str]]) -> str:
    """What to tell the model. The chat format declares tools only at the top, so a new one joins those."""
    tool, where = expect(block.get("tool"), dict, f"{where}.tool"), f"{where}.tool"
    if tool.get("type") == "tool_definition":
        tool, where = expect(tool.get("definition"), dict, f"{where}.definition"), f"{where}.definition"
        declared.append((tool, where))
    if tool.get("type") not in (None, "custom", "tool_reference"):
        return ""  # one that Anthropic runs or defines
    verb = "now" if block.get("type") == "tool_addition" else "no longer"
    return f"You can {verb} call {string(tool, 'name', where)}."


def _choice(choice: AnthropicToolChoice | None) -> object:
    if choice is None:
        return "auto"
    if choice.type == "tool":
        return {"name": expect(choice.name, str, "tool_choice.name")}
    return "required" if choice.type == "any" else choice.type
