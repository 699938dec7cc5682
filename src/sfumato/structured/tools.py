"""From `tools` and `tool_choice` to what the rules enforce."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from sfumato.errors import OptionError, SfumatoError
from sfumato.params import Messages
from sfumato.text import ChatFormat
from sfumato.text.fields import child
from sfumato.text.messages import read_tools

if TYPE_CHECKING:
    from sfumato.structured.grammar import Call

Calling = Literal["auto", "none", "required"]
MAX_TOOL_BYTES = 2 << 20  # of all the tools whose calls are held to a grammar


def read_calling(
    chat_format: ChatFormat, tools: Messages | None, choice: Any, has_constraint: bool
) -> tuple[Calling, "Call | None", list[str]]:
    """Whether a call may or must come, its grammar if it has one, and notes."""
    functions = {tool["function"]["name"]: tool["function"] for tool in read_tools(tools)}
    chat_format.check_support(tools=bool(functions))
    calling, names = _chosen(choice, list(functions))
    # A call that cannot be read is returned as text, which an answer with a constraint has no place for.
    enforced = calling == "required" or has_constraint or len(names) < len(functions)
    enforced = enforced or any(function.get("strict") for function in functions.values())
    if calling == "none" or not names or not enforced:
        return calling, None, []
    return calling, *_enforced(chat_format, {name: functions[name] for name in names}, calling == "required")


def _enforced(chat_format: ChatFormat, functions: dict[str, Any], required: bool) -> tuple["Call", list[str]]:
    from sfumato.structured.grammar import Allowance, call_to, read_schema

    if (size := sum(len(json.dumps(function)) for function in functions.values())) > MAX_TOOL_BYTES:
        raise OptionError(f"tools have {size:,} bytes; the limit for strict or required calls is {MAX_TOOL_BYTES:,}")
    schemas: dict[str, Any] = {name: {} for name in functions}
    notes: list[str] = []
    allowance = Allowance()

    def read(name: str) -> None:
        parameters = functions[name].get("parameters") or {"additionalProperties": False}
        schemas[name] = read_schema(parameters, child("tools", name))

    def check(step: Callable[[str], object], names: list[str]) -> None:
        for name in names:
            try:
                step(name)
            except SfumatoError as error:
                if functions[name].get("strict"):
                    raise
                schemas[name] = {}
                notes.append(f"the arguments of {name:.40} are not held to its schema: {error}")

    check(read, [name for name, function in functions.items() if required or function.get("strict")])
    try:
        return call_to(chat_format, schemas, allowance), notes
    except SfumatoError as error:
        together = error

    def alone(name: str) -> None:
        if len(schemas) == 1:
            raise together
        call_to(chat_format, {name: schemas[name]}, allowance)

    # Look for those at fault, as long as the allowance lasts.
    if loose := [name for name, schema in schemas.items() if schema and not functions[name].get("strict")]:
        check(alone, loose)
        try:
            return call_to(chat_format, schemas), notes
        except SfumatoError as error:
            together = error
    for name in filter(schemas.get, schemas):
        if allowance.seconds > 0:
            alone(name)
    raise together


def _chosen(choice: Any, declared: list[str]) -> tuple[Calling, list[str]]:
    if choice is None or choice in ("auto", "none"):
        return choice or "auto", declared
    if not declared:
        raise OptionError("tool_choice asks for a call, but there are no tools")
    if choice == "required":
        return "required", declared
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return "required", [_named(choice, declared)]
    allowed = choice.get("allowed_tools", choice)  # chat nests it, and Responses does not
    mode, tools = (allowed.get("mode", "auto"), allowed.get("tools")) if isinstance(allowed, Mapping) else (None, None)
    if mode not in ("auto", "required") or not isinstance(tools, list | tuple) or (mode == "required" and not tools):
        raise OptionError("tool_choice: allowed_tools needs a mode, 'auto' or 'required', and a list of tools")
    return mode if tools else "none", list(dict.fromkeys(_named(tool, declared) for tool in tools))


def _named(choice: Any, declared: list[str]) -> str:
    function = choice.get("function", choice.get("custom", choice)) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if name not in declared:
        raise OptionError(f"tool_choice must be 'auto', 'none', 'required' or a tool's name, not {name!r:.60}")
    return str(name)
