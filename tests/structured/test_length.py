"""How long an answer can be, by its grammar."""

import json
from math import inf

import pytest

from sfumato.structured.grammar import length
from sfumato.structured.grammar.schema import Document

FENCE = len("```json\n\n```")
BOOLEAN = {"type": "boolean"}


def of_value(schema):
    return length.of_schema(Document(schema, "schema")) - FENCE


@pytest.mark.parametrize(
    ("pattern", "longest"),
    [("yes|no", 3), (r"^\d{2,4}(-[a-z]{3})?$", 8), ("é{2}", 4), ("(a*){0}b", 1), ("a+", inf), ("(a|b{2,})c", inf),
     ("(?x) a", inf), ("a" * 2001, inf)],
)  # fmt: skip
def test_a_regex(pattern, longest):
    assert length.of_regex(pattern) == longest


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["négatif", 1, None]}, "négatif"),
        ({"type": "integer", "minimum": -100, "maximum": 5}, -100),
        ({"type": ["string", "null"], "maxLength": 9}, "x" * 9),
        ({"type": "string", "format": "date"}, "2024-02-29"),
        ({"type": "string", "pattern": "^[A-Z]{3}$"}, "EUR"),
        ({"type": "array", "items": BOOLEAN, "maxItems": 3}, [False] * 3),
        ({"type": "array", "prefixItems": [BOOLEAN, {"const": 7}], "items": False}, [False, 7]),
        ({"anyOf": [BOOLEAN, {"$ref": "#/$defs/a"}], "$defs": {"a": {"const": "unknown"}}}, "unknown"),
        ({"type": "object", "properties": {"a": BOOLEAN, "bc": BOOLEAN}}, {"a": False, "bc": False}),
    ],
)
def test_a_finite_schema_is_a_little_above_its_longest_value(schema, value):
    size = len(json.dumps(value, ensure_ascii=False).encode())
    assert size <= of_value(schema) <= size + 3


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": "integer", "minimum": 0},
        {"type": "string", "pattern": "^a|b$"},
        {"type": "array", "items": BOOLEAN},
        {"type": "object"},
        {"type": "object", "properties": {"a": BOOLEAN}, "additionalProperties": BOOLEAN},
        {"type": "object", "properties": {"a": BOOLEAN}, "required": ["b"]},
        {"type": "object", "properties": {"next": {"$ref": "#"}}},
    ],
)
def test_an_open_schema_has_no_bound(schema):
    assert of_value(schema) == inf


@pytest.mark.parametrize(("levels", "longest"), [(15, 5), (99, inf)])
def test_definitions_that_branch_and_join_are_each_read_once(levels, longest):
    chain = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"} for _ in range(9)]} for n in range(levels)}
    assert of_value({"$ref": "#/$defs/d0", "$defs": chain | {f"d{levels}": BOOLEAN}}) == longest
