"""A conversation as the model is shown it to write a reply.

A client sends its history again with every turn and cannot take any of it back, so one refusal would end the
conversation. What can be shown is shown, and a note says what could not. Notes are logged, so they quote nothing.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from sfumato.errors import PromptError
from sfumato.outputs import ToolCall
from sfumato.text.fields import plain
from sfumato.text.messages import (
    RESULT_ROLES,
    TEXT_KEYS,
    ToolResult,
    Turn,
    in_order,
    joined,
    read_arguments,
    read_messages,
)

NO_RESULT = "No result came for this call."
UNANSWERED = "a tool call has no result, so the model was told that none came"
STRAY = "a tool result answers no call just before it, so it was shown as a message of the user's"
NOT_TEXT = "parts of tool results or of earlier replies that are not text were left out"
_UNREADABLE = "a tool call's arguments are not a JSON object, so they were shown as they stand"
_NO_CALLS = "this model has no tool calls, so those in the conversation were shown as text"


def read_history(messages: object, notes: set[str]) -> list[Turn]:
    """Turns in which each call has its result, in the calls' order: no chat format shows the model their ids."""
    if isinstance(messages, list | tuple):
        messages = [_readable(message, notes, f"messages[{at}]") for at, message in enumerate(messages)]
    rounds: list[list[Turn | ToolResult]] = []  # each from where the model begins to speak
    spoken_to = True
    for message, _ in read_messages(messages):
        from_model = isinstance(message, Turn) and message.role == "assistant"
        if not rounds or (from_model and spoken_to):
            rounds.append([])
        rounds[-1] += in_order([message]) if isinstance(message, Turn) else [message]
        spoken_to = not from_model
    names: dict[str, str] = {}
    return [turn for one in rounds for turn in _answered(one, names, notes)]


def left_out(kind: str) -> str:
    return f"[A part of type {kind:.40} was left out: you cannot read it.]"


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def result_text(name: str, value: object) -> str:
    return f"Result of {name or 'a tool call'}:\n{as_text(value)}"


def without_calls(turns: list[Turn], notes: set[str]) -> list[Turn]:
    """For a chat format that has no notation for them."""
    told: list[Turn] = []
    for turn in turns:
        lines = [*turn.texts, *(f"Called {call.name} with {as_text(call.arguments)}" for call in turn.calls)]
        told.append(Turn(turn.role, ("\n".join(filter(None, lines)),), False, turn.thought) if turn.calls else turn)
        if turn.results:
            told.append(_from_user(*turn.results))
            notes.add(_NO_CALLS)
    return [replace(turn, results=()) for turn in told]


def without_oldest(turns: list[Turn], count: int) -> list[Turn]:
    """The opening system messages stay, and so does the message that the first of the rest is at work on."""
    start = next((at for at, turn in enumerate(turns) if not turn.is_system), len(turns))
    cut = max(start, min(count, len(turns) - 1))
    asked = [turn for turn in turns[start : cut + 1] if turn.role == "user"][-1:]
    return [*turns[:start], *(asked if asked and asked[0] is not turns[cut] else ()), *turns[cut:]]


def _readable(message: Any, notes: set[str], where: str) -> Any:
    """Whatever else is wrong with it is left for `read_messages` to name."""
    if not isinstance(message, Mapping) or message.get("role") not in ("assistant", *RESULT_ROLES):
        return message
    message = dict(message)
    if isinstance(parts := message.get("content"), list | tuple):
        message["content"] = [_readable_part(part, message["role"], notes) for part in parts]
        if message["role"] in RESULT_ROLES:
            message["content"] = _one_result(plain(message["content"], f"{where}.content"))
    if isinstance(message.get("images"), list | tuple) and message.pop("images"):
        notes.add(NOT_TEXT)
    if isinstance(calls := message.get("tool_calls"), list | tuple):
        message["tool_calls"] = [
            {**call, "function": _readable_call(call.get("function"), notes)} if isinstance(call, Mapping) else call
            for call in calls
        ]
    return message | {"function_call": _readable_call(message.get("function_call"), notes)}


