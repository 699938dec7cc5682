"""OpenAI's custom tools take free text. The model knows only functions, so each becomes one that takes one string."""

import json
from typing import Any

from sfumato.outputs import ToolCall
from sfumato.text.fields import expect, optional

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


def as_function(tool: dict[str, Any], where: str) -> dict[str, Any]:
    """The model reads a grammar, but is not held to it."""
    description = optional(tool.get("description"), str, f"{where}.description")
    form, path = optional(tool.get("format"), dict, f"{where}.format"), f"{where}.format"
    if form.get("type") == "grammar":
        if "grammar" in form:  # chat nests what the Responses API does not
            form, path = expect(form["grammar"], dict, f"{path}.grammar"), f"{path}.grammar"
        definition = expect(form.get("definition"), str, f"{path}.definition")
        description += f"\nThe input must follow this grammar:\n{definition}"
    name = expect(tool.get("name"), str, f"{where}.name")
    return {"name": name, "description": description, "parameters": _ONE_STRING}


def input_of(call: ToolCall) -> str:
    match list(call.arguments.values()):
        case [str(text)]:  # the model may have named its one argument otherwise
            return text
    given = call.arguments.get("input")
    return given if isinstance(given, str) else json.dumps(call.arguments, ensure_ascii=False)
