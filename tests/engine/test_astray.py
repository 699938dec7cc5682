"""Replies that go astray, from the scripted denoiser: stray thoughts, stop ids in strings, and loops."""

from random import Random

import pytest
from denoiser import scripted_llm

from sfumato.decoding.completion import Completion
from sfumato.decoding.repeats import MIN_RUN, Repeats
from sfumato.params import SamplingParams
from sfumato.text.open_call import MAX_QUOTED_STOPS
from sfumato.text.reply import MAX_UNOPENED_THOUGHT

TOOLS = [{"function": {"name": "save", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}}]
WAYS = [("diffusion", 5), ("diffusion", 32), ("diffusion", 256), ("causal", 32), ("verified", 32)]


def replied(script, mode="diffusion", canvas=256, **options):
    llm = scripted_llm(script.replace("§", '<|"|>'), canvas=canvas, context=32_768)
    *events, finished = llm.stream("Hi", mode=mode, **options)
    commits, reply = [event for event in events if type(event).__name__ == "Commit"], finished.reply
    assert "".join(commit.text for commit in commits) == reply.text
    assert "".join(commit.thought for commit in commits) == reply.thought
    return reply


@pytest.mark.parametrize(("mode", "canvas"), WAYS)
@pytest.mark.parametrize("label", ["", "thought\n"])
def test_a_thought_that_is_closed_but_was_never_opened(mode, canvas, label):
    reply = replied(f"{label}It was due Monday.<channel|>Two days late.", mode, canvas, think=True)
    assert (reply.thought, reply.text) == ("It was due Monday.", "Two days late.")


def test_an_answer_without_a_thought_is_held_back_only_so_long():
    assert replied("Two days late.", think=True).text == "Two days late."
    most = "a" * (MAX_UNOPENED_THOUGHT - 1)
    for canvas in (100, 256):
        assert replied(f"{most}<channel|>b", canvas=canvas, think=True).thought == most
        assert replied(f"{most}a<channel|>b", canvas=canvas, think=True).text == f"{most}ab"


@pytest.mark.parametrize(("mode", "canvas"), WAYS)
def test_stop_ids_and_markers_in_a_string_are_data(mode, canvas):
    text = "<turn|> or <eos>, {{ x }}<turn|><|tool_call>call:f{}<tool_call|><|tool_response><|channel>"
    reply = replied(f"<|tool_call>call:save{{text:§{text}§}}<tool_call|><|tool_response>no", mode, canvas, tools=TOOLS)
    assert ([call.arguments for call in reply.tool_calls], reply.text) == ([{"text": text}], "")
    assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize(("mode", "canvas"), WAYS)
def test_a_string_without_an_end_does_not_keep_the_reply_going(mode, canvas):
    reply = replied("<|tool_call>call:save{text:§Moss}<tool_call|><|tool_response>no", mode, canvas, tools=TOOLS)
    assert ([call.arguments for call in reply.tool_calls], reply.text) == ([{"text": "Moss"}], "")
    reply = replied("<|tool_call>call:save{text:§Mo", mode, canvas, tools=TOOLS)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ('call:save{text:"Mo', [], "stop")


def test_enforcement_leaves_the_markers_in_a_string():
    text = "a}<tool_call|><|channel><|tool_call>b"
    reply = replied(f"<|tool_call>call:save{{text:§{text}§}}<tool_call|>", tools=TOOLS, tool_choice="required")
    assert ([call.arguments for call in reply.tool_calls], reply.repairs) == ([{"text": text}], 0)


def test_a_string_holds_only_so_many_stop_ids():
    for extra in (0, 1):
        text = "a<turn|>" * (MAX_QUOTED_STOPS + extra)
        assert len(replied(f"<|tool_call>call:save{{text:§{text}§}}<tool_call|>", tools=TOOLS).tool_calls) == 1 - extra


def test_a_call_that_the_limit_cuts_is_not_mended():
    reply = replied("<|tool_call>call:save{text:§a}<tool_call|>b§}<tool_call|>", tools=TOOLS, max_tokens=20)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ('call:save{text:"a}', [], "length")


LOOP = "The book is late. " * 1_500


@pytest.mark.parametrize("opening", ["Well. ", "<|channel>thought\n", "<|tool_call>call:save{text:§"])
def test_a_loop_is_ended_and_nothing_is_deleted(opening):
    reply = replied(opening + LOOP, tools=TOOLS)
    assert reply.finish_reason == "length" and MIN_RUN <= len(reply.token_ids) <= MIN_RUN + 512
    assert len(reply.notes) == 1 and "repeated itself" in reply.notes[0]
    assert LOOP[:MIN_RUN] in reply.text + reply.thought


def test_the_note_on_a_loop():
    llm = scripted_llm("", context=32_768)
    completion = Completion(llm.processor.request("Hi", SamplingParams()))
    for token in llm.processor.tokenizer.encode(LOOP):
        if completion.finish_reason is None:
            completion.commit([token], [1.0], None)
    assert completion.notes == ["the reply was ended because it had only repeated itself for 4,096 tokens"]


def test_repetition_that_is_meant_is_left_alone():
    zeros = "[\n" + "    0,\n" * 500 + "    0\n]"
    table = "".join(f"| {row} | on the shelf | no fine |\n" for row in range(200))
    for text, options in [(zeros + table + zeros, {}), (LOOP[:6_000], {"max_tokens": 28_000})]:
        reply = replied(text, **options)
        assert (reply.text, reply.finish_reason, reply.notes) == (text, "stop", [])


@pytest.mark.parametrize(("period", "run"), [(1, MIN_RUN), (1_024, MIN_RUN), (1_025, 8 * MIN_RUN), (8_193, None)])
def test_loops_of_any_length_up_to_pages(period, run):
    ids, repeats = Random(0).choices(range(262_144), k=period) * (50_000 // period), Repeats(MIN_RUN)
    assert next(filter(None, (repeats.after(ids[at : at + 7]) for at in range(0, len(ids), 7))), None) == run
