"""The keys and values themselves.

Attention finds its way through block tables and lengths held in tensors: the context can grow, or be rolled back,
without a copy and without changing any shape.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfumato.cache.manager import BlockTable, pool_sizes
from sfumato.cache.pool import PAGE, pages_for
from sfumato.cache.view import PagedKVView
from sfumato.config import AttentionConfig, ModelConfig
from sfumato.ops import Pages

_ONE_BLOCK = 1 << 30  # positions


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
        draft_layers: Sequence[AttentionConfig] = (),
        adopt: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`heads_first` changes how a page lies in memory, and not its shape. `adopt` moves keys or values elsewhere.

        A drafter's layers use the global pool's pages, whatever their window. So they are shared, copied and rolled
        back with the model's.
        """
        self.device, self._max_pages = device, pages_for(context + config.lookahead)
        self._block = config.causal_block
        self._pools: tuple[list[Tensor], list[Tensor]] = [], []  # the layers of each
        self.layers: list[Tensor] = []

        def allocate(layer: AttentionConfig, sliding: bool) -> tuple[Tensor, Tensor, int | None]:
            page = (layer.kv_heads, PAGE) if heads_first else (PAGE, layer.kv_heads)
            pages = _zeros((2, sizes[sliding], *page, layer.head_size), device, dtype)
            pages = pages.transpose(2, 3) if heads_first else pages
            keys, values = map(adopt, pages) if adopt else pages
            self.layers += (held := [keys, values] if adopt else [pages])
            self._pools[sliding].extend(held)
            return keys, values, layer.window

        latest, self._parts = {}, []
        for layer in config.layers:
            if not layer.shares_kv:
                latest[layer.window] = allocate(layer, bool(layer.window))
            self._parts.append(latest[layer.window])
        self._draft_parts = [allocate(layer, sliding=False) for layer in draft_layers]

    def metadata(self, batch: list[BlockTable]) -> AttentionMetadata:
        tables = np.zeros((2, len(batch), self._max_pages), np.int32)
        for row, table in enumerate(batch):
            for rows, pages in zip(tables, (table.full, table.sliding), strict=True):
                rows[row, : len(pages)] = pages
        lengths = torch.tensor([len(table.ids) for table in batch], dtype=torch.int32)
        on_gpu = self.device.type == "cuda"  # a blocking copy would wait for the step that is running
        parts = torch.from_numpy(tables), lengths
        return AttentionMetadata(*(part.to(self.device, non_blocking=on_gpu) for part in parts))

    def views(self, metadata: AttentionMetadata, causal: bool, span: bool = False) -> list[PagedKVView]:
        """Each layer's view of the batch. In a `span`, rows see later ones too, but only in the sliding layers."""
        (full, sliding), blocks = metadata.tables, (self._block, _ONE_BLOCK if span else self._block)
        return [
            PagedKVView(
                Pages(keys, values, sliding if window else full, metadata.lengths, window, blocks[bool(window)]), causal
            )
            for keys, values, window in self._parts
        ]

    def draft_pages(self, metadata: AttentionMetadata) -> list[Pages]:
        return [
            Pages(keys, values, metadata.tables[0], metadata.lengths, window)
            for keys, values, window in self._draft_parts
        ]

    def copy_page(self, sliding: bool, source: int, target: int) -> None:
        for layer in self._pools[sliding]:
            layer[..., target, :, :, :] = layer[..., source, :, :, :]

    def zero_pages(self, sliding: bool, count: int) -> None:
        for layer in self._pools[sliding]:
            layer[..., :count, :, :, :] = 0


def cache_bytes(
    config: ModelConfig,
    context: int,
    chunk: int,
    dtype: torch.dtype,
    slots: int = 1,
    draft_layers: Sequence[AttentionConfig] = (),
) -> int:
    sizes = pool_sizes(config, context, chunk, slots)
    held = [(layer, sizes[bool(layer.window)]) for layer in config.layers if not layer.shares_kv]
    held += [(layer, sizes[0]) for layer in draft_layers]
    values = sum(pages * layer.kv_heads * layer.head_size for layer, pages in held)
    return 2 * PAGE * values * dtype.itemsize


def _zeros(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, device=device, dtype=dtype)
    # numpy's zeros take no memory until they are written, so an unused context is free.
    return torch.from_numpy(np.zeros(shape, f"i{dtype.itemsize}")).view(dtype)
