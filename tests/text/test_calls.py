"""Slips in tool calls: what has one reading is that call, and the rest is text."""

import json
import time
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
from chat_formats import chat_format, written
from random_calls import QUOTE, SLIPS, random_call, slipped, spelled

from sfumato.text import ReplyParser
from sfumato.text.formats.gemma4 import Gemma4

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
HI = [{"role": "user", "content": "Hi"}]


def tool(name, /, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


LEND = tool(
    "lend",
    title=STRING,
    days=INTEGER,
    renew={"type": "boolean"},
    fee={"type": ["number", "null"]},
    tags={"type": "array", "items": STRING},
    shelves={"type": "array", "items": INTEGER},
    reader={"type": "object", "properties": {"name": STRING, "card": INTEGER}},
    **{"xml:lang": STRING},
)
MARKERS = {
    "gemma": ["<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", "<|turn>", "<turn|>", "<pad>", "<|image|>"],
    "hermes": ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|im_start|>", "<|im_end|>"],
    "llama": ["<|python_tag|>", "<|start_header_id|>", "<|eot_id|>"],
}


@pytest.fixture(scope="module")
def formats(small):
    return {"gemma": Gemma4(small), "hermes": chat_format("qwen3"), "llama": chat_format("llama3.1")}


@pytest.fixture(scope="module")
def read(formats):
    prompts = {style: found.prompt_ids(HI, tools=[LEND]) for style, found in formats.items()}

    def read(style, reply, tools=(LEND,), cut_off=False, rng=None):
        """The text and the calls, which are the same whole and in pieces."""
        ids, outcomes = written(formats[style], reply.replace("§", QUOTE)), []
        for cuts in ([], sorted(rng.choices(range(len(ids)), k=4)) if rng else range(len(ids))):
            parser = formats[style].parser(prompts[style], tools=tools)
            text = "".join(parser.feed(ids[start:end]) for start, end in pairwise([0, *cuts, len(ids)]))
            assert text + parser.finish(cut_off) == parser.text
            outcomes.append((parser.text, [(call.name, call.arguments) for call in parser.tool_calls]))
        assert repr(outcomes[0]) == repr(outcomes[1])
        return outcomes[0]

    return read


def gemma(source):
    return f"<|tool_call>{source}<tool_call|>"


def same(one, other):
    """In which 1, 1.0 and True differ."""
    return json.dumps(one) == json.dumps(other)


@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ("call:lend{title:Moss§}", {"title": "Moss"}),
        ("call:lend{title:§Moss}", {"title": "Moss"}),
        ("call:lend{title:§Moss§ days:7}", {"title": "Moss", "days": 7}),
        (":lend{title:§Moss§}", {"title": "Moss"}),
        ("call:lend{days:§7§,renew:§true§}", {"days": 7, "renew": True}),
        ("call:lend{title:§007§,days:§soon§}", {"title": "007", "days": "soon"}),
        ("call:lend{days:§007§,fee:§0.10000000000000000001§}", {"days": "007", "fee": "0.10000000000000000001"}),
        ("call:lend{reader:{card:§52§},shelves:[§1§,2]}", {"reader": {"card": 52}, "shelves": [1, 2]}),
        ('call:lend{shelves:§[1, "2"]§,fee:§null§}', {"shelves": [1, 2], "fee": None}),
        ("call:lend{title:1.10,tags:[true]}", {"title": "1.10", "tags": ["true"]}),
        ("call:lend{days:7 renew:true\ntitle:§a§}", {"days": 7, "renew": True, "title": "a"}),
        ("call:lend{days:7,title:Moss, Fern§}", {"days": 7, "title": "Moss, Fern"}),
        ("call:lend{title:§Moss,tags:[§a§]}", {"title": "Moss", "tags": ["a"]}),
        ("call:lend{reader:{name:§Ada}}", {"reader": {"name": "Ada"}}),
        ("call:lend{title:§f(x) { return [1]; }}", {"title": "f(x) { return [1]; }"}),
        ("call:lend{shelves:[1 2],tags:[§a§,§b§]}", {"shelves": [1, 2], "tags": ["a", "b"]}),
        ("call:lend{title:§Moss§", {"title": "Moss"}),
        ("call:lend{title:§Moss§}}", {"title": "Moss"}),
        ("call:lend{title§Moss§}", {"title": "Moss"}),
        ("call:lend{xml:lang:§en§}", {"xml:lang": "en"}),
        ("call:functions.Lend{}", {}),
        ("<pad>call:lend{days:7<pad>}<pad>", {"days": 7}),
        ('call:lend(title="Moss)', {"title": "Moss"}),
    ],
)
def test_a_slip_with_one_reading_in_gemmas_notation(read, source, arguments):
    assert same(read("gemma", gemma(source)), ("", [("lend", arguments)]))


