"""A row's messages, from the ways in which public sets spell them to OpenAI's."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sfumato.data import tool_use
from sfumato.data.embedded import parsed
from sfumato.data.tool_use import Json
from sfumato.errors import PromptError
from sfumato.text.fields import objects

THOUGHTS = ("reasoning_content", "reasoning", "thinking", "thought")
WEIGHT = "messages[].weight"
_WEIGHTS = ("training", "train", "loss", "loss_weight")  # other trainers' names for it
_PARTS = ("text", "reasoning", "tool_call")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot", "chatgpt"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response", "ipython"), "tool"),
}
_READ = {  # of a message, by its role
    "assistant": {"role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_responses"},
    "tool": {"role", "content", "name", "tool_call_id"},
}
_GLAIVE_SPEAKER = re.compile(r"(?:^|(?<=\n)|(?<=<\|endoftext\|> ))(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_GLAIVE_CALL = re.compile(r"""\{\s*"name":\s*"([^"]*)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)
_HH_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def are_messages(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(one, dict) and ("role" in one or {"from", "value"} <= one.keys()) for one in value)
    )


def read_messages(value: Any, name: str) -> list[Json]:
    """OpenAI's or ShareGPT's, under OpenAI's names. Other fields stay, so that they can be read or reported."""
    messages = []
    for message, where in objects(value, name):
        if "from" in message and "role" not in message:
            message = _renamed(message, "from", "role")
        if "value" in message and message.get("content") is None:
            message = _renamed(message, "value", "content")
        if isinstance(role := message.get("role"), str):
            message = message | {"role": _ROLES.get(role.lower(), role.lower())}
        messages.append(_call_message(message, where) if message.get("role") == "function_call" else message)
    return messages


