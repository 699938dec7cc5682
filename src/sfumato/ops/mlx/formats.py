"""Block formats as MLX holds them: a row's codes are one stream of bits, and scales lie in arrays of their own."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.quant import decode
from sfumato.quant.decode import from_stream, half, planes
from sfumato.quant.encode import inverse

# Codes, one to a byte; then scales and biases in float32, or for a float mode only the scales' own bytes.
Fields = tuple[Tensor, ...]


class Repacking(NamedTuple):
    mode: str
    bits: int
    group: int
    fields: Callable[[Tensor], Fields]  # from blocks

    def bytes_a_value(self, dtype: torch.dtype) -> float:
        """MLX wants affine scales in the activations' type."""
        return self.bits / 8 + (2 * dtype.itemsize if self.mode == "affine" else 1) / self.group


def _centred(codes: Tensor, scales: Tensor, middle: int) -> Fields:
    return codes, scales, -middle * scales


def _with_mins(data: Tensor, codes: Tensor) -> Fields:
    scales, mins = decode.k_multiples(data)
    return codes, scales * half(data, 0), mins * -half(data, 2)


def _iq4(codes: Tensor, scales: Tensor) -> Fields:
    return _centred((decode.looked_up(decode.IQ4_VALUES, codes) + 128).to(torch.uint8), scales, 128)


def _xs_scales(data: Tensor) -> Tensor:
    return (decode.xs_multiples(data) - 32.0) * half(data, 0)


def _q6_k(data: Tensor) -> Fields:
    """The one that is rounded, since MLX has no group of 16."""
    values = decode.q6_k(data).unflatten(-1, (8, 32))
    scales = (values.abs().amax(-1) / 127).bfloat16().float()
    return _centred((values * inverse(scales)[..., None] + 128).round().clamp(0, 255).to(torch.uint8), scales, 128)


def _affine(bits: int, group: int, codes: Callable[[Tensor], Tensor]) -> Repacking:
    return Repacking("affine", bits, group, lambda data: (codes(data[..., 4:]), half(data, 0), half(data, 2)))


def _by_32(bits: int, fields: Callable[[Tensor], Fields]) -> Repacking:
    return Repacking("affine", bits, 32, fields)


REPACKED = {
    "q4_0": _by_32(4, lambda data: _centred(planes(data[..., 2:], 4), half(data, 0), 8)),
    "q5_0": _by_32(5, lambda data: _centred(decode.q5_codes(data[..., 2:]), half(data, 0), 16)),
    "q8_0": _by_32(8, lambda data: _centred(data[..., 2:] ^ 128, half(data, 0), 128)),
    "q5_1": _affine(5, 32, decode.q5_codes),
    "q4_k": _by_32(4, lambda data: _with_mins(data, decode.k_nibbles(data[..., 16:]))),
    "q5_k": _by_32(5, lambda data: _with_mins(data, decode.q5_k_codes(data))),
    "q6_k": _by_32(8, _q6_k),
    "iq4_nl": _by_32(8, lambda data: _iq4(planes(data[..., 2:], 4), half(data, 0))),
    "iq4_xs": _by_32(8, lambda data: _iq4(decode.xs_codes(data), _xs_scales(data))),
    "odd4": _by_32(4, lambda data: (decode.xs_codes(data), 2 * _xs_scales(data), -15 * _xs_scales(data))),
    "affine4": _affine(4, 64, lambda codes: planes(codes, 4)),
    "affine5": _affine(5, 64, lambda codes: from_stream(codes, 5)),
    "affine6": _affine(6, 64, lambda codes: from_stream(codes, 6)),
    "affine8": _affine(8, 64, lambda codes: codes),
    "mxfp4": Repacking("mxfp4", 4, 32, lambda data: (planes(data[..., 1:], 4), data[..., :1])),
    "mxfp8": Repacking("mxfp8", 8, 32, lambda data: (data[..., 1:], data[..., :1])),
    "nvfp4": Repacking("nvfp4", 4, 16, lambda data: (planes(data[..., 2:], 4), data[..., :2])),
    "fp8": Repacking("mxfp8", 8, 32, lambda data: (data, torch.full_like(data[..., :1], 127))),  # with rows' factors
}
