"""Which pages hold whose keys and values, in two pools. There are no tensors here.

Global layers keep every token. Sliding layers read only their window, so their pool is small and its old pages are
evicted when it runs out. A model without sliding layers has a second pool too, of pages that take no memory.
"""

from array import array
from collections.abc import Callable, Mapping, MutableSequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from sfumato.cache.pool import PAGE, Pool, pages_for
from sfumato.config import ModelConfig
from sfumato.errors import ContextError

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(eq=False)
class BlockTable:
    """One sequence's tokens and their pages. Pages may reach past `ids`: that is where its canvas is written."""

    ids: list[int] = field(default_factory=list)
    # Arrays, so that the table of a long context is one copy away and not a loop.
    full: MutableSequence[int] = field(default_factory=lambda: array("i"))  # its pages in the global pool, in order
    sliding: MutableSequence[int] = field(default_factory=lambda: array("i"))  # the same in the sliding pool, ...
    evicted: int = 0  # ... where the first this many have been taken back
    scheduled: bool = False  # it is about to run, so its window must stay
    cached: bool = False  # no request owns it: it is kept in case another begins the same way
    salt: str | None = None  # only tables of one salt share pages, ...
    writer: object = None  # ... and of one runner, since an adapter changes keys and values
    prompt: int = 0  # the length of its prompt, once that is encoded
    scratch: object = None  # the pass whose keys and values lie past `ids`, for as long as they stay there


class Storage(Protocol):
    """What the manager has done to the pages' contents."""

    def copy_page(self, sliding: bool, source: int, target: int) -> None: ...

    def zero_pages(self, sliding: bool, count: int) -> None: ...


def atomic(change: Callable[Concatenate["CacheManager", P], R]) -> Callable[Concatenate["CacheManager", P], R]:
    """Ctrl-C can stop a change half-way. That leaves `changing` set, and the engine then rebuilds the books."""

    @wraps(change)
    def counted(cache: "CacheManager", /, *args: P.args, **kwargs: P.kwargs) -> R:
        cache.changing += 1
        try:
            result = change(cache, *args, **kwargs)
        except ContextError:  # raised between changes
            cache.changing -= 1
            raise
        cache.changing -= 1
        return result

    return counted


