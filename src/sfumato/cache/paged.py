"""Keys and values in pages, in two pools.

Global layers keep every token. Sliding layers read only their window, so their pool is small and its old pages are
taken back when it runs out. Attention finds its way through page tables and lengths held in tensors: the context can
grow, or be rolled back, without a copy and without changing any shape.
"""

from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfumato.cache.past import PagedPast
from sfumato.config import ModelConfig
from sfumato.errors import ContextError
from sfumato.ops import Pages

PAGE = 64  # tokens


@dataclass(eq=False)
class Sequence:
    """One request's claim on the cache. Pages may reach past `ids`: that is where its canvas is written."""

    ids: list[int] = field(default_factory=list)
    # Arrays, so that the page table of a long context is one copy away and not a loop.
    full: MutableSequence[int] = field(default_factory=lambda: array("i"))  # its pages in the global pool, in order
    sliding: MutableSequence[int] = field(default_factory=lambda: array("i"))  # the same in the sliding pool, ...
    evicted: int = 0  # ... where the first this many have been taken back


class Placement(NamedTuple):
    """A batch of sequences, as attention reads it."""

    tables: Tensor  # int32 [2, B, most pages]: global, then sliding
    lengths: Tensor  # int32 [B]


class Cache:
    def __init__(self, config: ModelConfig, context: int, chunk: int, device: torch.device, dtype: torch.dtype) -> None:
        """Room for `context` tokens, written at most `chunk` at a time."""
        self.config, self.device = config, device
        self.most_pages, sliding_pages = _pool_sizes(config, context, chunk)
        self.free_full = list(reversed(range(self.most_pages)))
        self.free_sliding = list(reversed(range(sliding_pages)))
        self.sequences: list[Sequence] = []
        self.storage = [
            _zeros(
                (2, sliding_pages if layer.window else self.most_pages, PAGE, layer.kv_heads, layer.head_size),
                device,
                dtype,
            )
            for layer in config.layers
        ]

    def open(self) -> Sequence:
        self.sequences.append(Sequence())
        return self.sequences[-1]

    def reserve(self, sequence: Sequence, tokens: int) -> None:
        """Make room to write `tokens` more. As a last resort this empties other sequences."""
        while len(sequence.full) < _pages(len(sequence.ids) + tokens):
            if self.free_full and (self.free_sliding or any(map(self._evict, self.sequences))):
                sequence.full.append(self.free_full.pop())
                sequence.sliding.append(self.free_sliding.pop())
            elif others := [other for other in self.sequences if other.full and other is not sequence]:
                self.rewind(min(others, key=lambda other: len(other.ids)), 0)
            else:
                raise ContextError(f"the cache has no room for {len(sequence.ids) + tokens:,} tokens")

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Shorten to `length`, or to nothing if the window before that point is no longer held."""
        if self._window_start(length) < sequence.evicted * PAGE:
            length = 0
        kept = _pages(length)
        self.free_full += sequence.full[kept:]
        self.free_sliding += sequence.sliding[max(kept, sequence.evicted) :]
        del sequence.ids[length:], sequence.full[kept:], sequence.sliding[kept:]
        sequence.evicted = min(sequence.evicted, kept)

    def place(self, sequences: list[Sequence]) -> Placement:
        tables = np.zeros((2, len(sequences), self.most_pages), np.int32)
        for row, sequence in enumerate(sequences):
            for table, pages in zip(tables, (sequence.full, sequence.sliding), strict=True):
                table[row, : len(pages)] = pages
        lengths = torch.tensor([len(sequence.ids) for sequence in sequences], dtype=torch.int32)
        return Placement(torch.from_numpy(tables).to(self.device), lengths.to(self.device))

    def past(self, placement: Placement, causal: bool) -> list[PagedPast]:
        """Each layer's view of the batch."""
        full, sliding = placement.tables
        return [
            PagedPast(Pages(keys, values, sliding if layer.window else full, placement.lengths, layer.window), causal)
            for layer, (keys, values) in zip(self.config.layers, self.storage, strict=True)
        ]

    def _evict(self, sequence: Sequence) -> bool:
        # A canvas more than the window is kept, so that the last commit can always be rolled back.
        if (sequence.evicted + 1) * PAGE > self._window_start(len(sequence.ids) - self.config.canvas):
            return False
        self.free_sliding.append(sequence.sliding[sequence.evicted])
        sequence.evicted += 1
        return True

    def _window_start(self, length: int) -> int:
        return max(0, length - (self.config.sliding.window or 0) + 1)


def cache_bytes(config: ModelConfig, context: int, chunk: int, dtype: torch.dtype) -> int:
    full, sliding = _pool_sizes(config, context, chunk)
    values = sum((sliding if layer.window else full) * layer.kv_heads * layer.head_size for layer in config.layers)
    return 2 * PAGE * values * dtype.itemsize


def _pool_sizes(config: ModelConfig, context: int, chunk: int) -> tuple[int, int]:
    """Pages in the global and the sliding pool. The last canvas may hang over the end of the context."""
    full = _pages(context + config.canvas)
    held = (config.sliding.window or 0) + config.canvas + max(chunk, config.canvas)
    return full, min(full, _pages(held) + 1)


def _zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    # numpy's zeros take no memory until they are written, so an unused context is free.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE)
