"""Read a tile of weights. Only here and in `int8.py` do kernels differ by format.

A weight is four pointers, of which some may be None: `codes`, `high`, `scales` and `factors`. `layout.py` describes
them, and SPAN. BITS is the size of a code. FORMAT is "plain", "fp8", "fp8_bytes" or the name of a kind of scales.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import narrow
from sfumato.ops.triton.kernels.pairs import constant, field, fma, iq4_bytes
from sfumato.ops.triton.kernels.scales import from_fp8, scale_and_offset


@triton.jit
def weight_tile(
    codes, high, scales, rows, k, OUT: tl.constexpr, IN: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr,
    BITS: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Rows `rows`, columns `k` to `k + BK`, ready for the tensor cores.

    It leaves out the factor of each row, which is cheaper to apply to the matmul.
    """
    if scales is None:
        columns = tl.arange(0, BK)[None, :]
        pointers = codes + rows.to(tl.int64)[:, None] * IN + columns + k
        tile = tl.load(pointers) if IN % BK == 0 else tl.load(pointers, columns < IN - k, other=0.0)
        if FORMAT == "fp8_bytes":  # for cards without FP8, and for inputs that are not FP8
            tile = narrow(from_fp8(tile), DTYPE)
        return tile.to(DTYPE)
    else:
        RUN: tl.constexpr = BK // 2 if BITS == 8 else BK // 4
        words, tops = panel_words(codes, rows, k // BK, OUT, RUN), None
        if high is not None:
            tops = top_bits(high, rows, k, OUT, BK, BITS, SPAN)
        first = _run(words, tops, 0, scales, rows, k, OUT, IN, RUN, FORMAT, BITS, DTYPE)
        tile = _beside(first, _run(words, tops, 1, scales, rows, k, OUT, IN, RUN, FORMAT, BITS, DTYPE))
        if BITS < 8:
            third = _run(words, tops, 2, scales, rows, k, OUT, IN, RUN, FORMAT, BITS, DTYPE)
            fourth = _run(words, tops, 3, scales, rows, k, OUT, IN, RUN, FORMAT, BITS, DTYPE)
            tile = _beside(tile, _beside(third, fourth))
        return tile


@triton.jit
def whole_tile(
    codes, high, scales, factors, rows, k, OUT: tl.constexpr, IN: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr,
    BITS: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """With the factors, for those who sum over rows or do not multiply at all."""
    tile = weight_tile(codes, high, scales, rows, k, OUT, IN, BK, FORMAT, BITS, SPAN, DTYPE)
    if factors is not None:
        tile = narrow(tile.to(tl.float32) * tl.load(factors + rows)[:, None], DTYPE)
    return tile


@triton.jit
def top_bits(high, rows, k, OUT: tl.constexpr, BK: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr):
    """The fifth and sixth bits of each word's four codes. The N-th quarter's begin at bit 2 * N."""
    tops = panel_words(high, rows, k // BK, OUT, BK * (BITS - 4) // 16)
    tops = alternate(tops, tops >> 8, 1)
    if BITS == 5:  # a byte serves two words
        tops = alternate(tops, field(tops, 1, 0x7F, constant(0)), SPAN)
    return tops


@triton.jit
def panel_words(codes, rows, panel, OUT: tl.constexpr, WORDS: tl.constexpr):
    start = codes + tl.cast(panel, tl.int64) * (OUT * WORDS)
    return tl.load(start + (rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]))


@triton.jit
def _beside(left, right):
    """Concatenate along the columns. Each thread only renames its registers."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


@triton.jit
def alternate(left, right, SPAN: tl.constexpr):
    """SPAN columns from each in turn."""
    ROWS: tl.constexpr = left.shape[0]
    COLUMNS: tl.constexpr = left.shape[1]
    both = tl.reshape(tl.join(left, right), (ROWS, COLUMNS // SPAN, SPAN, 2))
    return tl.reshape(tl.permute(both, (0, 1, 3, 2)), (ROWS, 2 * COLUMNS))


@triton.jit
def _run(
    words, tops, N: tl.constexpr, scales, rows, k, OUT: tl.constexpr, IN: tl.constexpr, RUN: tl.constexpr,
    FORMAT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """The N-th quarter or half of a panel: RUN columns."""
    numbers = _numbers(words, tops, N, FORMAT, BITS)
    scale, offset = scale_and_offset(scales, rows, k, N * RUN, OUT, IN, FORMAT, BITS)
    if DTYPE == tl.bfloat16:
        return fma(numbers, narrow(scale, DTYPE)[:, None], narrow(offset, DTYPE)[:, None]).to(DTYPE, bitcast=True)
    else:
        return ((numbers.to(tl.int32) << 16).to(tl.float32, bitcast=True) * scale[:, None] + offset[:, None]).to(DTYPE)


@triton.jit
def _numbers(words, tops, N: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr):
    """Each code less the middle one, or its value in a table, as an exact bfloat16.

    Converting an integer to a float is slow enough to starve the memory bus. But a small integer written into the
    mantissa of 128.0 (0x4300) reads as 128 + itself.
    """
    if FORMAT == "fp4" or FORMAT == "powers":
        # In the place of a bfloat16's sign, lowest exponents and first fraction, it is 2^126 too small.
        tiny = field(words, 4 * N - 12, 0x8000, field(words, 4 * N - 6, 0x01C0, constant(0)))
        return fma(tiny, constant(0x7E80), constant(0x8000))
    elif FORMAT == "iq4_nl" or FORMAT == "iq4_xs":
        return _byte(iq4_bytes(words, N // 2), N % 2)
    elif BITS == 8:
        return _byte(words, N)
    else:
        biased = field(words, 4 * N, 0xF, constant(0x4300))
        if tops is not None:
            biased = field(tops, 2 * N - 4, (1 << BITS) - 16, biased)
        return fma(biased, constant(0x3F80), constant(0xC300 + (1 << BITS - 1)))


@triton.jit
def _byte(words, N: tl.constexpr):
    """Less 128. The mantissa takes seven bits, and the eighth decides between taking away 256 and 128."""
    bias = field(words, 8 * N, 0x80, constant(0xC380))
    return fma(field(words, 8 * N, 0x7F, constant(0x4300)), constant(0x3F80), bias)
