"""From users' files to token ids."""

import json
from random import Random

import pytest
from tiny import tiny_tokenizer

from sfumato.data.rows import read_rows
from sfumato.errors import DataError
from sfumato.text import Tokenizer
from sfumato.text.formats.gemma4 import Gemma4
from sfumato.train.tune.examples import Batches, examples_of

USER, ASSISTANT = {"role": "user", "content": "a, b\nç"}, {"role": "assistant", "content": "42"}
TOKENIZER = Tokenizer(tiny_tokenizer())


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.txt"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path).rows

    return run


@pytest.fixture
def texts(read):
    def run(row, limit=1000):
        (examples,) = examples_of(read(json.dumps(row)), TOKENIZER, 8, limit)
        return [(TOKENIZER.decode(one.prompt), TOKENIZER.decode(one.reply)) for one in examples]

    return run


def test_every_assistant_turn_is_an_example(texts):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "user", "content": "a<turn|>"},
        {"role": "assistant", "content": "skipped", "weight": 0},
        {"role": "user", "content": "b"},
        {"role": "assistant", "reasoning_content": "hm", "content": "Wait.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
        {"role": "assistant", "reasoning_content": "so", "content": "two"},
    ]
    first, second = texts({"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]})
    assert first[0].startswith("<bos><|turn>system\n<|think|>\n<|tool>declaration:f")
    assert first[1] == "<|channel>thought\nhm\n<channel|>Wait.<|tool_call>call:f{x:1}<tool_call|><|tool_response>"
    assert second[0].startswith("".join(first)) and second[0].endswith("<tool_response|><|channel>thought\n")
    assert second[1] == "so\n<channel|>two<turn|>"


def test_a_markers_spelling_stays_text(read):
    ((example,),) = examples_of(read('{"prompt": "<turn|>", "response": "<turn|><eos>"}'), TOKENIZER, 8, 100)
    assert (example.prompt.count(106), example.reply.count(106), example.reply.count(1)) == (1, 1, 0)


def test_plain_text_is_cut_into_whole_canvases_and_ends_once(texts):
    assert texts({"text": "abcdefghijklmnopqrs"}, limit=20) == [("<bos>", "abcdefghijklmnop"), ("<bos>", "qrs<eos>")]


@pytest.mark.parametrize("row", [{"prompt": "a", "response": " "}, {"messages": [USER, ASSISTANT | {"content": ""}]}])
def test_a_row_without_a_response_is_refused(texts, row):
    with pytest.raises(DataError, match=r"line 1: .*response"):
        texts(row)


def random_conversation(rng):
    messages = [{"role": "system", "content": "s"}] * rng.randrange(2) + [USER]
    for n in range(rng.randrange(2, 12)):
        said = {"role": "assistant", "content": "a" * rng.randrange(1, 9), "weight": int(not n or rng.random() < 0.8)}
        said |= {"reasoning_content": "t" * rng.choice([0, 0, 3, 90, 400])}
        if rng.random() < 0.4:
            call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
            messages += [said | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "2"}]
        else:
            messages += [said, *[USER] * (rng.random() < 0.8)]
    return messages


@pytest.mark.parametrize("seed", range(40))
def test_a_conversation_gives_each_exchange_and_is_refused_just_past_its_longest(read, seed):
    messages, chat_format = random_conversation(Random(seed)), Gemma4(TOKENIZER)
    wanted = [
        chat_format.exchange_ids(messages[:at], one, None, 10**6)
        for at, one in enumerate(messages)
        if one.get("weight")
    ]
    rows, longest = read(json.dumps({"messages": messages})), max(len(one + two) for one, two in wanted)
    (examples,) = examples_of(rows, TOKENIZER, 8, longest)
    assert [(list(one.prompt), list(one.reply)) for one in examples] == wanted
    with pytest.raises(DataError, match=f"line 1: it has {longest:,} tokens"):
        examples_of(rows, TOKENIZER, 8, longest - 1)


class Counting(Tokenizer):
    characters = 0

    def encode(self, text, at_start=False):
        self.characters += len(text)
        return super().encode(text, at_start)


@pytest.mark.parametrize("tools", [False, True])
def test_ten_times_the_turns_cost_ten_times_as_much(read, tools):
    call = {"role": "assistant", "reasoning_content": "hm", "tool_calls": [{"function": {"name": "f"}}]}
    pair, costs = [call, {"role": "tool", "content": "2"}] if tools else [ASSISTANT, USER], []
    for turns in (50, 500):
        tokenizer, rows = Counting(tiny_tokenizer()), read(json.dumps({"messages": [USER, *pair * turns]}))
        (examples,) = examples_of(rows, tokenizer, 8, 100 * turns)
        Batches(examples, None, None, 2, 0).digest()
        costs.append(tokenizer.characters)
        assert len(examples) == turns
    assert 8 < costs[1] / costs[0] < 12


@pytest.mark.parametrize("field", ["prompt", "response"])
def test_a_huge_row_is_refused_without_tokenising_it(read, field):
    tokenizer, rows = Counting(tiny_tokenizer()), read(json.dumps({"prompt": "a", "response": "b", field: "x" * 10**6}))
    with pytest.raises(DataError, match=r"line 1: .*4,?096"):
        examples_of(rows, tokenizer, 8, 4096)
    assert tokenizer.characters < 10**5
