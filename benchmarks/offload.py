"""The GiB that a step of Q4_K_M copies on a small card, trades included: `python benchmarks/offload.py`.

It needs no GPU. The plan and the cache are the real ones, on stand-in experts that count at their real size.
"""

import statistics
from functools import cache
from unittest import mock

import torch

from sfumato.bench.synthetic import REAL_EXPERTS_HIT, fixed_routes, real_shape, synthetic_footprint
from sfumato.loading.memory import GIB, FreeMemory, plan
from sfumato.ops import ExpertCache, Ops

CONFIG, CPU, STEPS, CANVASES = real_shape(), torch.device("cpu"), 16, 6
FOOTPRINT = synthetic_footprint(CONFIG, torch.bfloat16, "q4_k_m")


@cache
def benchmark_routes(layer, step):
    return fixed_routes(CONFIG, layer, CONFIG.canvas, REAL_EXPERTS_HIT, CPU).experts


@cache
def redrawn_routes(layer, step, drift=0):
    """Each row draws anew from all the experts, as skewed as reaches about 84. Each canvas reranks `drift` of them."""
    generator = torch.Generator().manual_seed(layer)
    ranking = torch.randperm(CONFIG.experts, generator=generator)
    for _ in range(step // STEPS):
        moving = torch.randperm(CONFIG.experts, generator=generator)[:drift]
        ranking[moving] = ranking[moving.roll(1)]
    popularity = torch.arange(1.0, CONFIG.experts + 1).pow(-2.05).expand(CONFIG.canvas, -1)
    return ranking[torch.multinomial(popularity, CONFIG.top_k, generator=generator.manual_seed(1000 * step + layer))]


ROUTES = {
    "the benchmark's": benchmark_routes,
    "redrawn each step": redrawn_routes,
    "a quarter reranked each canvas": lambda *at: redrawn_routes(*at, drift=32),
    "all reranked each canvas": lambda *at: redrawn_routes(*at, drift=128),
}


def planned(gib):
    free = FreeMemory(64 * GIB, (gib - 0.6) * GIB)
    with mock.patch("sfumato.loading.memory.planning.default_backend", return_value="triton"):
        return plan(CONFIG, FOOTPRINT, torch.device("cuda:0"), torch.bfloat16, free=free)


def copied(host_experts, routes, steps):
    """For each step."""
    experts = ExpertCache(CONFIG, Ops(CPU, torch.float32, CONFIG.eps), host_experts)
    stacks = [experts.add(layer, torch.zeros(CONFIG.experts, 1, 1)) for layer in range(len(CONFIG.layers))]
    for step in range(steps):
        before, total = [stack.placement.order.clone() for stack in stacks], 0
        experts.before_pass()
        for layer, (stack, size) in enumerate(zip(stacks, FOOTPRINT.experts, strict=True)):
            order, resident = stack.placement.order, stack.placement.resident
            stack.placement.count(rows := routes(layer, step).flatten().bincount(minlength=CONFIG.experts)[order].int())
            total += int(rows[resident:].count_nonzero() + (order != before[layer]).sum()) * size / CONFIG.experts
        yield total / GIB


def main():
    print(f"{'card':5}{'routes':32}{'reached':>8}{'first step':>12}{'first canvas':>14}{'later':>8}")
    for gib in (16, 12, 8):
        for name, routes in ROUTES.items():
            each = list(copied(planned(gib).host_experts, routes, STEPS * CANVASES))
            reached = statistics.mean(len(routes(layer, 0).unique()) for layer in range(len(CONFIG.layers)))
            first, later = statistics.mean(each[:STEPS]), statistics.mean(each[STEPS:])
            print(f"{gib:<5}{name:32}{reached:8.0f}{each[0]:12.2f}{first:14.2f}{later:8.2f}", flush=True)


if __name__ == "__main__":
    main()
