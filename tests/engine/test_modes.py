"""Pins, and the causal and verified modes, on random weights against transformers."""

from collections import Counter

import pytest
import torch
from denoiser import scripted_llm
from scipy.stats import chisquare
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.config import SamplerConfig
from sfumato.decoding.drafters.canvas import CanvasDrafter
from sfumato.decoding.speculative import SpeculativeDecoder

PROMPT = list(range(200, 230))


@pytest.fixture(scope="module")
def oracle():
    """With strong branches. Otherwise the tied head echoes its input, and greedy text is one token for ever."""
    model = tiny_model()
    for name, gain in model.named_parameters():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            gain.mul_(4)
    return model


@pytest.fixture(scope="module")
def tiny(oracle, tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("lively"), oracle)


@pytest.fixture(scope="module")
def llm(tiny):
    model = sfumato.load(tiny, device="cpu", backend="reference")
    model.processor.stop_ids = frozenset()
    return model


def their_logits(oracle, ids):
    hidden = oracle.model.encoder(input_ids=torch.tensor([ids])).last_hidden_state[0]
    return torch.tanh(oracle.lm_head(hidden) / 30) * 30


def drafting(llm, monkeypatch, guess):
    """Random weights never draft well. This has a real draft made, and then swaps in `guess(position)`."""

    class Guessing(CanvasDrafter):
        def propose(self):
            yield from super().propose()
            return guess(len(self.state.completion.ids))

    monkeypatch.setitem(llm.processor.decoders, "verified", SpeculativeDecoder(Guessing))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_greedy_verified_is_causal_is_transformers_far_past_the_window(tiny, oracle, backend, monkeypatch):
    llm = sfumato.load(tiny, device="cpu", backend=backend)
    llm.processor.stop_ids, options = frozenset(), {"max_tokens": 150, "temperature": 0}
    causal = llm.generate(PROMPT, mode="causal", logprobs=2, **options)
    ids, logits = causal.token_ids, their_logits(oracle, PROMPT + causal.token_ids)[len(PROMPT) - 1 : -1]
    assert ids == logits.argmax(-1).tolist() and len(set(ids)) > 20
    assert [one.logprob for one in causal.logprobs] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-3)
    assert [[token for token, _ in one.top] for one in causal.logprobs] == logits.topk(2).indices.tolist()
    assert (causal.steps, causal.forward_passes) == (0, 150)

    assert llm.generate(PROMPT, mode="verified", **options).token_ids == ids
    spoiled = [token + (position % 11 == 4) for position, token in enumerate(ids)]
    drafting(llm, monkeypatch, lambda position: spoiled[position : position + 8])
    verified = llm.generate(PROMPT, mode="verified", steps=1, **options)
    assert verified.token_ids == ids and verified.forward_passes < 70


def test_causal_logits_are_transformers_far_past_the_window(llm, oracle):
    ids = list(range(100, 250))
    assert torch.allclose(llm.logits(ids), their_logits(oracle, ids), atol=1e-3)
    assert torch.allclose(llm.logits(ids[:1]), their_logits(oracle, ids[:1]), atol=1e-3)


@pytest.mark.parametrize(
    "extra",
    [{}, {"top_k": 3}, {"top_p": 0.2}, {"min_p": 0.5}, {"repetition_penalty": 0.2}, {"presence_penalty": -2},
     {"frequency_penalty": -2}],
)  # fmt: skip
def test_a_seed_samples_the_same_tokens_in_both_modes(llm, monkeypatch, extra):
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 3}
    plain, options = llm.generate(PROMPT, mode="causal", **options).token_ids, options | extra
    ids = llm.generate(PROMPT, mode="causal", **options).token_ids
    assert (ids == plain) == (not extra)
    assert ids != llm.generate(PROMPT, mode="causal", **options | {"seed": 4}).token_ids
    drafting(llm, monkeypatch, lambda position: [*ids[position : position + 3], 7, 7])
    assert llm.generate(PROMPT, mode="verified", **options).token_ids == ids


