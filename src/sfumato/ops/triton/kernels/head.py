"""The head, the sampler's statistics and self-conditioning, without a canvas of float32 logits.

1. `head_tiles` multiplies, caps and tempers a tile of the vocabulary, and keeps four numbers a row about it. It also
   stores the tile's probabilities, relative to its own largest, in 16 bits; few of those are read again.
2. `head_rows` joins each row's tiles into an entropy, an argmax and a sample, and lists the tokens that matter.
3. `expect_flat` is the dense matmul of probabilities and embeddings. It returns at once unless a row is flat.
4. `expect_rows` gathers the listed tokens' embeddings, or takes the dense result for a flat row.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import dot, exp, get, narrow, put, tanh, wait_for_inputs, wait_for_tensor_cores
from sfumato.ops.triton.kernels.decode import weight_tile, whole_tile
from sfumato.ops.triton.kernels.int8 import int8_product

FLOOR = tl.constexpr(4.5399929762484854e-05)  # e^-10: tokens less likely than this times the best are left out, ...
KEPT_MASS = tl.constexpr(0.95)  # ... unless together they are more than the rest of this
FLAT = tl.constexpr(-1)  # in place of a row's number of listed tokens


@triton.jit(do_not_specialize=["rows"])
def head_tiles(
    x, x_scales, codes, high, scales, row_factors, temperature, relative, stats, rows, cap,
    V: tl.constexpr, H: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, BT: tl.constexpr,
    BV: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """relative is [R, tiles, BV]; stats is [R, 4, tiles]."""
    wait_for_inputs(HOPPER)
    TILES: tl.constexpr = (V + BV - 1) // BV
    first, tile = tl.program_id(0).to(tl.int64) * BT, tl.program_id(1)
    row, tokens = tl.arange(0, BT), tile * BV + tl.arange(0, BV)
    live, safe = first + row < rows, tokens if V % BV == 0 else tokens % V
    if x_scales is not None:
        sources = tl.where(live, tl.program_id(0) * BT + row, 0)
        product = int8_product(
            x, x_scales, sources, codes, high, scales, safe, V, H, BK, FORMAT, BITS, SPAN, STAGES, HOPPER
        )
        logits = tl.trans(product)
    else:
        columns = tl.arange(0, BK)[None, :]
        inputs, logits = x + first * H + (row[:, None] * H + columns), tl.zeros((BT, BV), tl.float32)
        for step in range(tl.cdiv(H, BK)):
            inside = live[:, None] if H % BK == 0 else live[:, None] & (columns < H - step * BK)
            hidden = tl.load(inputs + step * BK, inside, 0.0)
            embeddings = weight_tile(codes, high, scales, safe, step * BK, V, H, BK, FORMAT, BITS, SPAN, hidden.dtype)
            logits = dot(hidden, tl.trans(embeddings), logits)
    if row_factors is not None:
        logits *= tl.load(row_factors + safe)[None, :]

    if cap is None:
        logits *= (1 / tl.load(temperature + first + row, live, 1.0))[:, None]
    else:
        logits = tanh(logits * (1 / cap)) * (cap / tl.load(temperature + first + row, live, 1.0))[:, None]
    if V % BV:
        logits = tl.where(tokens[None, :] < V, logits, -1e30)
    highest = tl.max(logits, 1)
    stats += first * (4 * TILES) + tile + row * (4 * TILES)
    tl.store(stats, highest, live)
    # Compared before subtracting: fused with the product above, the difference need not be exactly zero.
    best = tl.min(tl.where(logits == highest[:, None], tl.arange(0, BV)[None, :], BV - 1), 1)
    tl.store(stats + 3 * TILES, tl.minimum(tile * BV + best, V - 1).to(tl.float32), live)
    logits -= highest[:, None]
    weights = exp(logits)
    tl.store(stats + 2 * TILES, tl.sum(weights * logits, 1), live)
    tl.store(stats + TILES, tl.sum(weights, 1), live)
    put(relative + first * (TILES * BV) + (row[:, None] * (TILES * BV) + tokens[None, :]), weights, live[:, None])


@triton.jit
def head_rows(
    relative, stats, uniform, best, sample, entropy, factors, totals, live_tiles, listed, shares, counts,
    V: tl.constexpr, BV: tl.constexpr, MAX_LISTED: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """One program a row. `factors` [R, tiles] turns a tile's stored probabilities into shares of the row's largest."""
    wait_for_inputs(HOPPER)
    TILES: tl.constexpr = (V + BV - 1) // BV
    row, tiles, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TILES)), tl.arange(0, BV)
    relative, stats, factors = relative + row * TILES * BV, stats + row * 4 * TILES + tiles, factors + row * TILES
    inside = tiles < TILES
    highest, sums = tl.load(stats, inside, other=-1e30), get(stats + TILES, inside)
    moments, bests = get(stats + 2 * TILES, inside), get(stats + 3 * TILES, inside).to(tl.int32)
    highest -= tl.max(highest)
    factor = tl.exp(highest)
    mass = sums * factor
    total = tl.sum(mass)
    tl.store(entropy + row, tl.log(total) - tl.sum(factor * (moments + sums * highest)) / total)
    tl.store(best + row, tl.min(tl.where(highest == 0, bests, V - 1)))
    tl.store(factors + tiles, factor, inside)
    tl.store(totals + row, total)

    # One uniform number picks the tile, and what is left of it picks the token.
    tile, left = _invert(mass, tl.load(uniform + row), tiles)
    offset, _ = _invert(tl.load(relative + tile * BV + offsets).to(tl.float32), left, offsets)
    tl.store(sample + row, tl.minimum(tile * BV + offset, V - 1))

    wanted = factor >= FLOOR
    tile_count, count, kept = tl.sum(wanted.to(tl.int32)), tl.zeros((), tl.int32), tl.zeros((), tl.float32)
    if tile_count <= MAX_LISTED:
        live_tiles, listed, shares = live_tiles + row * MAX_LISTED, listed + row * MAX_LISTED, shares + row * MAX_LISTED
        tl.store(live_tiles + tl.cumsum(wanted.to(tl.int32)) - 1, tiles, wanted)
        tl.debug_barrier()  # other threads read what these wrote
        for start in range(0, tile_count, 16):
            present = start + tl.arange(0, 16) < tile_count
            some = tl.load(live_tiles + start + tl.arange(0, 16), present, other=0)
            tokens = some[:, None] * BV + offsets[None, :]
            share = get(relative + tokens, present[:, None]) * get(factors + some, present)[:, None]
            keep = (share >= FLOOR).to(tl.int32)
            each = tl.sum(keep, 1)
            place = count + (tl.cumsum(each) - each)[:, None] + tl.cumsum(keep, 1) - 1
            tl.store(listed + place, tokens, (keep == 1) & (place < MAX_LISTED))
            tl.store(shares + place, share, (keep == 1) & (place < MAX_LISTED))
            count, kept = count + tl.sum(each), kept + tl.sum(share * keep)
    tl.store(counts + row, tl.where((count <= MAX_LISTED) & (kept >= total * KEPT_MASS), count, FLAT))


@triton.jit
def _invert(mass, share, index):
    """The first index at which the running mass passes `share` of the whole, and how far into it that is."""
    running, target = tl.cumsum(mass), share * tl.sum(mass)
    last = tl.max(tl.where(mass > 0, index, 0))  # rounding must not lead to an index of no mass
    chosen = tl.min(tl.where((running > target) & (mass > 0), index, last))
    return chosen, tl.sum(tl.where(index == chosen, (target - running + mass) / tl.maximum(mass, 1e-37), 0.0))


@triton.jit(do_not_specialize=["rows"])
def expect_flat(
    relative, factors, counts, codes, high, scales, row_factors, partial, rows,
    V: tl.constexpr, H: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr,
    BV: tl.constexpr, SPLITS: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """BT rows and BK columns over one split of the vocabulary, into partial [R, SPLITS, H]."""
    wait_for_inputs(HOPPER)
    TILES: tl.constexpr = (V + BV - 1) // BV
    STEPS: tl.constexpr = (V + STEP - 1) // STEP
    row, k, split = (tl.program_id(0) * BT + tl.arange(0, BT)).to(tl.int64), tl.program_id(1) * BK, tl.program_id(2)
    flat = tl.load(counts + row, row < rows, other=0) == FLAT
    if tl.max(flat.to(tl.int32)) == 0:
        return
    total = tl.zeros((BT, BK), tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        wait_for_tensor_cores(HOPPER)
        tokens = step * STEP + tl.arange(0, STEP)
        share = get(relative + (row[:, None] * (TILES * BV) + tokens[None, :]), flat[:, None])
        share *= get(factors + row * TILES + step * STEP // BV, flat)[:, None]
        safe = tokens if V % STEP == 0 else tokens % V
        embeddings = whole_tile(codes, high, scales, row_factors, safe, k, V, H, BK, FORMAT, BITS, SPAN, DTYPE)
        total = dot(narrow(share, DTYPE), embeddings, total)
    columns = k + tl.arange(0, BK)[None, :]
    tl.store(partial + (row[:, None] * SPLITS + split) * H + columns, total, flat[:, None] & (columns < H))


@triton.jit
def expect_rows(
    listed, shares, counts, totals, partial, codes, high, scales, row_factors, expected,
    V: tl.constexpr, H: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    MAX_LISTED: tl.constexpr, SPLITS: tl.constexpr, BK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(HOPPER)
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * BK
    columns, count = k + tl.arange(0, BK), tl.load(counts + row)
    gathered = tl.zeros((16, BK), tl.float32)
    for start in range(0, count, 16):
        some = start + tl.arange(0, 16)
        tokens = tl.load(listed + row * MAX_LISTED + some, some < count, other=0)
        embeddings = whole_tile(codes, high, scales, row_factors, tokens, k, V, H, BK, FORMAT, BITS, SPAN, tl.float32)
        gathered += embeddings * get(shares + row * MAX_LISTED + some, some < count)[:, None]
    result = tl.sum(gathered, 0)
    if count == FLAT:
        for split in range(SPLITS):
            result += get(partial + (row * SPLITS + split) * H + columns, columns < H)
    put(expected + row * H + columns, result / tl.load(totals + row), columns < H)
