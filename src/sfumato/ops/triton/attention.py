"""Launch the attention kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import attention as kernels
from sfumato.ops.triton.matmul import new_operand, parts, rounded_for
from sfumato.ops.triton.tiles import tile_for
from sfumato.ops.types import Heads, Operand, Pages
from sfumato.quant import Weight

MAX_SPLITS = 16


def store(card: Card, projected: Tensor, heads: Heads, pages: Pages, eps: float) -> Tensor:
    (rows, width), (_, page, _, size), kv_heads = projected.shape, pages.keys.shape, heads.kv_heads
    queries = card.empty(projected.dtype, rows, heads.query_heads, size)
    card.launch(
        kernels.store, (rows, 3 if kv_heads else 1), projected, heads.query_gain, heads.key_gain, heads.bias,
        heads.cos, heads.sin, queries if heads.query_heads else None, pages.keys, pages.values, pages.table,
        pages.lengths, rows // len(pages.lengths), pages.table.stride(0), eps, heads.query_heads, kv_heads, size, width,
        page, heads.value_norm, heads.scale, num_warps=8 if size > 256 else 4,
    )  # fmt: skip
    return queries


def attend(card: Card, queries: Tensor, pages: Pages, causal: bool, reader: Weight, value_norm: bool) -> Operand:
    (rows, heads, size), (_, page, kv_heads, _) = queries.shape, pages.keys.shape
    requests, padded = len(pages.lengths), max(16, next_power_of_2(size))
    job = "attend_512" if size > 256 else "attend_256"
    tile = tile_for(card, job, "causal" if causal else "", rows, queries.element_size())
    columns = min(tile.n, padded)
    blocks = cdiv(rows // requests * heads // kv_heads, tile.t)
    splits = max(1, min(MAX_SPLITS, tile.waves * card.processors // (padded // columns * blocks * requests * kv_heads)))

    # Normed values have a known bound, so the kernels can write FP8 at once. Others take a pass to find their scale.
    shape = rows, heads * size
    out = new_operand(card, queries.dtype, reader, *shape) if value_norm else card.empty(queries.dtype, *shape)
    partial, log_totals = out, None
    if splits > 1:
        partial = card.empty(queries.dtype, rows, heads, splits, size)
        log_totals = card.empty(torch.float32, rows, heads, splits)
    pools: list[Tensor | TensorDescriptor] = [pages.keys, pages.values]
    if card.hopper and size == padded:
        flat = (pool.view(-1, kv_heads * size) for pool in pages[:2])
        pools = [TensorDescriptor.from_tensor(pool, [tile.k, n]) for pool, n in zip(flat, (size, columns), strict=True)]
    # Shared memory leaves room for one such program, so the compiler should not spill to make room for two.
    registers = {"maxnreg": 255} if columns > 256 else {}
    card.launch(
        kernels.attend, (splits * padded // columns, blocks, requests * kv_heads),
        queries, *pools, pages.table, pages.lengths, *parts(partial), log_totals,
        rows // requests, pages.table.stride(0), splits, heads, kv_heads, size, page, pages.window or 0,
        pages.block * causal, tile.t, tile.k, padded, columns, tile.stagger, **tile.options, **registers,
    )  # fmt: skip
    if splits > 1:
        pieces = next_power_of_2(splits)
        places = max(1, 4096 // (pieces * padded))
        card.launch(
            kernels.join_splits, (cdiv(rows * heads, places),), partial, log_totals, *parts(out), rows * heads, splits,
            heads, size, places, pieces, padded, num_warps=4,
        )  # fmt: skip
    return rounded_for(card, reader, out) if isinstance(out, Tensor) else out
