"""The keys and values themselves.

Attention finds its way through block tables and lengths held in tensors: the context can grow, or be rolled back,
without a copy and without changing any shape.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfumato.cache.manager import BlockTable, pool_sizes
from sfumato.cache.pool import PAGE, pages_for
from sfumato.cache.view import PagedKVView
from sfumato.config import ModelConfig
from sfumato.ops import Pages


class AttentionMetadata(NamedTuple):
    """A batch of sequences, as attention reads it."""

    tables: Tensor  # int32 [2, B, most pages]: global, then sliding
    lengths: Tensor  # int32 [B]


class KVStorage:
    def __init__(
        self,
        config: ModelConfig,
        context: int,
        sizes: tuple[int, int],
        device: torch.device,
        dtype: torch.dtype,
        heads_first: bool = False,
    ) -> None:
        """`heads_first` changes how a page lies in memory, and not its shape."""
        self.device, self._max_pages = device, pages_for(context + config.lookahead)
        self.layers = []
        for layer in config.layers:
            page = (layer.kv_heads, PAGE) if heads_first else (PAGE, layer.kv_heads)
            pages = _zeros((2, sizes[bool(layer.window)], *page, layer.head_size), device, dtype)
            self.layers.append(pages.transpose(2, 3) if heads_first else pages)
        self._parts = [
            (pages[0], pages[1], layer.window) for pages, layer in zip(self.layers, config.layers, strict=True)
        ]

    def metadata(self, batch: list[BlockTable]) -> AttentionMetadata:
        tables = np.zeros((2, len(batch), self._max_pages), np.int32)
        for row, table in enumerate(batch):
            for rows, pages in zip(tables, (table.full, table.sliding), strict=True):
                rows[row, : len(pages)] = pages
        lengths = torch.tensor([len(table.ids) for table in batch], dtype=torch.int32)
        on_gpu = self.device.type == "cuda"  # a blocking copy would wait for the step that is running
        parts = torch.from_numpy(tables), lengths
        return AttentionMetadata(*(part.to(self.device, non_blocking=on_gpu) for part in parts))

    def views(self, metadata: AttentionMetadata, causal: bool) -> list[PagedKVView]:
        """Each layer's view of the batch."""
        full, sliding = metadata.tables
        return [
            PagedKVView(Pages(keys, values, sliding if window else full, metadata.lengths, window), causal)
            for keys, values, window in self._parts
        ]

    def copy_page(self, sliding: bool, source: int, target: int) -> None:
        for layer in self._pool(sliding):
            layer[:, target] = layer[:, source]

    def zero_pages(self, sliding: bool, count: int) -> None:
        for layer in self._pool(sliding):
            layer[:, :count] = 0

    def _pool(self, sliding: bool) -> list[Tensor]:
        return [layer for layer, (*_, window) in zip(self.layers, self._parts, strict=True) if bool(window) == sliding]


def cache_bytes(config: ModelConfig, context: int, chunk: int, dtype: torch.dtype, slots: int = 1) -> int:
    sizes = pool_sizes(config, context, chunk, slots)
    values = sum(sizes[bool(layer.window)] * layer.kv_heads * layer.head_size for layer in config.layers)
    return 2 * PAGE * values * dtype.itemsize


def _zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    # numpy's zeros take no memory until they are written, so an unused context is free.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
