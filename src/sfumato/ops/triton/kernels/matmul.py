"""Every matmul of a layer: dense or routed to experts, plain or gated, in any weight format.

The matmul is taken transposed, weights times tokens. The tensor cores' left operand is 64 rows tall and may come
from registers, which suits freshly decoded weights; the right one can be as narrow as 16, which suits an expert
that got a handful of tokens.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import activate, dot, put, wait_for_inputs, wait_for_tensor_cores
from sfumato.ops.triton.kernels.decode import weight_tile
from sfumato.ops.triton.kernels.int8 import int8_product


@triton.jit(do_not_specialize=["rows"])
def dense_matmul(
    x, x_scales, codes, high, scales, factors, out, rows,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr, STRIDE: tl.constexpr, BN: tl.constexpr, BT: tl.constexpr, BK: tl.constexpr,
    STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Programs that share weights are neighbours, so the weights cross the memory bus once."""
    wait_for_inputs(HOPPER)
    tokens = tl.program_id(0) * BT + tl.arange(0, BT)
    _tile(
        x, x_scales, codes, high, scales, factors, out, tokens, tokens, tokens < rows, None, tl.program_id(1),
        OUT, IN, FORMAT, BITS, SPAN, ACTIVATION, STRIDE, BN, BK, STAGES, HOPPER,
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows", "experts"], do_not_specialize_on_alignment=["counts", "members"])
def routed_matmul(
    x, x_scales, codes, high, scales, factors, out, rows, counts, members, route_weights, experts,
    BE: tl.constexpr, TOP_K: tl.constexpr, CODES_EACH: tl.constexpr, HIGH_EACH: tl.constexpr,
    SCALES_EACH: tl.constexpr, FACTORS_EACH: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr,
    BITS: tl.constexpr, SPAN: tl.constexpr, ACTIVATION: tl.constexpr, STRIDE: tl.constexpr, BN: tl.constexpr,
    BT: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Only tiles that have tokens are numbered: each program finds its own from the counts, so nothing is sorted.

    The host does not know how many there are. It launches the most there could be, and the spare ones return at once.
    """
    wait_for_inputs(HOPPER)
    names = tl.arange(0, BE)
    tiles = tl.cdiv(tl.load(counts + names, names < experts, other=0), BT)
    passed = tl.cumsum(tiles) <= tl.program_id(1)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= experts:
        return
    first = (tl.program_id(1) - tl.sum(tl.where(passed, tiles, 0))) * BT
    count = tl.load(counts + expert) - first
    members += expert * rows + first
    codes += expert.to(tl.int64) * CODES_EACH
    if high is not None:
        high += expert.to(tl.int64) * HIGH_EACH
    if scales is not None:
        scales += expert.to(tl.int64) * SCALES_EACH
    if factors is not None:
        factors += expert.to(tl.int64) * FACTORS_EACH

    # Loads are very uneven, so the tile comes in three heights and takes the lowest that holds its tokens.
    for halvings in tl.static_range(3):
        if (BT >> halvings) >= 16:
            lowest = halvings == 2 or (BT >> halvings) == 16
            if (halvings == 0 or count <= BT >> halvings) and (lowest or count > BT >> halvings + 1):
                live = tl.arange(0, BT >> halvings) < count
                slots = tl.load(members + tl.arange(0, BT >> halvings), live, other=0)
                sources = slots // TOP_K if route_weights is None else slots  # a token, or its row for this expert
                _tile(
                    x, x_scales, codes, high, scales, factors, out, sources, slots, live, route_weights,
                    tl.program_id(0), OUT, IN, FORMAT, BITS, SPAN, ACTIVATION, STRIDE, BN, BK, STAGES, HOPPER,
                )  # fmt: skip


@triton.jit
def _tile(
    x, x_scales, codes, high, scales, factors, out, sources, targets, live, route_weights, block,
    OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr, STRIDE: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STAGES: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """Rows `sources` of x, times BN rows of the weights, into rows `targets` of out, which are STRIDE long.

    With an ACTIVATION, the matrix has 2 * OUT rows, the tile takes half of its own from each half, and the result is
    activation(gate) * up.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    STORED: tl.constexpr = 2 * OUT if GATED else OUT
    WIDTH: tl.constexpr = BN // 2 if GATED else BN
    rows = block * WIDTH + tl.arange(0, BN) % WIDTH
    rows = (rows if OUT % WIDTH == 0 else rows % OUT) + tl.arange(0, BN) // WIDTH * OUT
    if x.dtype.element_ty == tl.int8:
        safe = tl.where(live, sources, 0)
        total = int8_product(
            x, x_scales, safe, codes, high, scales, rows, STORED, IN, BK, FORMAT, BITS, SPAN, STAGES, HOPPER
        )
    else:
        total = _product(x, sources, live, codes, high, scales, rows, STORED, IN, BK, FORMAT, BITS, SPAN, HOPPER)
        if factors is not None:
            total *= tl.load(factors + rows)[:, None]
        if x_scales is not None:
            total *= tl.load(x_scales + sources, live, 0.0)[None, :]
    if route_weights is not None:
        total *= tl.load(route_weights + targets, live, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.permute(tl.reshape(total, (2, WIDTH, sources.shape[0])), (1, 2, 0)))
        total = activate(gate, ACTIVATION) * up
    features = block * WIDTH + tl.arange(0, WIDTH)[:, None]
    put(out + targets.to(tl.int64)[None, :] * STRIDE + features, total, live[None, :] & (features < OUT))


@triton.jit
def _product(
    x, sources, live, codes, high, scales, rows, OUT: tl.constexpr, IN: tl.constexpr, BK: tl.constexpr,
    FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """With the weights decoded to the type of x."""
    columns = tl.arange(0, BK)[:, None]
    inputs = x + sources.to(tl.int64)[None, :] * IN + columns
    total = tl.zeros((rows.shape[0], sources.shape[0]), tl.float32)
    for k in range(0, IN, BK):
        if FORMAT != "plain" and FORMAT != "fp8":
            wait_for_tensor_cores(HOPPER)
        tokens = tl.load(inputs + k, live[None, :] if IN % BK == 0 else live[None, :] & (columns < IN - k), other=0.0)
        weights = weight_tile(codes, high, scales, rows, k, OUT, IN, BK, FORMAT, BITS, SPAN, tokens.dtype)
        total = dot(weights, tokens, total)
    return total
