"""Reads OpenAI-style messages into checked turns, so that a chat format has only one shape to deal with."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Any

from sfumato.errors import PromptError
from sfumato.outputs import ToolCall
from sfumato.text.custom_tools import as_function
from sfumato.text.fields import MAX_DEPTH, Signs, expect, objects, optional, plain

RESULT_ROLES = ("tool", "function")
# The types of part that hold text, and the key that it is under.
TEXT_KEYS = {"refusal": "refusal"} | dict.fromkeys(("text", "input_text", "output_text"), "text")
_ROLES = ("system", "developer", "user", "assistant", *RESULT_ROLES)
_MAX_DIGITS = 400  # of an integer in a call's arguments; a longer one is slow to read and to print
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image"), "images"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url"), "video"),
}


@dataclass(frozen=True)
class ToolResult:
    name: str
    value: object
    call_id: str = ""
    images: str = ""  # their signs


@dataclass(frozen=True)
class Turn:
    """One message, with the `tool` messages that answer it."""

    role: str
    texts: tuple[str, ...]
    in_parts: bool  # the content was a list
    thought: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: tuple[ToolResult, ...] = ()
    tool_messages: bool = False  # the results were messages of their own, not a `tool_responses` field
    verbatim: bool = False  # what its texts spell is not to be taken for a thought

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def text(self) -> str:
        """For a template that takes only strings. vLLM and llama.cpp join the parts in the same way."""
        return "\n".join(self.texts)


def text_only(where: str, kind: str) -> PromptError:
    reads = "text only can be read here" if kind == "images" else "sfumato reads text and images"
    return PromptError(f"{where}: {reads}, not {kind}")


def _refuse_media(messages: object) -> None:
    """Comes before the other checks, which would only say of a picture's bytes that they are not JSON."""
    for n, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        fields = message if isinstance(message, Mapping) else {}
        if isinstance(images := fields.get("images"), list | tuple) and images:  # as Ollama's clients send them
            raise text_only(f"messages[{n}].images", "images")
        content = fields.get("content")
        for place, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _MEDIA:
                raise text_only(f"messages[{n}].content[{place}]", _MEDIA[kind])


def read_messages(messages: object) -> Iterator[tuple[Turn | ToolResult, str]]:
    """Each by itself, with its path."""
    _refuse_media(messages)
    if not (listed := objects(plain(messages, "messages"), "messages")):
        raise PromptError("messages is empty")
    for message, where in listed:
        role = expect(message.get("role"), str, f"{where}.role")
        if role not in _ROLES:
            raise PromptError(f"{where}.role is {role[:40]!r}; it must be one of {', '.join(_ROLES)}")
        yield _result(message, where) if role in RESULT_ROLES else _turn(message, role, where), where


def read_turns(messages: object) -> list[Turn]:
    """As a chat template reads them. `read_history` is for a prompt to generate from."""
    turns: list[Turn] = []
    for _, group in groupby(read_messages(messages), lambda one: type(one[0])):
        run = list(group)
        turns += [message for message, _ in run if isinstance(message, Turn)]
        if not (results := [message for message, _ in run if isinstance(message, ToolResult)]):
            continue
        if not (turns and turns[-1].calls):
            where = run[0][1]
            raise PromptError(f"{where} is a tool result, but it does not follow an assistant message with tool_calls")
        names = {call.id: call.name for call in turns[-1].calls}
        results = [replace(one, name=names.get(one.call_id) or one.name or "unknown") for one in results]
        turns[-1] = replace(turns[-1], results=(*turns[-1].results, *results), tool_messages=True)
    return turns


def joined(texts: tuple[str, ...]) -> str:
    """Parts as one text, in which the last word of one does not run into the first of the next."""
    pairs = pairwise([" ", *filter(None, texts)])
    return "".join("\n" * (not before[-1].isspace() and not text[0].isspace()) + text for before, text in pairs)


def in_order(turns: list[Turn]) -> list[Turn]:
    """Text beside `tool_responses` is the answer to them, so it gets a turn of its own, after theirs."""
    ordered = []
    for turn in turns:
        if turn.results and not turn.tool_messages and turn.text:
            ordered += [replace(turn, texts=()), Turn(turn.role, turn.texts, turn.in_parts)]
        else:
            ordered.append(turn)
    return ordered


