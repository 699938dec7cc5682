"""Who steps the engine, and how events reach their listeners.

A plain stream has no thread behind it: whoever waits for an event steps the engine until it comes, for every request
that is being waited for. A stream that nobody reads costs nothing. For asyncio, one background thread does the same.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from sfumato.config import MAX_BATCH
from sfumato.decoding.passes import Output, PrefillProgress, Task
from sfumato.engine.core import Engine
from sfumato.engine.sequence import END, Sequence
from sfumato.errors import OptionError
from sfumato.ops.threads import SPAWN, use_threads
from sfumato.runners.model_runner import ModelRunner

_MAX_UNREAD = 64  # events that an asyncio listener may fall behind by before its request is paused
_MAX_AHEAD = 1024  # results that may wait for an earlier, slower task
_IDLE, _PATIENCE = 0.002, 0.1  # seconds: after a step without work; for word of a step, which Ctrl-C may have cut off


class EngineLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._start()

    def _start(self) -> None:
        self._process, self.stepping = os.getpid(), False
        self._stepper, self._background_lock = threading.RLock(), threading.Lock()
        self._waiting: dict[int, SimpleQueue[None]] = {}  # by thread; each is told of every step
        self._background, self._in_background = ThreadPoolExecutor(1, "sfumato-engine"), False

    def stream(self, task: Task[Output, None]) -> Generator[Output, None, None]:
        """Closing it aborts the task."""
        sequence = self._add(task, max_unread=0)
        try:
            while True:
                sequence.max_unread, sequence.reader = 1, None
                self._step_until(lambda: bool(sequence.events))
                sequence.max_unread, sequence.reader = 0, threading.get_ident()
                if (event := _next_event(sequence)) is END:
                    return
                if isinstance(event, PrefillProgress):
                    event.callback(event.done, event.total)
                else:
                    yield event
        finally:
            self.engine.abort(sequence)

    async def astream(
        self, task: Task[Output, None], runner: ModelRunner | None = None
    ) -> AsyncGenerator[Output, None]:
        """`stream` for asyncio. Closing it, or cancelling what waits on it, stops the work within a pass."""
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        sequence = self._add(task, _MAX_UNREAD, wake, runner)
        try:
            while True:
                self._keep_stepping()
                while not sequence.events:
                    await arrived.wait()
                    arrived.clear()
                if (event := _next_event(sequence)) is END:
                    return
                if isinstance(event, PrefillProgress):
                    await asyncio.to_thread(event.callback, event.done, event.total)
                else:
                    yield event
        finally:
            self.engine.abort(sequence)
            with suppress(RuntimeError):  # the interpreter is ending
                self._keep_stepping()

    def run(self, tasks: Iterable[Task[Output, None]]) -> list[Output]:
        """The last event of each task, in their order. An error in one aborts the others."""
        results = []
        with closing(self.each(tasks, stop_at_error=True)) as outcomes:
            for outcome in outcomes:
                assert not isinstance(outcome, Exception)
                results.append(outcome)
        return results

    def each(
        self, tasks: Iterable[Task[Output, None]], stop_at_error: bool = False
    ) -> Generator[Output | Exception, None, None]:
        """The last event of each task, or the error that ended it, in their order.

        Only as many are taken as can run, so that a step costs the same however many wait.
        """
        waiting, running, given = enumerate(tasks), dict[int, Sequence](), 0
        last = dict[int, Output | Exception]()
        try:
            while True:
                while given in last and given not in running:
                    yield last.pop(given)
                    given += 1
                for index, task in islice(waiting, (MAX_BATCH - len(running)) * (len(last) < _MAX_AHEAD)):
                    running[index] = self._add(task, max_unread=1)
                if not running:
                    return
                self._step_until(lambda: any(sequence.events for sequence in running.values()))
                for index, sequence in list(running.items()):
                    while sequence.events:
                        if isinstance(sequence.events[0], Exception) and not stop_at_error:
                            last[index] = running.pop(index).events.popleft()
                        elif (event := _next_event(sequence)) is END:
                            del running[index]
                        elif isinstance(event, PrefillProgress):
                            event.callback(event.done, event.total)
                        else:
                            last[index] = event
        finally:
            for sequence in running.values():
                self.engine.abort(sequence)

    def _add(
        self,
        task: Task[Any, None],
        max_unread: int,
        wake: Callable[[], object] | None = None,
        runner: ModelRunner | None = None,
    ) -> Sequence:
        if self._process != os.getpid():
            if (device := self.engine.runner.device).type != "cpu":
                raise OptionError(f"a model on {device} cannot be used after a fork; {SPAWN}")
            use_threads(None)
            self.engine.forget_sequences()
            self._start()
        return self.engine.add(task, max_unread, wake, runner)

    def _step_until(self, done: Callable[[], bool]) -> None:
        stepped = SimpleQueue[None]()
        try:
            self._waiting[threading.get_ident()] = stepped
            while not done():
                if not self._try_to_step(done):
                    with suppress(Empty):
                        stepped.get(timeout=_PATIENCE)
        finally:
            self._waiting.pop(threading.get_ident(), None)

    def _try_to_step(self, done: Callable[[], bool]) -> bool:
        """Ctrl-C can come between any two calls, so nothing here is released by Python code, as a Condition is."""
        try:
            if not self._stepper.acquire(blocking=False):
                return False
            self.stepping = True
            try:
                if not self.engine.step(self._waiting) and not done():
                    time.sleep(_IDLE)  # a resting sequence holds the pages
            except Exception as error:  # a fault of the engine's own; without this its listeners would wait for ever
                for sequence in self.engine.sequences:
                    if not sequence.finished:
                        sequence.finish(error)
            finally:
                self.stepping = False
        finally:
            try:  # noqa: SIM105
                self._stepper.release()
            except RuntimeError:  # another thread has it
                pass
        for thread, stepped in list(self._waiting.items()):
            if thread != threading.get_ident():
                stepped.put(None)
        return True

    def _keep_stepping(self) -> None:
        with self._background_lock:
            if not self._in_background and self._has_background_work():
                self._background.submit(self._step_until, self._background_is_done)
                self._in_background = True

    def _background_is_done(self) -> bool:
        with self._background_lock:  # so that no request arrives unseen as the thread leaves
            self._in_background = self._in_background and self._has_background_work()
            return not self._in_background

    def _has_background_work(self) -> bool:
        return any(one.wake and (one.runnable or one.finished) for one in self.engine.sequences)


def _next_event(sequence: Sequence) -> Any:
    if isinstance(event := sequence.events.popleft(), BaseException):
        raise event
    return event
