"""From float32 [..., values of a block] to the bytes that `decode` reads.

Each rounds to the nearest value, with scales taken from the extremes. For the K formats llama.cpp also searches for
better scales, so its files are a little more accurate than these.
"""

import torch
from torch import Tensor

from sfumato.quant.decode import FP4_VALUES, FP8, IQ4_VALUES, ODD_VALUES, half_power


def q4_0(x: Tensor) -> Tensor:
    d, codes = _symmetric(x, 8)
    return join(d.half(), fold(codes, 4))


def q5_0(x: Tensor) -> Tensor:
    d, codes = _symmetric(x, 16)
    return join(d.half(), *q5_fields(codes))


def q5_1(x: Tensor) -> Tensor:
    d, m, codes = _affine(x, 31)
    return join(d.half(), m.half(), *q5_fields(codes))


def q8_0(x: Tensor) -> Tensor:
    d = x.abs().amax(-1, keepdim=True) / 127
    return join(d.half(), (x * inverse(d)).round().to(torch.int8))


def q4_k(x: Tensor) -> Tensor:
    head, codes = _with_scales_and_mins(x, 15)
    return join(head, _k_nibbles(codes))


def q5_k(x: Tensor) -> Tensor:
    head, codes = _with_scales_and_mins(x, 31)
    return join(head, fold(codes >> 4, 1), _k_nibbles(codes & 15))


def q6_k(x: Tensor) -> Tensor:
    runs = x.unflatten(-1, (16, 16))
    wanted = _largest(runs)[..., 0] / -32
    d = (_largest(wanted) / -128).half()
    scales = (wanted * inverse(d.float())).round().clamp(-128, 127)
    return q6_block(d, scales, _nearest(runs * inverse(scales * d)[..., None] + 32, 63).flatten(-2))


def q6_block(d: Tensor, multiples: Tensor, codes: Tensor) -> Tensor:
    codes = codes.unflatten(-1, (2, 128))
    return join(fold(codes & 15, 4).flatten(-2), fold(codes >> 4, 2).flatten(-2), multiples.to(torch.int8), d)


def iq4_nl(x: Tensor) -> Tensor:
    d = (_largest(x) / IQ4_VALUES[0]).half()
    return join(d, fold(_nearest_in(IQ4_VALUES, x * inverse(d.float())), 4))


def iq4_xs(x: Tensor, table: tuple[float, ...] = IQ4_VALUES) -> Tensor:
    runs = x.unflatten(-1, (8, 32))
    wanted = _largest(runs)[..., 0] / table[0]
    d = (_largest(wanted) / -32).half()
    multiples = _nearest(wanted * inverse(d.float()) + 32, 63)
    return xs_block(d, multiples, _nearest_in(table, runs * inverse((multiples - 32.0) * d)[..., None]))


def odd4(x: Tensor) -> Tensor:
    return iq4_xs(x, ODD_VALUES)


def xs_block(d: Tensor, multiples: Tensor, codes: Tensor) -> Tensor:
    """`multiples` are plus 32, and `codes` are [..., 8, 32]."""
    return join(d, in_order(multiples >> 4, 2), in_order(multiples & 15, 4), fold(codes, 4).flatten(-2))


def mxfp4(x: Tensor) -> Tensor:
    exponent = ((x.abs().amax(-1, keepdim=True) / 6).log2().round() + 127).clamp(2, 252).to(torch.uint8)
    sizes = _nearest_in(FP4_VALUES[:8], x.abs() / (2 * half_power(exponent)))
    return join(exponent, fold(sizes | (x < 0).to(torch.uint8) << 3, 4))


def nvfp4(x: Tensor) -> Tensor:
    """`x` is already divided by its matrix's global scale."""
    runs, sizes = x.unflatten(-1, (2, 16)), torch.tensor(FP4_VALUES[:8], device=x.device)
    scales = (runs.abs().amax(-1) / 6).clamp(max=448).to(FP8)
    codes = torch.bucketize(runs.abs() * inverse(scales.float())[..., None], (sizes[1:] + sizes[:-1]) / 2)
    return join(scales, fold((codes + 8 * (runs < 0)).to(torch.uint8).flatten(-2), 4))


