"""Block formats, laid out again for the GPU.

A matrix is cut into panels of 64 or 128 columns, so that one step of a kernel's loop reads one unbroken run of
memory. Within a panel a row is a few 16-bit words, and each word holds one code from each quarter (Q4_0) or half
(Q8_0) of the row. A shift and a mask then give a whole run of neighbouring columns that share a scale, with nothing
to move between threads.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.quant import Blocks, Index, Packed

BLOCK = 32
_BITS = {"q4_0": 4, "q8_0": 8}


@dataclass(frozen=True, eq=False)
class Panels(Packed):
    format: str
    codes: Tensor  # int16 [..., panels, out, words]
    scales: Tensor  # int32 [..., blocks / 2, out]: two float16, since a load of under four bytes cannot run ahead
    width: int  # without the zeros that fill the last panel

    @classmethod
    def of(cls, weight: Blocks) -> "Panels":
        bits, width = _BITS[weight.format], weight.shape[-1]
        panel = 128 if bits == 4 and width % 128 == 0 else 64
        data = F.pad(weight.data, (0, 0, 0, -width % panel // BLOCK))
        scales, codes = data[..., :2].flatten(-2).contiguous().view(torch.int32), data[..., 2:]
        if bits == 4:
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        planes = codes.flatten(-2).unflatten(-1, (-1, 16 // bits, panel * bits // 16)).unbind(-2)
        low, high = planes if bits == 8 else (planes[0] | planes[1] << 4, planes[2] | planes[3] << 4)
        words = torch.stack([low, high], dim=-1).view(torch.int16)[..., 0]
        return cls(weight.format, words.transpose(-2, -3).contiguous(), scales.mT.contiguous(), width)

    @property
    def panel(self) -> int:
        return self.codes.shape[-1] * 16 // _BITS[self.format]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-3], self.codes.shape[-2], self.width))

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def unpack(self, index: Index) -> Tensor:
        words, scales = (
            self.codes.transpose(-2, -3)[index],
            self.scales.mT[index].clone(memory_format=torch.contiguous_format),
        )
        if self.format == "q4_0":
            values = torch.cat([words >> shift & 15 for shift in (0, 4, 8, 12)], dim=-1) - 8
        else:
            values = torch.cat([words << 8 >> 8, words >> 8], dim=-1)
        blocks = values.flatten(-2).unflatten(-1, (-1, BLOCK)) * scales.view(torch.float16)[..., None].float()
        return blocks.flatten(-2)[..., : self.width].contiguous()
