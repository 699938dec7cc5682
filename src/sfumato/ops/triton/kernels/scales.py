"""Read the scale and the offset of a group of weights, from the words that `../scales.py` describes."""

import triton
import triton.language as tl


@triton.jit
def scale_and_offset(
    scales, rows, k, AHEAD: tl.constexpr, OUT: tl.constexpr, IN: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr
):  # fmt: skip
    """In float32, for column `k + AHEAD` of each row. The offset is the value of the middle code.

    Measured from there, both terms of a weight are small, and neither's rounding is magnified by cancelling.

    `k` begins a panel, so it is a multiple of 64, and in a wide one of 128. The groups of a panel ask for the same
    words, and the compiler loads each once. `k` may choose a word, but must never enter the arithmetic on one: Triton
    would then pass the tile through shared memory on its way to the tensor cores.
    """
    own, offset = scales + rows, tl.zeros(rows.shape, tl.float32)
    if FORMAT == "halves" or FORMAT == "iq4_nl":
        scale = _half(tl.load(own + (k // 64 + AHEAD // 64) * OUT) >> AHEAD // 32 % 2 * 16)
    elif FORMAT == "fp4":
        scale = from_fp8(tl.load(own + k // 64 * OUT) >> AHEAD // 16 * 8)
    elif FORMAT == "powers":
        PANEL: tl.constexpr = 64 if IN % 128 else 128
        exponent = tl.load(own + k // PANEL * OUT) >> AHEAD // 32 * (1024 // PANEL) & 255
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    elif FORMAT == "iq4_xs" or FORMAT == "odd_xs":
        block = own + k // 256 * 2 * OUT
        d = _half(tl.load(block) >> 24 & 255 | tl.load(block + OUT) >> 24 << 8)
        scale = ((tl.load(own + k // 128 * OUT) >> AHEAD // 32 * 6 & 63) - 32).to(tl.float32) * d
        if FORMAT == "odd_xs":  # 2 code - 15
            scale, offset = 2 * scale, scale
    elif FORMAT == "k_bytes":
        d = tl.load(own + (k // 256 + IN // 64) * OUT).to(tl.float32, bitcast=True)
        scale = (tl.load(own + k // 64 * OUT) << 24 - AHEAD // 16 * 8 >> 24).to(tl.float32) * d
    elif FORMAT == "k_pairs":
        half, block = own + k // 128 * 2 * OUT, own + k // 256 * 4 * OUT
        d, m, of_d = _half(tl.load(block + OUT) >> 16), _half(tl.load(block + 3 * OUT) >> 16), tl.load(half)
        of_m = of_d >> 24 & 255 | tl.load(half + OUT) << 8
        scale = (of_d >> AHEAD // 32 * 6 & 63).to(tl.float32) * d
        offset = scale * (1 << BITS - 1) - (of_m >> AHEAD // 32 * 6 & 63).to(tl.float32) * m
    else:
        GROUP: tl.constexpr = 32 if FORMAT == "pairs_32" else 64
        pair = tl.load(own + (k // GROUP + AHEAD // GROUP) * OUT)
        scale = _half(pair)
        offset = scale * (1 << BITS - 1) + _half(pair >> 16)
    return scale, offset


@triton.jit
def from_fp8(bits):
    """The lowest byte, on any card: moved up seven bits, E4M3 is a float16 256 times smaller."""
    return _half((bits.to(tl.int8).to(tl.int16) << 7) & -0x4080) * 256


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