@pytest.mark.parametrize(
    "source",
    [
        "call:lend{title:§Moss,days:7}",
        "call:lend{title:§Moss,author:Ada}",
        "call:lend{title:Moss days:7}",
        "call:lend{title: Moss§}",
        'call:lend{title:§Moss"}',
        "call:lend{title:§{a:1}",
        "call:lend{tags:[a,b§]}",
        "call:lend{title:§Moss§,title:§Fern§}",
        "call:lend{title:§Moss§ author:§Ada§}",
        'call:lend{tags:["say "hi" now"]}',
        'call:lend{title:"C:\\dir\\new"}',
        "call:borrow{title:Moss§}",
    ],
)
def test_several_readings_or_none_are_text(read, source):
    assert read("gemma", gemma(source)) == (source.replace("§", '"'), [])


@pytest.mark.parametrize("style", ["hermes", "llama"])
@pytest.mark.parametrize(
    ("source", "arguments"),
    [
        ('{"name": "lend", "arguments": {"title": Moss"}}', {"title": "Moss"}),
        ('{"name": "lend", "arguments": {"title": "Moss}}', {"title": "Moss"}),
        ('{"name": "lend", "arguments": {"title": "Moss" "days": 7}}', {"title": "Moss", "days": 7}),
        ('{"name": "lend", "arguments": {"days": "7", "title": 1984,}}', {"days": 7, "title": "1984"}),
        ('{"name": "lend", "arguments": {"days": 7}', {"days": 7}),
        ("{'name': 'functions.lend', 'parameters': {'renew': True}}", {"renew": True}),
        ('{"type": "function", "function": {"name": "lend", "arguments": "{\\"days\\": \\"7\\"}"}}', {"days": 7}),
        ('{"name": "lend", "arguments": {"days": 7, "days": 8}}', None),
        ('{"name": "lend", "arguments": {"days": 7}, "title": "Moss"}', None),
        ('{"name": "lend", "args": {"days": 7}}', None),
        ('{"name": "lend", "arguments": {"title": undefined}}', None),
    ],
)
def test_slips_in_json(read, style, source, arguments):
    outcome = read(style, f"<tool_call>{source}</tool_call>" if style == "hermes" else source)
    assert same(outcome, ("", [("lend", arguments)]) if arguments else (source, []))


def test_arguments_beside_the_name_are_not_dropped(read):
    assert read("hermes", '<tool_call>{"name": "lend", "days": 7}</tool_call>') == ("", [("lend", {"days": 7})])


def test_a_declared_name_wins_and_an_unknown_one_is_kept(read):
    assert read("gemma", gemma(":lend{}") + gemma("call:x.lend{}"), [LEND, tool(":lend")])[1] == [
        (":lend", {}),
        ("x.lend", {}),
    ]


@pytest.mark.parametrize(
    ("style", "reply"),
    [
        ("gemma", "<|tool_call>call:lend{title:§Moss}"),
        ("gemma", "<|tool_call>call:lend{days:7"),
        ("gemma", "<|tool_call>call:lend{title:§a}<tool_call|> and"),
        ("gemma", "<|tool_call>call:lend{title:§Write <|tool_call>call:lend{days:1}<tool_call|>"),
        ("hermes", '<tool_call>{"name": "lend", "arguments": {"days": 7}'),
        ("llama", '{"name": "lend", "parameters": {"title": "Moss}}'),
    ],
)
def test_a_call_that_was_cut_off_is_text(read, style, reply):
    text, calls = read(style, reply, cut_off=True)
    assert "lend" in text and not calls


def test_a_call_quoted_in_a_string_that_never_closes_is_not_made(read):
    assert not read("gemma", gemma("call:lend{title:§Write <|tool_call>call:lend{days:1}<tool_call|>}"))[1]
    assert not read("gemma", gemma("call:lend{title:§a}<tool_call|>b}"))[1]
    assert not read("gemma", gemma("call:lend{title:§a,tags:[§<tool_call|>§]}"))[1]