def _call_message(message: Json, where: str) -> Json:
    """LLaMA-Factory's: one call or a list, perhaps after a thought or in Hermes's tags."""
    message = _with_thought(message | {"role": "assistant"})
    content, calls = message.get("content"), list[Json]()
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[")):
        content, calls = tool_use.tagged_calls(content, where)
    if not calls:
        content, calls = None, tool_use.calls_of(content, f"the function_call at {where}")
    return message | {"content": content, "tool_calls": calls}


def from_transcript(text: str, name: str) -> list[Json] | None:
    """Glaive's `USER: ...` or HH-RLHF's `Human: ...`. None if it is neither."""
    for speaker in (_GLAIVE_SPEAKER, _HH_SPEAKER):
        before, *parts = speaker.split(text.strip())
        if parts and not before:
            turns = enumerate(zip(parts[::2], parts[1::2], strict=True))
            return [_spoken(who, said, f"{name}[{at}]") for at, (who, said) in turns]
    return None


def _spoken(who: str, said: str, where: str) -> Json:
    role = {"USER": "user", "Human": "user", "FUNCTION RESPONSE": "tool"}.get(who, "assistant")
    said = said.strip().removesuffix("<|endoftext|>").rstrip()
    words, tag, call = said.partition("<functioncall>")
    if who != "ASSISTANT" or not tag:
        return {"role": role, "content": said}
    call = call.removesuffix("</functioncall>").strip()
    quoted = _GLAIVE_CALL.fullmatch(call)  # its arguments stand in single quotes, which are not JSON
    function = {"name": quoted[1], "arguments": quoted[2].replace("\\'", "'")} if quoted else call
    return {"role": role, "content": words.strip(), "tool_calls": tool_use.calls_of(function, f"the call at {where}")}


def standard(messages: list[Json], tools: Any) -> tuple[list[Json], list[Json]]:
    """With thoughts, calls, results and tools in their own fields, wherever the row had them."""
    tools = tool_use.tools_of(tools)
    messages = [_with_weight(_with_parts_read(one, f"messages[{at}]")) for at, one in enumerate(messages)]
    if messages and messages[0].get("role") == "system" and isinstance(text := messages[0].get("content"), str):
        text, listed = tool_use.tagged_tools(text)
        if listed and (not tools or _names(tools) == _names(listed)):
            messages, tools = [messages[0] | {"content": text}, *messages[1:]], tools or listed
    uses_tools = bool(tools) or any(message.get("role") == "tool" for message in messages)
    tags_asked_for, read = False, list[Json]()
    for at, message in enumerate(messages):
        if message.get("role") == "assistant":
            message = _assistant(message if tags_asked_for else _with_thought(message), uses_tools, f"messages[{at}]")
        elif message.get("role") in ("user", "tool") and tool_use.is_tagged_result(message.get("content")):
            answers = read and (read[-1].get("tool_calls") or read[-1].get("role") == "tool")
            message = message | {"role": "tool"} if answers else message
        elif message.get("role") != "tool" and isinstance(text := message.get("content"), str):
            tags_asked_for |= "<think>" in text
        read.append(message)
    return _with_results_paired(read), tools


def _names(tools: list[Json]) -> list[Any]:
    return [tool["function"].get("name") for tool in tools if isinstance(tool.get("function"), dict)]


def _with_weight(message: Json) -> Json:
    for name in _WEIGHTS:
        if isinstance(message.get(name), int | float) and message.get("weight") is None:
            message = _renamed(message, name, "weight")
    return message | {"weight": int(message["weight"])} if message.get("weight") in ("0", "1") else message


def _with_parts_read(message: Json, where: str) -> Json:
    """LLaMA-Factory's parts each have a `value`, which may be a thought or a call."""
    parts = message.get("content")
    if not (isinstance(parts, list) and parts and all(_is_valued(part, message.get("role")) for part in parts)):
        return message
    values = {kind: [part["value"] for part in parts if part["type"] == kind] for kind in _PARTS}
    read = {"reasoning_content": "".join(values["reasoning"]), "tool_calls": values["tool_call"]}
    if taken := [name for name in read if read[name] and message.get(name)]:
        raise PromptError(f"{where} has {taken[0]} both in its content and beside it")
    return message | {"content": "".join(values["text"])} | {name: value for name, value in read.items() if value}


def _is_valued(part: Any, role: Any) -> bool:
    if not isinstance(part, dict) or part.keys() != {"type", "value"} or not isinstance(part["value"], str):
        return False
    return part["type"] in (_PARTS if role == "assistant" else ("text",))


def _with_thought(message: Json) -> Json:
    text = message.get("content")
    if isinstance(text, str) and text.lstrip().startswith("<think>") and not any(map(message.get, THOUGHTS)):
        thought, closing, answer = text.lstrip().removeprefix("<think>").partition("</think>")
        if closing:
            return message | {"content": answer.lstrip(), "reasoning_content": thought.strip()}
    return message


def _assistant(message: Json, uses_tools: bool, where: str) -> Json:
    if (name := next(filter(message.get, THOUGHTS), None)) and isinstance(message[name], str):
        message = _renamed(message, name, "reasoning_content")
    if message.get("function_call") and not message.get("tool_calls"):
        message = _renamed(message, "function_call", "tool_calls")
    if message.get("tool_calls") is not None:
        message = message | {"tool_calls": tool_use.calls_of(message["tool_calls"] or None, f"{where}.tool_calls")}
    if uses_tools and not message.get("tool_calls") and isinstance(text := message.get("content"), str):
        text, calls = tool_use.tagged_calls(text, where)
        message = message | {"content": text, "tool_calls": calls} if calls else message
    if message.get("weight") != 0:
        _check_arguments(message.get("tool_calls") or [], where)
    return message


def _check_arguments(calls: list[Json], where: str) -> None:
    """A history may hold a broken call, but a model should not be taught to write one."""
    for at, call in enumerate(calls):
        given = call["function"].get("arguments") if isinstance(call["function"], dict) else None
        name = f"{where}.tool_calls[{at}].function.arguments"
        if isinstance(given, str):
            given = call["function"]["arguments"] = parsed(given.strip() or "{}", name)
        if not isinstance(given, dict | None):
            raise PromptError(f"{name} must be an object")


def _with_results_paired(messages: list[Json]) -> list[Json]:
    paired: list[Json] = []
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        run = list(group)
        if are_results and paired and paired[-1].get("role") == "assistant" and (calls := paired[-1].get("tool_calls")):
            awaited = len(calls) if len(run) == 1 else 1
            calls, run = tool_use.paired(calls, [one for held in run for one in tool_use.results_of(held, awaited)])
            paired[-1] = paired[-1] | {"tool_calls": calls}
        paired += run
    return paired


def unread_fields(messages: list[Json]) -> Iterator[str]:
    """Of messages that `read_turns` has accepted. A weight of 0 or 1 is `WEIGHT`, which only training reads."""
    for message in messages:
        for name in _others(message, _READ.get(message["role"], {"role", "content"})):
            if name != "weight":
                yield f"messages[].{name}"
            elif message["role"] != "assistant":
                yield f"{WEIGHT} of a prompt"
            else:
                yield WEIGHT if message[name] in (0, 1) else f"{WEIGHT} other than 0 or 1"
        if message.get("reasoning") and message.get("reasoning_content") not in (None, "", message["reasoning"]):
            yield "messages[].reasoning_content"
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            yield from (f"messages[].content[].{name}" for name in _others(part, {"type", "text", "refusal"}))
        for call in message.get("tool_calls") or ():
            others = _others(call, {"id", "type", "index", "function"}) + _others(
                call.get("function"), {"name", "arguments"}
            )
            yield from (f"messages[].tool_calls[].{name}" for name in others)


def _others(fields: Any, read: set[str]) -> list[str]:
    given = fields.items() if isinstance(fields, dict) else ()
    return [name for name, value in given if name not in read and value not in (None, "", [], {})]


def _renamed(fields: Json, old: str, new: str) -> Json:
    return {key: value for key, value in fields.items() if key != old} | {new: fields[old]}
