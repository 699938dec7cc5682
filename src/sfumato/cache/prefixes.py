"""The prefix cache: reuse of what other requests have encoded. It compares tokens, so no hit is a collision.

A hit shows in a reply's usage and timing. If it could end anywhere, a client could read another's prompt by guessing
one token at a time. So it ends only where the other's page, turn, prompt or whole reply does.
"""

from sfumato.cache.manager import BlockTable, CacheManager, atomic
from sfumato.cache.pool import PAGE
from sfumato.images import outside_images

MAX_CACHED = 64  # tables; their pages are bounded by the pools
_STRIDE = 256


@atomic
def match(cache: CacheManager, table: BlockTable, ids: list[int], length: int, turn_ends: frozenset[int]) -> int:
    """Give `table` the longest start of `ids[:length]` that anyone of its salt holds, with the window before its end.

    Returns the longest match with or without that window.
    """
    others = (other for other in reversed(cache.tables) if _may_share(other, table))
    matches = [(shared_length(table.ids, ids, 0, length), table)]
    matches += [(_boundary(other, shared_length(other.ids, ids, 0, length), turn_ends), other) for other in others]
    matches = [(outside_images(ids, shared), other) for shared, other in matches]
    usable = ((shared, other) for shared, other in matches if cache.holds_window(other, shared))
    best, source = max(usable, key=lambda found: found[0], default=(0, table))
    if source is table or not best:
        cache.rewind(table, best)
    else:
        cache.fork(source, best, table)
        if 2 * best > len(source.ids):  # every prompt begins with the same few tokens, which is no reason to keep one
            _touch(cache, source)
    return max(shared for shared, _ in matches)


@atomic
def snapshot(cache: CacheManager, table: BlockTable) -> None:
    """Keep the window at this point, which `table` is about to leave behind. Whole pages need no copy."""
    length = outside_images(table.ids, len(table.ids) // PAGE * PAGE)
    if length > (cache.window or length) and cache.holds_window(table, length):
        mark = cache.open()
        cache.fork(table, length, mark)
        _keep(cache, mark, within=0)


@atomic
def release(cache: CacheManager, table: BlockTable) -> None:
    """Its request is over. It stays until its pages are needed."""
    cache.rewind(table, len(table.ids))
    if table.ids:
        _keep(cache, table, within=cache.lookahead)
    else:
        cache.close(table)


def shared_length(one: list[int], other: list[int], start: int, end: int) -> int:
    """Where the two first differ between `start` and `end`. Slices are compared in C."""
    end = min(end, len(one), len(other))
    while start + _STRIDE <= end and one[start : start + _STRIDE] == other[start : start + _STRIDE]:
        start += _STRIDE
    return next((at for at in range(start, end) if one[at] != other[at]), end)


def _may_share(one: BlockTable, other: BlockTable) -> bool:
    return one.salt == other.salt and one.writer is other.writer


def _boundary(source: BlockTable, shared: int, turn_ends: frozenset[int]) -> int:
    """The last point up to `shared` at which a hit may end. The one who asks must have no say in where those are."""
    if source.cached and shared == len(source.ids):
        return shared
    page = shared // PAGE * PAGE
    ends = (end for end in range(shared, page, -1) if end == source.prompt or source.ids[end - 1] in turn_ends)
    return next(ends, page)


def _keep(cache: CacheManager, table: BlockTable, within: int) -> None:
    """It replaces any that it begins with and is at most `within` tokens longer than."""
    cached = [other for other in cache.tables if other.cached]
    for rank, other in enumerate(cached):
        length = len(other.ids)
        covered = 0 <= len(table.ids) - length <= within and cache.holds_window(table, length)
        same = covered and _may_share(other, table) and other.ids == table.ids[:length]
        if same or len(cached) - rank >= MAX_CACHED:
            cache.close(other)
    table.cached, table.scheduled = True, False
    _touch(cache, table)


def _touch(cache: CacheManager, table: BlockTable) -> None:
    cache.tables.remove(table)
    cache.tables.append(table)
