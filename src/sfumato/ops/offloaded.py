"""A stack of experts of which only some are on the card. The others wait in host memory, and are copied when routed.

An expert is one run of bytes, a record, whatever tensors its layout has. It lies in a slot: first the card's, then the
host's. The host keeps no copy of what is on the card, so it needs no more memory than the card lacks.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from sfumato.errors import FallbackWarning
from sfumato.quant import Index, Packed, Weight, format_of, unpack

_ALIGNMENT = 512  # as PyTorch aligns a tensor of its own on a GPU
_CHUNK = 128 << 20  # PyTorch rounds pinned memory up to a power of two, so it is asked for nothing else


@dataclass(frozen=True, eq=False)
class Placement:
    """Where one layer's experts are. Both of its matrices share it. The tensors are on the card."""

    order: Tensor  # int64 [E]: the expert in each slot
    hits: Tensor  # int32 [E]: the rows that each slot has had since this was last read
    resident: int

    def count(self, rows: Tensor) -> None:
        """A pass's rows by slot. One burst says little of the next pass, so no more than a few count."""
        self.hits.add_(rows.clamp(max=4))


class HostMemory:
    def __init__(self, pinned: bool) -> None:
        self.pinned, self._free = pinned, torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, size: int) -> Tensor:
        if len(self._free) < size:
            self._free = self._chunk(max(_CHUNK, 1 << (size - 1).bit_length()))
        taken, self._free = self._free[:size], self._free[size:]
        return taken

    def _chunk(self, size: int) -> Tensor:
        if self.pinned:
            try:
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            except RuntimeError:  # Windows and WSL pin only part of the memory
                message = "no more host memory can be pinned, so experts are copied more slowly, without CUDA graphs"
                warnings.warn(message, FallbackWarning, stacklevel=2)
                self.pinned = False
        return torch.empty(size, dtype=torch.uint8, device="cpu")


@dataclass
class Staging:
    """Where all layers copy one of their matrices to. It is made at first use, when each has stated its size."""

    device: torch.device
    size: int = 0

    @cached_property
    def memory(self) -> Tensor:
        return torch.empty(self.size, dtype=torch.uint8, device=self.device)


class Offloaded(Packed):
    def __init__(self, weight: Weight, placement: Placement, staging: Staging, memory: HostMemory) -> None:
        """`weight` is in the back end's layout, and no reference to it is kept."""
        self.format, self.placement, self._shape, self._staging = format_of(weight), placement, weight.shape, staging
        self.on_cpu: Weight | None = None  # every expert again, for the CPU's kernels
        self._outline = map_tensors(weight, lambda tensor: torch.empty_like(tensor[0], device="meta"))
        size, count = sum(_aligned(tensor.nbytes) for tensor in tensors_of(self._outline)), placement.resident
        self.records = torch.zeros(count, size, dtype=torch.uint8, device=staging.device)
        self.host = [memory.take(size) for _ in range(count, self._shape[0])]
        away = self.records.new_zeros(len(self.host), size)
        for records, experts in ((self.records, slice(count)), (away, slice(count, None))):
            for target, source in zip(tensors_of(self._viewing(records)), tensors_of(weight), strict=True):
                target.copy_(source[experts])
        for target, source in zip(self.host, away, strict=True):
            target.copy_(source)
        self.addresses = torch.tensor([record.data_ptr() for record in self.host], device=staging.device)
        self.resident = self._viewing(self.records)
        self.reachable = memory.pinned or staging.device.type == "cpu"  # whether a kernel may read `addresses`
        staging.size = max(staging.size, away.numel())

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self._shape[0] * self.records.shape[1]

    @cached_property
    def staging(self) -> Tensor:
        """A record on the card for each on the host."""
        return self._staging.memory[: len(self.host) * self.records.shape[1]].view(len(self.host), -1)

    @cached_property
    def staged(self) -> Weight:
        return self._viewing(self.staging)

    def fetch(self, host_slot: int) -> None:
        self.staging[host_slot].copy_(self.host[host_slot], non_blocking=True)

    def unpack(self, index: Index) -> Tensor:
        if not isinstance(index, int):
            return torch.stack([self.unpack(expert) for expert in torch.arange(self._shape[0])[index].tolist()])
        slot = self.placement.order.tolist().index(index)
        if slot < len(self.records):
            return unpack(self.resident, torch.float32, slot)
        self.fetch(slot - len(self.records))
        return unpack(self.staged, torch.float32, slot - len(self.records))

    def _viewing(self, records: Tensor) -> Weight:
        columns = iter(records.split([_aligned(like.nbytes) for like in tensors_of(self._outline)], dim=1))
        return map_tensors(
            self._outline, lambda like: next(columns).view(like.dtype)[:, : like.numel()].unflatten(1, like.shape)
        )


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def tensors_of(weight: Weight) -> list[Tensor]:
    found = list[Tensor]()
    map_tensors(weight, found.append)
    return found


def map_tensors(value: Any, change: Callable[[Tensor], Tensor | None]) -> Any:
    """A weight in any layout, with each of its tensors changed, always in the same order."""
    if isinstance(value, Tensor):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        changed = {field.name: map_tensors(getattr(value, field.name), change) for field in fields(value)}
        return replace(value, **changed)
    return tuple(map_tensors(item, change) for item in value) if type(value) is tuple else value
