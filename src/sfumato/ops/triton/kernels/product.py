"""Every matrix product of a layer: dense or routed to experts, plain or gated, in any weight format.

The product is taken transposed, weights times tokens. The tensor cores' left operand is 64 rows tall and may come
from registers, which suits freshly decoded weights; the right one can be as narrow as 16, which suits an expert
that got a handful of tokens.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import dot, fp8_scale, gelu, put, wait_for_inputs
from sfumato.ops.triton.kernels.decode import weight_tile


@triton.jit(do_not_specialize=["rows"])
def dense_product(
    x, x_scales, codes, scales, out, out_scales, rows,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, GATED: tl.constexpr, X_GROUPS: tl.constexpr,
    BN: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Programs that share weights are neighbours, so the weights cross the memory bus once."""
    wait_for_inputs(EARLY)
    tokens = tl.program_id(0) * BT + tl.arange(0, BT)
    _tile(
        x, x_scales, codes, scales, out, out_scales, tokens, tokens, tokens < rows, None, tl.program_id(1),
        OUT, IN, FORMAT, GATED, X_GROUPS, BN, BK,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def routed_product(
    x, x_scales, codes, scales, out, out_scales, rows, counts, members, route_weights,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, CODES_EACH: tl.constexpr, SCALES_EACH: tl.constexpr,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, GATED: tl.constexpr, X_GROUPS: tl.constexpr,
    BN: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Only tiles that have tokens are numbered: each program finds its own from the counts, so nothing is sorted.

    The host does not know how many there are. It launches the most there could be, and the spare ones return at once.
    """
    wait_for_inputs(EARLY)
    names = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tiles = tl.cdiv(tl.load(counts + names, names < EXPERTS, other=0), BT)
    passed = tl.cumsum(tiles) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return
    first = (tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0))) * BT
    count = tl.load(counts + expert) - first
    members += expert * rows + first
    codes += expert.to(tl.int64) * CODES_EACH
    if scales is not None:
        scales += expert.to(tl.int64) * SCALES_EACH

    # Loads are very uneven, so the tile comes in three heights and takes the lowest that holds its tokens.
    for halvings in tl.static_range(3):
        if (BT >> halvings) >= 16:
            lowest = halvings == 2 or (BT >> halvings) == 16
            if (halvings == 0 or count <= BT >> halvings) and (lowest or count > BT >> halvings + 1):
                live = tl.arange(0, BT >> halvings) < count
                slots = tl.load(members + tl.arange(0, BT >> halvings), live, other=0)
                _tile(
                    x, x_scales, codes, scales, out, out_scales, slots // TOP_K if GATED else slots, slots, live,
                    route_weights, tl.program_id(0), OUT, IN, FORMAT, GATED, X_GROUPS, BN, BK,
                )  # fmt: skip


@triton.jit
def _tile(
    x, x_scales, codes, scales, out, out_scales, sources, targets, live, route_weights, block,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, GATED: tl.constexpr, X_GROUPS: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Rows `sources` of x, times BN rows of the weights, into rows `targets` of out.

    If GATED, the matrix has 2 * OUT rows and the result is gelu(gate) * up. FP8 input has one scale a row, or one
    for each of X_GROUPS steps of the loop; FP8 output gets one for each tile.
    """
    STORED: tl.constexpr = 2 * OUT if GATED else OUT
    DTYPE: tl.constexpr = x.dtype.element_ty
    features = block * BN + tl.arange(0, BN)
    safe = features if OUT % BN == 0 else features % OUT
    columns = tl.arange(0, BK)
    inputs = x + sources.to(tl.int64)[None, :] * IN + columns[:, None]

    total = tl.zeros((BN, sources.shape[0]), tl.float32)
    up = tl.zeros_like(total)
    for step in range(tl.cdiv(IN, BK)):
        k = step * BK
        present = live[None, :] if IN % BK == 0 else live[None, :] & (columns[:, None] < IN - k)
        tokens = tl.load(inputs + k, present, other=0.0)
        weights = weight_tile(codes, scales, safe, k, STORED, IN, BK, FORMAT, DTYPE)
        if X_GROUPS > 1:
            total += dot(weights, tokens, None) * tl.load(x_scales + sources * X_GROUPS + step, live, 0.0)[None, :]
        else:
            total = dot(weights, tokens, total)
        if GATED:
            up = dot(weight_tile(codes, scales, safe + OUT, k, STORED, IN, BK, FORMAT, DTYPE), tokens, up)

    if X_GROUPS == 1:
        token_scales = tl.load(x_scales + sources, live, 0.0)[None, :]
        total, up = total * token_scales, up * token_scales
    if FORMAT == "fp8" or FORMAT == "fp8_bytes":
        total *= tl.load(scales + safe)[:, None]
        if GATED:
            up *= tl.load(scales + safe + OUT)[:, None]
    if GATED:
        total = gelu(total) * up
    if route_weights is not None:
        total *= tl.load(route_weights + targets, live, 0.0)[None, :]
    if out_scales is not None:
        scale = fp8_scale(total, 0)
        tl.store(out_scales + targets * tl.cdiv(OUT, BN) + block, scale, live)
        total *= (1 / scale)[None, :]
    put(out + targets.to(tl.int64)[None, :] * OUT + features[:, None], total, live[None, :] & (features < OUT)[:, None])
