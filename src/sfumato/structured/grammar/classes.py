"""A Python type as a schema: anything that pydantic's `TypeAdapter` takes."""

import re
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from sfumato.errors import OptionError
from sfumato.structured.grammar import formats
from sfumato.structured.grammar.schema import Schema, read_schema
from sfumato.structured.grammar.validation import Fault, Path

_PLAIN = {  # pydantic's kinds that accept whatever fits their JSON Schema
    *("model", "model-fields", "model-field", "typed-dict", "typed-dict-field", "definitions", "definition-ref"),
    *("dataclass", "dataclass-args", "dataclass-field", "default", "nullable", "union", "tagged-union", "any", "none"),
    *("bool", "int", "float", "str", "literal", "enum", "list", "tuple", "dict", "date", "uuid"),
}
_NOT_PLAIN = {"strict", "post_init", "custom_init", "now_op", "multiple_of", "strip_whitespace", "str_strip_whitespace"}
_NOT_SCHEMAS = {"metadata", "serialization", "default", "expected", "members", "computed_fields"}
_HELD_BY_THE_GRAMMAR = re.compile(r"missing|literal_error|enum|extra_forbidden|\w+_type")


class Class:
    """`shown` is the schema that pydantic publishes. `held` is closer to what it accepts."""

    def __init__(self, kind: Any) -> None:
        try:
            self._adapter = kind if isinstance(kind, pydantic.TypeAdapter) else pydantic.TypeAdapter(kind)
            shown, held = self._adapter.json_schema(), self._adapter.json_schema(schema_generator=_AsAccepted)
        except Exception as error:  # a class's own hooks may raise anything
            cause = str(error).strip().partition("\n")[0]
            raise OptionError(f"schema must be a JSON Schema, or a type that pydantic takes: {cause:.200}") from None
        self.shown, self.held = (read_schema(_without_defaults_of_nan(one)) for one in (shown, held))
        self.is_plain = _is_plain(self._adapter.core_schema)

    def read(self, text: str, value: Any) -> Any:
        """The instance, or a `Fault`. `value` is the text as JSON."""
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            errors = error.errors(include_url=False, include_input=False)
        # Each member of a union reports. One whose very shape differs is not the one that was meant.
        meant = min(errors, key=lambda one: bool(_HELD_BY_THE_GRAMMAR.fullmatch(one["type"])))
        return Fault(_within(value, meant["loc"]), " ".join(meant["msg"].split()), in_key="[key]" in meant["loc"])


def _within(value: Any, location: Path) -> Path:
    """pydantic's locations also name the members of unions."""
    path = []
    for step in location:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            value = value[step]
            path.append(step)
    return tuple(path)


def _without_defaults_of_nan(node: Any) -> Any:
    """`limit: float = inf` is an ordinary field, but its default is not JSON."""
    if isinstance(node, list):
        return list(map(_without_defaults_of_nan, node))
    if not isinstance(node, dict):
        return node
    kept = ((key, one) for key, one in node.items() if not (isinstance(one, float) and one - one != 0))
    return {key: _without_defaults_of_nan(one) for key, one in kept}


def _is_plain(core: Any) -> bool:
    """Whether none of the class's own code, and no rule that JSON Schema lacks, decides what it accepts."""
    if isinstance(core, list | tuple):
        return all(map(_is_plain, core))
    if not isinstance(core, dict):
        return True
    if not isinstance(kind := core.get("type"), str):  # fields by name, or a config
        return not any(core.get(key) is True for key in _NOT_PLAIN) and all(map(_is_plain, core.values()))
    odd = any(map(core.get, _NOT_PLAIN)) or callable(core.get("discriminator"))
    odd = odd or (kind == "date" and not core.keys().isdisjoint(("ge", "gt", "le", "lt")))
    keys = core.get("keys_schema", {})
    odd = odd or keys.get("sub_type", keys.get("type", "str")) not in ("str", "any", "literal")
    return kind in _PLAIN and not odd and all(_is_plain(one) for key, one in core.items() if key not in _NOT_SCHEMAS)


class _AsAccepted(GenerateJsonSchema):
    """Where pydantic publishes more than it accepts, or less. What the grammar holds need not be written twice."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default", "skipped-discriminator"}  # noqa: RUF012

    def decimal_schema(self, schema: Any) -> Schema:
        number, places = super().decimal_schema(schema)["anyOf"][0], schema.get("decimal_places")
        sign = "" if schema.get("ge", schema.get("gt", -1)) >= 0 else "-?"
        whole = "+" if None in (places, schema.get("max_digits")) else f"{{1,{max(1, schema['max_digits'] - places)}}}"
        fraction = r"(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?" if places is None else rf"(\.[0-9]{{0,{places}}}0{{0,6}})?"
        if places is not None:
            number.setdefault("multipleOf", 10**-places)
        return {"anyOf": [number, {"type": "string", "pattern": f"^{sign}[0-9]{whole}{fraction}$"}]}

    def url_schema(self, schema: Any) -> Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
        start = rf"({schemes})://[^\s/?#]" if schemes and "file" not in schemes else "[A-Za-z][A-Za-z0-9+.-]*:"
        return {"type": "string", "pattern": rf"(?i)^{start}\S*$"}

    def datetime_schema(self, schema: Any) -> Schema:
        time = f"[Tt ]{_time(schema)}"
        return {"type": "string", "pattern": f"^{formats.DATE}({time}){'' if 'tz_constraint' in schema else '?'}$"}

    def time_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": f"^{_time(schema)}$"}

    def timedelta_schema(self, schema: Any) -> Schema:
        days, hours = (rf"([0-9]{{1,6}}(\.[0-9]{{1,6}})?[{units}])" for units in ("YMWD", "HMS"))
        duration = f"-?P({days}{{1,4}}|{days}{{0,4}}T{hours}{{1,3}})"
        return {"type": "string", "pattern": f"^({duration}|{formats.CLOCK}{formats.SECONDS})$"}

    def dict_schema(self, schema: Any) -> Schema:
        published = super().dict_schema(schema)
        if "patternProperties" in published:
            return published | {"additionalProperties": False}
        if schema.get("keys_schema", {}).get("type") == "int":
            return published | {"propertyNames": {"pattern": "^-?(0|[1-9][0-9]{0,39})$"}}
        return published

    def str_schema(self, schema: Any) -> Schema:
        published = super().str_schema(schema)
        if r"\w" in (pattern := published.get("pattern", "")):  # its letters are those of any script
            return published | {"pattern": f"(?u){pattern}"}
        return published


def _time(schema: Any) -> str:
    zone = {None: f"{formats.ZONE}?", "naive": ""}.get(schema.get("tz_constraint"), formats.ZONE)
    return f"{formats.CLOCK}({formats.SECONDS})?{zone}"