def test_a_stray_control_token_is_not_cut_out_of_a_value(read):
    assert not read("gemma", gemma("call:lend{title:<pad>§}") + gemma("call:lend{days:1<pad>2}"))[1]


def test_qwen_may_close_a_thought_that_it_never_opened(formats):
    found = formats["hermes"]
    syntax = replace(found.syntax, thinks_by_default=True)
    for think, expected in [(True, ("Hm.", "Yes.")), (False, ("", "Hm.\n</think>\n\nYes."))]:
        parser = ReplyParser(found.tokenizer, syntax, found.prompt_ids(HI, think))
        text = "".join(parser.feed([token]) for token in written(found, "Hm.\n</think>\n\nYes.")) + parser.finish()
        assert (parser.thought, text) == expected


@pytest.mark.parametrize("second", ["days:7", "title:§Fern§", "title:§Fern", "title:§<tool_call|>§"])
def test_what_follows_a_string_without_an_end_is_read_as_usual(read, second):
    alone = read("gemma", gemma(f"call:lend{{{second}}}"))[1]
    both = read("gemma", gemma("call:lend{title:§Moss}") + gemma(f"call:lend{{{second}}}") + "Done")
    assert alone and both == ("Done", [("lend", {"title": "Moss"}), *alone])


def test_types_are_found_through_any_spelling_and_at_any_depth(read):
    cat, dog = ({"properties": {"kind": {"const": kind}, "id": id}} for kind, id in [("cat", INTEGER), ("dog", STRING)])
    declared = tool(
        "f",
        next={"anyOf": [{"$ref": "#"}, {"type": "null"}]},
        pair={"type": "array", "prefixItems": [STRING, INTEGER]},
        counts={"type": "object", "additionalProperties": INTEGER},
        either={"type": ["string", "integer"]},
        size={"enum": [1, "auto"]},
        pets={"items": {"oneOf": [cat, dog]}},
    )
    inner = "pair:[§1§,§2§],counts:{a:§3§},either:§4§,size:§1§,pets:[{kind:§cat§,id:§5§},{kind:§dog§,id:§6§}]"
    expected = {"pair": ["1", 2], "counts": {"a": 3}, "either": "4", "size": 1}
    expected["pets"] = [{"kind": "cat", "id": 5}, {"kind": "dog", "id": "6"}]
    for _ in range(40):
        inner, expected = f"next:{{{inner}}}", {"next": expected}
    assert same(read("gemma", gemma(f"call:f{{{inner}}}"), [declared]), ("", [("f", expected)]))


@pytest.mark.parametrize("style", MARKERS)
def test_valid_calls_come_through_unchanged(read, style):
    for seed in range(200):
        call = random_call(rng := Random(seed), MARKERS[style])
        outcome = read(style, spelled(call, style), [call.tool], rng=rng)
        assert same(outcome, ("", [(call.name, call.arguments)])), seed


@pytest.mark.parametrize("style", MARKERS)
@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gives_the_call_or_text_and_never_another_call(read, style, slip):
    tried = recovered = 0
    for seed in range(40):
        call = random_call(rng := Random(f"{slip} {seed}"), MARKERS[style] * (seed % 2))
        if reply := slipped(rng, call, style, slip):
            text, calls = read(style, reply, [call.tool], rng=rng)
            assert same((text, calls), ("", [(call.name, call.arguments)])) or (call.name in text and not calls), reply
            tried, recovered = tried + 1, recovered + bool(calls)
    assert recovered >= tried / 3


@pytest.mark.parametrize(
    "reply",
    [
        gemma("call:lend{title:§" + "a, [b], " * 30_000 + "}"),
        gemma("call:lend{shelves:[" + "1," * 50_000 + "}"),
        gemma("call:lend{title:" + " " * 100_000 + "a " * 50_000 + "§}"),
        gemma("call:lend{title:§,§x}") * 1_000,
        gemma("call:lend{shelves:[1,2,3,4,5,6,7,8,9}") * 300,
    ],
    ids=range(5),
)
def test_the_search_for_a_reading_is_bounded(formats, reply):
    parser, ids = formats["gemma"].parser([], tools=[LEND]), written(formats["gemma"], reply.replace("§", QUOTE))
    began = time.process_time()
    parser.feed(ids)
    parser.finish()
    assert (parser.text or parser.tool_calls) and time.process_time() - began < 15
