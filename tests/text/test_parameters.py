"""The prompt that is generated from shows each parameter's real type, however the schema spells it."""

import time
from typing import Literal

import pytest
from chat_formats import chat_format
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from sfumato.errors import PromptError
from sfumato.text.formats.gemma4 import Gemma4

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
HI = [{"role": "user", "content": "Hi"}]
A = {"type": "object", "properties": {"a": INTEGER}, "required": ["a"]}
SHOWN_A = "properties:{a:{type:§INTEGER§}},required:[§a§],type:§OBJECT§"


@pytest.fixture(scope="module")
def shown(small):
    found = Gemma4(small)

    def shown(parameters, context=1 << 30):
        ids = found.prompt_ids(HI, tools=[{"function": {"name": "f", "parameters": parameters}}], context=context)
        return small.decode(ids).replace('<|"|>', "§").partition("parameters:")[2].partition("}<tool|>")[0]

    return shown


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"$ref": "#/$defs/A"}, SHOWN_A),
        ({"$ref": "#/definitions/a~1b%20c", "description": "d"}, "description:§d§,type:§STRING§"),
        ({"$ref": "#/$defs/A/properties/a"}, "type:§INTEGER§"),
        ({"$ref": "#/$defs/Own", "$defs": {"Own": INTEGER}}, "type:§INTEGER§"),
        ({"$ref": "#here", "$defs": {"Own": {"$anchor": "here", **INTEGER}}}, "type:§INTEGER§"),
        ({"$ref": "https://example.org/a.json"}, "type:§ANY§"),
        ({"$ref": "#/properties/x"}, "type:§ANY§"),
        (True, "type:§ANY§"),
        ({"anyOf": [INTEGER, NULL], "description": "d"}, "description:§d§,nullable:true,type:§INTEGER§"),
        ({"type": ["string", "null"], "enum": ["a", None]}, "enum:[§a§],nullable:true,type:§STRING§"),
        ({"type": ["string", "integer"]}, "type:[§STRING§,§INTEGER§]"),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "enum:[§a§,§b§],type:§STRING§"),
        (
            {"if": {}, "then": {"properties": {"a": INTEGER}}, "else": {"properties": {"a": STRING}}},
            "properties:{a:{type:[§INTEGER§,§STRING§]}},type:§OBJECT§",
        ),
        ({"const": 7}, "enum:[7],type:§INTEGER§"),
        ({"type": "integer", "enum": [1, 2]}, "enum:[1,2],type:§INTEGER§"),
        (
            {"oneOf": [{"$ref": "#/$defs/A"}, STRING]},
            f"anyOf:[{{{SHOWN_A}}},{{type:§STRING§}}],type:[§OBJECT§,§STRING§]",
        ),
        (
            {"allOf": [{"$ref": "#/$defs/A"}, {"properties": {"b": STRING}, "required": ["b"]}]},
            "properties:{a:{type:§INTEGER§},b:{type:§STRING§}},required:[§b§,§a§],type:§OBJECT§",
        ),
        (A | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, SHOWN_A),
        ({"type": "array", "items": {"$ref": "#/$defs/A"}}, f"items:{{{SHOWN_A}}},type:§ARRAY§"),
        ({"prefixItems": [STRING, INTEGER]}, "prefixItems:[{type:§STRING§},{type:§INTEGER§}],type:§ARRAY§"),
        ({"type": "array", "items": [STRING, INTEGER]}, "prefixItems:[{type:§STRING§},{type:§INTEGER§}],type:§ARRAY§"),
        (
            {"type": "object", "title": "T", "additionalProperties": {"$ref": "#/$defs/A"}},
            f"additionalProperties:{{{SHOWN_A}}},properties:{{}},type:§OBJECT§",
        ),
        (
            {"patternProperties": {"^a": INTEGER}},
            "patternProperties:{§^a§:{type:§INTEGER§}},properties:{},type:§OBJECT§",
        ),
    ],
)
def test_every_spelling(shown, schema, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"A": A}, "definitions": {"a/b c": STRING}}
    assert shown(parameters) == f"{{properties:{{x:{{{expected}}}}},type:§OBJECT§}}"


