"""A matrix with a low-rank change beside it. The two are never merged, which would round the change away."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sfumato.quant.packed import Index, Packed, Weight, unpack


@dataclass(frozen=True, eq=False)
class Adapted(Packed):
    """`base + up @ down`"""

    base: Weight
    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], with the adapter's scale in it
    format = "adapted"

    @property
    def shape(self) -> torch.Size:
        return self.base.shape

    @property
    def nbytes(self) -> int:
        return self.base.nbytes + self.down.nbytes + self.up.nbytes

    def unpack(self, index: Index) -> Tensor:
        return unpack(self.base, torch.float32, index) + self.up[index].float() @ self.down.float()
