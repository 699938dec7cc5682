"""Cases for the projections, the MLP, the router and the experts."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor

from sfumato.ops.cases.compare import EXACT, Case
from sfumato.ops.cases.inputs import Inputs, Stacked, describe, on
from sfumato.ops.expert_cache import ExpertCache
from sfumato.ops.random import skewed_routes
from sfumato.ops.reference import Ops
from sfumato.ops.types import Operand
from sfumato.quant import Role


def cases(make: Inputs, rows: int) -> Iterator[Case]:
    config, hidden = make.config, make.config.hidden
    each = (((sum(kind.widths), hidden), (hidden, kind.widths[0])) for kind in config.layers)
    for out, width in dict.fromkeys(chain(*each)):
        for format in make.choices("dense", width):
            inputs = make.operand(format, rows, width), make.matrix("dense", format, out, width)
            yield make.simple("linear", describe(f"{rows} x {width} -> {out}", format), inputs, format)
    # A file may give values more bits than queries and keys.
    (usual, *finer), (*above, values) = make.choices("dense", hidden), config.layers[0].widths
    for format in finer if above else ():
        parts = [make.matrix("dense", f, out, hidden) for f, out in ((usual, sum(above)), (format, values))]
        stacked = make.operand(None, rows, hidden), Stacked(parts)
        yield make.simple("linear", describe(f"{rows} rows, stacked", usual, format), stacked, usual, format)

    for width in dict.fromkeys(filter(None, config.mlp_widths)):
        for pair in _pairs(make, "dense", width):
            x, weights = make.operand(pair[0], rows, hidden), _mlp(make, "dense", pair, width)
            yield make.simple("mlp", describe(f"{rows} rows", *pair), (x, *weights, config.activation), *pair)
    if config.experts:
        for pair in _pairs(make, "experts", config.expert_width):
            yield _experts(make, rows, pair)
        if config.sandwich_norms:  # the kernel is Gemma's router
            yield _route(make, rows)


def offloaded(make: Inputs, rows: int, cpu_copy: bool) -> Iterator[Case]:
    for pair in _pairs(make, "experts", make.config.expert_width):
        yield _experts(make, rows, pair, -(-make.config.experts // 3), cpu_copy)


def _experts(
    make: Inputs, rows: int, pair: tuple[str | None, str | None], host_experts: int = 0, cpu_copy: bool = False
) -> Case:
    config, experts = make.config, make.config.experts
    x, weights = make.operand(pair[0], rows, config.hidden), _mlp(make, "experts", pair, config.expert_width, experts)
    routes = skewed_routes(rows, experts, config.top_k, experts * 2 // 3, make.generator).by_expert(experts)

    def bind(ops: Ops) -> Callable[[], Tensor]:
        if host_experts and ops.name != "reference":
            cache = ExpertCache(config, ops, host_experts, cpu_copy)
            stacks = [cache.add(0, stack.weight) for stack in weights]
        else:
            stacks = on(ops, weights)
        return partial(ops.experts, on(ops, x), routes, stacks[0], stacks[1], config.activation)

    label = describe(f"{rows} rows" + ", offloaded" * bool(host_experts), *pair)
    return make.case("experts", label, lambda ops: [bind(ops)().float().sum(1)], *pair)._replace(bind=bind)


def _route(make: Inputs, rows: int) -> Case:
    experts, hidden, top_k = make.config.experts, make.config.hidden, make.config.top_k
    x, router, scale = make.normal(rows, hidden), make.normal(experts, hidden), make.gain(experts)
    # A near tie may fairly go either way, so such rows are left out of the comparison.
    ranked = (x.float() @ router.float().T * hidden**-0.5).sort(descending=True).values
    clear = (ranked[:, top_k - 1, None] - ranked[:, top_k : top_k + 1] > 1e-3).all(1, keepdim=True)

    def call(ops: Ops) -> list[Operand]:
        routes = ops.route(*on(ops, (x, router, scale, top_k))).by_expert(experts)
        assert routes.counts is not None and routes.members is not None
        by_row = torch.zeros_like(ranked).scatter(1, routes.experts.long(), routes.weights)
        names, places = (torch.arange(rows, device=make.device) < routes.counts[:, None]).nonzero().T
        by_expert, slots = torch.zeros_like(ranked), routes.members[names, places].long()
        by_expert[slots // top_k, names] = routes.weights.flatten()[slots]
        return [by_row * clear, by_expert * clear]

    return Case("route", f"{rows} rows", call, EXACT)


def _pairs(make: Inputs, role: Role, width: int) -> Iterator[tuple[str | None, str | None]]:
    """Formats for an MLP's two matrices: as few pairs as hold every one."""
    first, second = make.choices(role, make.config.hidden), make.choices(role, width, down=True)
    return islice(zip(cycle(first), cycle(second)), max(len(first), len(second)))


def _mlp(make: Inputs, role: Role, pair: tuple[str | None, str | None], width: int, *stack: int) -> list[Any]:
    shapes = (2 * width, make.config.hidden), (make.config.hidden, width)
    return [make.matrix(role, format, *stack, *shape) for format, shape in zip(pair, shapes, strict=True)]
