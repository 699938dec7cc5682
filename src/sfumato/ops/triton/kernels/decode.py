"""Read a tile of weights. This is the one place where kernels differ by format.

`weight_tile` returns rows `rows`, columns `k` to `k + BK`, ready for the tensor cores. For FP8 it leaves out the
scale of each row, which is cheaper to apply to the product. The packed layouts are described in `layout.py`.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import INTERPRETED, narrow


@triton.jit
def weight_tile(
    codes, scales, rows, k, OUT: tl.constexpr, IN: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
):  # fmt: skip
    if FORMAT == "q4_0":
        words = _words(codes, rows, k // BK, OUT, BK // 4)
        first = _q4(words, 0, _scale(scales, rows, k, 0, OUT), DTYPE)
        second = _q4(words, 4, _scale(scales, rows, k, BK // 4, OUT), DTYPE)
        third = _q4(words, 8, _scale(scales, rows, k, BK // 2, OUT), DTYPE)
        fourth = _q4(words, 12, _scale(scales, rows, k, 3 * BK // 4, OUT), DTYPE)
        return _beside(_beside(first, second), _beside(third, fourth))
    elif FORMAT == "q8_0":
        words = _words(codes, rows, k // BK, OUT, BK // 2)
        first = _q8(words, 0, _scale(scales, rows, k, 0, OUT), DTYPE)
        return _beside(first, _q8(words, 8, _scale(scales, rows, k, BK // 2, OUT), DTYPE))
    else:
        columns = tl.arange(0, BK)[None, :]
        pointers = codes + rows.to(tl.int64)[:, None] * IN + columns + k
        tile = tl.load(pointers) if IN % BK == 0 else tl.load(pointers, columns < IN - k, other=0.0)
        if FORMAT == "fp8_bytes":  # for cards without FP8: moved up seven bits, E4M3 is a float16 256 times smaller
            bits = (tile.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
            tile = narrow(bits.to(tl.float16, bitcast=True).to(tl.float32) * 256, DTYPE)
        return tile


@triton.jit
def _words(codes, rows, panel, OUT: tl.constexpr, WORDS: tl.constexpr):
    start = codes + tl.cast(panel, tl.int64) * (OUT * WORDS)
    return tl.load(start + (rows[:, None] * WORDS + tl.arange(0, WORDS)[None, :]))


@triton.jit
def _scale(scales, rows, k, AHEAD: tl.constexpr, OUT: tl.constexpr):
    pair = tl.load(scales + (k // 64 + AHEAD // 64) * OUT + rows)
    return (pair >> AHEAD // 32 % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)[:, None]


@triton.jit
def _beside(left, right):
    """Concatenate along the columns. Each thread only renames its registers."""
    return tl.reshape(tl.permute(tl.join(left, right), (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))


# Converting an integer to a float is slow enough to starve the memory bus. But a small integer written into the
# mantissa of the bfloat16 128.0 (0x4300) reads as 128 + itself, and a register holds two of them.


@triton.jit
def _q4(words, SHIFT: tl.constexpr, scale, DTYPE: tl.constexpr):
    if DTYPE == tl.bfloat16 and not INTERPRETED:
        return _in_pairs(
            """{ .reg .b32 x, one, bias, zero;
            mov.b32 one, 0x3F803F80; mov.b32 bias, 0xC308C308; mov.b32 zero, 0x80008000;  // 1, -136, -0
            shr.u32 x, $1, $3;
            lop3.b32 x, x, 0x000F000F, 0x43004300, 0xEA;
            fma.rn.bf16x2 x, x, one, bias;
            fma.rn.bf16x2 $0, x, $2, zero; }""",
            words, SHIFT, scale,
        )  # fmt: skip
    else:
        return narrow((((words >> SHIFT) & 15) - 8).to(tl.float32) * scale, DTYPE)


@triton.jit
def _q8(words, SHIFT: tl.constexpr, scale, DTYPE: tl.constexpr):
    if DTYPE == tl.bfloat16 and not INTERPRETED:
        return _in_pairs(
            """{ .reg .b32 x, low, sign, one, zero;
            mov.b32 one, 0x3F803F80; mov.b32 zero, 0x80008000;
            shr.u32 x, $1, $3;
            lop3.b32 low, x, 0x007F007F, 0x43004300, 0xEA;   // 128 + the low seven bits
            lop3.b32 sign, x, 0x00800080, 0xC300C300, 0xEA;  // -128, or -256 if the top bit is set
            fma.rn.bf16x2 x, low, one, sign;
            fma.rn.bf16x2 $0, x, $2, zero; }""",
            words, SHIFT, scale,
        )  # fmt: skip
    else:
        return narrow((words >> SHIFT).to(tl.int8).to(tl.float32) * scale, DTYPE)


@triton.jit
def _in_pairs(PTX: tl.constexpr, words, SHIFT: tl.constexpr, scale):
    """Run PTX on two words ($1) and their scales ($2) at a time, with the shift written in for $3."""
    inputs = words, scale.to(tl.bfloat16)
    return tl.inline_asm_elementwise(_filled(PTX, SHIFT), "=r,r,r", inputs, tl.bfloat16, is_pure=True, pack=2)


@triton.constexpr_function
def _filled(ptx, shift):
    return ptx.replace("$3", str(shift))
