"""Attention straight from the paged cache, for a canvas and for causal prefill."""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import FP8_MAX, LOG2_E, LOWEST, dot, exp, get, narrow, put, wait_for_inputs


@triton.jit(do_not_specialize=["tokens", "max_pages"], do_not_specialize_on_alignment=["table"])
def store(
    projected, query_gain, key_gain, bias, cos, sin, queries, keys, values, table, lengths, tokens, max_pages, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    VALUE_NORM: tl.constexpr, SCALE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Make one row's queries, keys or values, and put the last two in their page. Gains and bias may be None."""
    wait_for_inputs(HOPPER)
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    projected, cos, sin = projected + row * WIDTH, cos + row * (D // 2), sin + row * (D // 2)
    if part == 0:
        if HEADS > 0:
            _rotated(projected, bias, 0, queries + row * HEADS * D, query_gain, cos, sin, eps, HEADS, D, SCALE)
    elif KV_HEADS > 0:
        request = tl.program_id(0) // tokens
        position = tl.load(lengths + request) + tl.program_id(0) % tokens
        page = tl.load(table + request * max_pages + position // PAGE).to(tl.int64)
        slot = (page * PAGE + position % PAGE) * (KV_HEADS * D)
        if part == 1:
            _rotated(projected, bias, HEADS * D, keys + slot, key_gain, cos, sin, eps, KV_HEADS, D, 1.0)
        else:
            _values(projected, bias, WIDTH - KV_HEADS * D, values + slot, eps, KV_HEADS, D, VALUE_NORM)


@triton.jit
def _halves(projected, bias, FIRST: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr):
    """The two halves of each head from column FIRST on, and where the lower ones lie."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(D // 2))[None, :]
    where, inside = heads * D + pairs, (heads < HEADS) & (pairs < D // 2)
    low, high = get(projected + FIRST + where, inside), get(projected + FIRST + where + D // 2, inside)
    if bias is not None:
        low, high = low + get(bias + FIRST + where, inside), high + get(bias + FIRST + where + D // 2, inside)
    return low, high, pairs, where, inside


@triton.jit
def _rotated(
    projected, bias, FIRST: tl.constexpr, target, gain, cos, sin, eps, HEADS: tl.constexpr, D: tl.constexpr,
    SCALE: tl.constexpr,
):  # fmt: skip
    low, high, pairs, where, inside = _halves(projected, bias, FIRST, HEADS, D)
    if gain is not None:  # all is loaded before the reduction, so that the waits overlap
        low_gain, high_gain = get(gain + pairs, pairs < D // 2), get(gain + pairs + D // 2, pairs < D // 2)
    c, s = get(cos + pairs, pairs < D // 2), get(sin + pairs, pairs < D // 2)
    factor = SCALE
    if gain is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None] * SCALE
        low, high = low * low_gain, high * high_gain
    low, high = (low * c - high * s) * factor, (high * c + low * s) * factor
    put(target + where, low, inside)
    put(target + where + D // 2, high, inside)


@triton.jit
def _values(
    projected, bias, FIRST: tl.constexpr, target, eps, HEADS: tl.constexpr, D: tl.constexpr, NORM: tl.constexpr
):  # fmt: skip
    """They are kept finite: `attend` reads whole tiles, and 0 * NaN from a stale value would spoil a later request."""
    low, high, _, where, inside = _halves(projected, bias, FIRST, HEADS, D)
    if NORM:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / D + eps)[:, None]
        low, high = tl.where(factor > 0, low * factor, 0.0), tl.where(factor > 0, high * factor, 0.0)
    else:
        LIMIT: tl.constexpr = 65504.0 if target.dtype.element_ty == tl.float16 else 1e38
        low, high = tl.where(tl.abs(low) <= LIMIT, low, 0.0), tl.where(tl.abs(high) <= LIMIT, high, 0.0)
    put(target + where, low, inside)
    put(target + where + D // 2, high, inside)


@triton.jit(do_not_specialize=["tokens", "max_pages", "splits"], do_not_specialize_on_alignment=["table"])
def attend(
    queries, keys, values, table, lengths, out, out_scales, log_totals, tokens, max_pages, splits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr, BV: tl.constexpr,
    STAGGER: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Flash attention for BM (token, head) pairs that share one key/value head, and BV columns of their output.

    A canvas has too few rows to fill a card, so the keys are shared out among `splits` programs. Each then writes
    its own result and the log of its total weight, for `join_splits`. Lengths are read here, not passed, so the
    same launch serves any context.

    CAUSAL is the size of the blocks of positions that see each other, usually 1. With 0, every row sees all.

    With STAGGER, a tile's values are mixed in one turn late. Triton then sees two separate matmuls, and shares each
    between Hopper's two warp groups. Otherwise both groups would compute all the scores.
    """
    wait_for_inputs(HOPPER)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    block = tl.num_programs(1) - 1 - tl.program_id(1)  # in a causal pass the last rows take longest
    split, first_out = tl.program_id(0) // (BD // BV), tl.program_id(0) % (BD // BV) * BV
    request, kv_head = tl.program_id(2) // KV_HEADS, tl.program_id(2) % KV_HEADS
    pairs, dims = block * BM + tl.arange(0, BM), tl.arange(0, BD)
    token = pairs // GROUP
    live, row = token < tokens, (request * tokens + token).to(tl.int64)
    place = row * HEADS + kv_head * GROUP + pairs % GROUP
    q = tl.load(queries + place[:, None] * D + dims[None, :], live[:, None] & (dims[None, :] < D), other=0.0)

    length = tl.load(lengths + request)
    first, end = 0, length + tokens
    if CAUSAL:
        end = tl.minimum(end, _last_seen(length + (block * BM + BM - 1) // GROUP, CAUSAL) + 1)
    if WINDOW:
        first = tl.maximum(0, length + (block * BM // GROUP if CAUSAL else 0) - WINDOW + 1)
    steps = tl.cdiv(end, BN) - first // BN
    begin, finish = first // BN + split * steps // splits, first // BN + (split + 1) * steps // splits

    highest, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, BV), tl.float32)
    table += request * max_pages
    page = tl.load(table + begin * BN // PAGE, begin < finish, other=0)
    if STAGGER:
        earlier, decay, rounded = page * PAGE, tl.zeros((BM,), tl.float32), tl.zeros((BM, BN), q.dtype)
    for step in range(begin, finish):
        seen, slot = step * BN + tl.arange(0, BN), page * PAGE + step * BN % PAGE
        # Read one step ahead, or every load of keys would wait for this one first.
        page = tl.load(table + (step + 1) * BN // PAGE, step + 1 < finish, other=0)
        k = _cached(keys, slot, kv_head, 0, KV_HEADS, D, BN, BD)
        v = _cached(values, earlier if STAGGER else slot, kv_head, first_out, KV_HEADS, D, BN, BV)
        if STAGGER:
            mixed, earlier = dot(rounded, v, mixed * decay[:, None]), slot
        if CAUSAL:
            own = (length + token - step * BN)[:, None]  # each row's position, counted from the start of this tile
            last = own if CAUSAL == 1 else tl.minimum(_last_seen(own + step * BN, CAUSAL), end - 1) - step * BN
            visible = tl.arange(0, BN)[None, :] <= last
            if WINDOW:
                visible &= tl.arange(0, BN)[None, :] > own - WINDOW
        else:
            visible = ((seen >= first) & (seen < end))[None, :]
        scores = tl.where(visible, dot(q, tl.trans(k), None), -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores * LOG2_E - (higher * LOG2_E)[:, None]), exp(highest - higher)
        total, highest = total * decay + tl.sum(weights, 1), higher
        rounded = narrow(weights, v.dtype)
        if not STAGGER:
            mixed = dot(rounded, v, mixed * decay[:, None])
    if STAGGER:
        mixed = dot(rounded, _cached(values, earlier, kv_head, first_out, KV_HEADS, D, BN, BV), mixed * decay[:, None])

    total = tl.maximum(total, 1e-30, tl.PropagateNan.ALL)  # a split may have had no keys
    mixed *= (1 / total)[:, None]
    if log_totals is not None:
        place = place * splits + split
        tl.store(log_totals + place, highest + tl.log(total), live)
    _emit(out, out_scales, mixed, place, row, live, first_out + tl.arange(0, BV), D)


@triton.jit
def _last_seen(position, BLOCK: tl.constexpr):
    return position if BLOCK == 1 else position // BLOCK * BLOCK + BLOCK - 1


@triton.jit
def _cached(pool, slot, kv_head, first, KV_HEADS: tl.constexpr, D: tl.constexpr, BN: tl.constexpr, BD: tl.constexpr):
    """BD columns of one head, for BN tokens. `pool` is a pointer, or a descriptor for Hopper's copy engine."""
    if isinstance(pool, tl.tensor):
        dims = first + tl.arange(0, BD)[None, :]
        start = pool + (slot.to(tl.int64) * KV_HEADS + kv_head) * D
        pointers = start + (tl.arange(0, BN)[:, None] * (KV_HEADS * D) + dims)
        return tl.load(pointers) if D % BD == 0 else tl.load(pointers, dims < D, other=0.0)
    else:
        return pool.load([slot, kv_head * D + first])


@triton.jit(do_not_specialize=["places", "splits"])
def join_splits(
    partial, log_totals, out, out_scales, places, splits,
    HEADS: tl.constexpr, D: tl.constexpr, BM: tl.constexpr, BS: tl.constexpr, BD: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(HOPPER)
    place, split, dims = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.arange(0, BS), tl.arange(0, BD)
    pieces, present = place[:, None] * splits + split[None, :], (place < places)[:, None] & (split < splits)[None, :]
    logs = tl.load(log_totals + pieces, present, other=LOWEST)
    results = get(
        partial + pieces[:, :, None] * D + dims[None, None, :], present[:, :, None] & (dims < D)[None, None, :]
    )
    shares = tl.exp(logs - tl.max(logs, 1)[:, None])
    mixed = tl.sum(results * (shares / tl.sum(shares, 1)[:, None])[:, :, None], 1)
    _emit(out, out_scales, mixed, place, place // HEADS, place < places, dims, D)


@triton.jit
def _emit(out, out_scales, mixed, place, row, live, dims, D: tl.constexpr):
    if out_scales is not None:
        # Only for values that are normed without a gain. None of them, and no mean of them, exceeds sqrt(D), which
        # gives FP8 a safe scale with no search for the largest.
        SCALE: tl.constexpr = D**0.5 / FP8_MAX
        tl.store(out_scales + row, SCALE, live)
        mixed *= 1 / SCALE
    put(out + place[:, None] * D + dims[None, :], mixed, live[:, None] & (dims[None, :] < D))