def affine4(x: Tensor) -> Tensor:
    d, m, codes = _affine(x, 15)
    return join(d.half(), m.half(), fold(codes, 4))


def affine8(x: Tensor) -> Tensor:
    d, m, codes = _affine(x, 255)
    return join(d.half(), m.half(), codes)


def affine(bits: int, x: Tensor) -> Tensor:
    d, m, codes = _affine(x, (1 << bits) - 1)
    return join(d.half(), m.half(), to_stream(codes, bits))


def mxfp8(x: Tensor) -> Tensor:
    exponent = ((x.abs().amax(-1, keepdim=True) / 448).log2().ceil() + 127).clamp(2, 246).to(torch.uint8)
    return join(exponent, (x / (2 * half_power(exponent))).to(FP8))


def bf16(x: Tensor) -> Tensor:
    return join(x.bfloat16())


def f16(x: Tensor) -> Tensor:
    return join(x.half())


def fold(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `decode.planes`."""
    folded, *rest = codes.chunk(8 // bits, dim=-1)
    for n, plane in enumerate(rest, 1):
        folded = folded | plane << n * bits
    return folded


def in_order(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `decode.in_order`."""
    return fold(codes.unflatten(-1, (-1, 8 // bits)), bits)[..., 0]


def to_stream(codes: Tensor, bits: int) -> Tensor:
    if 8 % bits == 0:
        return in_order(codes, bits)
    runs = codes.unflatten(-1, (-1, 8))
    data = runs.new_zeros(*runs.shape[:-1], bits)
    for n, (byte, shift) in enumerate(divmod(n * bits, 8) for n in range(8)):
        data[..., byte] |= runs[..., n] << shift
        if shift + bits > 8:
            data[..., byte + 1] |= runs[..., n] >> 8 - shift
    return data.flatten(-2)


def inverse(scales: Tensor) -> Tensor:
    return (1 / scales).nan_to_num(0.0, 0.0, 0.0)


def _symmetric(x: Tensor, zero: int) -> tuple[Tensor, Tensor]:
    # The codes stand for -zero to zero - 1. The scale's sign sends the largest value to -zero, so none is wasted.
    d = _largest(x) / -zero
    return d, (x * inverse(d) + (zero + 0.5)).clamp(0, 2 * zero - 1).to(torch.uint8)


def _affine(x: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.aminmax(dim=-1, keepdim=True)
    d = (high - low) / top
    return d, low, _nearest((x - low) * inverse(d), top)


def _with_scales_and_mins(x: Tensor, top: int) -> tuple[Tensor, Tensor]:
    runs = x.unflatten(-1, (8, 32))
    low, high = runs.amin(-1).clamp(max=0), runs.amax(-1)
    (d, scales), (m, mins) = _six_bits((high - low) / top), _six_bits(-low)
    codes = _nearest((runs + (mins * m.float())[..., None]) * inverse(scales * d.float())[..., None], top)
    borrowed = [own[..., :4] | own[..., 4:] >> 4 << 6 for own in (scales, mins)]
    return join(d, m, *borrowed, scales[..., 4:] & 15 | mins[..., 4:] << 4), codes.flatten(-2)


def _six_bits(wanted: Tensor) -> tuple[Tensor, Tensor]:
    unit = (wanted.amax(-1, keepdim=True) / 63).half()
    return unit, _nearest(wanted * inverse(unit.float()), 63)


def q5_fields(codes: Tensor) -> tuple[Tensor, Tensor]:
    return in_order(codes >> 4, 1), fold(codes & 15, 4)


def _k_nibbles(codes: Tensor) -> Tensor:
    return fold(codes.unflatten(-1, (4, 64)), 4).flatten(-2)


def _largest(x: Tensor) -> Tensor:
    """In size, with its sign."""
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _nearest(x: Tensor, top: int) -> Tensor:
    return (x + 0.5).clamp(0, top).to(torch.uint8)


def _nearest_in(rising: tuple[float, ...], x: Tensor) -> Tensor:
    table = torch.tensor(rising, dtype=torch.float32, device=x.device)
    return torch.bucketize(x.contiguous(), (table[1:] + table[:-1]) / 2).to(torch.uint8)


def join(*fields: Tensor) -> Tensor:
    return torch.cat([field.view(torch.uint8) for field in fields], dim=-1)
