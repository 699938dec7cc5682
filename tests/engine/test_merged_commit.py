"""A commit shares a pass with the next canvas's first step, where that saves a read of the weights."""

from functools import partial

import pytest
import torch
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.llm import LLM
from sfumato.runners import model_runner
from sfumato.runners.model_runner import ModelRunner

PROMPT = list(range(200, 237))
on_cpu = partial(sfumato.load, device="cpu")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return tiny_checkpoint(tmp_path_factory.mktemp("wide"), tiny_model(canvas=256, **layers))


def run(llm, most, steps=2):
    """Every draft and commit, and the rows of each pass over the first layer's experts."""
    model, rows = llm.engine.runner.model, []
    experts, first = model.ops.experts, model.layers[0].experts_down

    def counted(x, routes, gate_up, down, activation):
        rows.extend([len(routes.experts)] * (down is first))
        return experts(x, routes, gate_up, down, activation)

    model.ops.experts = counted
    *events, _ = llm.stream(PROMPT, max_tokens=most, steps=steps, seed=1, ignore_eos=True, logprobs=2)
    model.ops.experts = experts
    return events, rows[1:]  # without the prompt's


def merging(folder, **options):
    """The cpu back end gains nothing by it, but its rows do not depend on each other, so it shows any difference."""
    llm = on_cpu(folder, **options)
    llm.engine.runner.model.ops.merges_commits = True
    return llm


def rebuilt(llm, **options):
    runner = ModelRunner(llm.engine.runner.model, 4096, **options)
    return LLM(runner, llm.processor.chat_format, sfumato.SamplingParams(), llm.processor.stop_ids)


@pytest.mark.parametrize("quantize", [None, "q4_0", "fp8"])
def test_results_and_the_cache_are_those_of_two_passes_bit_for_bit(tiny, quantize):
    merged, apart = (load(tiny, quantize=quantize, context=256) for load in (merging, on_cpu))
    (ours, fewer), (theirs, rows) = run(merged, 48), run(apart, 48)  # far past the window, and across a page
    assert ours == theirs and (fewer, rows) == ([8, 8] + [16, 8] * 5, [8] * 17)
    assert all(map(torch.equal, merged.engine.runner.storage.layers, apart.engine.runner.storage.layers))
    assert merged.engine.stats.prefilled == apart.engine.stats.prefilled


def test_a_short_canvas_takes_in_a_whole_commit(wide):
    assert run(merging(wide), 520, steps=1)[1] == [256, 512, 320]


def test_not_where_the_cache_has_no_room_for_both(wide):
    llm = merging(wide)
    events, rows = run(rebuilt(llm, chunk=256), 270, steps=1)
    assert rows == [256, 256, 64] and events == run(llm, 270, steps=1)[0]


def test_not_where_an_adapter_gives_the_encoder_its_own_layers(tiny):
    llm = merging(tiny)
    model = llm.engine.runner.model
    model.encoder_layers = torch.nn.ModuleList(model.layers)
    assert run(llm, 16)[1] == [8] * 5


def test_a_gpu_needs_one_more_graph_for_each_size_however_long_the_reply(wide, monkeypatch):
    shapes = set()

    def graphed(function):
        def replay(*inputs):
            shapes.add((function.__name__, *(one.shape for one in inputs)))
            return function(*inputs)

        return replay

    llm, limits = on_cpu(wide), (1290, 350, 9)  # the first outlasts the sliding pool
    eager = [run(llm, most)[0] for most in limits]
    monkeypatch.setattr(model_runner, "Graphed", graphed)
    ops = llm.engine.runner.model.ops
    ops.capturable = ops.merges_commits = True
    llm = rebuilt(llm)
    assert [run(llm, most)[0] for most in limits] == eager
    steps = sorted((shape[3][1], len(shape) > 11) for shape in shapes if shape[0] == "step_pass")
    assert steps == [(rows, merged) for rows in (64, 128, 256) for merged in (False, True)]


def test_a_failure_in_the_pass_ends_only_its_request(tiny, monkeypatch):
    llm = merging(tiny)
    before = run(llm, 16)[0]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(llm.engine.runner.model, "commit_and_denoise", lambda *_: 1 / 0)
        llm.generate(PROMPT[1:], max_tokens=16, steps=1, ignore_eos=True)
    assert run(llm, 16)[0] == before