class Reader(BaseModel):
    card: int
    kind: Literal["child", "adult"]
    sponsor: "Reader | None" = None


class Loan(BaseModel):
    readers: list[Reader]
    days: int | None = None


def test_a_pydantic_class_with_a_recursive_field(shown):
    text = shown(Loan.model_json_schema())
    assert "$" not in text and "type:§§" not in text and "days:{nullable:true,type:§INTEGER§}" in text
    assert text.count("kind:{enum:[§child§,§adult§],type:§STRING§}") == 2
    assert "sponsor:{nullable:true,properties:{},type:§OBJECT§}" in text
    assert shown(Reader.model_json_schema()).startswith("{properties:{card:{type:§INTEGER§}")
    assert "$ref" in shown(Loan.model_json_schema(), context=None)  # as the released template has it


@pytest.mark.parametrize("name", ["qwen3", "llama3.1"])
def test_formats_that_declare_in_json_show_the_definitions(name):
    found, tool = chat_format(name), {"function": {"name": "f", "parameters": Loan.model_json_schema()}}
    text = found.tokenizer.decode(found.prompt_ids(HI, tools=[tool], context=1 << 30))
    assert all(word in text for word in ('"$defs"', '"card"', '"adult"'))


LABELS = {"description": st.sampled_from(["", "d"]), "title": st.just("T"), "default": st.none() | st.just([1])}
NAMES = st.sampled_from(["a", "B", "type", "items", "$ref", "anyOf", "const"])


def record(kinds, always=(), **sometimes):
    return st.fixed_dictionaries({"type": st.sampled_from(kinds), **dict(always)}, optional=LABELS | sometimes)


def objects(inner, **more):
    fields = {"properties": st.dictionaries(NAMES, inner, max_size=3)}
    return record(["object"], fields, required=st.lists(NAMES, max_size=2), additionalProperties=st.booleans(), **more)


PLAIN = st.recursive(
    record(["string", "STRING"], enum=st.just(["a", "b"]), nullable=st.booleans())
    | record(["integer", "number", "boolean"], minimum=st.just(0))
    | st.just({"type": "object"}),
    lambda inner: objects(inner, nullable=st.booleans()) | record(["array"], items=inner, minItems=st.just(1)),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(objects(PLAIN))
def test_a_plain_schema_is_shown_as_the_template_shows_it(shown, schema):
    assert shown(schema) == shown(schema, context=None)


KEYWORDS = ["type", "$ref", "$defs", "allOf", "anyOf", "oneOf", "const", "enum", "items", "prefixItems", "properties"]
KEYWORDS += ["required", "then", "nullable", "additionalProperties", "patternProperties"]
ANYTHING = st.recursive(
    st.sampled_from([None, True, 1, "object", "array", "null", "#", "#/$defs/type", "#/anyOf/0"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(ANYTHING)
def test_a_malformed_schema_is_shown_or_refused_by_name(shown, schema):
    try:
        assert shown({"properties": {"x": schema}}).startswith("{properties:{x:{")
    except PromptError as error:
        assert str(error).startswith("tools[0].function.parameters")


def chain(count, link):
    """Definitions of which each refers to the next."""
    definitions = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(count)}
    return {"properties": {"x": {"$ref": "#/$defs/0"}, "y": INTEGER}, "$defs": definitions | {str(count): A}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(40, lambda link: {"properties": dict.fromkeys("abcdefgh", link)}),
        chain(3_000, lambda link: link),
        chain(3_000, lambda link: {"items": link}),
        chain(30, lambda link: {"anyOf": [link | {"description": "a"}, link | {"description": "b"}]}),
        chain(30, lambda link: {"allOf": [link, {"anyOf": [A, A | {"title": "T"}]}]}),
        {"properties": {"y": INTEGER} | {f"k{at}": {"$ref": "#"} for at in range(2_000)}},
    ],
    ids=range(6),
)
def test_references_cannot_blow_a_declaration_up(shown, schema):
    began, text = time.process_time(), shown(schema)
    assert "y:{type:§INTEGER§}" in text and len(text) < 3 * len(str(schema)) + 70_000
    assert time.process_time() - began < 10
