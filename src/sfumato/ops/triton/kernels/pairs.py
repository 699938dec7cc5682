"""Arithmetic on 16-bit values, two to a register, and on bytes, four to one, which Triton does not emit by itself.

Values travel as their bits, in integers. The interpreter runs no PTX, so each instruction has a plain equivalent.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import INTERPRETED
from sfumato.quant.decode import IQ4_VALUES

# That table plus 128, four bytes to a word.
_A, _B, _C, _D = (
    tl.constexpr(int.from_bytes(bytes(value + 128 for value in IQ4_VALUES[at : at + 4]), "little"))
    for at in range(0, 16, 4)
)


@triton.jit
def field(words, DOWN: tl.constexpr, MASK: tl.constexpr, rest):
    """(words >> DOWN & MASK) ^ rest. A negative DOWN shifts up.

    A register's values shift as one, so bits cross between them: the mask must leave those out.
    """
    BITS: tl.constexpr = words.dtype.primitive_bitwidth
    tl.static_assert((MASK << DOWN < 1 << BITS) if DOWN >= 0 else (MASK % (1 << -DOWN) == 0))
    if INTERPRETED:
        return ((words >> DOWN if DOWN >= 0 else words << -DOWN).to(tl.int32) & MASK ^ rest).to(words.dtype)
    else:
        ptx: tl.constexpr = _field(DOWN, MASK * (0x10001 if BITS == 16 else 0x1010101))
        return tl.inline_asm_elementwise(ptx, "=r,r,r", (words, rest), words.dtype, is_pure=True, pack=32 // BITS)


@triton.constexpr_function
def _field(down, mask):
    shift = f"shr.u32 x, $1, {down}" if down >= 0 else f"shl.b32 x, $1, {-down}"
    return f"{{ .reg .b32 x; {shift}; lop3.b32 $0, x, {mask:#x}, $2, 0x6A; }}"


@triton.jit
def fma(a, b, c):
    """a * b + c in bfloat16, rounded once. `b` and `c` may also be bfloat16 tensors.

    Casting a constant to its bits outside would stop Triton from decoding a tile in the tensor cores' own layout.
    """
    if INTERPRETED:
        a, b, c = a.to(tl.int32), b.to(tl.int16, bitcast=True).to(tl.int32), c.to(tl.int16, bitcast=True).to(tl.int32)
        matmul = (a << 16).to(tl.float32, bitcast=True) * (b << 16).to(tl.float32, bitcast=True)
        bits = (matmul + (c << 16).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16)
    else:
        ptx: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(ptx, "=r,r,r,r", (a, b, c), tl.int16, is_pure=True, pack=2)


@triton.jit
def iq4_bytes(words, BYTE: tl.constexpr):
    """The two codes in one byte of each word, as two bytes of that table."""
    if INTERPRETED:
        return (_iq4(words >> 8 * BYTE & 15) | _iq4(words >> 8 * BYTE + 4 & 15) << 8).to(tl.int16)
    else:
        return tl.inline_asm_elementwise(_look_up(BYTE), "=r,r", (words,), tl.int16, is_pure=True, pack=2)


@triton.constexpr_function
def _look_up(byte):
    """A nibble picks each byte of a `prmt`: from the table's lower half, from its upper, and then between the two."""
    return (
        f"{{ .reg .b32 x, s, low, high; prmt.b32 x, $1, 0, {0x20 + 0x11 * byte:#x}; and.b32 s, x, 0x7777; "
        f"prmt.b32 low, {_A.value:#x}, {_B.value:#x}, s; prmt.b32 high, {_C.value:#x}, {_D.value:#x}, s; "
        "shr.u32 x, x, 1; lop3.b32 s, x, 0x4444, 0x3210, 0xEA; prmt.b32 $0, low, high, s; }"
    )


@triton.jit
def _iq4(codes):
    low = tl.where(codes < 4, tl.full((1, 1), _A, tl.int64), tl.full((1, 1), _B, tl.int64))
    high = tl.where(codes < 12, tl.full((1, 1), _C, tl.int64), tl.full((1, 1), _D, tl.int64))
    return tl.where(codes < 8, low, high) >> codes.to(tl.int64) % 4 * 8 & 255


@triton.jit
def constant(BITS: tl.constexpr):
    return tl.full((1, 1), BITS - (BITS >> 15 << 16), tl.int16)
