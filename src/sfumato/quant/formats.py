"""The packed formats, in the layouts that other programs store them in.

Q4_0 and Q8_0 are GGUF's: each run of 32 values along a row is one block, a float16 scale and then the codes.
FP8 is E4M3 with one scale a row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfumato.errors import OptionError
from sfumato.quant.packed import Index, Packed, Weight

BLOCK = 32
BLOCK_BYTES = {"q4_0": 18, "q8_0": 34}
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
_SLICE = 1 << 22  # values packed at a time, so that the float32 temporaries stay small


@dataclass(frozen=True, eq=False)
class Blocks(Packed):
    format: str
    data: Tensor  # uint8 [..., out, in / 32, bytes of a block]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-2], self.data.shape[-2] * BLOCK))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def unpack(self, index: Index) -> Tensor:
        data = self.data[index]
        scales, codes = data[..., :2].view(torch.float16), data[..., 2:]
        if self.format == "q4_0":  # byte j holds value j in its low half and value j + 16 in its high half
            values = torch.cat([codes & 15, codes >> 4], dim=-1).view(torch.int8) - 8
        else:
            values = codes.view(torch.int8)
        return (values * scales.float()).flatten(-2)


@dataclass(frozen=True, eq=False)
class Scaled(Packed):
    """FP8 values. Activations take this form too, on their way into a product with FP8 weights."""

    values: Tensor  # E4M3 [..., out, in]
    scales: Tensor  # float32 [..., out, 1]
    format = "fp8"

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def unpack(self, index: Index) -> Tensor:
        values = self.values.view(torch.uint8)[index].view(FP8).float()  # not every device can index FP8
        return values * self.scales[index]


def pack(weight: Tensor, format: str) -> Packed:
    """Round a matrix, or a stack of them, to the nearest values that `format` holds."""
    *outer, width = weight.shape
    slices = weight.reshape(-1, width).split(max(1, _SLICE // width))
    if format == "fp8":
        values, scales = zip(*(_to_fp8(rows.float()) for rows in slices), strict=True)
        return Scaled(torch.cat(values).view(FP8).view(weight.shape), torch.cat(scales).view(*outer, 1))
    if width % BLOCK:
        raise OptionError(f"{format} needs rows that are a multiple of {BLOCK} long; this model has rows of {width}")
    encode = {"q4_0": _to_q4_0, "q8_0": _to_q8_0}[format]
    data = torch.cat([encode(rows.float().view(len(rows), -1, BLOCK)) for rows in slices])
    return Blocks(format, data.view(*outer, -1, BLOCK_BYTES[format]))


def take(weight: Weight, index: Tensor) -> Weight:
    """`weight[index]`, still packed."""
    if isinstance(weight, Blocks):
        return Blocks(weight.format, weight.data[index])
    if isinstance(weight, Scaled):
        return Scaled(weight.values.view(torch.uint8)[index].view(FP8), weight.scales[index])
    assert isinstance(weight, Tensor)  # a back end's own layout is made last
    return weight[index]


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1, keepdim=True) / FP8_MAX
    return (rows * _inverse(scales)).clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8), scales


def _to_q8_0(blocks: Tensor) -> Tensor:
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    codes = (blocks * _inverse(scales)).round().to(torch.int8)
    return torch.cat([scales.half().view(torch.uint8), codes.view(torch.uint8)], dim=-1)


def _to_q4_0(blocks: Tensor) -> Tensor:
    # The codes stand for -8 to 7. The scale takes the sign that sends the largest value to -8, so none is wasted.
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (blocks * _inverse(scales) + 8.5).clamp(0, 15).to(torch.uint8)
    return torch.cat([scales.half().view(torch.uint8), codes[..., :16] | codes[..., 16:] << 4], dim=-1)


def _inverse(scales: Tensor) -> Tensor:
    return (1 / scales).nan_to_num(0.0, 0.0, 0.0)
