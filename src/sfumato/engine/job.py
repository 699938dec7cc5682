"""A program while it runs: the work that it waits for, its pages, and the events that nobody has read yet."""

from collections import deque
from collections.abc import Callable
from typing import Any

from sfumato.cache import Cache, Sequence, prefixes
from sfumato.engine.work import Program, Work

END = object()  # the last event of a job that did not fail; otherwise that is the exception


class Job:
    def __init__(self, program: Program[Any], wake: Callable[[], object] | None = None) -> None:
        self.program, self.wake = program, wake
        self.events: deque[Any] = deque()
        self.slack = 0  # it runs while fewer events than this are unread
        self.over = False  # ended, failed or cancelled
        self.work: Work | None = None
        self.sequence: Sequence | None = None
        self.encoded = 0
        self.branch = 0  # where its prompt parts from another's whose window there was gone
        self._context: list[int] | None = None
        self._checked = 0  # the sequence is known to equal the context up to here

    @property
    def runnable(self) -> bool:
        return not self.over and len(self.events) < self.slack

    @property
    def missing(self) -> int:
        """The tokens to encode before its work can run."""
        assert self.work and self.sequence
        return self.work.length - len(self.sequence.ids)

    def resume(self, result: object) -> Exception | None:
        """Runs the program up to its next work. Returns the error that ended it, if one did."""
        self.encoded = 0
        try:
            item = self.program.send(result)
            while not isinstance(item, Work):
                self.events.append(item)
                item = next(self.program)
            self.work = item
            self._announce()
        except StopIteration:
            self.end(END)
        except BaseException as error:
            self.end(error)
            if not isinstance(error, Exception):
                raise
            return error
        return None

    def end(self, last: object) -> None:
        self.over = True
        self.events.append(last)
        self._announce()

    def align(self, cache: Cache) -> None:
        """Roll back what the work does not want, such as a rejected draft, and take what others have encoded."""
        assert self.work
        sequence = self.sequence = self.sequence or cache.open()
        context, length, known = self.work.context, self.work.length, self._context is self.work.context
        start = min(self._checked, len(sequence.ids), length) if known else 0
        shared = prefixes.shared_length(sequence.ids, context, start, length)
        if known and shared < len(sequence.ids):
            cache.rewind(sequence, shared)
        if not known or length - len(sequence.ids) > cache.config.canvas:
            longest = prefixes.reuse(cache, sequence, context, length)
            self.branch = longest if longest - len(sequence.ids) > cache.config.canvas else self.branch * known
        self._context, self._checked = context, len(sequence.ids)

    def _announce(self) -> None:
        """Once for a run of events, since each wake hands the interpreter's lock to the listener and back."""
        if self.wake and self.events:
            self.wake()
