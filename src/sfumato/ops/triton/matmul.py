"""Launch the matmuls, the embedding's look-up and the router."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from sfumato.config import Activation
from sfumato.ops import reference
from sfumato.ops.offloaded import Offloaded
from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import embed as lookup
from sfumato.ops.triton.kernels import int8, norms, routing
from sfumato.ops.triton.kernels import matmul as kernels
from sfumato.ops.triton.layout import Panels
from sfumato.ops.triton.tiles import tile_for
from sfumato.ops.types import Operand, Routes
from sfumato.quant import FP8, Blocks, Mixed, Scaled, Weight, format_of

SIXTEEN_BITS = {"bf16": torch.bfloat16, "f16": torch.float16}
MIN_EXPERTS = 128  # that a kernel is compiled for, so that parts of a stack share one


class Stored(NamedTuple):
    """A weight as `kernels/decode.py` takes it."""

    tensors: tuple[Tensor | None, ...]  # codes, high bits, scales, factors
    coding: tuple[str, int, int]  # FORMAT, BITS, SPAN
    kind: str  # formats of one kind share their tiles
    panel: int | None = None  # the width of tile that the layout dictates, if it does


def stored(weight: Weight, fp8_input: bool = False) -> Stored:
    if isinstance(weight, Panels):
        (bits, scales, _), tensors = weight.scheme, (weight.codes, weight.high, weight.scales, weight.factors)
        kind = "q8_0" if bits == 8 else "q5" if bits == 5 else "q4_0"
        return Stored(tensors, (scales.name, bits, weight.span), kind, weight.panel)
    if isinstance(weight, Scaled) and fp8_input:
        return Stored((weight.values, None, None, weight.scales), ("fp8", 8, 0), "fp8")
    if isinstance(weight, Scaled):
        return Stored((weight.values.view(torch.uint8), None, None, weight.scales), ("fp8_bytes", 8, 0), "q8_0")
    if isinstance(weight, Blocks) and weight.format in SIXTEEN_BITS:
        weight = as_tensor(weight)
    assert isinstance(weight, Tensor), "the weight was not prepared"
    return Stored((weight, None, None, None), ("plain", 8 * weight.itemsize, 0), "plain")


def as_tensor(weight: Blocks) -> Tensor:
    """The inverse of `Blocks.viewing`."""
    return weight.data.flatten(-2).view(SIXTEEN_BITS[weight.format])


def reads_fp8(card: Card, weight: Weight) -> bool:
    return isinstance(weight.resident if isinstance(weight, Offloaded) else weight, Scaled) and card.has_fp8


def new_operand(card: Card, dtype: torch.dtype, reader: Weight, rows: int, width: int) -> Operand:
    """A buffer in the format that suits the matrix that will read it."""
    if reads_fp8(card, reader):
        return Scaled(card.empty(FP8, rows, width), card.empty(torch.float32, rows, 1))
    return card.empty(dtype, rows, width)


def parts(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return (operand.values, operand.scales) if isinstance(operand, Scaled) else (operand.contiguous(), None)


def rounded_for(card: Card, reader: Weight, x: Tensor) -> Operand:
    """As FP8, with a scale from each row's largest value, if `reader` takes that."""
    if not reads_fp8(card, reader):
        return x
    out = new_operand(card, x.dtype, reader, *x.shape)
    warps = min(16, max(2, next_power_of_2(x.shape[1]) // 2048))
    card.launch(norms.round_to_fp8, (len(x),), x, *parts(out), x.shape[1], num_warps=warps)
    return out


def as_int8(card: Card, x: Tensor, reader: Stored) -> tuple[Tensor, Tensor]:
    """The values, in the order in which `reader` meets them, and their scales."""
    assert reader.panel, "only block-quantised weights take int8"
    (rows, width), blocks = x.shape, 32
    padded = cdiv(width, reader.panel) * reader.panel
    values, scales = card.empty(torch.int8, rows, padded), card.empty(torch.float32, rows, padded // 32)
    card.launch(
        int8.round_to_int8, (rows, cdiv(padded, 32 * blocks)), x, values, scales,
        width, reader.panel, *reader.coding[1:], blocks, num_warps=4,
    )  # fmt: skip
    return values, scales


def embed(card: Card, dtype: torch.dtype, ids: Tensor, embedding: Weight) -> Tensor:
    (vocab, width), w, rows = embedding.shape, stored(embedding), len(ids)
    out, tokens, columns = card.empty(dtype, rows, width), 32, w.panel or 128
    card.launch(
        lookup.embed, (cdiv(rows, tokens), cdiv(width, columns)), ids.contiguous(), *w.tensors, out, rows,
        vocab, width, *w.coding, tokens, columns, num_warps=2,
    )  # fmt: skip
    return out


def project(
    card: Card,
    dtype: torch.dtype,
    job: str,
    x: Operand,
    weight: Weight,
    routes: Routes | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """`job` names the tile. With an activation, the weight holds a gate and an up projection.

    With routes, the result has a row for each of a token's choices.
    """
    rows = routes.experts.numel() if routes else x.shape[0]
    if isinstance(weight, Mixed):  # no one kernel reads a gate and an up projection of different formats
        out = card.empty(dtype, rows, weight.shape[-2])
        for part, columns in zip(weight.parts, columns_of(out, weight), strict=True):
            multiply(card, job, x, part, columns, routes)
        return reference.gated(out, activation) if activation else out
    out = card.empty(dtype, rows, weight.shape[-2] // (2 if activation else 1))
    multiply(card, job, x, weight, out, routes, activation)
    return out


def columns_of(out: Tensor, weight: Mixed) -> tuple[Tensor, ...]:
    """Where each part's matmul goes."""
    return out.split_with_sizes([part.shape[-2] for part in weight.parts], dim=1)


def multiply(
    card: Card,
    job: str,
    x: Operand,
    weight: Weight,
    out: Tensor,
    routes: Routes | None = None,
    activation: Activation | None = None,
) -> None:
    """Into `out`, whose rows may lie apart. With an activation it is half as wide as the weight is tall."""
    (values, x_scales), w = parts(x), stored(weight, isinstance(x, Scaled))
    rows, halves = len(routes.experts if routes else values), 2 if activation else 1
    tile = tile_for(card, job, w.kind, rows, values.element_size(), format_of(weight))
    if tile.int8:
        values, x_scales = as_int8(card, values, w)
    tensors = values, x_scales, *w.tensors, out, rows
    matrix = out.shape[1], weight.shape[-1], *w.coding, activation
    shape = *matrix, out.stride(0), tile.n, tile.t, w.panel or tile.k, tile.stages
    blocks = cdiv(out.shape[1], tile.n // halves)
    if routes is None:
        card.launch(kernels.dense_matmul, (cdiv(rows, tile.t), blocks), *tensors, *shape, **tile.options)
        return
    experts, top_k = weight.shape[0], routes.experts.shape[1]
    grid = blocks, min(len(out), experts + len(out) // tile.t)
    lists = routes.counts, routes.members, routes.weights if job.endswith("down") else None
    strides = (0 if tensor is None else tensor.stride(0) for tensor in w.tensors)
    routed = *lists, experts, max(MIN_EXPERTS, next_power_of_2(experts)), top_k, *strides
    card.launch(kernels.routed_matmul, grid, *tensors, *routed, *shape, **tile.options)


def mlp(
    card: Card,
    dtype: torch.dtype,
    x: Operand,
    gate_up: Weight,
    down: Weight,
    activation: Activation,
    routes: Routes | None,
    out: Tensor | None = None,
) -> Tensor:
    """The dense MLP, or with routes the experts. Of `out`, only the rows that the routes list are written."""
    prefix = "experts_" if routes else ""
    inner = project(card, dtype, prefix + "gated", x, gate_up, routes, activation)
    out = card.empty(dtype, len(inner), down.shape[-2]) if out is None else out
    multiply(card, prefix + "down", rounded_for(card, down, inner), down, out, routes)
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
