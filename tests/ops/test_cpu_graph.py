"""One-token passes on the CPU are recorded and replayed. That must change no bit, whatever runs between the kernels."""

import pytest
import torch
from ops.shapes import llama

from sfumato.bench.synthetic import synthetic_model
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import Reader
from sfumato.ops.cpu import CpuOps
from sfumato.quant import Adapted, recipe_named
from sfumato.runners.model_runner import ModelRunner

GEMMA = DiffusionGemmaConfig(
    vocab=300, hidden=64, mlp_width=64, experts=6, top_k=2, expert_width=32, canvas=8, is_sliding=(True, False),
    sliding=gemma_attention(4, 2, 32, 1e4, window=20), full=gemma_attention(4, 1, 64, 1e6, 0.25),
)  # fmt: skip


@pytest.fixture
def ops():
    return CpuOps(torch.device("cpu"), torch.float32, 1e-6)


@pytest.mark.parametrize("config", [GEMMA, llama(96, 64, 3, 1, 64, (None, 20), qkv_bias=True)], ids=["gemma", "qwen2"])
@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_replayed_tokens_in_any_batch_equal_one_long_pass(ops, config, quantize):
    model = synthetic_model(config, ops, recipe_named(quantize))
    layer = model.layers[0]
    rows, width = layer.output.shape
    model.set_weight("layers.0.output", Adapted(layer.output, torch.randn(4, width) / 9, torch.randn(rows, 4)))
    runner, ids = ModelRunner(model, 512, slots=6), torch.randint(config.vocab, (3, 70)).tolist()
    whole = [runner.forward([runner.cache.open()], [own])[0].rows for own in ids]
    tables = [runner.cache.open() for _ in ids]
    for at in range(70):  # past a page and the window, with graphs of three sizes that share their memory
        batches = [slice(3)] if at % 2 else [slice(2), slice(2, 3)]
        results = [one for some in batches for one in runner.forward(tables[some], [[own[at]] for own in ids[some]])]
        assert all(torch.equal(one.rows[0], own[at]) for one, own in zip(results, whole, strict=True))


def test_a_replay_runs_no_python_and_sees_weights_change(ops):
    gain, calls = torch.ones(8), []

    def function(x):
        calls.append(x)
        return (ops.norm(x + 1, Reader(gain, gain)).mul_(2),)

    replayed, inputs = ops.replayed(function), torch.randn(9, 2, 8)
    results = [replayed(x)[0] for x in inputs]
    assert len(calls) < 5
    assert all(torch.equal(result, function(x)[0]) for result, x in zip(results, inputs, strict=True))
    gain.zero_()
    assert not replayed(inputs[0])[0].any()


def test_a_host_read_is_refused(ops):
    replayed = ops.replayed(lambda x: (x * x.sum().item(),))
    with pytest.raises(RuntimeError, match="cannot be captured"):
        for _ in range(5):
            replayed(torch.ones(2))
