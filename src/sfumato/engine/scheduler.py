"""The generation loop: prefill, denoise until the canvas settles, commit it, and again.

The unit of work is one step. The lock is never held while a listener has control, so streams on one model may be
interleaved or abandoned freely: they take turns, and one whose pages were taken encodes its text again.
"""

import threading
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from sfumato.cache import Sequence
from sfumato.denoise import Noise, blank_canvas
from sfumato.engine.events import Draft, Event, Finished, Reply, Timings, Usage
from sfumato.engine.request import Answer, Request
from sfumato.engine.runner import Launched, Runner
from sfumato.errors import NumericalError
from sfumato.ops.types import NOT_FINITE, SETTLED

_NEARLY_SETTLED = 0.75  # the share of a canvas that is accepted


class _Cancelled(Exception):
    pass


@dataclass
class _Job:
    request: Request
    answer: Answer
    sequence: Sequence
    context: list[int]  # the prompt and what has been committed
    steps: int = 0
    canvases: int = 0


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.cache = runner, runner.cache
        self.lock = threading.Lock()
        self.idle: list[Sequence] = []  # what finished requests left; a conversation's next turn extends it

    def run(self, request: Request) -> Generator[Event, None, None]:
        with self._sequence_for(request.prompt) as sequence:
            try:
                yield from self._generate(_Job(request, Answer(request), sequence, list(request.prompt)))
            except _Cancelled:
                return

    def logits(self, prompt: list[int], canvas: list[int], previous: Tensor | None) -> Tensor:
        with self._sequence_for(prompt) as sequence, self.lock:
            self._encode(sequence, prompt, threading.Event())
            return self.runner.logits(sequence, canvas, previous)

    def _generate(self, job: _Job) -> Iterator[Event]:
        request, answer = job.request, job.answer
        cached, start = len(job.sequence.ids), time.perf_counter()
        self._prefill(job)
        prefill, commits = time.perf_counter() - start, []

        while not answer.finish_reason:
            best = yield from self._denoise(job)
            job.canvases += 1
            commits.append(time.perf_counter() - start)
            commit = answer.commit(best)
            job.context += commit.token_ids
            yield commit  # before its causal pass, which the last canvas never needs

        text, thought, tool_calls = answer.parts
        usage = Usage(len(request.prompt), len(answer.ids), cached)
        timings = Timings(prefill, commits[0], commits[-1], len(answer.ids) / (commits[-1] - prefill))
        passes = job.steps + job.canvases - 1
        reason, seed = answer.finish_reason, request.seed
        yield Finished(Reply(text, answer.ids, reason, thought, tool_calls, job.steps, passes, seed, usage, timings))

    def _prefill(self, job: _Job) -> None:
        """One turn, or one for each chunk if someone is to be told in between."""
        prompt, progress = job.request.prompt, job.request.progress
        done, in_chunks = len(job.sequence.ids), progress is not None
        while True:
            if progress:
                progress(done, len(prompt))
            if done == len(prompt):
                return
            with self._turn(job):
                # Two long prompts would take each other's pages for ever, so one that has lost them keeps its turn.
                in_chunks = in_chunks and len(job.sequence.ids) == done
                done = min(done + self.runner.chunk, len(prompt)) if in_chunks else len(prompt)
                self._encode(job.sequence, prompt, job.request.cancelled, done)
                self.runner.wait()

    def _denoise(self, job: _Job) -> Generator[Draft, None, list[int]]:
        launches, running = self._launches(job), deque[Launched]()
        ahead = self.runner.runs_ahead and job.request.sampler.stability_threshold > 0  # step 0 cannot be the last
        for step in range(job.request.sampler.steps):
            running.extend(islice(launches, 1 + ahead - len(running)))
            given, best, entropy, accepted, status = running.popleft().read()
            job.steps += 1
            if status == NOT_FINITE:
                ops = self.runner.model.ops
                raise NumericalError(f"the model produced NaN or infinity ({ops.name} back end, {ops.dtype})")
            if job.request.drafts:
                yield Draft(job.canvases, step, given, best, entropy, accepted, job.answer.preview(best))
            if status == SETTLED:
                break
            # A GPU would idle while the host reads a step and launches the next, so the host stays one step ahead.
            # It stops doing so when the canvas is about to settle, or that last step would be wasted.
            ahead = self.runner.runs_ahead and sum(accepted) < _NEARLY_SETTLED * len(accepted)
        return best

    def _launches(self, job: _Job) -> Iterator[Launched]:
        """Starts the current canvas's next step each time it is asked."""
        request, runner, config = job.request, self.runner, self.runner.model.config
        context, placement = job.context, None
        with self._turn(job):
            noise = Noise(request.seed, job.canvases, config, request.sampler, runner.device)
            canvas = blank_canvas(runner.model, noise.start)
        for step in range(request.sampler.steps):
            with self._turn(job):
                if placement is None or len(job.sequence.ids) < len(context):
                    self._encode(job.sequence, context, request.cancelled)
                    placement = runner.place(job.sequence, config.canvas)
                given = canvas.ids
                canvas, outcome = runner.step(placement, canvas, noise.at(step))
                launched = Launched(given, canvas.best, *outcome)
            yield launched

    def _encode(self, sequence: Sequence, ids: list[int], cancelled: threading.Event, end: int | None = None) -> None:
        """Bring the cache up to `ids`, a chunk at a time. It stops after the chunk that reaches `end`."""
        for start in range(len(sequence.ids), end or len(ids), self.runner.chunk):
            if cancelled.is_set():
                raise _Cancelled
            self.runner.prefill(sequence, ids[start : start + self.runner.chunk])

    @contextmanager
    def _turn(self, job: _Job) -> Iterator[None]:
        with self.lock:
            if job.request.cancelled.is_set():
                raise _Cancelled
            yield

    @contextmanager
    def _sequence_for(self, prompt: list[int]) -> Iterator[Sequence]:
        """A sequence that holds as much of the prompt as was left in the cache."""
        with self.lock:
            sequence = self.idle.pop() if self.idle else self.cache.open()
            pairs = zip(sequence.ids, prompt, strict=False)
            shared = next((i for i, (held, wanted) in enumerate(pairs) if held != wanted), len(prompt))
            self.cache.rewind(sequence, min(shared, len(sequence.ids)))
        try:
            yield sequence
        finally:
            self.idle.append(sequence)
