"""Enforcement changes nothing that was valid, and passes nothing that was not. jsonschema is the judge."""

import json
import re
from decimal import Decimal
from fractions import Fraction
from functools import cache
from random import Random

import jsonschema
import pytest
from chat_formats import chat_format
from denoiser import scripted_llm
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import VOCAB, tiny_tokenizer

from sfumato import SamplingParams, text
from sfumato.structured.request import Structure
from sfumato.structured.verdict import judge

GEMMA, QWEN, LLAMA = (
    text.chat_format_for(text.Tokenizer(tiny_tokenizer()), None),
    *map(chat_format, ("qwen3", "llama3.1")),
)
STRUCTURES = {
    one: Structure(one, max(VOCAB, one.tokenizer.vocab_size), one.stop_ids | {one.turn_end})
    for one in (GEMMA, QWEN, LLAMA)
}
KEYS = st.sampled_from(["name", "card", "Zoë", "a b", "a", "ab", "名", "type", "x/y", "🙂"])
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(10**30), 10**30),
    st.floats(-1e30, 1e30).filter(lambda number: not 0 < abs(number) < 1e-99),
    st.text(max_size=6),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4), max_leaves=8
)
EXAMPLES = settings(derandomize=True, deadline=None, max_examples=80)


def schema_for(value, rng):
    """One of the many that `value` fits, with its keys in another order."""
    roll = rng.random()
    if roll < 0.2:
        return rng.choice([{}, {"const": value}, {"enum": ["other", value, [0]]}])
    if roll < 0.3:
        return {"anyOf": [{"type": "object", "properties": {"a": {"type": "null"}}}, schema_for(value, rng)]}
    if isinstance(value, dict):
        keys = rng.sample(sorted(value), len(value))
        listed = {key: schema_for(value[key], rng) for key in keys} | {"unused": {"type": "string"}}
        if keys and roll < 0.45:
            return {"properties": dict(list(listed.items())[1:]), "additionalProperties": listed[keys[0]]}
        return {"type": "object", "properties": listed, "required": [key for key in keys if rng.random() < 0.6]}
    if isinstance(value, list):
        items = [schema_for(item, rng) for item in value]
        if items and roll < 0.6:
            return {"prefixItems": items, "items": False, "minItems": rng.randint(0, len(items))}
        return {"type": "array", "items": {"anyOf": [*items, False]}, "maxItems": len(value)}
    if isinstance(value, str):
        exactly = "".join(f"\\u{ord(one):04x}" if one < "\uffff" else one for one in value)
        lengths = {"minLength": len(value), "maxLength": len(value)}
        return {"type": "string"} | rng.choice([{}, lengths, {"pattern": f"^{exactly}$"}, {"pattern": "x|"} | lengths])
    if value is None or isinstance(value, bool):
        return {"type": ["boolean", "null"]}
    bounds = [{}, {"minimum": value}, {"maximum": value}, {"exclusiveMinimum": -2 * abs(value) - 1, "maximum": 1e31}]
    return {"type": "integer" if isinstance(value, int) else "number"} | rng.choice(bounds)


