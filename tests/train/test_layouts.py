"""Each public layout gives the examples of the same conversation in OpenAI's shape, and names what it leaves."""

import csv
import json
from contextlib import suppress
from random import Random

import pytest
from tiny import tiny_tokenizer

from sfumato.data.rows import read_rows
from sfumato.errors import DataError
from sfumato.text import Tokenizer
from sfumato.train.tune.examples import examples_of, unused

TOKENIZER = Tokenizer(tiny_tokenizer())
J = json.dumps


def user(text, **more):
    return {"role": "user", "content": text} | more


def said(text, **more):
    return {"role": "assistant", "content": text} | more


def system(text):
    return {"role": "system", "content": text}


def calling(*functions, text=None, **more):
    return said(text, tool_calls=[{"id": str(n), "function": one} for n, one in enumerate(functions)], **more)


def result(n, text):
    return {"role": "tool", "tool_call_id": str(n), "content": text}


def chat(*messages, tools=()):
    return {"messages": list(messages), "tools": [{"type": "function", "function": one} for one in tools]}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]} | columns


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


def tagged(tag, *values):
    return "\n".join(f"<{tag}>\n{value}\n</{tag}>" for value in values)


LEND = {"name": "lend", "parameters": {"type": "object", "properties": {"title": {"type": "string"}}}}
FINES = {"name": "fines", "description": "What is owed"}
MOSS, OWED = {"name": "lend", "arguments": {"title": "Moss's"}}, {"name": "fines", "arguments": {}}
SLY = {"name": "lend", "arguments": {"title": "a </tool_call> <tool_call>{"}}
Q, A = user("Q"), said("A")
PAIR, THOUGHT = chat(Q, A), chat(Q, said("A", reasoning_content="hm"))
ONE_CALL = chat(Q, calling(MOSS), result(0, '{"due": 3}'), A, tools=[LEND])
TWO_CALLS = chat(Q, calling(MOSS, OWED), result(0, "ok"), result(1, '{"sum": 2}'), A, tools=[LEND, FINES])
ABOUT = chat(user("Q\n\nC"), A)
HUMAN, GPT = ("human", "Q"), ("gpt", "A")

