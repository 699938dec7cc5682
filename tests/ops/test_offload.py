"""Experts in host memory, with the CPU playing the card."""

import statistics
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import sfumato
from sfumato.bench.synthetic import synthetic_weight
from sfumato.loading.loader import Loader
from sfumato.loading.memory import FreeMemory, planning
from sfumato.models import build
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import ExpertCache, Ops, Routes, offloaded
from sfumato.ops.offloaded import HostMemory, Offloaded, tensors_of
from sfumato.quant import Mixed, pack, unpack
from sfumato.runners.model_runner import ModelRunner

CPU = torch.device("cpu")
CONFIG = DiffusionGemmaConfig(
    vocab=64, hidden=256, mlp_width=64, experts=5, top_k=2, expert_width=64, canvas=8, is_sliding=(True, False) * 2,
    sliding=gemma_attention(2, 1, 32, 1e4, window=16), full=gemma_attention(2, 1, 32, 1e6),
)  # fmt: skip
FORMATS = [("q4_k", "q8_0"), ("q4_0", "q5_0"), (None, None), ("nvfp4", "fp8")]  # each layer's gate and up, and down
PLAIN = Ops(CPU, torch.float32, CONFIG.eps)
# Experts 0 and 1 begin on the card. Of the others, 2 gets no row, 3 gets one and 4 gets three.
ROUTES = Routes(torch.tensor([[0, 4], [4, 1], [3, 4], [1, 0]]), torch.linspace(0.2, 1, 8).view(4, 2))


def source(slot):
    format = None if slot.experts_of is None else FORMATS[slot.experts_of][slot.name.endswith("down")]
    return synthetic_weight(CONFIG, slot, {"experts": format} if format else {}, CPU, torch.float32)


def stacks(formats=("q4_0", "q8_0")):
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(5, *shape, generator=generator) / 8 for shape in ((64, 64), (64, 32)))
    return [pack(each, format) if format else each for each, format in zip(values, formats, strict=True)]


def use(cache, stack, experts, passes):
    for _ in range(passes):
        cache.before_pass()
        stack.placement.count(torch.isin(stack.placement.order, torch.tensor(experts)).int())


def resident(stack):
    return sorted(stack.placement.order[: stack.placement.resident].tolist())


@pytest.mark.parametrize("host_experts", [1, 3, 5])
def test_offloaded_equals_resident_before_and_after_trades(host_experts):
    def logits(model):
        runner = ModelRunner(model, 64)
        table = runner.cache.open()
        runner.prefill(table, list(range(20)))
        return runner.canvas_logits(table, list(range(8)), None)

    cache, expected = ExpertCache(CONFIG, PLAIN, host_experts), logits(build(CONFIG, PLAIN, source, {}))
    model = build(CONFIG, PLAIN, source, {}, cache)
    assert torch.equal(logits(model), expected)
    downs = [layer.experts_down for layer in model.layers]
    assert len({down.staging.data_ptr() for down in downs}) == 1
    for down in downs:
        down.placement.hits[-1] = 50
    for _ in range(2):  # the runner itself lets them trade
        assert torch.equal(logits(model), expected)
    assert all((4 in resident(down)) == (host_experts < 5) for down in downs)


def test_loading_holds_one_stack_at_a_time():
    ops, made = Ops(CPU, torch.float32, CONFIG.eps), []

    def prepare(weight, role):
        assert not any(storage() for storage in made)
        made.extend(weakref.ref(t.untyped_storage()) for t in tensors_of(weight) if role == "experts")
        return weight

    ops.prepare = prepare
    build(CONFIG, ops, source, {}, ExpertCache(CONFIG, ops, 2))
    assert len(made) >= 8


def test_any_layout_makes_the_trip(triton_ops):
    ops, values = triton_ops(torch.float32), torch.randn(5, 24, 256)
    weights = [pack(values.to(ops.device), format) for format in ("q4_0", "q6_k", "nvfp4", "fp8")]
    weights.append(Mixed((weights[0], values.to(ops.device)[:, 5:])))
    cache = ExpertCache(replace(CONFIG, is_sliding=(True,) * 5), ops, 3)
    for stack, weight in zip([cache.add(*each) for each in enumerate(weights)], weights, strict=True):
        assert torch.equal(unpack(stack, torch.float32), unpack(weight, torch.float32))


