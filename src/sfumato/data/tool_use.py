"""Tools, calls and results, from the ways in which public sets spell them to OpenAI's."""

import json
import re
from contextlib import suppress
from typing import Any

from sfumato.data.embedded import as_text, maybe_parsed, parsed
from sfumato.errors import PromptError
from sfumato.text.fields import objects, plain

Json = dict[str, Any]

_PADDING = r"(?:\s|\\n)*+"  # some of Hermes's rows spell their line ends out
_CALL, _CALL_END = re.compile(rf"<tool_call>{_PADDING}(?=\{{)"), re.compile(rf"{_PADDING}</tool_call>")
_BETWEEN_RESULTS = re.compile(r"</tool_response>\s*<tool_response>")
_TOOLS = re.compile(r"<tools>\s*+(?=[\[{])")
_JSON_TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def tools_of(value: Any) -> list[Json]:
    """Each may be a bare function."""
    return [_tool(tool) for tool, _ in objects(_listed(value, "tools"), "tools")]


def _tool(tool: Json) -> Json:
    if "function" in tool or "name" not in tool:
        return tool
    function = {"parameters" if key == "input_schema" else key: one for key, one in tool.items() if key != "type"}
    if given := function.get("parameters"):
        function["parameters"] = given = maybe_parsed(given)
    if isinstance(given, dict) and given and "properties" not in given and all(map(_is_typed, given.values())):
        function["parameters"] = _schema(given)
    return {"type": "function", "function": function}


def _is_typed(parameter: Any) -> bool:
    return isinstance(parameter, dict) and isinstance(parameter.get("type"), str)


def _schema(parameters: Json) -> Json:
    """xLAM lists parameters by name, with types such as `List[int], optional`."""
    properties = {name: one | _typed(one["type"]) for name, one in parameters.items()}
    required = [name for name, one in parameters.items() if "optional" not in one["type"].lower()]
    return {"type": "object", "properties": properties, "required": required}


def _typed(spelling: str) -> Json:
    outer, inner, *_ = [*(word for word in re.findall(r"\w+", spelling.lower()) if word != "optional"), "", ""]
    kind = _JSON_TYPES.get(outer, spelling)
    has_items = outer in ("list", "set") and inner in _JSON_TYPES
    return {"type": kind} | ({"items": {"type": _JSON_TYPES[inner]}} if has_items else {})


def tagged_tools(text: str) -> tuple[str, list[Json]]:
    """Hermes's system message without its list of tools, and that list."""
    if start := _TOOLS.search(text):
        listed, closing, after = text[start.end() :].partition("</tools>")
        if closing and (tools := spelled_tools(listed)):
            return text[: start.start()] + after.lstrip(), tools
    return text, []


def spelled_tools(text: str) -> list[Json]:
    """The tools of a text that is a list of them, or one after another. Anything else has none."""
    if not isinstance(found := maybe_parsed(text), list):
        found = [maybe_parsed(one) for one in re.split(r"(?<=\})\s*\n(?=\{)", text.strip())]
    return tools_of(found) if all(isinstance(one, dict) and one.keys() & {"name", "function"} for one in found) else []


def calls_of(value: Any, where: str) -> list[Json]:
    """One call or several, each perhaps a bare name with its arguments."""
    calls = []
    for call, _ in objects(_listed(value, where), where):
        if "function" not in call:
            outer = {key: call[key] for key in ("id", "type") if key in call}
            call = outer | {"function": {key: one for key, one in call.items() if key not in outer}}
        if isinstance(function := call["function"], dict) and "arguments" not in function:
            call = call | {"function": {"arguments" if key == "parameters" else key: function[key] for key in function}}
        calls.append(call)
    return calls


def tagged_calls(text: str, where: str) -> tuple[str, list[Json]]:
    """Hermes's message without its `<tool_call>`s, and those calls."""
    words, calls, at = [], [], 0
    while start := _CALL.search(text, at):
        words.append(text[at : start.start()])
        call, at = _tagged_call(text, start.end(), f"a <tool_call> of {where}")
        calls += calls_of(call, where)
    return "\n".join(filter(None, map(str.strip, [*words, text[at:]]))) if calls else text, calls


def _tagged_call(text: str, start: int, name: str) -> tuple[Any, int]:
    if (end := text.find("</tool_call>", start)) < 0:
        raise PromptError(f"{name} is not closed")
    try:
        return parsed(text[start:end].rstrip().removesuffix("\\n"), name), end + len("</tool_call>")
    except PromptError:
        with suppress(ValueError, RecursionError):  # that tag may have been inside a string
            call, end = json.JSONDecoder().raw_decode(text, start)
            if closing := _CALL_END.match(text, end):
                return plain(call, name), closing.end()
        raise


def is_tagged_result(content: Any) -> bool:
    text = content.strip() if isinstance(content, str) else ""
    return text.startswith("<tool_response>") and text.endswith("</tool_response>")


def results_of(message: Json, awaited: int) -> list[Json]:
    """A message may hold several results: in Hermes's tags, or as a list with one for each of `awaited` calls."""
    content: Any = message.get("content")
    if is_tagged_result(content):
        inside = content.strip().removeprefix("<tool_response>").removesuffix("</tool_response>")
        return [message | _tagged_result(one.strip()) for one in _BETWEEN_RESULTS.split(inside)]
    if awaited > 1 and isinstance(content, str) and not (message.get("tool_call_id") or message.get("name")):
        parts = maybe_parsed(content)
        parts = parts if isinstance(parts, list) else [one.strip() for one in _BETWEEN_RESULTS.split(content)]
        if len(parts) == awaited:
            return [message | {"content": as_text(one)} for one in parts]
    return [message]


def _tagged_result(text: str) -> Json:
    found = maybe_parsed(text)
    if isinstance(found, dict) and {"name", "content"} <= found.keys() <= {"name", "content", "tool_call_id"}:
        return found | {"content": as_text(found["content"])}
    return {"content": text}


def paired(calls: list[Json], results: list[Json]) -> tuple[list[Json], list[Json]]:
    """With ids that join each result to its call: those given, or else by the tool's name, or else in order."""
    calls = [call if call.get("id") else call | {"id": f"call_{at}"} for at, call in enumerate(calls)]
    if not all(isinstance(call["id"], str) and isinstance(call["function"], dict) for call in calls):
        return calls, results  # for the reader of messages to refuse
    ids, given = {call["id"] for call in calls}, {as_text(result.get("tool_call_id")) for result in results}
    waiting = dict.fromkeys(call["id"] for call in calls if call["id"] not in given)
    by_name: dict[str, list[str]] = {}
    for call in reversed(calls):
        if call["id"] in waiting:
            by_name.setdefault(as_text(call["function"].get("name")), []).append(call["id"])
    answers = []
    for result in results:
        known = as_text(result.get("tool_call_id")) in ids
        named = None if known else by_name.get(as_text(result.get("name")))
        answers.append(result | {"tool_call_id": named.pop()} if named else result)
        waiting.pop(as_text(answers[-1].get("tool_call_id")), None)
    rest = iter(waiting)
    return calls, [
        one if as_text(one.get("tool_call_id")) in ids else one | {"tool_call_id": next(rest, calls[-1]["id"])}
        for one in answers
    ]


def _listed(value: Any, name: str) -> Any:
    """The list, or each of its members, may be text; a list of one may have lost its brackets."""
    value = parsed(value, name)
    return [maybe_parsed(one) for one in value] if isinstance(value, list) else [value] if value else []
