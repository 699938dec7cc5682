"""The benchmark does the work that it says it does. No time is asserted."""

import itertools
import json
from dataclasses import replace

import pytest
import torch
from llamas import named_model

from sfumato.bench import speed, synthetic
from sfumato.cli.app import execute
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import Ops
from sfumato.ops.cpu.ops import CpuOps

CPU = torch.device("cpu")
NARROW = DiffusionGemmaConfig(
    vocab=4096, hidden=512, mlp_width=32, expert_width=32, is_sliding=(True, False), canvas=32,
    sliding=gemma_attention(2, 1, 32, 1e4, window=16), full=gemma_attention(2, 1, 32, 1e6),
)  # fmt: skip


@pytest.mark.parametrize(("rows", "hit", "reached"), [(256, 84, 84), (256, 128, 128), (1, 84, 8), (4096, 84, 128)])
def test_routes_reach_the_stated_experts(rows, hit, reached):
    routes = synthetic.fixed_routes(DiffusionGemmaConfig(), 3, rows, hit, CPU).by_expert(128)
    assert (routes.counts > 0).sum() == reached and routes.counts.sum() == rows * 8
    assert all(len(set(row)) == 8 for row in routes.experts.tolist())
    assert routes.counts.max() > 0.6 * rows


@pytest.mark.parametrize("rows", [64, 128])
def test_a_short_canvas_is_routed_as_the_start_of_a_whole_one(rows):
    short, whole = (synthetic.fixed_routes(DiffusionGemmaConfig(), 3, count, 84, CPU) for count in (rows, 256))
    assert torch.equal(short.experts, whole.experts[:rows]) and len(short.experts.unique()) > 64


def test_a_reply_of_so_many_tokens_takes_the_canvases_that_it_needs():
    ops, rows = CpuOps(CPU, torch.float32, 1e-6), []
    predict = ops.predict
    ops.predict = lambda hidden, *rest: rows.append(len(hidden)) or predict(hidden, *rest)
    bench = speed.Bench(synthetic.synthetic_model(replace(NARROW, canvas=128, experts=8), ops, {}), 40, 512)
    assert [len(bench.reply(2, most).token_ids) for most in (16, None, 140)] == [16, 128, 140]
    assert rows == [64, 64, 128, 128, 128, 128, 64, 64]


def test_predictions_are_peaked_then_flat_and_routes_are_fixed():
    ops, entropies, reached = Ops(CPU, torch.float32, 1e-6), [], set()
    predict, experts = ops.predict, ops.experts
    ops.predict = lambda *args: (result := predict(*args), entropies.append(result.entropy.mean().item()))[0]
    ops.experts = lambda x, routes, *rest: reached.add(len(routes.experts.unique())) or experts(x, routes, *rest)
    speed.measure(speed.Bench(synthetic.synthetic_model(NARROW, ops, {}), 40, 128), rounds=1, steps=2)
    assert 0.5 < entropies[2] < 2.8 and 0.5 < entropies[-1] < 2.8  # a few of 16 look-alikes
    assert max(entropies) > 8  # all of 4,096
    assert reached == {8, 84, 128}


def test_parts_add_up_and_leave_the_ops_as_they_were(monkeypatch):
    ops, clock = Ops(CPU, torch.float32, 1e-6), itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))  # so that each call of an op takes one second
    bench = speed.Bench(synthetic.synthetic_model(NARROW, ops, {}), 40, 128)
    before, parts = dict(vars(ops)), bench.parts()
    assert (parts["attention projections"], parts["dense MLP"], parts["head and sampler"]) == (4, 3, 2)
    assert vars(ops) == before


def report(capsys, *arguments):
    assert execute(["bench", "--device", "cpu", "--rounds", "1", "--prompt-tokens", "20", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("quantize", ["q4_0", "Q4_K_M", "none", "fp8"])
def test_the_command_on_random_weights(monkeypatch, capsys, quantize):
    monkeypatch.setattr(synthetic, "real_shape", lambda layers: replace(NARROW, experts=8))
    figures = report(capsys, "--quantize", quantize, "--steps", "4")
    assert (figures["backend"], figures["fallbacks"], figures["prompt_tokens"]) == ("cpu", [], 20)
    assert (figures["tokens_per_forward"], figures["forced_steps"]) == (8, True)
    assert min(figures["step_flat_ms"], figures["first_token_ms"], figures["parts_ms"]["experts"]) > 0


def test_the_command_on_a_model(capsys):
    figures = report(capsys, "--model", "mini")
    assert figures["tokens_per_forward"] > 5 and not figures["forced_steps"] and figures["step_flat_ms"] is None
    assert execute(["bench", "--model", "mini", "--rounds", "1", "--prompt-tokens", "20"]) == 0
    assert "head and sampler" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--quantize q1", "q4_k_m"), ("--model mini --layers 2", "--layers"), ("--prompt x", "needs --model"),
     ("--model mini --prompt-tokens 5000", "at most 1,952")],
)  # fmt: skip
def test_the_commands_refusals(capsys, arguments, message):
    assert execute(["bench", *arguments.split()]) == 1 and message in capsys.readouterr().err


def test_the_command_on_a_model_without_a_canvas(capsys, tmp_path):
    named_model("qwen3").save_pretrained(tmp_path)
    figures = report(capsys, "--model", str(tmp_path), "--quantize", "q8_0")
    assert (figures["step_ms"], figures["commit_ms"], figures["tokens_per_forward"]) == (None, None, 1)
    assert min(figures["prefill_ms"], figures["causal_token_ms"], figures["parts_ms"]["head and sampler"]) > 0
    assert "experts" not in figures["parts_ms"] and figures.keys() == report(capsys, "--model", "mini").keys()
    assert execute(["bench", "--model", str(tmp_path), "--rounds", "1"]) == 0
    assert "dense MLP" in (table := capsys.readouterr().out) and "denoising" not in table
    assert execute(["bench", "--model", str(tmp_path), "--steps", "2"]) == 1 and "canvas" in capsys.readouterr().err