def _turn(message: dict[str, Any], role: str, where: str) -> Turn:
    content = message.get("content")
    in_parts = isinstance(content, list)
    if role != "assistant":
        if message.get("tool_calls"):
            raise PromptError(f"{where}.tool_calls belongs in an assistant message, not a {role} message")
        return Turn(role, _texts(content, where), in_parts)
    thoughts = [optional(message.get(key), str, f"{where}.{key}") for key in ("reasoning", "reasoning_content")]
    if isinstance(content, list):
        thoughts.append("\n".join(filter(None, map(_thought_in, content))))
    texts = () if content is None else _texts(content, where, thoughts=True)
    if not any(texts) and (refusal := optional(message.get("refusal"), str, f"{where}.refusal")):
        texts = (refusal,)
    calls = [_call(*call) for call in objects(message.get("tool_calls"), f"{where}.tool_calls")]
    if not calls and message.get("function_call"):
        calls = [_function_call("", message["function_call"], f"{where}.function_call")]
    return Turn(
        role,
        texts,
        in_parts,
        thought=next(filter(None, thoughts), ""),
        calls=tuple(calls),
        results=tuple(
            ToolResult(
                optional(result.get("name"), str, f"{path}.name") or "unknown",
                result.get("response"),
                "",
                _signs(result),
            )
            for result, path in objects(message.get("tool_responses"), f"{where}.tool_responses")
        ),
    )


def _thought_in(part: object) -> str | None:
    """As proxies leave it in a history that began with Anthropic."""
    match part:
        case {"type": "thinking", "thinking": str(thought)}:
            return thought
    return None


def _texts(content: object, where: str, thoughts: bool = False) -> tuple[str, ...]:
    if not isinstance(content, list):
        return (expect(content, str, f"{where}.content"),)
    texts = []
    for part, path in objects(content, f"{where}.content"):
        if key := TEXT_KEYS.get(kind := expect(part.get("type"), str, f"{path}.type")):
            texts.append(expect(part.get(key), str, f"{path}.{key}"))
        elif not thoughts or _thought_in(part) is None:
            raise PromptError(f"{path}.type is {kind[:40]!r}; it must be 'text'")
    return tuple(texts)


def _call(call: dict[str, Any], where: str) -> ToolCall:
    call_id = optional(call.get("id"), str, f"{where}.id")
    if call.get("type") != "custom":
        return _function_call(call_id, call.get("function"), f"{where}.function")
    custom, where = expect(call.get("custom"), dict, f"{where}.custom"), f"{where}.custom"
    text = optional(custom.get("input"), str, f"{where}.input")
    return ToolCall(call_id, function_name(custom, where), {"input": text})


def _function_call(call_id: str, function: object, where: str) -> ToolCall:
    fields = expect(function, dict, where)
    arguments = read_arguments(fields.get("arguments"), f"{where}.arguments")
    return ToolCall(call_id, function_name(fields, where), arguments)


def read_arguments(arguments: object, where: str) -> dict[str, Any]:
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}", parse_int=_integer)
        except RecursionError:
            raise PromptError(f"{where} is nested more than {MAX_DEPTH} levels deep") from None
        except ValueError as error:
            raise PromptError(f"{where} is not valid JSON: {error}") from None
        arguments = plain(parsed, where)  # an escape such as \ud800 has only now become a character
    return optional(arguments, dict, where)


def _integer(digits: str) -> int:
    if len(digits.removeprefix("-")) > _MAX_DIGITS:
        raise ValueError(f"a number has more than {_MAX_DIGITS} digits")
    return int(digits)


def _result(message: dict[str, Any], where: str) -> ToolResult:
    content = message.get("content")
    content = "".join(_texts(content, where)) if isinstance(content, list) else content
    call_id = optional(message.get("tool_call_id"), str, f"{where}.tool_call_id")
    return ToolResult(optional(message.get("name"), str, f"{where}.name"), content, call_id, _signs(message))


def _signs(result: dict[str, Any]) -> str:
    return signs if isinstance(signs := result.get("images"), Signs) else ""


def function_name(function: dict[str, Any], where: str) -> str:
    if not (name := expect(function.get("name"), str, f"{where}.name")):
        raise PromptError(f"{where}.name is empty")
    return name


def read_tools(tools: object) -> list[dict[str, Any]]:
    """Checked copies of OpenAI-style tools: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    read = []
    for tool, where in objects(plain(tools, "tools"), "tools"):
        if tool.get("type") == "custom":
            custom = expect(tool.get("custom"), dict, f"{where}.custom")
            tool = {"type": "function", "function": as_function(custom, f"{where}.custom")}
        function = expect(tool.get("function"), dict, f"{where}.function")
        function_name(function, f"{where}.function")
        optional(function.get("description"), str, f"{where}.function.description")
        optional(function.get("parameters"), dict, f"{where}.function.parameters")
        read.append(tool)
    return read
