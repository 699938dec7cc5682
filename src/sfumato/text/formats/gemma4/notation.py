"""Writes values and tool declarations in the model's notation: like JSON, with a marker for the quotation mark.

The released template knows only schemas with one `type` each, and shows the rest with an empty type or braces left
open. A declaration that is `whole` shows those as well. For plain schemas the two are the same.
"""

from collections.abc import Iterable
from typing import Any

from sfumato.text.fields import child, expect, optional
from sfumato.text.formats.gemma4.markers import Marker
from sfumato.text.messages import function_name
from sfumato.text.parameters import KINDS, Parameters, listed, mapping

_SCHEMA_KEYWORDS = frozenset({"description", "nullable", "properties", "required", "type"})
_BEYOND_TEMPLATE = ("additionalProperties", "anyOf", "patternProperties", "prefixItems", "propertyNames")


def literal(value: object, quote_keys: bool = False) -> str:
    match value:
        case str():
            return _quote(value)
        case dict():
            return _braces(
                (_quote(key) if quote_keys else key, literal(item, quote_keys)) for key, item in _by_name(value)
            )
        case list():
            return "[" + ",".join(literal(item, quote_keys) for item in value) + "]"
        case bool():
            return str(value).lower()
        case None:
            return "null"
    return str(value)


def declaration(tool: dict[str, Any], where: str, whole: bool) -> str:
    """One OpenAI-style tool: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    where += ".function"
    function = expect(tool.get("function"), dict, where)
    name = function_name(function, where)
    optional(function.get("description"), str, f"{where}.description")
    sections = ["description:" + _quote(function.get("description", ""))]
    if parameters := optional(function.get("parameters"), dict, f"{where}.parameters"):
        if whole:
            parameters = {"type": "object"} | Parameters(parameters).written_out()
        sections.append("parameters:" + _parameters(parameters, f"{where}.parameters", whole))
    if "response" in function:
        response = optional(function["response"], dict, f"{where}.response")
        fields = [("description", _quote(response["description"]))] if response.get("description") else []
        sections.append("response:" + _closed_by_type(fields, "OBJECT" if _type(response) == "OBJECT" else ""))
    return f"{Marker.TOOL.sign}declaration:{name}{{{','.join(sections)}}}{Marker.TOOL_END.sign}"


def _parameters(schema: dict[str, Any], where: str, whole: bool) -> str:
    fields = list(_beyond_template(schema, where).items()) if whole else []
    if properties := optional(schema.get("properties"), dict, f"{where}.properties"):
        fields.append(("properties", _properties(properties, f"{where}.properties", whole)))
    if schema.get("required"):
        fields.append(("required", _required(schema, where)))
    return _closed_by_type(fields, _type(schema) if schema.get("type") else "")


def _closed_by_type(fields: list[tuple[str, str]], kind: str) -> str:
    if kind:
        return _braces([*fields, ("type", _quote(kind))])
    return "{" + "".join(f"{key}:{text}," for key, text in fields)


def _properties(schemas: dict[str, Any], where: str, whole: bool) -> str:
    # `true` and `false` are schemas too, and read as empty ones.
    return _braces(
        (name, _property(schema if isinstance(schema, dict) else {}, child(where, name), whole))
        for name, schema in _by_name(schemas)
    )


def _property(schema: dict[str, Any], where: str, whole: bool) -> str:
    kind, fields = _type(schema), {}
    if schema.get("description"):
        fields["description"] = _quote(schema["description"])
    if (whole or kind == "STRING") and schema.get("enum"):
        fields["enum"] = literal(schema["enum"], quote_keys=True)
    if kind == "ARRAY" and isinstance(items := schema.get("items"), dict) and items:
        shown = _beyond_template(items, f"{where}.items") if whole else {}
        fields["items"] = _braces(
            (key, shown.get(key) or _item_field(items, key, f"{where}.items", whole))
            for key, value in _by_name(items)
            if value is not None
        )
    if schema.get("nullable"):
        fields["nullable"] = "true"
    if kind == "OBJECT":
        if isinstance(schema.get("properties"), dict):
            fields["properties"] = _properties(schema["properties"], f"{where}.properties", whole)
        else:
            inline = {key: value for key, value in schema.items() if key not in _SCHEMA_KEYWORDS}
            if whole:  # the template takes any other keyword, such as `title`, for a property
                inline = {key: one for key, one in inline.items() if key not in _BEYOND_TEMPLATE and _is_typed(one)}
            fields["properties"] = _properties(inline, where, whole)
        if schema.get("required"):
            fields["required"] = _required(schema, where)
    if not whole:
        return _braces([*fields.items(), ("type", _quote(kind))])
    kinds = [one.upper() for one in map(str, listed(schema, "type"))]
    return _braces([*_by_name(fields | _beyond_template(schema, where)), ("type", literal(kinds or kind or "ANY"))])


def _beyond_template(schema: dict[str, Any], where: str) -> dict[str, str]:
    """Choices, tuples and maps, under JSON Schema's names for them."""
    fields = {}
    for key in ("anyOf", "prefixItems"):
        if members := listed(schema, key):
            fields[key] = "[" + ",".join(_property(one, f"{where}.{key}", True) for one in members) + "]"
    if values := mapping(schema, "additionalProperties"):
        fields["additionalProperties"] = _property(values, f"{where}.additionalProperties", True)
    if patterns := mapping(schema, "patternProperties"):
        fields["patternProperties"] = _braces(
            (_quote(pattern), _property(one, f"{where}.patternProperties", True)) for pattern, one in patterns.items()
        )
    if "enum" in (names := mapping(schema, "propertyNames")):
        fields["propertyNames"] = _property(names, f"{where}.propertyNames", True)
    return fields


def _is_typed(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str) and value["type"].lower() in KINDS


def _item_field(items: dict[str, Any], key: str, where: str, whole: bool) -> str:
    match key, items[key]:
        case "properties", value:
            return _properties(value if isinstance(value, dict) else {}, f"{where}.properties", whole)
        case "required", _:
            return _required(items, where)
        case "type", list(kinds):
            return literal([str(kind).upper() for kind in kinds])
        case "type", kind:
            return _quote(expect(kind, str, f"{where}.type").upper())
    return literal(items[key], quote_keys=True)


def _required(schema: dict[str, Any], where: str) -> str:
    names = expect(schema["required"], list, f"{where}.required")
    return literal([expect(name, str, f"{where}.required[{index}]") for index, name in enumerate(names)])


def _type(schema: dict[str, Any]) -> str:
    return str(schema.get("type", "")).upper()


def _quote(value: object) -> str:
    return f"{Marker.QUOTE.sign}{value}{Marker.QUOTE.sign}"


def _braces(fields: Iterable[tuple[str, str]]) -> str:
    return "{" + ",".join([f"{key}:{text}" for key, text in fields]) + "}"


def _by_name(fields: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(fields.items(), key=lambda field: field[0].lower())
