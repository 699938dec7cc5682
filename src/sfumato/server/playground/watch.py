"""Notes what the engine's events leave out. It runs in the engine's thread, so its times are the engine's."""

import time
from collections.abc import Callable
from typing import NamedTuple

from sfumato.decoding.passes import Denoise, Forward, Task, Unmask
from sfumato.outputs import Commit, Draft, Event, Finished


class Seen(NamedTuple):
    event: Draft | Commit
    at: float  # seconds since the prompt was encoded
    pins: list[int]  # for each position of the latest canvas, a token or FREE; empty if all are free
    overlap: int  # tokens at that canvas's start that are already committed, as in verified mode
    crowded: bool  # another request was in the engine


def watched(task: Task[Event, None], crowded: Callable[[], bool]) -> Task[Seen | Finished, None]:
    """The same task, with each Draft and Commit in a `Seen`."""
    began = pinned = result = None
    pins: list[int] = []
    overlap = 0
    while True:
        try:
            item = task.send(result)
        except StopIteration:
            return
        now = time.perf_counter()
        if began is None and isinstance(item, Denoise | Forward | Unmask):
            began = now
        if isinstance(item, Denoise):
            overlap = len(item.context) - item.length
            if item.draw.pins is not pinned:  # reading a GPU's tensor at every step would stall it
                pinned, pins = item.draw.pins, item.draw.pins[0].tolist()
        if isinstance(item, Draft | Commit):
            result = yield Seen(item, 0.0 if began is None else now - began, pins, overlap, crowded())
        else:
            result = yield item
