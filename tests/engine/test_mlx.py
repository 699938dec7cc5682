"""Whole models on MLX, against the reference back end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from gemmas import gemma
from releases import write_release
from tiny import tiny_checkpoint

import sfumato
from sfumato.cli.app import execute
from sfumato.cli.checkup import SMALL
from sfumato.cli.commands.pull import best_release
from sfumato.loading.loader import Loader
from sfumato.loading.memory import GIB, FreeMemory
from sfumato.outputs import Draft

mx = pytest.importorskip("mlx.core", exc_type=ImportError)
IDS = torch.randint(110, 500, (150,), generator=torch.Generator().manual_seed(0)).tolist()
STEPS = {"mode": "diffusion", "steps": 4, "seed": 3, "ignore_eos": True}


def both(model, **options):
    return [sfumato.load(model, "cpu", "float32", backend, **options) for backend in ("mlx", "reference")]


def error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def drafts(llm, prompt, **options):
    events = llm.stream(prompt, max_tokens=2 * llm.processor.config.canvas, **STEPS, **options)
    return [event for event in events if isinstance(event, Draft)]


def assert_same(mlx, reference, **options):
    assert mlx.backend == "mlx" and len(IDS) > (mlx.processor.config.window or 0)
    assert error(mlx.logits(IDS), reference.logits(IDS)) < 1e-4
    if mlx.processor.config.canvas:
        mlx.engine.runner.model.ops.shortens_canvases = False
        for ours, theirs in zip(drafts(mlx, IDS, **options), drafts(reference, IDS, **options), strict=True):
            assert (ours.input_ids, ours.token_ids, ours.accepted) == (
                theirs.input_ids,
                theirs.token_ids,
                theirs.accepted,
            )
            assert ours.entropy == pytest.approx(theirs.entropy, abs=2e-3)


@pytest.mark.parametrize("quantize", [None, "q4_0", "fp8"])
def test_logits_and_steps_past_the_window(tiny, quantize):
    assert_same(*both(tiny, quantize=quantize), pins={1: 200} if quantize else None)


@pytest.mark.parametrize("kind", ["mlx4", "mlx5", "mlx6", "mlx-mxfp4", "mlx-mxfp8", "nvidia", "autoround"])
def test_releases_keep_their_size(oracle, tmp_path, kind):
    write_release(tmp_path, kind, oracle)
    assert_same(*(pair := both(tmp_path)))
    loader = Loader(tmp_path, backend="mlx")
    held = [
        pair[0].engine.runner.model.get_weight(f"layers.{n}.experts_{part}")
        for n in [0]
        for part in ("gate_up", "down")
    ]
    assert loader.footprint(loader.open()).experts[0] == sum(one.nbytes for one in held)
    assert held[0].coding["bits"] == {"mlx5": 5, "mlx6": 6, "mlx-mxfp8": 8}.get(kind, 4)


@pytest.mark.parametrize("kind", ["moe", "dense", "e2b"])
def test_gemma_4(tmp_path, kind):
    assert_same(*both(tiny_checkpoint(tmp_path, gemma(kind))))


def test_an_adapter(tiny, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,response\nhi,there\n")
    flags = [
        "--data",
        tmp_path / "rows.csv",
        "--out",
        tmp_path / "a",
        "--steps",
        2,
        "--batch",
        2,
        "--learning-rate",
        0.01,
    ]
    assert execute(["train", "--model", *map(str, [tiny, *flags])]) == 0
    assert_same(*(pair := both(tiny, adapter=tmp_path / "a")))
    assert error(pair[0].logits(IDS), sfumato.load(tiny, backend="mlx").logits(IDS)) > 0.01


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_shared_passes_the_prefix_cache_and_other_threads(tiny, mode):
    (mlx, reference), prompts = both(tiny), [IDS, IDS[:140] + IDS[:5], IDS[:70]]
    mlx.engine.runner.model.ops.shortens_canvases = False
    options = {"mode": mode, "max_tokens": 12, "seed": 1, "ignore_eos": True} | (
        {"steps": 3} if mode != "causal" else {}
    )
    wanted = [reply.token_ids for reply in reference.generate_batch(prompts, **options)]
    assert [reply.token_ids for reply in mlx.generate_batch(prompts, **options)] == wanted
    assert mlx.engine.stats.served > mlx.engine.stats.passes
    with ThreadPoolExecutor(3) as pool:
        again = list(pool.map(lambda prompt: mlx.generate(prompt, **options), prompts))
    assert [reply.token_ids for reply in again] == wanted and all(reply.usage.cached_tokens for reply in again)


def test_a_pass_is_evaluated_once_and_never_read_before(tiny, monkeypatch):
    from sfumato.ops.mlx import lazy

    llm, calls = sfumato.load(tiny, backend="mlx", quantize="q4_0"), []
    llm.engine.runner.synchronize = lambda: None  # it has nothing left to do, but would be counted
    evaluate, runner = mx.eval, llm.engine.runner
    monkeypatch.setattr(mx, "eval", lambda *arrays: calls.append("eval") or evaluate(*arrays))
    monkeypatch.setattr(lazy, "tensor", lambda *_: pytest.fail("a lazy tensor was read inside a pass"))
    for name in ("step", "forward", "prefill"):
        run = getattr(runner, name)
        monkeypatch.setattr(runner, name, lambda *args, name=name, run=run: calls.append(name) or run(*args))
    drafts(llm, IDS, pins={0: 200})
    llm.generate(IDS[::-1], mode="causal", max_tokens=3, lookup=False)
    assert calls.count("step") == 8 and "forward" in calls
    assert calls[1::2] == ["eval"] * (len(calls) // 2) and "eval" not in calls[::2]


def test_a_pass_that_fails_does_not_spoil_another_thread(tiny, monkeypatch):
    llm, failures = sfumato.load(tiny, backend="mlx"), []
    wanted = llm.generate(IDS[::-1], max_tokens=4, **STEPS).token_ids
    with monkeypatch.context() as patch:
        patch.setattr(llm.engine.runner.model.ops, "evaluated", lambda *_: 1 / 0)
        patch.setattr(threading, "excepthook", failures.append)
        (thread := threading.Thread(target=llm.generate, args=[IDS])).start()
        thread.join()
    assert failures and llm.generate(IDS[::-1], max_tokens=4, **STEPS).token_ids == wanted


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr("sfumato.ops.mlx.is_apple_silicon", lambda: True)
    monkeypatch.setattr("sfumato.ops.mlx._passed", set())


def test_on_a_mac_it_is_the_default(mac, tiny, monkeypatch):
    llm = sfumato.load(tiny)
    assert (llm.backend, llm.engine.runner.model.ops.dtype) == ("mlx", torch.bfloat16)
    ours, theirs = (one.logits(IDS[:40]) for one in (llm, sfumato.load(tiny, "cpu")))
    assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.05
    assert [sfumato.load(tiny, "cpu").backend, sfumato.load("mini").backend] == ["cpu", "cpu"]
    for gib, release in ((48, "mlx-8bit"), (24, "mlx-4bit")):
        monkeypatch.setattr("sfumato.loading.memory.planning.free_memory", lambda _, gib=gib: FreeMemory(gib * GIB))
        assert best_release(None).short == release


def test_what_it_cannot_run_or_gets_wrong_runs_on_cpu(mac, tiny, tmp_path, monkeypatch):
    from masked import saved

    with pytest.warns(sfumato.FallbackWarning, match="running on the cpu back end: masked models"):
        assert sfumato.load(saved("llada", tmp_path / "llada")).backend == "cpu"
    monkeypatch.setattr(mx.fast, "rope", lambda x, *_, **__: x)
    with pytest.warns(sfumato.FallbackWarning, match="running on the cpu back end: MLX's store is off"):
        assert sfumato.load(tiny).backend == "cpu"


def test_bench_and_doctor(tiny, capsys, monkeypatch):
    monkeypatch.setattr("sfumato.bench.synthetic.real_shape", lambda _: replace(SMALL, canvas=16, vocab=512))
    assert execute(["bench", "--backend", "mlx", "--quantize", "q4_k_m", "--rounds", "1", "--prompt-tokens", "20"]) == 0
    assert execute(["bench", "--model", str(tiny), "--backend", "mlx", "--rounds", "1", "--prompt-tokens", "20"]) == 0
    assert execute(["doctor", "--model", str(tiny), "--backend", "mlx"]) == 0
    assert capsys.readouterr().out.count("mlx") >= 3
