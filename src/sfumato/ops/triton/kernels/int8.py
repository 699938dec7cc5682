"""Block-quantised weights on the int8 tensor cores, which on an RTX card are four times as fast as the bfloat16 ones.

Activations are rounded to int8 with a scale for each 32. A block's products are summed as integers, and only that
sum is scaled, by the weights' scale and the activations'. The weights keep the layout that `decode.py` reads, so each
kernel and size of pass can take either road.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import INTERPRETED, get, wait_for_inputs
from sfumato.ops.triton.kernels.decode import alternate, panel_words, top_bits
from sfumato.ops.triton.kernels.pairs import field
from sfumato.ops.triton.kernels.scales import scale_and_offset

# Converting an integer to a float is slow. But added to these bits, an integer under 2^22 reads as BIAS + itself.
BIAS, BIAS_BITS = tl.constexpr(12582912.0), tl.constexpr(0x4B400000)


@triton.jit
def round_to_int8(
    x, out, scales, H: tl.constexpr, BK: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, BLOCKS: tl.constexpr,
    HOPPER: tl.constexpr,
):  # fmt: skip
    """BLOCKS blocks of one row, for weights in panels of BK. `out` is padded to whole panels.

    Weights with offsets need each block's sum too. It is a bfloat16 in the lower half of the scale, which is rounded
    up to make room. The block is divided by that whole word, so the matmul loads one word and masks nothing.
    """
    wait_for_inputs(HOPPER)
    PADDED: tl.constexpr = (H + BK - 1) // BK * BK
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    places = tl.arange(0, 32)[None, :]
    columns = blocks[:, None] * 32 + places
    if BITS == 5 and not HOPPER:
        places = _zipped(places, SPAN)
    if BITS < 8 and BK == 64:
        places = _zipped(places, 16)
    values = get(x + row * H + columns, columns < H)
    least, total = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / 127, tl.sum(values, 1)
    upper, lower = least.to(tl.int32, bitcast=True) + 0xFFFF & -0x10000, total.to(tl.int32, bitcast=True) + 0x8000 >> 16
    scale = (upper | lower & 0xFFFF).to(tl.float32, bitcast=True)
    scale = tl.where(tl.abs(total) < float("inf"), scale, float("nan"))  # an integer cannot carry a NaN onwards
    rounded = (values * (1 / scale)[:, None] + BIAS).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(out + row * PADDED + blocks[:, None] * 32 + places, rounded, columns < PADDED)
    tl.store(scales + row * (PADDED // 32) + blocks, scale, blocks < PADDED // 32)


@triton.jit
def _zipped(places, HALF: tl.constexpr):
    """Where a column goes if each two neighbouring runs of HALF take turns, two columns at a time."""
    return places // (2 * HALF) * (2 * HALF) + places % HALF // 2 * 4 + places // HALF % 2 * 2 + places % 2


@triton.jit
def int8_product(
    x, x_scales, sources, codes, high, scales, rows, OUT: tl.constexpr, IN: tl.constexpr, BK: tl.constexpr,
    FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """Rows `rows` of the weights times rows `sources` of x, which must all exist.

    A block's columns may come in any order. So they are zipped wherever codes would otherwise have to move between
    threads: the two runs that make a block in a narrow panel, and the words that share their fifth bits.
    """
    PADDED: tl.constexpr = (IN + BK - 1) // BK * BK
    RUN: tl.constexpr = BK // 2 if BITS == 8 else BK // 4
    UNIT: tl.constexpr = 0.5 ** (8 - BITS)
    inputs = x + sources.to(tl.int64)[None, :] * PADDED + tl.arange(0, 32)[:, None]
    x_scales += sources[:, None] * (PADDED // 32) + tl.arange(0, BK // 32)[None, :]
    total = tl.zeros((rows.shape[0], sources.shape[0]), tl.float32)
    bias = tl.full(total.shape, BIAS_BITS, tl.int32)
    for k in tl.range(0, IN, BK, num_stages=STAGES):  # named here, so that the scales are loaded ahead too
        words, tops = panel_words(codes, rows, k // BK, OUT, RUN), None
        if BITS == 5 and not HOPPER:
            pairs = tl.reshape(words, (rows.shape[0], RUN // SPAN // 2, 2, SPAN // 2, 2))
            words = tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), words.shape)
        if high is not None:
            tops = top_bits(high, rows, k, OUT, BK, BITS, SPAN if HOPPER else 2)
        each = _columns(tl.load(x_scales + k // 32))
        for n in tl.static_range(BK // 32):
            tokens, x_scale = tl.load(inputs + k + 32 * n), each[n]
            scale, offset = scale_and_offset(scales, rows, k, 32 * n, OUT, IN, FORMAT, BITS)
            scale = (scale * UNIT)[:, None]
            if RUN == 32:
                block = tl.fma(_sums(_run(words, tops, n, BITS), tokens, bias), scale, -BIAS * scale)
            else:
                left, right = _run(words, tops, 2 * n, BITS), _run(words, tops, 2 * n + 1, BITS)
                if FORMAT == "k_bytes":  # a scale for each 16 columns, but the tensor cores take 32
                    other = (scale_and_offset(scales, rows, k, 32 * n + 16, OUT, IN, FORMAT, BITS)[0] * UNIT)[:, None]
                    zeros = tl.zeros_like(left)
                    block = tl.fma(_sums(alternate(left, zeros, 2), tokens, bias), scale, -BIAS * (scale + other))
                    block = tl.fma(_sums(alternate(zeros, right, 2), tokens, bias), other, block)
                else:
                    block = tl.fma(_sums(alternate(left, right, 2), tokens, bias), scale, -BIAS * scale)
            total = tl.fma(block, x_scale[None, :], total)
            if FORMAT != "halves" and FORMAT != "k_bytes":
                x_sum = (x_scale.to(tl.int32, bitcast=True) << 16).to(tl.float32, bitcast=True)
                total = tl.fma(offset[:, None], x_sum[None, :], total)
    return total


@triton.jit
def _columns(tile):
    if tile.shape[1] == 2:
        return tl.split(tile)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return first, second, third, fourth


@triton.jit
def _sums(weights, tokens, bias):
    return tl.dot(weights, tokens, bias, out_dtype=tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _run(words, tops, N: tl.constexpr, BITS: tl.constexpr):
    """The N-th quarter or half of a panel. A code fills the top of its byte, so flipping one bit makes it signed."""
    sign = tl.full((1, 1), -128, tl.int8)
    if BITS == 8:
        return field(_byte(words, N), 0, 0xFF, sign)
    else:
        signed = field(_byte(words, N // 2), N % 2 * 4 + BITS - 8, 0xF << 8 - BITS, sign)
        if tops is not None:
            signed = field(_byte(tops, 0), 2 * N + BITS - 12, 0x100 - (1 << 12 - BITS), signed)
        return signed


@triton.jit
def _byte(words, N: tl.constexpr):
    """The lower or the upper byte of each word, four in one instruction."""
    if INTERPRETED:
        return (words >> 8 * N).to(tl.int8)
    else:
        ptx: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7531;" if N else "prmt.b32 $0, $1, $2, 0x6420;"
        return tl.inline_asm_elementwise(ptx, "=r,r,r", (words,), tl.int8, is_pure=True, pack=4)
