"""The paged cache in MLX. Block tables and lengths stay on the host, so every shape is known as the graph is built."""

from functools import cache

import mlx.core as mx
import numpy as np

from sfumato.config import AttentionConfig
from sfumato.ops.mlx.lazy import Lazy, array
from sfumato.ops.reference import frequencies
from sfumato.ops.types import Pages

MAX_SCORES = 1 << 26  # at a time: MLX holds them all for a head size that it has no fused kernel for


def rotated(x: mx.array, kind: AttentionConfig, pages: Pages) -> mx.array:
    """[R, heads, D], each request's rows from its length on."""
    starts, periods = pages.lengths.tolist(), mx.array(_periods(kind))
    by_head = x.reshape(len(starts), -1, *x.shape[1:]).swapaxes(1, 2)
    offset = mx.array(starts) if starts[1:] else starts[0]
    turned = mx.fast.rope(by_head, kind.head_size, traditional=False, base=None, scale=1, offset=offset, freqs=periods)
    turned = turned.swapaxes(1, 2).reshape(x.shape)
    return turned if kind.rope_magnitude == 1 else turned * kind.rope_magnitude


def write(pages: Pages, keys: mx.array, values: mx.array) -> None:
    assert isinstance(pages.keys, Lazy) and isinstance(pages.values, Lazy)
    size, lengths = pages.keys.array.shape[1], pages.lengths.numpy()
    positions = lengths[:, None] + np.arange(len(keys) // len(lengths), dtype=np.int32)
    places = np.take_along_axis(pages.table.numpy(), positions // size, 1), positions % size
    where = tuple(mx.array(one.ravel()) for one in places)
    pages.keys.array[where], pages.values.array[where] = keys, values


def attend(queries: mx.array, pages: Pages, causal: bool) -> mx.array:
    pools, results = (array(pages.keys), array(pages.values)), []
    size, lengths = pools[0].shape[1], pages.lengths.tolist()
    rows, heads = len(queries) // len(lengths), queries.shape[1]
    for n, (table, length) in enumerate(zip(pages.table.numpy(), lengths, strict=True)):
        first, end = max(0, length - pages.window + 1) if pages.window else 0, length + rows
        held, seen = mx.array(table[first // size : -(-end // size)]), slice(first % size, first % size + end - first)
        keys, values = (pool[held].flatten(0, 1)[None, seen].swapaxes(1, 2) for pool in pools)
        for start in range(0, rows, step := max(1, MAX_SCORES // (heads * (end - first)))):
            stop = min(rows, start + step)
            sees_all = not causal or rows == 1
            mask = None if sees_all else _mask(range(length + start, length + stop), range(first, end), *pages[4:])
            own = queries[None, n * rows + start : n * rows + stop].swapaxes(1, 2)
            mixed = mx.fast.scaled_dot_product_attention(own, keys, values, scale=1, mask=mask)
            results.append(mixed[0].swapaxes(0, 1).flatten(1))
    return mx.concatenate(results) if results[1:] else results[0]


def _mask(rows: range, keys: range, window: int | None, block: int) -> mx.array:
    at, seen = mx.arange(rows.start, rows.stop)[:, None], mx.arange(keys.start, keys.stop)
    mask = seen <= at if block == 1 else seen // block <= at // block
    return mask & (at - seen < window) if window else mask


@cache
def _periods(kind: AttentionConfig) -> np.ndarray:
    """Infinite for a pair that stands still."""
    return (1 / frequencies(kind)).numpy()