# A row, what it means, and what of it is not used.
LAYOUTS = {
    "ShareGPT call": (
        sharegpt(HUMAN, ("function_call", J(MOSS)), ("observation", '{"due": 3}'), GPT, tools=J([LEND])),
        ONE_CALL,
        [],
    ),
    "ShareGPT parallel calls": (
        sharegpt(
            HUMAN,
            ("function_call", J([MOSS, OWED])),
            ("observation", J(["ok", {"sum": 2}])),
            GPT,
            tools=J([LEND, FINES]),
        ),
        TWO_CALLS,
        [],
    ),
    "ShareGPT thought and call": (
        sharegpt(HUMAN, ("function_call", f"<think>\nhm\n</think>\n\n{J(MOSS)}"), system="S", tools="[]"),
        chat(system("S"), Q, calling(MOSS, reasoning_content="hm")),
        [],
    ),
    **{
        f"ShareGPT {name} {value!r}": (
            {
                "conversations": [
                    {"from": "human", "value": "Q", name: None},
                    {"from": "gpt", "value": "B", name: value},
                    Q,
                    A,
                ]
            },
            chat(Q, said("B", weight=0), Q, A),
            [],
        )
        for name, value in [("weight", 0.0), ("weight", "0"), ("training", False), ("loss_weight", 0)]
    },
    "LLaMA-Factory's parts": (
        {"chosen_messages": [user(parts(text="Q"), loss_weight=0), said(parts(reasoning="hm", tool_call=J(MOSS)))]},
        chat(Q, calling(MOSS, reasoning_content="hm")),
        ["messages[].weight of a prompt"],
    ),
    "Hermes": (
        sharegpt(
            ("system", f"See <tools></tools>.\n<tools>\n{J(TWO_CALLS['tools'])}\n</tools>\nGo."),
            HUMAN,
            ("gpt", tagged("tool_call", J(MOSS), repr(OWED))),
            ("tool", tagged("tool_response", J({"name": "lend", "content": "ok"}), '{"sum": 2}')),
            GPT,
            category="Books",
        ),
        TWO_CALLS | {"messages": [system("See <tools></tools>.\nGo."), *TWO_CALLS["messages"]]},
        ["category"],
    ),
    "Hermes tags inside a string": (
        sharegpt(HUMAN, ("gpt", "Wait.\n" + tagged("tool_call", J(SLY))), tools=J([LEND])),
        chat(Q, calling(SLY, text="Wait."), tools=[LEND]),
        [],
    ),
    "Qwen's results from the user": (
        chat(Q, said(tagged("tool_call", J(MOSS))), user(tagged("tool_response", '{"due": 3}')), A, tools=[LEND]),
        ONE_CALL,
        [],
    ),
    "Glaive": (
        {
            "system": f"SYSTEM: Use these -\n{J(LEND, indent=4)}\n\n{J(FINES, indent=4)}\n",
            "chat": 'USER: Q\n\n\nASSISTANT: <functioncall> {"name": "lend", "arguments": \'{"title": "Moss\'s"}\'} '
            '<|endoftext|>\n\n\nFUNCTION RESPONSE: {"due": 3}\n\n\nASSISTANT: A <|endoftext|>\n\n\n',
        },
        chat(system("Use these"), *ONE_CALL["messages"], tools=[LEND, FINES]),
        [],
    ),
    "xLAM": (
        {
            "query": "Q",
            "tools": J(
                [{"name": "lend", "parameters": {"title": {"type": "str"}, "n": {"type": "List[int], optional"}}}]
            ),
            "answers": J([MOSS]),
        },
        chat(
            Q,
            calling(MOSS),
            tools=[
                {
                    "name": "lend",
                    "parameters": {
                        "type": "object",
                        "properties": {
                            "title": {"type": "string"},
                            "n": {"type": "array", "items": {"type": "integer"}},
                        },
                        "required": ["title"],
                    },
                }
            ],
        ),
        [],
    ),
    "OpenAI functions": (
        {
            "messages": [
                Q,
                said(None, function_call=MOSS),
                {"role": "function", "name": "lend", "content": '{"due": 3}'},
                A,
            ],
            "functions": [LEND],
            "parallel_tool_calls": False,
        },
        ONE_CALL,
        ["parallel_tool_calls"],
    ),
    "TRL calls without ids": (
        chat(
            Q,
            said(None, tool_calls=[{"function": MOSS}, {"function": OWED}]),
            {"role": "tool", "content": "ok"},
            {"role": "tool", "name": "fines", "content": '{"sum": 2}'},
            A,
            tools=[LEND, FINES],
        ),
        TWO_CALLS,
        [],
    ),
    "Alpaca history": (
        {"instruction": "Q", "input": "C", "output": "A", "system": "S", "history": [["q", "a"]]},
        chat(system("S"), user("q"), said("a"), user("Q\n\nC"), A),
        [],
    ),
    "another kind of history": ({"question": "Q", "answer": "A", "history": "Smoker"}, PAIR, ["history"]),
    "Alpaca's whole row in text": (
        {"instruction": "Q", "input": "", "output": "A", "text": "# Q\n# A"},
        PAIR,
        ["text"],
    ),
    "instruction and text": ({"instruction": "Q", "text": "C", "response": "A"}, ABOUT, []),
    "instruction and question": ({"instruction": "Q", "question": "C", "answer": "A"}, ABOUT, []),
    "Dolly": ({"instruction": "Q", "context": "C", "response": "A", "category": "qa"}, ABOUT, ["category"]),
    "SQuAD": ({"question": "Q", "context": "C", "answers": {"text": ["A", "A"], "answer_start": [0, 0]}}, ABOUT, []),
    "several answers": ({"question": "Q", "passage": "C", "answers": ["A", "B"]}, ABOUT, ["answers[1:]"]),
    "OpenOrca": ({"system_prompt": "S", "question": "Q", "response": "A"}, chat(system("S"), Q, A), []),
    "text and label": ({"text": "Q", "label": "A"}, PAIR, []),
    "label 0": ({"text": "Q", "label": 0}, chat(Q, said("0")), []),
    "named label": ({"text": "Q", "label": 3, "label_text": "A"}, PAIR, ["label"]),
    "problem and solution": ({"problem": "Q", "solution": "A"}, PAIR, []),
    "TRL messages": ({"prompt": [Q], "completion": [A], "context": "C"}, PAIR, ["context"]),
    "reasoning column": ({"Question": "Q", "Complex_CoT": "hm", "Response": "A"}, THOUGHT, []),
    "thinking field": (chat(user("Q", thinking=None), said("A", thinking="hm")), THOUGHT, []),
    "think tags": ({"prompt": "Q", "response": "<think>\nhm\n</think>\n\nA"}, THOUGHT, []),
    "pair": ({"prompt": "Q", "chosen": "A", "rejected": "B"}, PAIR, ["rejected"]),
    "pair of messages": ({"prompt": [Q], "chosen": [A], "rejected": [said("B")]}, PAIR, ["rejected"]),
    "pair of conversations": ({"prompt": "Q", "chosen": [Q, A], "rejected": [Q]}, PAIR, ["prompt", "rejected"]),
    "ShareGPT pair": (sharegpt(HUMAN, chosen={"from": "gpt", "value": "A"}, rejected="B"), PAIR, ["rejected"]),
    "HH-RLHF": ({"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "B"}, PAIR, ["rejected"]),
    "OpenAI pair": (
        {"input": chat(Q, tools=[LEND]), "preferred_output": [A], "non_preferred_output": [said("B")]},
        chat(Q, A, tools=[LEND]),
        ["non_preferred_output"],
    ),
    "message fields": (
        chat(user([{"type": "text", "text": "Q", "train": True}], name="Ada"), said("A", weight=0.5), Q)
        | {"output": ""},
        PAIR,
        [
            *("messages[].name", "messages[].content[].train", "messages[].weight other than 0 or 1"),
            "messages after the last one learnt",
        ],
    ),
    "a second system": (chat(system("S"), Q, A) | {"system": "T"}, chat(system("S"), Q, A), ["system"]),
    "text": ({"text": "Q", "system": "S", "tools": "T"}, {"text": "Q"}, ["system", "tools"]),
}


@pytest.fixture
def read(tmp_path):
    def run(*rows, cell=None, literal=False):
        with (path := tmp_path / ("rows.csv" if cell else "rows.jsonl")).open("w", newline="") as file:
            if cell:
                cells = [[one if isinstance(one, str) else cell(one) for one in row.values()] for row in rows]
                csv.writer(file).writerows([rows[0], *cells])
            else:
                file.write("\n".join(map(J, rows)))
        return read_rows(path, literal)

    return run


def texts(file):
    groups = examples_of(file.rows, TOKENIZER, 8, 4096)
    return [(TOKENIZER.decode(one.prompt), TOKENIZER.decode(one.reply)) for group in groups for one in group]


@pytest.mark.parametrize("cell", [None, J, repr], ids=["jsonl", "csv", "pandas"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_whole(read, name, cell):
    row, meaning, left = LAYOUTS[name]
    file = read(row, cell=cell)
    assert texts(file) == texts(read(meaning, literal=True))
    assert unused(file.rows[0]) == left


@pytest.mark.parametrize(
    "row",
    [
        chat(system("Think in <think> tags."), Q, said("<think>hm</think>A")),
        chat(Q, said("Hermes writes " + tagged("tool_call", J(MOSS)))),
        chat(Q, said("Calls begin with <tool_call>, and thoughts with <think>."), tools=[LEND]),
        {"prompt": "Q", "response": J([Q, A])},
        {"prompt": "Q", "response": "A", "label": False},
        chat(Q, A) | {"chosen": [Q, said("B")]},
        TWO_CALLS,
    ],
)
def test_what_only_looks_like_another_layout_is_left_alone(read, row):
    assert texts(read(row)) == texts(read(row, literal=True))


def test_results_find_their_calls_by_name(read):
    calls = said(None, tool_calls=[{"function": MOSS}, {"function": OWED}])
    results = {"role": "tool", "name": "fines", "content": "2"}, {"role": "tool", "content": "ok"}
    wanted = chat(Q, calling(MOSS, OWED), result(1, "2"), result(0, "ok"), A)
    assert texts(read(chat(Q, calls, *results, A))) == texts(read(wanted, literal=True))


@pytest.mark.parametrize("cell", [None, repr])
def test_undesirable_rows_are_not_learnt(read, cell):
    file = read(*({"prompt": "Q", "completion": text, "label": text == "A"} for text in "BAB"), cell=cell)
    assert texts(file) == texts(read(PAIR))
    assert file.notes(unused) == [f"{file.name}: left out 2 of 3 rows, whose label or kto_tag is false"]


def test_a_column_without_a_header_is_named(read):
    assert unused(read({"": "0", "prompt": "Q", "response": "A"}, cell=J).rows[0]) == ["unnamed_column_1"]


def test_a_hundred_names_are_listed(read):
    (note,) = read(*({"text": "a", f"c{n}": 1} for n in range(101))).notes(unused)
    assert note.endswith("'c99' (in 1 of 101 rows) and 1 more")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (sharegpt(HUMAN, ("function_call", '{"name": "le')), r"function_call at conversations\[1\] is not valid JSON"),
        (sharegpt(HUMAN, ("gpt", '<tool_call>{"name": "f"}'), tools=[LEND]), "is not closed"),
        (sharegpt(HUMAN, ("gpt", tagged("tool_call", "{f}")), tools=[LEND]), "is not valid JSON"),
        (chat(Q, calling({"name": "f", "arguments": '{"title": "Mo'})), "arguments is not valid JSON"),
        (chat(Q, calling({"name": "f", "arguments": "[1]"})), "arguments must be an object"),
        ({"text": "Q", "label": ""}, "no response"),
        ({"prompt": "Q", "response": "", "label": "easy"}, "no response"),
        ({"instruction": "", "text": "C", "response": "A"}, "a row needs"),
        (chat(Q, A) | {"kto_tag": False}, "no rows but those"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_is_refused(read, row, cause):
    with pytest.raises(DataError, match=cause):
        texts(read(row))


def damaged(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        cut = value[: rng.randrange(len(value) + 1)] if isinstance(value, str) else J(value)
        return rng.choice([None, 0, True, "", "x", [], {}, [[]], [{}], {"a": []}, [value], cut])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = damaged(value[key], rng)
    return value


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_damaged_row_is_read_or_refused_but_never_a_crash(read, name):
    rng, accepted = Random(name), 0
    for _ in range(30):
        with suppress(DataError):
            file = read(damaged(LAYOUTS[name][0], rng))
            file.notes(unused)
            accepted += bool(texts(file))
    assert 0 < accepted < 30
