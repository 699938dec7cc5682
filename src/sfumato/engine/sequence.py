"""A task while it runs: the pass that it waits for, its pages, and the events that nobody has read yet."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from sfumato.cache import BlockTable
from sfumato.decoding.passes import Pass, Task
from sfumato.runners.model_runner import ModelRunner

END = object()  # the last event of a sequence that did not fail; otherwise that is the exception
_MIN_REST, _MAX_REST = 1.0, 10.0  # seconds


class Sequence:
    def __init__(
        self, task: Task[Any, None], runner: ModelRunner, max_unread: float, wake: Callable[[], object] | None
    ) -> None:
        self.task, self.runner, self.wake = task, runner, wake
        self.events: deque[Any] = deque()
        self.max_unread = max_unread  # it is paused while so many events wait
        self.finished = False  # ended, failed or aborted
        self.pending: Pass[Any] | None = None
        self.table: BlockTable | None = None
        self.encoded = 0  # tokens prefilled for the pending pass
        self.fork = 0  # where its prompt parts from another's whose window there was gone
        self.context: list[int] | None = None  # the one that its table was last matched to, ...
        self.matched = 0  # ... and equals up to here
        self.images: list[range] = []  # their places in that context
        self.reader: int | None = None  # the thread that took an event, until it asks for the next
        self.last_pass, self.prefill_seconds = 0.0, 0.0  # on `time.monotonic`; what its pages took to fill

    @property
    def runnable(self) -> bool:
        return not self.finished and len(self.events) < self.max_unread

    @property
    def scheduled(self) -> bool:
        """It has a place in the cache."""
        return self.table is not None and self.table.scheduled

    @property
    def resting(self) -> bool:
        """Paused, but so briefly that it keeps its place. It is worth waiting as long as a new prefill would take."""
        paused = not self.finished and not self.runnable
        return paused and time.monotonic() - self.last_pass < min(max(_MIN_REST, self.prefill_seconds), _MAX_REST)

    @property
    def missing(self) -> int:
        """The tokens to prefill before its pass can run."""
        assert self.pending and self.table
        return self.pending.length - len(self.table.ids)

    @property
    def images_ahead(self) -> list[range]:
        return [span for span in self.images if self.table and span.stop > len(self.table.ids)]

    def resume(self, result: object) -> Exception | None:
        """Runs the task up to its next pass. Returns the error that ended it, if one did."""
        self.encoded = 0
        try:
            item = self.task.send(result)
            while not isinstance(item, Pass):
                self.events.append(item)
                item = next(self.task)
            self.pending = item
            self._announce()
        except StopIteration:
            self.finish(END)
        except BaseException as error:
            self.finish(error)
            if not isinstance(error, Exception):
                raise
            return error
        return None

    def finish(self, last: object) -> None:
        self.finished = True
        self.events.append(last)
        self._announce()

    def _announce(self) -> None:
        """Once for a run of events, since each wake hands the interpreter's lock to the listener and back."""
        if self.wake and self.events:
            self.wake()