def test_verified_samples_follow_the_causal_distribution(llm, oracle, monkeypatch):
    temperature, runs = 0.25, 500
    first = (their_logits(oracle, PROMPT)[-1] / temperature).softmax(-1)
    likely = int(first.argmax())
    second = (their_logits(oracle, [*PROMPT, likely])[-1] / temperature).softmax(-1)
    odds = {(token, None): p for token, p in enumerate(first.tolist()) if token != likely}
    odds |= {(likely, token): p for token, p in enumerate((first[likely] * second).tolist())}
    cells = [cell for cell, p in odds.items() if p * runs >= 8]
    assert len(cells) >= 5

    drafting(llm, monkeypatch, lambda position: [likely])  # a draft that a wrong rule would favour
    options = {"mode": "verified", "steps": 1, "max_tokens": 2, "temperature": temperature}
    pairs = (llm.generate(PROMPT, seed=seed, **options).token_ids for seed in range(runs))
    seen = Counter((one, two if one == likely else None) for one, two in pairs)
    observed, expected = [seen[cell] for cell in cells], [runs * odds[cell] for cell in cells]
    assert chisquare([*observed, runs - sum(observed)], [*expected, runs - sum(expected)]).pvalue > 0.01


def test_drafts_that_do_not_pay_are_made_seldom(llm):
    assert llm.generate(PROMPT, mode="verified", max_tokens=150, seed=0).forward_passes < 150 + 40


def test_good_drafts_take_two_passes_a_canvas():
    reply = scripted_llm("x" * 90).generate("Hi", mode="verified")
    assert (reply.text, reply.steps, reply.forward_passes) == ("x" * 90, 3, 6)


def test_pins_hold_in_the_input_in_self_conditioning_and_in_the_output(llm, oracle):
    pins = {1: 300, 2: 301, 6: 5}
    *drafts, commit, _ = llm.stream(PROMPT, pins=pins, max_tokens=8, steps=3, seed=0)
    previous, free = None, [at for at in range(8) if at not in pins]
    for draft in drafts:
        for row in (draft.input_ids, draft.token_ids, commit.token_ids):
            assert {at: row[at] for at in pins} == pins
        canvas = torch.tensor([draft.input_ids])
        logits = oracle(torch.tensor([PROMPT]), decoder_input_ids=canvas, self_conditioning_logits=previous).logits
        previous = logits / SamplerConfig(steps=3).temperature(draft.step)
        entropy = torch.distributions.Categorical(logits=previous).entropy()[0]
        assert [draft.entropy[at] for at in free] == pytest.approx(entropy[free].tolist(), abs=1e-3)
        for at, token in pins.items():
            previous[0, at] = 1e4 * (torch.arange(previous.shape[-1]) == token)


def test_the_stop_rule_averages_over_free_positions_only(llm):
    options = {"pins": dict.fromkeys(range(1, 8), 9), "max_tokens": 8, "steps": 3, "seed": 0, "stability_threshold": 0}
    entropy = next(llm.stream(PROMPT, **options)).entropy[0]
    assert llm.generate(PROMPT, confidence_threshold=1.01 * entropy, **options).steps == 1
    assert llm.generate(PROMPT, confidence_threshold=0.5 * entropy, **options).steps > 1


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_pins_reach_later_canvases_and_the_reply_does_not_end_before_them(mode):
    reply = scripted_llm("a" * 38).generate("Hi", pins={30: "WXYZ", 40: 128 + ord("!")}, mode=mode, seed=0)
    assert reply.text.startswith("a" * 30 + "WXYZaaaa") and reply.text.endswith("!") and len(reply.token_ids) == 41
    assert scripted_llm("a" * 38).generate("Hi", pins={2: 106}, mode=mode).text == "aa"


@pytest.mark.parametrize("pins", [[1], {-1: 5}, {10**9: 5}, {0: 512}, {"0": 5}, {0: None}, {0: "ab", 1: "c"}])
def test_bad_pins_are_named(llm, pins):
    with pytest.raises(sfumato.SfumatoError, match="pins"):
        llm.stream(PROMPT, pins=pins)


def test_diffusion_reports_the_last_steps_logprobs_and_confidence(llm):
    draft, commit, last = llm.stream(PROMPT, max_tokens=5, steps=1, seed=0, logprobs=0)
    log_p = llm.logits(PROMPT, draft.input_ids).log_softmax(-1)
    assert [one.logprob for one in last.reply.logprobs] == pytest.approx(log_p.amax(-1)[:5].tolist(), abs=1e-4)
    assert commit.logprobs == last.reply.logprobs and "not settled" in last.reply.notes[0]
    assert last.reply.confidence == pytest.approx(torch.tensor(draft.entropy[:5]).neg().exp().tolist())
