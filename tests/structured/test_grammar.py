"""Guaranteed structure. Random weights are the hardest case, since they never write anything valid by themselves.

SFUMATO_TEST_SCHEMAS=1000 runs the full set.
"""

import json
import os
import re
from fractions import Fraction
from typing import Literal

import jsonschema
import pydantic
import pytest
import tokenizers
from denoiser import THOUGHT, scripted_llm
from schemas import bounded_schema
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato import text
from sfumato.structured import grammar

CASES = int(os.environ.get("SFUMATO_TEST_SCHEMAS", "24"))
MODES = ("diffusion", "causal", "verified")
PAIR = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a", "b"]}


@pytest.fixture(scope="module")
def random_llm(tmp_path_factory):
    model = tiny_model(canvas=32, sharpness=3, max_position_embeddings=16384)
    return sfumato.load(tiny_checkpoint(tmp_path_factory.mktemp("random"), model), device="cpu")


def validate(value, schema):
    validator = jsonschema.Draft202012Validator
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(value)


def settings(seed):
    thinking = {"think": True, "think_budget": 12} if seed % 5 == 0 else {}
    mode = MODES[max(0, seed % 4 - 1)]
    return {"seed": seed, "mode": mode, "steps": 1 + seed % 7, "temperature": (0, 0.4, 1)[seed % 3], **thinking}


@pytest.mark.parametrize("seed", range(CASES))
def test_a_bounded_schema_finishes_and_validates(random_llm, seed):
    schema = bounded_schema(seed)
    *events, last = random_llm.stream("Hi", schema=schema, max_tokens=4000, **settings(seed))
    assert last.reply.finish_reason == "stop"
    validate(json.loads(last.reply.text), schema)
    assert "".join(event.text for event in events if isinstance(event, sfumato.Commit)) == last.reply.text


