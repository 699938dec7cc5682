"""No grammar ends the process, or costs without bound. Caps on time are such that only a blow-up passes them."""

import gc
import json
import os
import re
import subprocess
import sys
import time
import weakref

import hostile_grammars as hostile
import pytest
from chat_formats import chat_format, written
from hostile_grammars import LINKS, chain
from hypothesis import given, settings
from hypothesis import strategies as st

import sfumato
from sfumato import OptionError, SamplingParams
from sfumato.structured import grammar
from sfumato.structured.grammar.digits import Tail
from sfumato.structured.request import Structure

CASES = int(os.environ.get("SFUMATO_TEST_HOSTILE", "20"))
QWEN = chat_format("qwen3")
BRANCHING = {"allOf": [{"anyOf": [{"minLength": at}, {"maxLength": 99 + at}]} for at in range(40)]}


@pytest.fixture
def plan():
    structure = Structure(QWEN, QWEN.tokenizer.vocab_size, QWEN.stop_ids)
    return lambda **options: structure.plan(SamplingParams(**options))


def takes(plan, text):
    ids = [*written(QWEN, text), QWEN.turn_end]
    return plan.rules([0], {}, True).take(ids) == len(ids)


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def nested(link, levels):
    return link(nested(link, levels - 1)) if levels else {}


def test_any_grammar_is_followed_or_refused_in_one_line_at_a_bounded_cost():
    command = [sys.executable, hostile.__file__, "0", str(CASES)]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120 + 5 * CASES)
    assert (child.returncode, child.stderr) == (0, "")
    reports = [json.loads(line) for line in child.stdout.splitlines()]
    refusals = [report["refusal"] for report in reports if "refusal" in report]
    assert 0 < len(refusals) < len(reports) == CASES
    assert all(len(refusal.splitlines()) == 1 for refusal in refusals)
    for report in reports:
        assert report["compile"] < 10 and report["step"] < 2 and report["memory"] - reports[0]["memory"] < 500 << 20


@pytest.mark.parametrize("keyword", LINKS)
def test_a_chain_of_references_has_a_limit_through_any_keyword(plan, keyword):
    grammar.read_schema(chain(99, LINKS[keyword]))
    for length in (100, 1000):
        schema = chain(length, LINKS[keyword])
        for options in ({"schema": schema}, {"tools": [tool("f", schema)]}):
            with pytest.raises(OptionError, match=r"more than 100 levels deep through \$ref"):
                plan(**options)


def test_deep_references_neither_need_the_callers_stack_nor_end_its_process():
    program = """
import threading, hostile_grammars as hostile, sfumato
llm = sfumato.load("mini", device="cpu")
links = {f"d{at}": {"$anchor": f"a{at}", "items": {"$ref": f"#a{at + 1}"}} for at in range(3900)}
def ask():
    for schema in hostile.chain(99, hostile.LINKS["properties"]), {"$ref": "#a0", "$defs": links}:
        try:
            llm.processor.structure.plan(sfumato.SamplingParams(schema=schema))
            print("compiled")
        except sfumato.SfumatoError as error:
            print(type(error).__name__)
threading.stack_size(128 << 10)
threading.Thread(target=ask).start()
"""
    child = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.append({os.path.dirname(hostile.__file__)!r}){program}"],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (child.returncode, child.stdout.split()) == (0, ["compiled", "OptionError"]), child.stderr


def test_recursion_among_many_definitions_still_works(plan):
    kinds = {
        f"d{at}": {"type": "object", "properties": {f"k{at}": {"$ref": "#"}, "next": hostile.ref((at + 1) % 150)}}
        for at in range(150)
    }
    held = plan(schema={"anyOf": [hostile.ref(at) for at in range(150)], "$defs": kinds})
    assert takes(held, '{"k7": {"next": {"k149": {}}}}') and not takes(held, '{"k7": 1}')


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "a?" * 20_000},
        {"regex": "((a{1000}){1000}){1000}"},
        {"regex": "(?i)" + r"[\x00-\x{10ffff}]" * 5000},
        {"schema": BRANCHING},
        {"schema": {"type": "integer", "multipleOf": 999_999_937, "minimum": 1}},
        {"schema": {"multipleOf": 2**31}},
        {"tools": [tool(f"f{at}", BRANCHING | {"title": str(at)}) for at in range(50)]},
    ],
    ids=["optional", "repeats", "folding", "merging", "multipleOf", "divisor", "tools"],
)
def test_a_grammar_that_would_blow_up_is_refused(plan, options):
    began = hostile.processor_time()
    with pytest.raises(OptionError, match=r"^[\w.]+ cannot be enforced: it (takes over|is too complex)[^\n]*$"):
        plan(**options)
    assert hostile.processor_time() - began < 8


def test_a_costly_tool_that_is_not_strict_is_let_off_with_a_note(plan):
    tools = [tool("f", {"required": ["a"]}), tool("g", BRANCHING, strict=False)]
    held = plan(tools=tools, tool_choice="required")
    assert len(held.notes) == 1 and "arguments of g are not held" in held.notes[0]
    assert takes(held, call("g", {"z": 1})) and takes(held, call("f", {"a": 1})) and not takes(held, call("f", {}))


