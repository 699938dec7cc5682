"""From the bytes of blocks, uint8 [..., bytes of a block], to their values, float32 [..., values of a block].

Each docstring gives a block's fields in order. `d` and `m` are float16. This is the definition of each layout:
the kernels are tested against it, and it against the programs that the layouts come from.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
ODD_VALUES = tuple(range(-15, 16, 2))


def q4_0(data: Tensor) -> Tensor:
    """d, 32 nibbles."""
    return (planes(data[..., 2:], 4).view(torch.int8) - 8) * half(data, 0)


def q5_0(data: Tensor) -> Tensor:
    """d, 32 fifth bits, 32 nibbles."""
    return (q5_codes(data[..., 2:]).view(torch.int8) - 16) * half(data, 0)


def q5_1(data: Tensor) -> Tensor:
    """d, m, 32 fifth bits, 32 nibbles."""
    return q5_codes(data[..., 4:]) * half(data, 0) + half(data, 2)


def q8_0(data: Tensor) -> Tensor:
    """d, 32 signed bytes."""
    return data[..., 2:].view(torch.int8) * half(data, 0)


def q4_k(data: Tensor) -> Tensor:
    """d, m, a 6-bit multiple of each for every 32 values, 4 runs of 64 nibbles."""
    return _with_scales_and_mins(data, k_nibbles(data[..., 16:]))


def q5_k(data: Tensor) -> Tensor:
    """As Q4_K, with 256 fifth bits before the nibbles."""
    return _with_scales_and_mins(data, q5_k_codes(data))


def q6_k(data: Tensor) -> Tensor:
    """2 runs of 128 nibbles, 2 runs of 128 pairs of high bits, a signed multiple of d for every 16 values, d."""
    scales = data[..., 192:208].view(torch.int8) * half(data, 208)
    return ((q6_codes(data).view(torch.int8) - 32).unflatten(-1, (16, 16)) * scales[..., None]).flatten(-2)


def iq4_nl(data: Tensor) -> Tensor:
    """d, 32 nibbles that index a table."""
    return looked_up(IQ4_VALUES, planes(data[..., 2:], 4)) * half(data, 0)


def iq4_xs(data: Tensor, table: tuple[float, ...] = IQ4_VALUES) -> Tensor:
    """d, the top 2 and then the low 4 bits of a signed multiple of it for every 32 values, 8 runs of 32 nibbles."""
    return (looked_up(table, xs_codes(data)) * ((xs_multiples(data) - 32.0) * half(data, 0))[..., None]).flatten(-2)


def odd4(data: Tensor) -> Tensor:
    """As IQ4_XS, with the odd numbers for a table. No file has it: it holds IQ3_S exactly, in 4.25 bits."""
    return iq4_xs(data, ODD_VALUES)


def mxfp4(data: Tensor) -> Tensor:
    """An exponent, 32 nibbles of FP4."""
    return 2 * looked_up(FP4_VALUES, planes(data[..., 1:], 4)) * half_power(data[..., :1])


def nvfp4(data: Tensor) -> Tensor:
    """An FP8 scale for every 16 values, 32 nibbles of FP4."""
    values = looked_up(FP4_VALUES, planes(data[..., 2:], 4))
    return (values.unflatten(-1, (2, 16)) * data[..., :2, None].view(FP8).float()).flatten(-2)


def affine4(data: Tensor) -> Tensor:
    """d, m, 64 nibbles."""
    return planes(data[..., 4:], 4) * half(data, 0) + half(data, 2)


def affine8(data: Tensor) -> Tensor:
    """d, m, 64 unsigned bytes."""
    return data[..., 4:] * half(data, 0) + half(data, 2)


def bf16(data: Tensor) -> Tensor:
    return data.view(torch.bfloat16).float()


def f16(data: Tensor) -> Tensor:
    return data.view(torch.float16).float()


# The fields, for those who lay them out anew.


def half(data: Tensor, at: int) -> Tensor:
    return data[..., at : at + 2].view(torch.float16).float()


def half_power(exponents: Tensor) -> Tensor:
    """Half of what an E8M0 byte stands for, which is a float32 for every byte."""
    bits = exponents.int()
    return torch.where(bits < 2, 0x200000 << bits.clamp(max=1), bits - 1 << 23).view(torch.float32)


def looked_up(table: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(table, dtype=torch.float32, device=codes.device)[codes.int()]


def in_order(data: Tensor, bits: int) -> Tensor:
    """Every field of the first byte, then of the next."""
    return planes(data[..., None], bits).flatten(-2)


def from_stream(data: Tensor, bits: int) -> Tensor:
    """MLX's order: one code after another, the lowest bit first."""
    runs, codes = data.unflatten(-1, (-1, bits)), []
    for byte, shift in (divmod(n * bits, 8) for n in range(8)):
        low = runs[..., byte] >> shift
        codes.append((low | runs[..., byte + 1] << 8 - shift if shift + bits > 8 else low) & (1 << bits) - 1)
    return torch.stack(codes, -1).flatten(-2)


def xs_codes(data: Tensor) -> Tensor:
    """[..., 8, 32]"""
    return planes(data[..., 8:].unflatten(-1, (8, 16)), 4)


def xs_multiples(data: Tensor) -> Tensor:
    """Plus 32."""
    return in_order(data[..., 4:8], 4) | in_order(data[..., 2:4], 2) << 4


def planes(data: Tensor, bits: int) -> Tensor:
    """The lowest `bits` of every byte, then the next `bits` of every byte, and so on. Most codes are ordered so."""
    return torch.cat([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-1)


def q5_codes(data: Tensor) -> Tensor:
    return planes(data[..., 4:], 4) | in_order(data[..., :4], 1) << 4


def k_nibbles(data: Tensor) -> Tensor:
    return planes(data.unflatten(-1, (4, 32)), 4).flatten(-2)


def q5_k_codes(data: Tensor) -> Tensor:
    return k_nibbles(data[..., 48:]) | planes(data[..., 16:48], 1) << 4


def q6_codes(data: Tensor) -> Tensor:
    low, high = planes(data[..., :128].unflatten(-1, (2, 64)), 4), planes(data[..., 128:192].unflatten(-1, (2, 32)), 2)
    return (low | high << 4).flatten(-2)


def k_multiples(data: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K's and Q5_K's eight multiples of d, and of m. The last four of each borrow the top bits of the first."""
    scales, mins, rest = data[..., 4:8], data[..., 8:12], data[..., 12:16]
    return (
        torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=-1),
        torch.cat([mins & 63, rest >> 4 | mins >> 6 << 4], dim=-1),
    )


def _with_scales_and_mins(data: Tensor, codes: Tensor) -> Tensor:
    scales, mins = (multiple * half(data, at) for multiple, at in zip(k_multiples(data), (0, 2), strict=True))
    return (codes.unflatten(-1, (8, 32)) * scales[..., None] - mins[..., None]).flatten(-2)
