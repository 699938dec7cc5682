"""A reply that is known to be short gets a canvas of fewer rows, and loses nothing by it."""

import json
from dataclasses import replace

import pytest
from denoiser import THOUGHT, scripted_llm
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato import Draft, SamplingParams
from sfumato.decoding.canvas import canvas_rows, reply_bound
from sfumato.llm import load_with
from sfumato.loading.loader import Loader

LONG = "".join(f"{n} " for n in range(200))
PROMPT = list(range(200, 230))
FLAGS = {"type": "object", "properties": {"ok": {"type": "boolean"}}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": FLAGS}}


def scripted(script):
    return scripted_llm(script, canvas=256, short=True)


def written(llm, prompt="go", **options):
    """The reply, and each canvas's rows."""
    *events, last = llm.stream(prompt, **options)
    sizes = {(event.canvas, len(event.token_ids)) for event in events if isinstance(event, Draft)}
    return last.reply, [rows for _, rows in sorted(sizes)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), tiny_model(canvas=256, **layers))


@pytest.mark.parametrize(
    ("most", "sizes"),
    [(1, [64]), (63, [64]), (64, [128]), (127, [128]), (128, [256]), (256, [256]), (300, [256, 64]), (350, [256, 128])],
)
def test_max_tokens_decides_the_last_canvas(most, sizes):
    reply, rows = written(scripted(LONG), max_tokens=most)
    assert (reply.text, reply.finish_reason, rows) == (LONG[:most], "length", sizes)


@pytest.mark.parametrize("length", [63, 64, 127])
def test_a_reply_that_ends_at_its_limit_has_stopped(length):
    assert written(scripted("x" * length), max_tokens=length)[0].finish_reason == "stop"


def test_a_pin_past_the_limit_stays_in_view():
    assert written(scripted(LONG), max_tokens=9, pins={100: LONG[100]})[1] == [128]


def test_verified_drafts_on_what_is_left():
    reply, rows = written(scripted(LONG), max_tokens=280, mode="verified")
    assert (reply.text, rows) == (LONG[:280], [256, 64])


@pytest.mark.parametrize(
    ("options", "answer", "rows"),
    [
        ({"choices": ["yes", "no"]}, "yes", 64),
        ({"choices": ["é" * 40, "no"]}, "é" * 40, 128),
        ({"regex": r"\d{4}-\d\d"}, "2024-01", 64),
        ({"regex": r"\d+"}, "2024", 256),
        ({"schema": FLAGS}, '{\n  "ok": true\n}', 64),
        ({"schema": FLAGS, "tools": [TOOL]}, '{"ok": true}', 256),
        ({"choices": ["yes", "no"], "think": True}, "yes", 256),
        ({"choices": ["yes", "no"], "think": True, "think_budget": 70}, "yes", 128),
    ],
)
def test_a_finite_grammar_bounds_the_canvas(options, answer, rows):
    llm = scripted(THOUGHT + answer)
    reply, sizes = written(llm, **options)
    assert (reply.text, reply.finish_reason, sizes) == (answer, "stop", [rows])
    assert canvas_rows(llm.engine.runner, reply_bound(llm.processor.request("go", SamplingParams(**options)))) == rows


def test_the_answer_after_a_long_thought_gets_a_short_canvas():
    llm = scripted("<|channel>thought\n" + "x" * 244 + "<channel|>affirmative")
    reply, rows = written(llm, choices=["affirmative", "no"], think=True)
    assert (reply.text, rows) == ("affirmative", [256, 64])


def test_a_wrong_guess_costs_a_canvas_and_no_text():
    answer = "{" + " " * 100 + '"ok":' + " " * 100 + "true}"
    reply, rows = written(scripted(answer), schema=FLAGS)
    assert (reply.text, reply.finish_reason, reply.repairs, rows) == (answer, "stop", 0, [64, 256])


def test_a_repair_in_the_last_row_of_a_short_canvas_goes_on_in_the_next():
    reply, rows = written(scripted("{" + " " * 61 + '"ox": true}'), schema=FLAGS)
    assert rows[0] == 64 and reply.repairs and json.loads(reply.text) == {"ok": True}


def test_slots_and_decisions_take_the_rows_of_their_pins(monkeypatch):
    llm, rows = scripted(THOUGHT), set()
    step = llm.engine.runner.step
    monkeypatch.setattr(llm.engine.runner, "step", lambda *inputs: rows.add(inputs[1].ids.shape[1]) or step(*inputs))
    llm.infill("a = ", "\n", length=3)
    assert rows == {64}
    llm.decide(
        "text", {f"q{n}": {"type": "choice", "instructions": "Which?", "criteria": ["a", "b"]} for n in range(2)}
    )
    assert rows == {64}


def test_reference_and_mini_keep_their_whole_canvas(wide):
    assert written(sfumato.load(wide, device="cpu", backend="reference"), PROMPT, max_tokens=4, steps=1)[1] == [256]
    assert written(sfumato.load("mini", device="cpu"), "Count from 1 to 3", max_tokens=9)[1] == [96]


def test_a_seed_gives_one_reply_alone_and_among_other_sizes(wide):
    llm, params = load_with(Loader(wide, "cpu", slots=8)), SamplingParams(steps=2, ignore_eos=True)
    each = [replace(params, seed=seed, max_tokens=most) for seed, most in enumerate([9, 100, 270, 20, 90, 200])]
    together = llm.generate_batch([PROMPT] * len(each), each)
    assert llm.engine.stats.served >= 1.5 * llm.engine.stats.passes
    for params, reply in zip(each, together, strict=True):
        alone = llm.generate(PROMPT, params)
        assert (alone.token_ids, alone.confidence) == (reply.token_ids, reply.confidence)
