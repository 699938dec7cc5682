"""Launch the head's kernels and the acceptance kernel."""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import accept as acceptance
from sfumato.ops.triton.kernels import head
from sfumato.ops.triton.matmul import as_int8, stored
from sfumato.ops.triton.tiles import tile_for
from sfumato.ops.types import Prediction, Verdict
from sfumato.quant import Weight, format_of

# A row with more tokens that matter takes the dense matmul. At this many in every row, gathering costs as much.
MAX_LISTED = 1024


def predict(
    card: Card, hidden: Tensor, embedding: Weight, cap: float | None, temperature: Tensor, uniform: Tensor
) -> Prediction:
    rows, (vocab, width), w = len(hidden), embedding.shape, stored(embedding)
    kind = "wide" if w.panel == 128 else w.kind
    tile, flat = (tile_for(card, job, kind, rows, hidden.itemsize, format_of(embedding)) for job in ("head", "flat"))
    x = as_int8(card, hidden, w) if tile.int8 else (hidden, None)
    tiles, flat_columns = cdiv(vocab, tile.n), w.panel or flat.n
    flat_grid = cdiv(rows, flat.t), cdiv(width, flat_columns)
    splits = max(1, card.processors // (flat_grid[0] * flat_grid[1]))

    f32, i32 = torch.float32, torch.int32
    relative = card.empty(f32 if hidden.dtype == f32 else torch.float16, rows, tiles, tile.n)
    stats, factors, totals = card.empty(f32, rows, 4, tiles), card.empty(f32, rows, tiles), card.empty(f32, rows)
    live_tiles, listed, shares = (card.empty(dtype, rows, MAX_LISTED) for dtype in (i32, i32, f32))
    counts, partial = card.empty(i32, rows), card.empty(f32, rows, splits, width)
    best, sample, entropy = (card.empty(dtype, rows) for dtype in (torch.int64, torch.int64, f32))
    expected = card.empty(hidden.dtype, rows, width)

    card.launch(
        head.head_tiles, (cdiv(rows, tile.t), tiles), *x, *w.tensors, temperature, relative, stats, rows,
        cap, vocab, width, *w.coding, tile.t, tile.n, w.panel or tile.k, tile.stages, **tile.options,
    )  # fmt: skip
    card.launch(
        head.head_rows, (rows,), relative, stats, uniform, best, sample, entropy, factors, totals,
        live_tiles, listed, shares, counts, vocab, tile.n, MAX_LISTED, num_warps=8,
    )  # fmt: skip
    card.launch(
        head.expect_flat, (*flat_grid, splits), relative, factors, counts, *w.tensors, partial, rows,
        vocab, width, *w.coding, getattr(tl, str(hidden.dtype).removeprefix("torch.")), tile.n,
        splits, flat.t, flat_columns, flat.k, **flat.options,
    )  # fmt: skip
    columns = w.panel or 256
    card.launch(
        head.expect_rows, (rows, cdiv(width, columns)), listed, shares, counts, totals, partial, *w.tensors,
        expected, vocab, width, *w.coding, MAX_LISTED, splits, columns, num_warps=max(1, columns // 64),
    )  # fmt: skip
    return Prediction(best, sample, entropy, expected)


def accept(
    card: Card, prediction: Prediction, noise: Tensor, previous: Tensor, streak: Tensor, rule: Tensor
) -> Verdict:
    requests, canvas = noise.shape
    ids, accepted = card.empty(torch.int64, requests, canvas), card.empty(torch.bool, requests, canvas)
    verdict = Verdict(ids, accepted, card.empty(torch.int64, requests), card.empty(torch.int64, requests))
    card.launch(
        acceptance.accept, (requests,), *prediction[:3], noise, previous, streak, rule, *verdict,
        canvas, rule.stride(0), num_warps=8,
    )  # fmt: skip
    return verdict
