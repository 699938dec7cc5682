"""Our sampler against transformers' own parts, fed the canvas that ours saw at each step."""

from itertools import pairwise

import pytest
import torch
from tiny import tiny_checkpoint, tiny_model
from transformers.models.diffusion_gemma import generation_diffusion_gemma as theirs

import sfumato
from sfumato.config import SamplerConfig
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.ops import Ops
from sfumato.sampling import Noise

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def settling(tmp_path_factory):
    """A random model that is sure enough of itself for some canvases to settle."""
    oracle = tiny_model(sharpness=6)
    for name, gain in oracle.named_parameters():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            gain.mul_(0.6)
    oracle.generation_config.eos_token_id = [511]
    return oracle, tiny_checkpoint(tmp_path_factory.mktemp("settling"), oracle)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("stability", [0, 1, 2])
def test_entropy_acceptance_and_stopping_over_several_canvases(settling, backend, stability):
    oracle, folder = settling
    llm, context, steps = sfumato.load(folder, device="cpu", backend=backend), list(range(200, 212)), 12
    settings = {"entropy_bound": 0.1, "confidence_threshold": 0.05, "stability_threshold": stability}
    schedule = theirs.LinearTemperatureScheduleLogitsProcessor(0.4, 0.8, steps)
    sampler = theirs.EntropyBoundSampler(theirs.EntropyBoundSamplerConfig(0.1), 8, 512, steps)
    rule = theirs.StableAndConfidentStoppingCriteria(stability, 0.05)
    # The cpu back end's self-conditioning leaves out the unlikeliest tokens.
    tolerance = 2e-3 if backend == "reference" else 2e-2

    events = list(llm.stream(context, max_tokens=64, seed=1, steps=steps, **settings))
    previous, lengths, accepted = None, [], set()
    for event, following in pairwise(events):
        if isinstance(event, sfumato.Commit):
            context, previous = context + event.token_ids, None
            rule.reset()
            continue
        canvas = torch.tensor([event.input_ids])
        logits = oracle(torch.tensor([context]), decoder_input_ids=canvas, self_conditioning_logits=previous).logits
        previous = schedule(None, logits, steps - event.step)
        entropy = torch.distributions.Categorical(logits=previous).entropy()[0]
        sampler.accept_canvas(canvas, canvas, previous, event.step)
        assert event.entropy == pytest.approx(entropy.tolist(), abs=tolerance)
        assert event.token_ids == previous.argmax(-1)[0].tolist()
        assert event.accepted == sampler.accepted_token_mask[0].tolist()
        ends = rule(previous.argmax(-1), previous).item() or event.step == steps - 1
        assert isinstance(following, sfumato.Commit) == ends
        accepted.add(sum(event.accepted))
        if ends:
            lengths.append(event.step + 1)
            assert following.token_ids == event.token_ids[: len(following.token_ids)]
    assert len(lengths) >= 4 and len(set(lengths)) > 1 and min(lengths) < steps and len(accepted) > 2


def test_rejected_positions_get_the_noise_of_their_step(tiny):
    llm = sfumato.load(tiny, device="cpu")
    drafts = [e for e in llm.stream([7], max_tokens=1, seed=5, steps=4) if isinstance(e, sfumato.Draft)]
    noise = Noise(5, 0, llm.processor.config, SamplerConfig(), CPU)
    assert drafts[0].input_ids == noise.start[0].tolist()
    for before, after in pairwise(drafts):
        rejected = ~torch.tensor(before.accepted)
        assert rejected.any()
        assert torch.equal(torch.tensor(after.input_ids)[rejected], noise.at(before.step).noise[0, rejected])


def test_noise_is_uniform_and_differs_by_seed_canvas_and_step():
    config = DiffusionGemmaConfig()
    draws = [Noise(s, c, config, SamplerConfig(), CPU).at(t) for s in (0, 1, -1) for c in (0, 1) for t in range(20)]
    ids, uniform = (torch.cat([draw[i] for draw in draws]) for i in (0, 1))
    assert len(ids.unique(dim=0)) == len(draws)
    for values in (ids / config.vocab, uniform):
        assert torch.histc(values.float(), 8, 0, 1) / values.numel() == pytest.approx([1 / 8] * 8, abs=0.01)
    assert abs(torch.corrcoef(torch.stack([ids.flatten().float(), uniform.flatten()]))[0, 1]) < 0.02


def test_samples_follow_the_tempered_distribution():
    logits, rows = torch.tensor([2.0, 0.0, -30.0, 1.0]), 1000
    uniform = (torch.arange(rows) + 0.5) / rows
    prediction = Ops(CPU, torch.float32, 0).predict(
        logits.expand(rows, 4), torch.eye(4), 1e4, torch.full((rows,), 0.5), uniform
    )
    assert prediction.sample.bincount(minlength=4) / rows == pytest.approx((logits / 0.5).softmax(0), abs=1e-3)


def test_launching_ahead_changes_no_event_and_wastes_little(settling):
    llm, launches, runs = sfumato.load(settling[1], device="cpu"), [], []
    step = llm.engine.runner.step
    llm.engine.runner.step = lambda *args: launches.append(1) or step(*args)
    for ahead in (False, True):
        llm.engine.runner.runs_ahead = ahead
        launches.clear()
        stream = llm.stream(list(range(200, 212)), max_tokens=64, seed=1, steps=12, confidence_threshold=0.05)
        first = next(stream)
        assert len(launches) == 1 + ahead
        *events, last = stream
        runs.append([first, *events])
        assert last.reply.steps <= len(launches) <= last.reply.steps + 2 * ahead
    assert runs[0] == runs[1]
