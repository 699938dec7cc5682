"""Launch the matrix products and the router."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import norms, routing
from sfumato.ops.triton.kernels import product as kernels
from sfumato.ops.triton.layout import Panels
from sfumato.ops.triton.tiles import tile_for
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
        return Stored(weight.codes, weight.scales, weight.format, weight.format, weight.panel)
    if isinstance(weight, Scaled) and fp8_input:
        return Stored(weight.values, weight.scales, "fp8", "fp8")
    if isinstance(weight, Scaled):
        return Stored(weight.values.view(torch.uint8), weight.scales, "fp8_bytes", "q8_0")
    assert isinstance(weight, Tensor), "the weight was not prepared"
    return Stored(weight, None, "plain", "plain")


def reads_fp8(card: Card, weight: Weight) -> bool:
    return isinstance(weight, Scaled) and card.has_fp8


def new_operand(card: Card, dtype: torch.dtype, reader: Weight, rows: int, width: int) -> Operand:
    """A buffer in the form that suits the matrix that will read it."""
    if reads_fp8(card, reader):
        return Scaled(card.empty(FP8, rows, width), card.empty(torch.float32, rows, 1))
    return card.empty(dtype, rows, width)


def parts(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.values, operand.scales) if isinstance(operand, Scaled) else (operand.contiguous(), None)


def product(
    card: Card, dtype: torch.dtype, job: str, x: Operand, weight: Weight, routes: Routes | None = None
) -> Tensor:
    """`job` names the tile, and ends in "gated" if the weight holds a gate and an up projection.

    With routes, the result has a row for each of a token's choices.
    """
    (values, x_scales), w = parts(x), stored(weight, isinstance(x, Scaled))
    rows, gated = len(routes.experts if routes else values), job.endswith("gated")
    halves = 2 if gated else 1
    out = card.empty(dtype, routes.experts.numel() if routes else rows, weight.shape[-2] // halves)
    tile = tile_for(card, job, w.kind, rows, values.element_size())
    tensors = values, x_scales, w.codes, w.scales, out, rows
    shape = out.shape[1], weight.shape[-1], w.format, gated, tile.n, tile.t, w.panel or tile.k
    blocks = cdiv(out.shape[1], tile.n // halves)
    if routes is None:
        card.launch(kernels.dense_product, (cdiv(rows, tile.t), blocks), *tensors, *shape, **tile.options)
        return out
    experts, top_k = weight.shape[0], routes.experts.shape[1]
    grid = blocks, min(len(out), experts + len(out) // tile.t)
    lists = routes.counts, routes.members, None if gated else routes.weights
    strides = w.codes.stride(0), 0 if w.scales is None else w.scales.stride(0)
    card.launch(kernels.routed_product, grid, *tensors, *lists, experts, top_k, *strides, *shape, **tile.options)
    return out


def mlp(card: Card, dtype: torch.dtype, x: Operand, gate_up: Weight, down: Weight, routes: Routes | None) -> Tensor:
    """The dense MLP, or with routes the experts."""
    prefix = "experts_" if routes else ""
    inner = product(card, dtype, prefix + "gated", x, gate_up, routes)
    rounded: Operand = inner
    if reads_fp8(card, down):
        rounded = new_operand(card, dtype, down, *inner.shape)
        card.launch(norms.round_to_fp8, (len(inner),), inner, *parts(rounded), inner.shape[1], num_warps=2)
    return product(card, dtype, prefix + "down", rounded, down, routes)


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