def as_json(value, rng):
    layout = rng.choice([{}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t", "separators": (" ,", " : ")}])
    source = json.dumps(value, ensure_ascii=rng.random() < 0.5, **layout)
    return source.replace("/", "\\/") if rng.random() < 0.3 else source


def in_gemmas_notation(value, rng):
    quote, gap = GEMMA.syntax.quote, GEMMA.tokenizer.encode(rng.choice(["", " ", "\n"]))
    if isinstance(value, str):
        return [quote, *GEMMA.tokenizer.encode(value), quote]
    if not isinstance(value, dict | list):
        return GEMMA.tokenizer.encode(json.dumps(value))
    opening, comma, colon, closing = map(GEMMA.tokenizer.encode, "{,:}" if isinstance(value, dict) else "[,:]")
    ids = opening
    for at, item in enumerate(value):
        ids += comma * bool(at) + gap
        if isinstance(value, dict):
            ids += (in_gemmas_notation(item, rng) if rng.random() < 0.2 else GEMMA.tokenizer.encode(item)) + colon + gap
        ids += in_gemmas_notation(value[item] if isinstance(value, dict) else item, rng)
    return ids + closing


@cache
def prompt_with_tools(found):
    tools = [{"type": "function", "function": {"name": "f"}}]
    return found.prompt_ids([{"role": "user", "content": "Hi"}], False, tools)


def passes(found, ids, answer=None, **options):
    rules = STRUCTURES[found].plan(SamplingParams(**options)).rules(prompt_with_tools(found), {}, True)
    return rules.take([*ids, found.turn_end]) > len(ids) and not judge(rules, ids, answer).fault


def answers(schema, source):
    return passes(QWEN, QWEN.tokenizer.encode(source), source, schema=schema)


@EXAMPLES
@given(VALUES, st.integers())
def test_a_valid_answer_is_untouched(value, seed):
    jsonschema.validate(value, schema := schema_for(value, rng := Random(seed)))
    assert answers(schema, as_json(value, rng))


@EXAMPLES
@given(st.dictionaries(KEYS, VALUES, max_size=3), st.integers(), st.sampled_from([GEMMA, GEMMA, QWEN, LLAMA]))
def test_a_valid_call_is_untouched(arguments, seed, found):
    rng, syntax = Random(seed), found.syntax
    tools = [
        {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}
        for name, parameters in (("f", schema_for(arguments, rng) | {"type": "object"}), ("g", {}))
    ]
    if found is GEMMA:
        ids = [*found.tokenizer.encode("call:f"), *in_gemmas_notation(arguments, rng)]
    else:
        ids = found.tokenizer.encode(
            as_json(dict(rng.sample([("name", "f"), (syntax.arguments_key, arguments)], 2)), rng)
        )
    ids = ids if found is LLAMA else [syntax.call_start, *ids, syntax.call_end]
    assert passes(found, ids, tools=tools, tool_choice=rng.choice(["auto", "required"]))
    parser = found.parser(prompt_with_tools(found), tools=tools)
    parser.feed(ids), parser.finish()
    assert [(call.name, call.arguments) for call in parser.tool_calls] == [("f", arguments)]


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_a_nested_object_keeps_all_its_fields(mode):
    reader = {"properties": {"name": {"type": "string"}, "card": {"type": "integer"}}, "required": ["name"]}
    tools = [{"type": "function", "function": {"name": "lend", "parameters": {"properties": {"reader": reader}}}}]
    llm = scripted_llm('<|tool_call>call:lend{reader:{name:<|"|>Ada<|"|>,card:52}}<tool_call|>')
    reply = llm.generate("Hi", tools=tools, tool_choice="required", mode=mode)
    assert (reply.tool_calls[0].arguments, reply.repairs) == ({"reader": {"name": "Ada", "card": 52}}, 0)


NUMBERS = ["0", "1", "-1", "0.1", "0.10", "0.099", "1e-1", "9.9e-2", "1e2", "1.0", "99", "100", "100.5", "2.5", "-2.5"]
NUMBERS += ["-0.001", "-1e-3", "7e-12", "250", "19.99", "19.999", "9007199254740992", "9007199254740993", "-21", "21"]


@pytest.mark.parametrize("kind", ["number", "integer"])
@pytest.mark.parametrize(
    "keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const"]
)
def test_numbers_are_compared_exactly(kind, keyword):
    limits = [0.01, 0.1, 1, 7, 2.5] if keyword == "multipleOf" else [0, 0.1, -0.001, 100, -21, 2.5, 9007199254740993]
    for limit in limits:
        schema = {"anyOf": [{"type": kind, keyword: limit}, {"type": "null"}]}
        oracle = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Fraction))
        for source in NUMBERS:
            value = Fraction(Decimal(source))
            unusual = keyword == "multipleOf" and "e" in source  # a multiple is written without an exponent
            valid = oracle.is_valid(int(value) if value % 1 == 0 else value)
            assert answers(schema, source) == valid or (valid and unusual), (limit, source)


