"""The engine: `add` tasks, and call `step` until they have finished. Sequences join and leave between steps."""

import math
import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from sfumato.cache import prefixes
from sfumato.decoding.passes import Denoise, Forward, MatchPrefix, Prefill, Prefilled, Propose, Task, Unmask
from sfumato.engine.scheduler import Scheduler
from sfumato.engine.sequence import Sequence
from sfumato.errors import NumericalError
from sfumato.runners.model_runner import ModelRunner


@dataclass
class Stats:
    """Since the model was loaded."""

    passes: int = 0  # the model's, after the prompts'; one may serve several requests
    served: int = 0  # the requests in those passes
    prefilled: int = 0  # tokens
    last_pass: float = 0  # on `time.monotonic`


class Engine:
    """Any thread may add or abort. One at a time may step, which `EngineLoop` sees to."""

    def __init__(self, runner: ModelRunner, turn_ends: frozenset[int] = frozenset()) -> None:
        """A hit in the prefix cache may end after any token of `turn_ends`."""
        self.runner, self.cache, self.stats = runner, runner.cache, Stats()
        self.scheduler = Scheduler(runner, turn_ends)

    @property
    def sequences(self) -> list[Sequence]:
        return list(self.scheduler.sequences)

    def add(
        self,
        task: Task[Any, None],
        max_unread: float = math.inf,
        wake: Callable[[], object] | None = None,
        runner: ModelRunner | None = None,
    ) -> Sequence:
        """`wake` is called, in the stepping thread, when the sequence has events. `runner` is a named adapter's."""
        self.scheduler.sequences.append(sequence := Sequence(task, runner or self.runner, max_unread, wake))
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """The next step frees its pages."""
        sequence.finished = True

    def forget_sequences(self) -> None:
        """In a forked child, where the threads that read them do not exist."""
        if self.scheduler.sequences:
            self.scheduler.sequences.clear()
            self.cache.tables.clear()
            self.cache.reset()

    def step(self, waiting_threads: Container[int] = ()) -> bool:
        """A chunk of prefill, then one pass for every sequence that is ready, batched where it can be.

        Returns whether the model ran. `waiting_threads` are blocked on the engine, so cannot read a paused sequence.
        """
        if self.cache.changing:
            self.cache.reset()
        self.scheduler.release_finished()
        candidates, before = self.scheduler.candidates(waiting_threads), self.stats.last_pass
        for sequence in candidates:
            if sequence.runnable:
                self._advance(sequence)
        if self.scheduler.merges(candidates):
            self._commit_and_step(candidates[0])
        else:
            for sequence, end in self.scheduler.prefills(candidates):
                self._prefill(sequence, end)
            for batch in self.scheduler.proposals(candidates):
                self._execute(batch)
            for batch in self.scheduler.batches(candidates):
                self._execute(batch)
        self.scheduler.release_finished()
        return self.stats.last_pass != before

    def _advance(self, sequence: Sequence) -> None:
        """Runs its task until that needs the model."""
        if sequence.pending is None:
            sequence.resume(None)
        while not sequence.finished:
            self.scheduler.match(sequence)
            assert sequence.table
            pending = sequence.pending
            if not (isinstance(pending, MatchPrefix) or (isinstance(pending, Prefill) and not sequence.missing)):
                return
            if isinstance(pending, Prefill) and pending.last:
                sequence.table.prompt = pending.length
                # The next turn of a conversation drops this reply's thought, and so goes on from here.
                prefixes.snapshot(self.cache, sequence.table)
            self._resume(sequence, Prefilled(sequence.table, sequence.encoded))

    def _prefill(self, sequence: Sequence, end: int) -> None:
        assert sequence.pending and sequence.table
        ids, began = sequence.pending.context[len(sequence.table.ids) : end], time.monotonic()
        try:
            sequence.runner.prefill(sequence.table, ids)
        except Exception as error:
            return sequence.finish(error)
        if end == sequence.fork:
            prefixes.snapshot(self.cache, sequence.table)
        sequence.encoded += len(ids)
        self.stats.prefilled, self.stats.last_pass = self.stats.prefilled + len(ids), time.monotonic()
        sequence.prefill_seconds += self.stats.last_pass - began
        if isinstance(sequence.pending, Prefill) and not sequence.missing:
            self._advance(sequence)

    def _commit_and_step(self, sequence: Sequence) -> None:
        step = sequence.pending
        assert isinstance(step, Denoise) and sequence.table
        ids = step.context[len(sequence.table.ids) : step.length]
        try:
            result = sequence.runner.commit_and_denoise(sequence.table, ids, step.canvas, step.draw)
        except Exception as error:
            return sequence.finish(error)
        self.stats.prefilled += len(ids)
        self._deliver([sequence], [result])

    def _execute(self, batch: list[Sequence]) -> None:
        batch = [one for one in batch if not one.finished and not one.missing]  # a NaN in this step empties the cache
        if not batch:
            return
        try:
            results = self._run(batch)
        except Exception as error:
            if len(batch) == 1:
                batch[0].finish(error)
            for sequence in batch:  # so that only the request at fault fails
                self._execute([sequence])
            return
        self._deliver(batch, results)

    def _run(self, batch: list[Sequence]) -> Iterable[object]:
        """The passes are all of one kind."""
        runner, passes = batch[0].runner, [one.pending for one in batch]
        tables = [one.table for one in batch if one.table]
        if steps := [(one.canvas, one.draw) for one in passes if isinstance(one, Denoise)]:
            return runner.denoise(tables, steps)
        if masked := [one.given for one in passes if isinstance(one, Unmask)]:
            assert runner.masked
            return runner.masked.run(tables, masked)
        if asked := [one for one in passes if isinstance(one, Propose)]:
            tokens, hidden = [one.context[one.length] for one in asked], [one.hidden for one in asked]
            drafts = runner.propose(tables, tokens, hidden, max(one.count for one in asked))
            return [draft[: one.count] for draft, one in zip(drafts, asked, strict=True)]
        return runner.forward(tables, [one.tokens for one in passes if isinstance(one, Forward)])

    def _deliver(self, batch: list[Sequence], results: Iterable[object]) -> None:
        stats = self.stats
        stats.last_pass = time.monotonic()
        if not isinstance(batch[0].pending, Propose):
            stats.passes, stats.served = stats.passes + 1, stats.served + len(batch)
        for sequence, result in zip(batch, results, strict=True):
            self._resume(sequence, result)

    def _resume(self, sequence: Sequence, result: object) -> None:
        sequence.last_pass = time.monotonic()
        if isinstance(sequence.resume(result), NumericalError):
            self.cache.reset()