def test_an_agents_hundreds_of_tools_are_all_held_but_the_one_that_cannot_be(plan):
    def schema(at):
        return {"properties": {f"{name}{at}": {"type": "integer", "description": "Words. " * 20} for name in "abc"}}

    tools = [tool(f"f{at}", schema(at), strict=at > 9) for at in range(300)]
    held = plan(tools=[*tools, tool("g", {"$dynamicRef": "#a"}, strict=False)], tool_choice="required")
    assert len(held.notes) == 1 and "arguments of g are not held" in held.notes[0]
    for at in (2, 29, 299):
        assert takes(held, call(f"f{at}", {f"b{at}": 1})) and not takes(held, call(f"f{at}", {"b0": 1}))
    with pytest.raises(OptionError, match=r"tools\.g\.\$dynamicRef is not supported"):
        plan(tools=[*tools[-3:], tool("g", {"$dynamicRef": "#a"})])


@pytest.mark.parametrize(
    ("options", "size"),
    [
        (lambda size: {"schema": {"title": "a" * (size - len('{"title": ""}'))}}, 1 << 18),
        (lambda size: {"schema": {"type": "string", "maxLength": size}}, 100_000),
        (lambda size: {"schema": nested(lambda inner: {"items": inner}, size)}, 100),
        (lambda size: {"schema": {"properties": {f"p{at}": {} for at in range(size)}}}, 1000),
        (lambda size: {"regex": f"[{'a' * (size - 2)}]"}, 1 << 18),
        (lambda size: {"choices": ["a" * 64] * (size // 64) + ["b"] * (size % 64)}, 1 << 18),
    ],
    ids=["bytes", "length", "levels", "keys", "regex", "choices"],
)
def test_each_limit_is_where_the_manual_says(plan, options, size):
    assert plan(**options(size)).is_constrained
    with pytest.raises(sfumato.SfumatoError, match=f"{size:,}"):
        plan(**options(size + 1))


def test_enforced_tools_have_a_limit_in_all(plan):
    tools = [tool(f"f{at}", {"title": "a" * 130_000}) for at in range(17)]
    assert plan(tools=tools[:16]).call
    with pytest.raises(OptionError, match="2,097,152"):
        plan(tools=tools)


def test_a_verbose_pattern_is_not_read_as_a_plain_one(plan):
    with pytest.raises(OptionError, match="VERBOSE"):
        plan(regex=re.compile("a b", re.VERBOSE))


def test_an_ambiguous_schema_is_stopped_while_it_is_matched(plan):
    held = plan(schema={"anyOf": [{"type": "array", "items": {"$ref": "#"}, "maxItems": 50 + at} for at in range(100)]})
    began = time.process_time()
    with pytest.raises(OptionError, match="too complex"):
        takes(held, "[" * 400)
    assert time.process_time() - began < 3


def test_a_reply_that_wears_a_grammar_out_does_not_fail_the_next_request(plan):
    pattern = "b|c.*a.{2000}"
    with pytest.raises(OptionError, match="too complex"):
        takes(plan(regex=pattern), "c" + "a banana and a cat, " * 400)
    assert takes(plan(regex=pattern), "b")


@pytest.mark.parametrize("string", [{"type": "string"}, {"type": "string", "maxLength": 100_000}])
def test_a_long_string_of_digits_is_read_in_linear_time(plan, string):
    schema, value, began = {"properties": {"a": string}}, {"a": "7" * 30_000}, time.process_time()
    assert takes(plan(schema=schema), json.dumps(value)) and takes(plan(tools=[tool("f", schema)]), call("f", value))
    assert time.process_time() - began < 10


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from([b'"', b"\\", b"1" * 9, b"1e", b"22", b",", b'"a\\', b'7"']), max_size=14))
def test_digits_count_only_outside_strings_wherever_the_text_is_cut(pieces):
    tail, outside, in_string, escaped = Tail(), b"", False, False
    for piece in pieces:
        for byte in piece:
            outside += b"" if in_string else bytes([byte])
            in_string ^= byte == ord('"') and not escaped
            escaped = in_string and byte == ord("\\") and not escaped
        tail, runs_away = tail.after(piece)
        assert runs_away == bool(re.search(rb"\d{41}|\de(2[6-9]\d|\d{4})", outside))
        if runs_away:
            break


def test_a_dropped_model_takes_its_grammars_and_vocabulary_with_it():
    llm = sfumato.load("mini", device="cpu")
    llm.generate("Hi", schema={"type": "integer"}, max_tokens=2, steps=1)
    llm.generate("Hi", tools=[tool("f", {})], tool_choice="required", max_tokens=2, steps=1)
    parts = [weakref.ref(part) for part in (llm, llm.processor.tokenizer, llm.processor.structure.vocabulary)]
    del llm
    gc.collect()
    assert [part() for part in parts] == [None] * 3