SAMPLES = [None, 1, 2, "", "a", "ab", "aba", "B1", "é", [], [1], [1, 1], [1, 1.0], [1, True], [1, "a"], ["a", 1, 2], {}]
SAMPLES += [{"a": 1}, {"b": 1}, {"a": "x"}, {"b": 1, "a": 1}, {"a": 1, "ab": "x"}, {"c": 1, "a": 1, "b": 1}, [{}, {}]]
OPEN = {"additionalProperties": True}


@pytest.mark.parametrize(
    "schema",
    [
        {"uniqueItems": True}, {"not": {"type": "array"}}, {"contains": {"const": 1}, "maxContains": 1},
        {"oneOf": [{"type": "number"}, {"maximum": 1}]}, {"oneOf": [{"const": 1}, {"type": "string"}]},
        {"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"maxProperties": 0}},
        {"dependentRequired": {"a": ["b"]}}, {"dependentSchemas": {"b": {"minProperties": 3}}},
        {"minProperties": 2}, {"maxProperties": 1}, {"required": ["a"], "maxProperties": 2},
        {"propertyNames": {"enum": ["a", "b", "c"]}, "minProperties": 2, "maxProperties": 2},
        {"properties": {"a": False}} | OPEN, {"properties": {"a": {"type": "integer"}}} | OPEN,
        {"propertyNames": {"maxLength": 1}}, {"propertyNames": {"enum": ["b", "a"]}},
        {"propertyNames": {"pattern": "^a"}},
        {"patternProperties": {"^a": {"type": "integer"}}, "additionalProperties": False},
        {"patternProperties": {"a": {"type": "integer"}, "b": {"const": 2}}},
        {"allOf": [{"properties": {"a": {"type": "integer"}}}, {"required": ["b"]}]},
        {"prefixItems": [{"type": "string"}, False]}, {"items": {"type": "integer"}, "minItems": 2},
        {"prefixItems": [{}], "items": {"type": "integer"}, "minItems": 2}, {"enum": [1, "a", "ab"], "minLength": 2},
        *({"pattern": one} for one in ["b", "^a$|^$", "(^a|b$)", "(?i)^b", "^(?!a)", r"^(a)b\1$"]),
        *({"pattern": one} for one in [r"\bb", "^[^a-z]+$", "a{2,}|^.$"]),
    ],
    ids=json.dumps,
)  # fmt: skip
def test_each_keyword_means_what_it_does_to_a_validator(schema):
    oracle = jsonschema.Draft202012Validator(schema)
    assert [one for one in SAMPLES if answers(schema, json.dumps(one))] == list(filter(oracle.is_valid, SAMPLES))


@pytest.mark.parametrize("required", [0, 64, 100, 600])
def test_hundreds_of_keys_come_in_any_order(required):
    keys = [f"key{at}" for at in range(required or 600)]
    schema = {"properties": {key: {"type": "integer"} for key in keys}, "required": keys[:required]}
    Random(0).shuffle(keys)
    assert answers(schema, json.dumps(dict.fromkeys(keys, 1)))
    assert answers(schema, json.dumps(dict.fromkeys(keys[1:], 1))) == (not required)
    assert not answers(schema, re.sub(f'"{keys[0]}"', f'"{keys[1]}"', json.dumps(dict.fromkeys(keys, 1))))


@pytest.mark.parametrize("schema", ['{"const": 9007199254740993}', {"enum": [9007199254740993, "x"]}])
def test_a_large_integer_is_not_rounded(schema):
    reply = scripted_llm("9007199254740992").generate("Hi", schema=schema)
    assert (reply.text, reply.parsed) == ("9007199254740993", 9007199254740993)


def test_a_key_is_not_smuggled_past_its_type_in_an_escape():
    schema = {"properties": {"a": {"type": "integer"}, "é": {"type": "integer"}}} | OPEN
    assert not any(answers(schema, f'{{"{key}": "x"}}') for key in ("\\u0061", "\\u00e9", "\\u00E9"))