@pytest.mark.parametrize("seed", range(CASES // 3))
def test_strict_arguments_validate(random_llm, seed):
    schema = bounded_schema(f"tool {seed}", "object")
    tools = [{"type": "function", "function": {"name": name, "parameters": schema, "strict": True}} for name in "fg"]
    reply = random_llm.generate("Hi", tools=tools, tool_choice="g", max_tokens=4000, **settings(seed))
    assert (reply.finish_reason, reply.text.strip(), {call.name for call in reply.tool_calls}) == (
        "tool_calls",
        "",
        {"g"},
    )
    for call in reply.tool_calls:
        validate(call.arguments, schema)


@pytest.mark.parametrize("seed", range(6))
def test_regex_and_choices(random_llm, seed):
    pattern, choices = r"^(<think>|/)\d{2,40}[é\n]$", ["yes", "yes, but", "nö", ' "\\ ']
    assert re.fullmatch(pattern, random_llm.generate("Hi", regex=pattern, **settings(seed)).text)
    assert random_llm.generate("Hi", choices=choices, **settings(seed)).text in choices


def test_a_pydantic_class_gets_no_invented_fields(random_llm):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        age: int | None = pydantic.Field(ge=0, le=30)

    class Owner(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=5)
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    reply = random_llm.generate("Hi", schema=Owner, seed=0, steps=2)
    assert Owner.model_validate_json(reply.text).model_dump() == json.loads(reply.text)


@pytest.mark.parametrize("mode", MODES)
def test_a_reply_that_is_cut_off_says_length(mode):
    whole = '{"a": 1, "b": "a string that runs over a canvas"}'
    for limit in (1, 8, 31, 32, 33, len(whole) - 1):
        reply = scripted_llm(whole).generate("Hi", schema=PAIR, max_tokens=limit, mode=mode)
        assert (reply.text, reply.finish_reason) == (whole[:limit].rstrip(), "length")


def test_an_early_stop_at_the_limit_is_not_taken_for_success():
    assert scripted_llm('{"a": 1').generate("Hi", schema=PAIR, max_tokens=7).finish_reason == "length"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "wrapping", ["{}", THOUGHT + "```json\n{}\n```\n", "\n```\n{}```", "<|channel>thought\nhm<channel|>{}"]
)
def test_valid_output_keeps_its_whitespace_loses_its_fence_and_costs_no_pass(mode, wrapping):
    value = '{\n    "a": 12,\n    "b": "``` 3.14159265358979323846264338327950288 1e9999"\n}'
    llm, options = scripted_llm(wrapping.format(value)), {"mode": mode, "think": "hm" in wrapping}
    free, held = llm.generate("Hi", **options), llm.generate("Hi", schema=PAIR, **options)
    assert (held.text, held.finish_reason, held.repairs, held.token_ids) == (value, "stop", 0, free.token_ids)
    assert held.forward_passes <= free.forward_passes


def test_a_stable_error_is_mended_pinned_and_denoised_around():
    *events, last = scripted_llm('{"a": 1; "b": "xyz"}').stream("Hi", schema=PAIR | {"properties": {"a": {"const": 1}}})
    assert (last.reply.text, last.reply.repairs, last.reply.steps) == ('{"a": 1, "b": "xyz"}', 1, 4)
    assert events[2].input_ids[:8] == last.reply.token_ids[:8] != events[1].token_ids[:8]


@pytest.mark.parametrize("digits", ["9" * 120, "0." + "9" * 120, "1e" + "9" * 120, "0." + "0" * 120], ids=range(4))
@pytest.mark.parametrize("bounds", [{}, {"exclusiveMinimum": 0, "exclusiveMaximum": 1}, {"multipleOf": 0.5}])
def test_a_number_that_would_never_end_is_ended_and_still_fits_as_a_float(digits, bounds):
    schema = {"type": "array", "items": {"type": "number", **bounds}, "minItems": 1, "maxItems": 1}
    reply = scripted_llm(f"[{digits}]").generate("Hi", schema=schema, seed=0)
    validate(value := json.loads(reply.text, parse_float=Fraction if "multipleOf" in bounds else float), schema)
    assert len(reply.text) < 90 and abs(value[0]) < float("inf")


def deep(levels):
    return {"type": "array", "items": deep(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *(({"schema": {"properties": {"a": inner}}}, named) for inner, named in [
            ({"unevaluatedProperties": False}, "unevaluatedProperties"), ({"pattern": "(a"}, "pattern"),
            ({"$ref": "#/nowhere"}, r"\$ref"), ({"$ref": "https://example.invalid/a"}, r"a\.\$ref"),
            ({"maxItems": 10**9}, r"a\.maxItems"), ({"multipleOf": 0}, "multipleOf"), ({"minimum": 7**200}, "minimum"),
            (deep(120), "nested"), ({"enum": list(range(60_000))}, "properties"), ({"type": "text"}, "type"),
            ({"format": "uuid", "maxLength": 9}, "no string fits 'uuid'"), ({"required": True}, "required"),
            ("string", r"a must be a schema"),
        ]),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"schema": {"$ref": "#"}}, "nothing matches"), ({"schema": {"const": float("nan")}}, "schema"),
        ({"schema": {"reader": "Ada", "days": 7}}, "constrains nothing: 'reader'"),
        ({"schema": {"title": "Moss", "format": "pdf", "days": 7}}, "constrains nothing"),
        ({"schema": {"name": "loan", "schema": {"reader": "Ada"}}}, "constrains nothing: 'reader'"),
        ({"schema": "{"}, "schema"), ({"schema": [1]}, "schema"), ({"schema": re.Scanner}, "schema"),
        ({"regex": "a("}, "regex"), ({"regex": r"(a)\1"}, "regex"), ({"regex": ""}, "regex"), ({"regex": 1}, "regex"),
        ({"choices": []}, "choices"), ({"choices": "ab"}, "choices"), ({"choices": ["\ud800"]}, "choices"),
        ({"regex": "a", "choices": ["a"]}, "regex and choices"),
        ({"regex": "a", "pins": {0: "a"}}, "pins"),
    ],
)  # fmt: skip
def test_what_cannot_be_enforced_is_refused_before_generation(random_llm, options, named):
    with pytest.raises(sfumato.SfumatoError, match=named) as caught:
        random_llm.stream("Hi", **options)
    assert "\n" not in str(caught.value)


def test_the_real_tokenizer_gives_valid_json_and_calls_their_own_tokens(real_tokenizer_file):
    tokenizer = text.Tokenizer(tokenizers.Tokenizer.from_file(str(real_tokenizer_file)))
    vocabulary = grammar.Vocabulary(tokenizer, 262_144, frozenset({1, 50, 106}))
    constraint, ids = (
        grammar.of_schema(vocabulary, PAIR),
        tokenizer.encode('```json\n{\n  "a": 600,\n  "b": "Zoë 🙂 <b>"\n}\n```'),
    )
    assert (
        constraint.copy().take(ids) == len(ids)
        and constraint.take(ids[:-8]) == len(ids) - 8
        and not constraint.complete
    )
    assert grammar.of_schema(vocabulary, PAIR).take(tokenizer.encode("Sure")) == 0

    call, encode = grammar.call_to(text.chat_format_for(tokenizer, None), {"get_it": PAIR}), tokenizer.encode
    assert call.forced() == encode("call:get_it")
    assert all(map(call.take, [*encode("call:get_it{a:-3,b:"), 52, *encode('a "b"\n\\'), 52, *encode("}"), 49]))