def _readable_part(part: Any, role: str, notes: set[str]) -> Any:
    match part:
        case {"type": str(kind)} if kind in TEXT_KEYS:
            return part
        case {"type": "thinking", "thinking": str()} if role == "assistant":
            return part
        case {"type": str(kind)} if role == "assistant" or _is_media(kind, part):
            notes.add(NOT_TEXT)
            return {"type": "text", "text": left_out(kind)}
    return part


def _one_result(parts: list[Any]) -> str:
    """A list with no part of text in it is the tool's own data."""
    texts = [_text_in(part) for part in parts]
    if parts and all(text is None for text in texts):
        return as_text(parts)
    return joined(tuple(as_text(part) if text is None else text for part, text in zip(parts, texts, strict=True)))


def _text_in(part: Any) -> str | None:
    match part:
        case {"type": str(kind)} if isinstance(text := part.get(TEXT_KEYS.get(kind)), str):
            return text
    return None


def _is_media(kind: str, part: Mapping[str, Any]) -> bool:
    """A tool's result may also be a list of its own records, with a `type` that means something else."""
    words = {"image", "audio", "video", "screenshot"}
    return kind in part or "source" in part or "file_data" in part or not words.isdisjoint(kind[:40].split("_"))


def _readable_call(function: Any, notes: set[str]) -> Any:
    if not isinstance(function, Mapping):
        return function
    function = {**function, "name": "unknown"} if function.get("name") == "" else function
    try:
        if not isinstance(function.get("arguments"), Mapping):
            read_arguments(function.get("arguments"), "arguments")
    except PromptError:
        notes.add(_UNREADABLE)
        return {**function, "arguments": {"unreadable_arguments": function["arguments"]}}
    return function


def _answered(messages: list[Turn | ToolResult], names: dict[str, str], notes: set[str]) -> Iterator[Turn]:
    """`names` has each earlier call's name by its id, and gains those of this round."""
    calls = [call for turn in messages if isinstance(turn, Turn) and not turn.results for call in turn.calls]
    names |= {call.id: call.name for call in calls if call.id}
    paired = _paired(calls, [result for result in messages if isinstance(result, ToolResult)], names)
    taken, due = set(map(id, paired)), iter(paired)
    for message in messages:
        if isinstance(message, ToolResult):
            if id(message) not in taken:
                notes.add(STRAY)
                yield _from_user(replace(message, name=names.get(message.call_id, message.name)))
        elif len(message.results) >= len(message.calls):
            yield message
        else:
            found = (
                _paired(message.calls, message.results, {}) if message.results else [next(due) for _ in message.calls]
            )
            if not all(found):
                notes.add(UNANSWERED)
            pairs = zip(message.calls, found, strict=True)
            results = tuple(
                replace(one or ToolResult("", NO_RESULT), name=call.name, call_id=call.id) for call, one in pairs
            )
            yield replace(message, results=results, tool_messages=not message.results)


def _paired(calls: Sequence[ToolCall], results: Sequence[ToolResult], ids: Container[str]) -> list[ToolResult | None]:
    """Each call's result: by id, else by name, else by order. Clients repeat ids, rewrite them, or give none."""
    paired: list[ToolResult | None] = [None] * len(calls)

    def pair(key_of: Callable[[ToolCall], str], keyed: list[tuple[str, ToolResult]]) -> list[ToolResult]:
        waiting, left = defaultdict[str, deque[int]](deque), []
        for at, call in enumerate(calls):
            if paired[at] is None:
                waiting[key_of(call)].append(at)
        for key, result in keyed:
            if waiting[key]:
                paired[waiting[key].popleft()] = result
            else:
                left.append(result)
        return left

    pair(lambda call: call.id, [(one.call_id, one) for one in results if one.call_id in ids])
    left = pair(lambda call: call.name, [(one.name, one) for one in results if one.call_id not in ids])
    pair(lambda _: "", [("", one) for one in left if one.name in ("", "unknown")])
    return paired


def _from_user(*results: ToolResult) -> Turn:
    return Turn("user", ("\n\n".join(result_text(one.name, one.value) + one.images for one in results),), False)
