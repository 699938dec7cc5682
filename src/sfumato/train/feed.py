"""Make batches ahead of the trainer, in other processes. A batch depends on its step alone, not on who makes it."""

import signal
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from itertools import count

from sfumato.train.batch import HostBatch

Source = Callable[[int], HostBatch]
_source: Source  # set in each worker, so that it is sent once and not with every step


def feed(source: Source, first: int, workers: int) -> Generator[HostBatch, None, None]:
    """The batches from step `first` on, without end. Closing it ends the workers."""
    if not workers:
        yield from map(source, count(first))
    pool = ProcessPoolExecutor(workers, initializer=_start, initargs=(source,))
    try:
        ahead = 4 * workers
        pending = deque(pool.submit(_make, step) for step in range(first, first + ahead))
        for step in count(first + ahead):
            pending.append(pool.submit(_make, step))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start(source: Source) -> None:
    global _source
    _source = source
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle


def _make(step: int) -> HostBatch:
    return _source(step)
