"""Prompt lookup changes what a reply costs, and nothing else."""

import random

import pytest
from denoiser import scripted_llm

import sfumato

WORDS = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=600))


def written(script, prompt, **options):
    """The reply, and the rows of all its passes."""
    llm, rows = scripted_llm(script, canvas=64), []
    forward = llm.engine.runner.forward
    llm.engine.runner.forward = lambda tables, tokens: rows.append(len(tokens[0])) or forward(tables, tokens)
    return llm.generate(prompt, mode="causal", lookup=True, **options), sum(rows)


def test_a_copy_with_a_change_takes_few_passes():
    reply, _ = written(script := WORDS[:300] + "XYZ" + WORDS[305:], WORDS)
    assert reply.text == script and reply.forward_passes < 80


def test_a_repeat_is_drafted_beyond_the_end_of_the_text():
    reply, _ = written("ab" * 200, "Go")
    assert reply.text == "ab" * 200 and reply.forward_passes < 60


def test_matches_that_never_hold_are_soon_not_drafted():
    """Each piece of four has occurred in the prompt, and goes on differently."""
    script = "".join(WORDS[at : at + 4] for at in random.Random(1).choices(range(596), k=250))
    reply, rows = written(script, WORDS)
    assert reply.text == script and rows < 8 * reply.forward_passes


@pytest.mark.parametrize(
    ("options", "text"), [({"max_tokens": 101}, WORDS[:101]), ({"stop": WORDS[200:206]}, WORDS[:200])]
)
def test_a_reply_ends_in_the_middle_of_a_draft(options, text):
    assert written(WORDS, WORDS, **options)[0].text == text


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}, {"regex": "[A-Za-z ,.]+"}],
)
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_trained_weights_write_the_same_text_with_it(smollm2, options, quantize):
    llm = sfumato.load(smollm2, device="cpu", backend="cpu", quantize=quantize)
    said = "The river rose through the night, and by morning the lower town was under water."
    messages = [{"role": "user", "content": f"Say: {said}"}, {"role": "assistant", "content": said}] * 2
    quick, plain = (
        llm.generate(messages[:3], 24, seed=1, logprobs=1, lookup=lookup, **options) for lookup in (None, False)
    )
    assert quick.token_ids == plain.token_ids and quick.forward_passes < plain.forward_passes
    assert [one.logprob for one in quick.logprobs] == pytest.approx([one.logprob for one in plain.logprobs], abs=1e-5)


def test_the_reference_back_end_takes_no_such_shortcut():
    reply = scripted_llm("ab" * 20).generate("Go", mode="causal")
    assert reply.forward_passes == 41