def test_the_card_comes_to_hold_the_most_used_and_chance_moves_nothing():
    cache = ExpertCache(CONFIG, PLAIN, 3)
    stack = cache.add(0, stacks()[0])
    use(cache, stack, [1, 3], 9)
    assert resident(stack) == [1, 3]
    generator = torch.Generator().manual_seed(0)
    for _ in range(300):
        use(cache, stack, torch.randperm(5, generator=generator)[:3].tolist(), 1)
    settled, moves = resident(stack), 0
    for _ in range(300):
        use(cache, stack, torch.randperm(5, generator=generator)[:3].tolist(), 1)
        settled, moves = resident(stack), moves + (resident(stack) != settled)
    assert moves <= 3
    use(cache, stack, [0, 2], 60)
    assert resident(stack) == [0, 2]


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("at", range(7))
def test_ctrl_c_in_a_trade_loses_no_weight(monkeypatch, at, after):
    cache, weights, copy, calls = ExpertCache(CONFIG, PLAIN, 3), stacks(), torch.Tensor.copy_, iter(range(99))
    held = [cache.add(0, weight) for weight in weights]
    use(cache, held[0], [1], 2)
    held[0].placement.hits[4] = 50

    def interrupted(*inputs, **options):
        if next(calls) != at:
            return copy(*inputs, **options)
        if after:
            copy(*inputs, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch.Tensor, "copy_", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cache.before_pass()
    cache.before_pass()
    assert resident(held[0]) == [1, 4]
    assert all(torch.equal(a.unpack(slice(None)), b.unpack(slice(None))) for a, b in zip(held, weights, strict=True))


@pytest.mark.parametrize("programs", [0, 8], ids=["copy engine", "kernel"])
@pytest.mark.parametrize("formats", [("q4_0", "q8_0"), ("fp8", "fp8"), (None, None)])
def test_a_pass_copies_only_the_routed_experts_and_changes_no_result(triton_ops, programs, formats):
    ops = triton_ops(torch.float32)
    ops.card.tuned["fetch", "", ""] = programs
    cache, weights = (
        ExpertCache(CONFIG, ops, 3),
        [offloaded.map_tensors(w, lambda t: t.to(ops.device)) for w in stacks(formats)],
    )
    held, x = [cache.add(0, weight) for weight in weights], torch.randn(4, 64, device=ops.device)
    routes = Routes(*(tensor.to(ops.device) for tensor in ROUTES[:2]))
    expected = ops.experts(x, routes, *(ops.prepare(weight, "experts") for weight in weights), "gelu_tanh")
    for stack in held:
        stack.staging.fill_(255)
    assert torch.equal(ops.experts(x, routes, *held, "gelu_tanh"), expected)
    assert [[bool((record == 255).all()) for record in stack.staging] for stack in held] == [[True, False, False]] * 2
    assert held[0].placement.hits.tolist() == [2, 2, 0, 1, 3]


@pytest.mark.parametrize(("few", "copied"), [(1, [False, False, True]), (3, [False, False, False])])
def test_experts_of_few_rows_go_to_the_cpu_and_are_not_copied(triton_ops, few, copied):
    ops = triton_ops(torch.float32)
    ops.card.tuned["cpu_experts", "", "token"] = few
    cache = ExpertCache(CONFIG, ops, 3, cpu_copy=True)
    held = [cache.add(0, offloaded.map_tensors(weight, lambda t: t.to(ops.device))) for weight in stacks()]
    held[0].staging.fill_(255)
    only_resident = ROUTES._replace(experts=torch.tensor([[0, 1]] * 4))
    for routes in (ROUTES, only_resident, ROUTES):  # the recorded call reads its buffers anew
        x = torch.randn(4, 64)
        ours = ops.experts(x.to(ops.device), Routes(*(t.to(ops.device) for t in routes[:2])), *held, "gelu_tanh")
        theirs = PLAIN.experts(x, routes, *stacks(), "gelu_tanh").sum(1)
        assert ((ours.sum(1).cpu() - theirs).norm(dim=1) < 0.03 * theirs.norm(dim=1)).all()
    assert [bool((record != 255).any()) for record in held[0].staging] == copied


def test_graphs_need_the_kernel_that_copies(triton_ops):
    for programs in (0, 8):
        ops = triton_ops(torch.float32)
        ops.card.tuned["fetch", "", ""], ops.capturable = programs, True
        ExpertCache(CONFIG, ops, 3).add(0, torch.ones(5, 8, 8, device=ops.device))
        assert ops.capturable == bool(programs)


def test_pinned_memory_comes_in_powers_of_two_and_its_lack_is_reported_once(monkeypatch):
    empty, pinned = torch.empty, []

    def limited(size, pin_memory=False, **options):
        if pin_memory and len(pinned) == 2:
            raise RuntimeError("CUDA error: out of memory")
        pinned.extend([size] * pin_memory)
        return empty(size, **options)

    monkeypatch.setattr(torch, "empty", limited)
    monkeypatch.setattr(offloaded, "_CHUNK", 4096)
    memory = HostMemory(pinned=True)
    with pytest.warns(sfumato.FallbackWarning, match="pinned") as caught:
        sizes = [len(memory.take(size)) for size in (1536, 1536, 5120, 5120, 5120)]
    assert (pinned, sizes[1:3], len(caught), memory.pinned) == ([4096, 8192], [1536, 5120], 1, False)


def test_a_16_gb_card_copies_under_half_of_what_it_lacks(monkeypatch):
    """Whole layers would be 5.2 GiB. Trades count too."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.delitem(sys.modules, "offload", raising=False)
    import offload

    host_experts = offload.planned(16).host_experts
    assert statistics.mean(offload.copied(host_experts, offload.benchmark_routes, 16)) < 2.6
    assert statistics.mean([*offload.copied(host_experts, offload.redrawn_routes, 16)][-4:]) < 2.6


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_load_on_a_small_card_warns_of_the_cost_and_gives_the_same_reply(tiny, monkeypatch, quick_interpreter, backend):
    if backend == "triton":  # of the check at load, only what offloading adds
        monkeypatch.setattr("sfumato.ops.triton.cases_for", lambda *_: [])
    where = {"device": "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu", "backend": backend}
    loader, options = Loader(tiny, **where), {"seed": 0, "max_tokens": 8, "steps": 1}
    expected = sfumato.load(tiny, **where).generate([5, 6], **options).token_ids
    whole = replace(loader.start(loader.open())[1], free=FreeMemory(1e12, 1e12))
    monkeypatch.setattr(planning, "free_memory", lambda device: FreeMemory(1e12, whole.on_device - 1))
    with pytest.warns(sfumato.FallbackWarning, match=r"1 of each layer's \d+ experts stay in host memory.*estimated"):
        llm = sfumato.load(tiny, **where)
    assert all(isinstance(layer.experts_down, Offloaded) for layer in llm.engine.runner.model.layers)
    assert (llm.generate([5, 6], **options).token_ids, llm.fallbacks) == (expected, [])