class CacheManager:
    def __init__(self, config: ModelConfig, sizes: tuple[int, int], storage: Storage) -> None:
        self.window, self.lookahead, self._span, self._storage = config.window, config.lookahead, _span(config), storage
        self.cacheable = config.cacheable
        self.full, self.sliding = map(Pool, sizes)
        self.tables: list[BlockTable] = []  # the least recently used first
        self.changing = 0  # see `atomic`

    def open(self) -> BlockTable:
        self.tables.append(BlockTable())
        return self.tables[-1]

    @atomic
    def close(self, table: BlockTable) -> None:
        self.rewind(table, 0)
        self.tables.remove(table)

    @atomic
    def reserve(self, table: BlockTable, tokens: int) -> None:
        """Get pages for `tokens` more. As a last resort this preempts tables that are not scheduled."""
        next_page = len(table.ids) // PAGE
        while True:
            shared = next_page < len(table.full) and self.full.users[table.full[next_page]] > 1
            if not shared and len(table.full) >= pages_for(len(table.ids) + tokens):
                return
            if not (self.full.free and self.sliding.free):
                self._evict(table, tokens)
            elif shared:
                self._copy_on_write(table, next_page)
            else:
                table.full.append(self.full.take())
                table.sliding.append(self.sliding.take())

    def holds_window(self, table: BlockTable, length: int) -> bool:
        """Whether writing could go on from `length`."""
        return self._window_start(length) >= table.evicted * PAGE

    @atomic
    def rewind(self, table: BlockTable, length: int) -> None:
        """Shorten to `length`, or to nothing if the window before that point is no longer held."""
        length, table.scratch = self.cacheable(length) if self.holds_window(table, length) else 0, None
        kept = pages_for(length)
        self.full.release(table.full[kept:])
        self.sliding.release(table.sliding[max(kept, table.evicted) :])
        del table.ids[length:], table.full[kept:], table.sliding[kept:]
        table.evicted = min(table.evicted, kept)

    @atomic
    def fork(self, source: BlockTable, length: int, target: BlockTable) -> None:
        """Make `target` the first `length` tokens of `source`. A page is copied only when one of them writes to it."""
        self.rewind(target, 0)
        kept = pages_for(length := self.cacheable(length))
        target.ids, target.full, target.sliding = source.ids[:length], source.full[:kept], source.sliding[:kept]
        target.evicted, target.salt, target.writer = source.evicted, source.salt, source.writer
        self.full.share(target.full)
        self.sliding.share(target.sliding[target.evicted :])

    @atomic
    def grow(self, sizes: tuple[int, int]) -> None:
        self.sliding.grow(sizes[1])

    def admit(self, wanted: list[tuple[BlockTable, int]], images: Mapping[BlockTable, int] = {}) -> int:
        """Marks as scheduled the tables that fit together at these lengths. The first comes first, and always fits.

        `images` has the longest image that each has yet to write, which it does in one pass.
        Returns the most tokens that one of them may then write at a time.
        """
        for table in self.tables:
            table.scheduled = False
        counted: set[int] = set()
        full, sliding, admitted = self.full.size, self.sliding.size, 0
        for table, length in wanted:
            pages = max(len(table.full), pages_for(length + self.lookahead))
            whole = table.full[: len(table.ids) // PAGE] if len(wanted) > 1 else ()
            span = self._span + pages_for(max(0, images.get(table, 0) - self.lookahead))
            own, window = pages - len(counted.intersection(whole)), min(pages, span) if self.window else 0
            if not admitted or (own <= full and window <= sliding):
                table.scheduled, full, sliding, admitted = True, full - own, sliding - window, admitted + 1
                counted.update(whole)
        return self.full.size * PAGE if admitted == 1 else self.lookahead + sliding * PAGE

    def reset(self) -> None:
        """Empties every table, whatever state the books are in.

        Pages are zeroed too: kernels read whole tiles, so a NaN left in a free page would spoil its next user.
        """
        self.changing = 1
        self.tables = [table for table in self.tables if not table.cached]
        for table in self.tables:
            del table.ids[:], table.full[:], table.sliding[:]
            table.evicted, table.scratch = 0, None
        for pool in (self.full, self.sliding):
            self._storage.zero_pages(pool is self.sliding, pool.touched)
            pool.clear()
        self.changing = 0

    def _evict(self, table: BlockTable, tokens: int) -> None:
        if not self.sliding.free and any(map(self._trim, self.tables)):
            return
        others = [other for other in self.tables if other.full and not other.scheduled and other is not table]
        if not others:
            raise ContextError(f"the cache has no room for {len(table.ids) + tokens:,} tokens")
        self._empty(max(others, key=lambda other: other.cached))

    def _empty(self, table: BlockTable) -> None:
        if table.cached:
            self.close(table)
        else:
            self.rewind(table, 0)

    def _trim(self, table: BlockTable) -> bool:
        # A lookahead more than the window is kept, so that the last commit can always be rolled back.
        if (table.evicted + 1) * PAGE > self._window_start(len(table.ids) - self.lookahead):
            return False
        self.sliding.release([table.sliding[table.evicted]])
        table.evicted += 1
        return True

    def _copy_on_write(self, table: BlockTable, index: int) -> None:
        for pool, pages in ((self.full, table.full), (self.sliding, table.sliding)):
            old, pages[index] = pages[index], pool.take()
            self._storage.copy_page(pool is self.sliding, old, pages[index])
            pool.release([old])

    def _window_start(self, length: int) -> int:
        return max(0, length - self.window + 1) if self.window else 0


def pool_sizes(config: ModelConfig, context: int, chunk: int, slots: int = 1) -> tuple[int, int]:
    """Pages in the global and the sliding pool, for `context` tokens written `chunk` at a time and `slots` windows.

    The last canvas may hang over the end of the context.
    """
    full = pages_for(context + config.lookahead) + (slots - 1) * _span(config)
    sliding = slots * _span(config) + pages_for(max(0, chunk - config.lookahead))
    return full, min(full, sliding) if config.window else full


def _span(config: ModelConfig) -> int:
    """The sliding pages that a running sequence needs: its window, with a lookahead behind and one ahead."""
    return pages_for((config.window or 0) + 2 * config.lookahead) + 1
