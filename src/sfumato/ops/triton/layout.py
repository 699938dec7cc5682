"""Block formats, laid out again for the GPU, all in one way: unsigned codes, and a scale for each group of them.

A matrix is cut into panels of 64 or 128 columns, so that one step of a kernel's loop reads one unbroken run of
memory. Within a panel a row is a few 16-bit words, and each word holds four bits of a code from each quarter of the
row, or an 8-bit code from each half. A shift and a mask then give a whole run of neighbouring columns that share a
scale, with nothing to move between threads.

Fifth and sixth bits lie apart, and a byte holds those of one word's four codes. With five bits it has room for a
second word's. That word lies `span` columns on, where the tensor cores give both to one thread: an eighth of the panel
on Hopper and from Triton 3.8 on, else 2. Any span gives the same values, but with the wrong one each tile takes a
detour through shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops.triton.scales import (
    FP8_FOR_FP4,
    HALVES,
    IQ4_HALVES,
    IQ4_XS,
    K_BYTES,
    K_PAIRS,
    ODD_XS,
    PAIRS_32,
    PAIRS_64,
    POWERS,
    SPACED_POWERS,
    TABLES,
    Scales,
)
from sfumato.quant import FORMATS, Blocks, Index, Packed, decode

MAX_SLICE = 1 << 24  # values laid out at a time, which bounds the temporaries at about 100 MB


class Scheme(NamedTuple):
    bits: int
    scales: Scales
    codes: Callable[[Tensor], Tensor]  # from a block's bytes. Without offsets, the middle code stands for zero.


SCHEMES = {
    "q4_0": Scheme(4, HALVES, lambda data: decode.planes(data[..., 2:], 4)),
    "q5_0": Scheme(5, HALVES, lambda data: decode.q5_codes(data[..., 2:])),
    "q8_0": Scheme(8, HALVES, lambda data: data[..., 2:] ^ 128),
    "q5_1": Scheme(5, PAIRS_32, lambda data: decode.q5_codes(data[..., 4:])),
    "affine4": Scheme(4, PAIRS_64, lambda data: decode.planes(data[..., 4:], 4)),
    "affine8": Scheme(8, PAIRS_64, lambda data: data[..., 4:]),
    "q4_k": Scheme(4, K_PAIRS, lambda data: decode.k_nibbles(data[..., 16:])),
    "q5_k": Scheme(5, K_PAIRS, decode.q5_k_codes),
    "q6_k": Scheme(6, K_BYTES, decode.q6_codes),
    "iq4_nl": Scheme(4, IQ4_HALVES, lambda data: decode.planes(data[..., 2:], 4)),
    "iq4_xs": Scheme(4, IQ4_XS, lambda data: decode.xs_codes(data).flatten(-2)),
    "odd4": Scheme(4, ODD_XS, lambda data: decode.xs_codes(data).flatten(-2)),
    "mxfp4": Scheme(4, POWERS, lambda data: decode.planes(data[..., 1:], 4)),
    "nvfp4": Scheme(4, FP8_FOR_FP4, lambda data: decode.planes(data[..., 2:], 4)),
}


@dataclass(frozen=True, eq=False)
class Panels(Packed):
    format: str
    codes: Tensor  # int16 [..., panels, out, words]
    scales: Tensor  # int32 [..., words, out]
    high: Tensor | None  # int16 [..., panels, out, words]. Loading bytes would cause that detour too.
    factors: Tensor | None  # float32 [..., out, 1]
    width: int  # without the zeros that fill the last panel
    span: int

    @classmethod
    def of(cls, weight: Blocks, span: int) -> "Panels":
        (*stack, out, width), data = weight.shape, weight.data
        span = min(span, _panel(SCHEMES[weight.format], width) // 8)
        # Each is seen with its rows before its panels, and so can be filled a slice of the first dimension at a time.
        by_row = [
            part.new_empty(*stack, part.shape[len(stack) + 1], out, *part.shape[len(stack) + 2 :])
            for part in _arranged(weight.format, data[:1], span)
        ]
        step = max(1, MAX_SLICE // weight.shape[1:].numel())
        for start in range(0, len(data), step):
            for whole, part in zip(by_row, _arranged(weight.format, data[start : start + step], span), strict=True):
                whole.transpose(len(stack), len(stack) + 1)[start : start + step] = part
        codes, scales, *high = by_row
        factors = None if weight.factors is None else weight.factors.clone(memory_format=torch.contiguous_format)
        return cls(weight.format, codes, scales, high[0] if high else None, factors, width, span)

    @property
    def scheme(self) -> Scheme:
        return _scheme(self.format, self.width)

    @property
    def panel(self) -> int:
        return _panel(self.scheme, self.width)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-3], self.codes.shape[-2], self.width))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.codes, self.scales, self.high, self.factors) if tensor is not None)

    def unpack(self, index: Index) -> Tensor:
        bits, kind, _ = self.scheme
        codes = _spread(self.codes.transpose(-2, -3)[index], 8 if bits == 8 else 4)
        if self.high is not None:
            high = _spread(self.high.view(torch.uint8).transpose(-2, -3)[index], bits - 4)
            if bits == 5:
                high = high.unflatten(-1, (4, 2, -1, self.span)).transpose(-2, -3).flatten(-4)
            codes |= high << 4
        codes = codes.flatten(-2).unflatten(-1, (-1, kind.group))
        scales, offsets = kind.unpack(self.scales.mT[index].clone(memory_format=torch.contiguous_format), self.width)
        if kind in TABLES:
            values = decode.looked_up(TABLES[kind], codes) * scales[..., None]
        elif offsets is None:
            values = (codes - (1 << bits - 1)) * scales[..., None]
        else:
            values = codes * scales[..., None] + offsets[..., None]
        values = values.flatten(-2)[..., : self.width]
        return values.contiguous() if self.factors is None else values * self.factors[index]


def _scheme(format: str, width: int) -> Scheme:
    scheme = SCHEMES[format]
    return scheme._replace(scales=SPACED_POWERS) if scheme.scales is POWERS and width % 128 else scheme


def _panel(scheme: Scheme, width: int) -> int:
    """As wide as leaves each quarter, or each half of 8-bit codes, with one scale."""
    return 128 if scheme.bits < 8 and scheme.scales.group >= 32 and width % 128 == 0 else 64


def _arranged(format: str, data: Tensor, span: int) -> list[Tensor]:
    """Codes [..., out, panels, words], scales [..., out, words], and any high bits [..., out, panels, words]."""
    width = data.shape[-2] * (block := FORMATS[format].values)
    scheme = _scheme(format, width)
    panel = _panel(scheme, width)
    data = F.pad(data, (0, 0, 0, -width % panel // block))
    codes = scheme.codes(data).flatten(-2).unflatten(-1, (-1, panel))
    if scheme.bits in (4, 8):
        return [_fold(codes, scheme.bits, torch.int16), scheme.scales.pack(data)]
    high = codes >> 4
    if scheme.bits == 5:
        high = high.unflatten(-1, (4, -1, 2, span)).transpose(-2, -3).flatten(-4)
    high = _fold(high, scheme.bits - 4, torch.uint8).contiguous().view(torch.int16)
    return [_fold(codes & 15, 4, torch.int16), scheme.scales.pack(data), high]


def _fold(codes: Tensor, bits: int, word: torch.dtype) -> Tensor:
    """Cut the last dimension into as many runs as a word has fields. The first run takes the lowest."""
    words, *rest = codes.to(word).chunk(8 * word.itemsize // bits, dim=-1)
    for n, run in enumerate(rest, 1):
        words = words | run << n * bits
    return words


def _spread(words: Tensor, bits: int) -> Tensor:
    """The inverse of `_fold`."""
    return torch.cat([words >> shift & (1 << bits) - 1 for shift in range(0, 8 * words.itemsize, bits)], dim=-1)
