"""The benchmark does the work that it says it does. No time is asserted."""

import json
from dataclasses import replace

import pytest
import torch

from sfumato.cli.app import execute
from sfumato.config import AttentionConfig, ModelConfig
from sfumato.evals import speed, synthetic
from sfumato.ops import Ops

CPU = torch.device("cpu")
NARROW = ModelConfig(
    vocab=4096, hidden=512, mlp_width=32, expert_width=32, is_sliding=(True, False), canvas=32,
    sliding=AttentionConfig(2, 1, 32, 1e4, window=16), full=AttentionConfig(2, 1, 32, 1e6),
)  # fmt: skip


@pytest.mark.parametrize(("rows", "hit", "reached"), [(256, 84, 84), (256, 128, 128), (1, 84, 8), (4096, 84, 128)])
def test_routes_reach_the_stated_experts(rows, hit, reached):
    routes = synthetic.fixed_routes(ModelConfig(), 3, rows, hit, CPU).by_expert(128)
    assert (routes.counts > 0).sum() == reached and routes.counts.sum() == rows * 8
    assert all(len(set(row)) == 8 for row in routes.experts.tolist())
    assert routes.counts.max() > 0.6 * rows


def test_predictions_are_peaked_then_flat_and_routes_are_fixed():
    ops, entropies, reached = Ops(CPU, torch.float32, 1e-6), [], set()
    predict, experts = ops.predict, ops.experts
    ops.predict = lambda *args: (result := predict(*args), entropies.append(result.entropy.mean().item()))[0]
    ops.experts = lambda x, routes, *rest: reached.add(len(routes.experts.unique())) or experts(x, routes, *rest)
    speed.measure(speed.Bench(NARROW, ops, {}, 40, 128), rounds=1, steps=2)
    assert 0.5 < entropies[2] < 2.8 and 0.5 < entropies[-1] < 2.8  # a few of 16 look-alikes
    assert max(entropies) > 8  # all of 4,096
    assert reached == {8, 84, 128}


def test_the_command(monkeypatch, capsys):
    monkeypatch.setattr(synthetic, "real_shape", lambda layers: replace(NARROW, experts=8))
    arguments = ["bench", "--device", "cpu", "--rounds", "1", "--prompt-tokens", "20"]
    assert execute([*arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["backend"], report["prompt_tokens"]) == ("cpu", 20) and report["step_ms"] > 0
    assert execute(arguments) == 0 and "denoising step" in capsys.readouterr().out
    assert execute(["bench", "--quantize", "q1"]) == 1 and "quantize" in capsys.readouterr().err
