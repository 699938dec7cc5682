"""What no grammar holds is checked at the end, and written again or reported. The listener sees only the outcome."""

import json
import time
from decimal import Decimal
from typing import Annotated

import pydantic
import pytest
from denoiser import THOUGHT, scripted_llm
from everyday_models import Person, Shelf
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.decoding.mending import MAX_REWRITES

every_mode = pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
LETTER = {"type": "string", "pattern": "^[a-z]$"}
TAGS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}


def ask(llm, **options):
    llm = scripted_llm(llm) if isinstance(llm, str) else llm
    *events, last = llm.stream("Hi", **{"seed": 0, "logprobs": 1} | options)
    commits, reply = [event for event in events if isinstance(event, sfumato.Commit)], last.reply
    for name in ("text", "thought", "token_ids", "tool_calls", "logprobs"):
        assert [one for commit in commits for one in getattr(commit, name)] == list(getattr(reply, name))
    assert len(reply.confidence) == len(reply.token_ids)
    return reply


def strict(**properties):
    return [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}, "strict": True}}]


def call(text):
    return f"<|tool_call>call:f{text}<tool_call|>".replace("'", '<|"|>')


@every_mode
@pytest.mark.parametrize("opening", ["", THOUGHT + "```json\n", "<|channel>thought\n" + "Hm. " * 20 + "<channel|>"])
def test_a_repeat_is_written_again_and_all_else_stays(mode, opening):
    tags = ["é" * 30, "a", "b" * 40, "a", "c"]
    script = opening + json.dumps(tags, ensure_ascii=False) + "```" * ("```" in opening)
    reply = ask(script, schema=TAGS, mode=mode, think="Hm" in opening)
    assert reply.finish_reason == "stop" and len(set(reply.parsed)) == 5 and reply.parsed == json.loads(reply.text)
    assert (reply.parsed[:3], reply.parsed[4]) == (tags[:3], "c")
    assert reply.notes == [
        "a value was written again, in the answer[3]: it repeats an earlier item, against uniqueItems"
    ]


@every_mode
def test_a_repeat_with_nothing_to_put_in_its_place_is_left_out(mode):
    reply = ask("[true, false, true]", schema=set[bool], mode=mode)
    assert (reply.parsed, json.loads(reply.text)) == ({True, False}, [True, False])


@every_mode
def test_a_class_accepts_whatever_says_stop(mode):
    loan = pydantic.create_model("Loan", fee=Decimal, link=pydantic.HttpUrl)
    reply = ask('{"fee": "free", "link": "mailto:desk@example.org"}', schema=loan, mode=mode, max_tokens=200)
    assert reply.finish_reason != "stop" or reply.parsed == loan.model_validate_json(reply.text)
    assert ask('{"fee": "x", "link": "https://example.org"}', schema=loan, mode=mode).parsed.fee in range(10)
    assert ask('{"number": 7}', schema=Shelf, mode=mode).parsed.number % 2 == 0


@every_mode
def test_what_cannot_be_mended_is_reported_as_the_model_wrote_it(mode):
    seen = []

    def refuse(value):
        seen.append(value)
        raise ValueError("no such\nshelf")

    reply = ask('["north"]', schema=list[Annotated[str, pydantic.AfterValidator(refuse)]], mode=mode)
    assert (reply.text, reply.finish_reason, reply.parsed) == ('["north"]', "length", None)
    assert reply.notes[-1] == "the reply does not fit its schema, in the answer[0]: Value error, no such shelf"
    assert 1 < len(set(seen)) <= len(seen) == MAX_REWRITES + 1


@every_mode
def test_a_strict_call_is_mended_or_is_not_made(mode):
    tools, before = strict(tags=TAGS | {"items": LETTER}, n={}), "Well, " * 9 + call("{n:1}")
    reply = ask(before + call("{tags:['m','m','z']}"), tools=tools, mode=mode)
    assert (reply.finish_reason, reply.tool_calls[0].arguments) == ("tool_calls", {"n": 1})
    assert len(set(tags := reply.tool_calls[1].arguments["tags"])) == 3 and tags[::2] == ["m", "z"]

    tools = strict(n={}, tags=TAGS | {"items": {"const": "a"}, "minItems": 2})
    reply = ask(before + call("{tags:['a','a']}"), tools=tools, mode=mode)
    assert (reply.finish_reason, [one.arguments for one in reply.tool_calls]) == ("length", [{"n": 1}])
    assert "does not fit its schema, in the call to f.tags[1]" in reply.notes[-1]


@every_mode
def test_a_call_is_checked_although_the_reply_is_cut_off_after_it(mode):
    script = call("{tags:['a','a']}") + "And then some words."
    for limit in (20, 21, 22, 30):
        assert ask(script, tools=strict(tags=TAGS), mode=mode, max_tokens=limit).tool_calls == []


@every_mode
def test_a_key_that_a_call_writes_twice_loses_no_value(mode):
    reply = ask(call("{by:{m:1,m:2}}"), tools=strict(by={"propertyNames": LETTER}), mode=mode)
    assert (by := reply.tool_calls[0].arguments["by"])["m"] == 1 and len(by) > 1


def test_only_what_may_be_taken_back_is_held_back():
    def order(schema, script):
        events = list(scripted_llm(script).stream("Hi", schema=schema, think=True))
        return "".join(type(event).__name__[0] for event in events), events

    people = json.dumps([{"name": "Ada", "age": 36}] * 3)
    assert "CD" in order(list[Person], people)[0]
    kinds, events = order(TAGS, "<|channel>thought\n" + "x" * 40 + "<channel|>" + json.dumps(["y" * 60]))
    assert kinds.count("CD") == 1 and events[kinds.rindex("D")].text == events[-1].reply.text


@pytest.mark.parametrize("mode", ["diffusion", "causal"])
def test_the_cache_follows_a_rewind_from_far_past_the_window(tmp_path, mode):
    llm, seen = sfumato.load(tiny_checkpoint(tmp_path, tiny_model(canvas=32, sharpness=3)), device="cpu"), []

    def second_time(value):
        seen.append(value)
        assert len(seen) > 1

    first = Annotated[str, pydantic.Field(min_length=2, max_length=2), pydantic.AfterValidator(second_time)]
    schema = tuple[first, Annotated[str, pydantic.Field(min_length=160, max_length=160)]]
    reply = ask(llm, schema=schema, mode=mode, steps=1)
    assert reply.finish_reason == "stop" and seen[0] != seen[1]
    note = f"{sfumato.text.SCHEMA_NOTE}\n{json.dumps(pydantic.TypeAdapter(schema).json_schema())}"
    prompt = llm.prompt_ids([{"role": "system", "content": note}, {"role": "user", "content": "Hi"}])
    cold = llm.logits(prompt + reply.token_ids[:-1])[-1].log_softmax(0)[reply.token_ids[-1]]
    assert reply.logprobs[-1].logprob == pytest.approx(float(cold), abs=1e-3)


def test_a_pattern_that_backtracks_for_ever_is_given_up():
    began = time.process_time()
    with pytest.raises(sfumato.OptionError, match="too complex to check"):
        ask(json.dumps("a" * 60), schema={"pattern": r"^(?=(a|aa|a{3})+(a|aa)+\1\2b)"})
    assert time.process_time() - began < 10
