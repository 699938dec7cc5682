"""Launch the matrix products and the router."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import product as kernels
from sfumato.ops.triton.kernels import routing
from sfumato.ops.triton.layout import Panels
from sfumato.ops.triton.tiles import FP8_GROUP, tile_for
from sfumato.ops.types import Operand, Routes
from sfumato.quant import FP8, Scaled, Weight


class Stored(NamedTuple):
    """A weight as `weight_tile` takes it."""

    codes: Tensor
    scales: Tensor | None
    format: str
    kind: str  # formats of one kind share their tiles
    panel: int | None = None  # the width of tile that the layout dictates, if it does


def stored(weight: Weight, fp8_input: bool = False) -> Stored:
    if isinstance(weight, Panels):
        return Stored(weight.codes, weight.scales, weight.format, "blocks", weight.panel)
    if isinstance(weight, Scaled) and fp8_input:
        return Stored(weight.values, weight.scales, "fp8", "fp8")
    if isinstance(weight, Scaled):
        return Stored(weight.values.view(torch.uint8), weight.scales, "fp8_bytes", "blocks")
    assert isinstance(weight, Tensor), "the weight was not prepared"
    return Stored(weight, None, "plain", "plain")


def new_operand(card: Card, dtype: torch.dtype, reader: Weight | None, rows: int, width: int, groups: int = 1) -> Operand:
    """A buffer in the form that suits the matrix that will read it."""
    if isinstance(reader, Scaled) and card.has_fp8:
        return Scaled(card.empty(FP8, rows, width), card.empty(torch.float32, rows, groups))
    return card.empty(dtype, rows, width)


def parts(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.values, operand.scales) if isinstance(operand, Scaled) else (operand.contiguous(), None)


def product(card: Card, job: str, x: Operand, weight: Weight, out: Operand, routes: Routes | None = None) -> None:
    """`job` names the tile, and ends in "gated" if the weight holds a gate and an up projection."""
    (values, x_scales), w = parts(x), stored(weight, isinstance(x, Scaled))
    rows, features = len(routes.experts if routes else values), out.shape[-1]
    tile = tile_for(card, job, w.kind, rows, values.element_size())
    groups = 0 if x_scales is None else x_scales.shape[-1]
    gated = job.endswith("gated")
    n, k = FP8_GROUP if isinstance(out, Scaled) else tile.n, FP8_GROUP if groups > 1 else w.panel or tile.k
    tensors = values, x_scales, w.codes, w.scales, *parts(out), rows
    shape = features, weight.shape[-1], w.format, gated, groups, n, tile.t, k
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    if routes is None:
        card.launch(kernels.dense_product, (cdiv(rows, tile.t), cdiv(features, n)), *tensors, *shape, **options)
        return
    experts, top_k = weight.shape[0], routes.experts.shape[1]
    most_tiles = min(rows * top_k, experts + rows * top_k // tile.t)
    lists = routes.counts, routes.members, None if gated else routes.weights
    strides = w.codes.stride(0), 0 if w.scales is None else w.scales.stride(0)
    grid = cdiv(features, n), most_tiles
    card.launch(kernels.routed_product, grid, *tensors, *lists, experts, top_k, *strides, *shape, **options)


def mlp(card: Card, dtype: torch.dtype, x: Operand, gate_up: Weight, down: Weight, routes: Routes | None) -> Tensor:
    """The dense MLP, or with routes the experts: then the result has a row for each of a token's choices."""
    rows, prefix = (routes.experts.numel(), "experts_") if routes else (x.shape[0], "")
    width = down.shape[-1]
    inner = new_operand(card, dtype, None if width % FP8_GROUP else down, rows, width, width // FP8_GROUP)
    out = card.empty(dtype, rows, down.shape[-2])
    product(card, prefix + "gated", x, gate_up, inner, routes)
    product(card, prefix + "down", inner, down, out, routes)
    return out


def route(card: Card, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
    (rows, hidden), experts = x.shape, len(router)
    padded, tokens, cut = max(16, next_power_of_2(experts)), 32, 512 // x.element_size()
    cuts = cdiv(hidden, cut)
    partial = card.empty(torch.float32, rows, cuts, padded)
    chosen, weights = card.empty(torch.int32, rows, top_k), card.empty(torch.float32, rows, top_k)
    counts, members = card.empty(torch.int32, experts), card.empty(torch.int32, experts, rows)
    card.launch(
        routing.router_scores, (cdiv(rows, tokens), cuts), x, router, partial, counts, rows,
        hidden, experts, padded, tokens, cut, num_warps=8,
    )  # fmt: skip
    card.launch(
        routing.choose_experts, (rows,), partial, expert_scale, chosen, weights, counts, members, hidden**-0.5,
        experts, top_k, cuts, padded, num_warps=4,
    )  # fmt: skip
    return Routes(chosen, weights, counts, members)
