"""Find the quickest tile and road for each hot kernel, on this card and at one model's shapes.

The workloads are the op table's cases. Running one shows which choices it makes; each of those is then tried with its
candidates, and the winner must pass that case. Every result is saved at once, so another run goes on from there.
"""

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import torch
import triton

from sfumato.bench.timers import Call, CudaTimer, Timer
from sfumato.config import ModelConfig
from sfumato.errors import SfumatoError
from sfumato.ops import Formats
from sfumato.ops.cases import Case, attention, head, matmuls, run_case
from sfumato.ops.cases.inputs import Inputs
from sfumato.ops.formats import summary
from sfumato.ops.triton.backend import TritonOps
from sfumato.ops.triton.candidates import candidates
from sfumato.ops.triton.card import Key
from sfumato.ops.triton.offload import CPU_EXPERTS, FETCH
from sfumato.ops.triton.tuning import Choice, Tuning

T = TypeVar("T")
_MIN_GAIN = 1.03  # below which a difference may be noise
_CONTEXT, _DRAFT, _PREFILL = 4096, 4, 2048


class Result(NamedTuple):
    key: Key
    default: float  # seconds, of the whole op
    best: float
    choice: Choice | None  # None if the default stays
    wrong: list[Choice]  # quicker ones that disagreed with the reference op


class Tuner:
    def __init__(
        self, ops: TritonOps, config: ModelConfig, formats: Formats, offloads: bool = False, cpu_copy: bool = False
    ) -> None:
        self._ops, self._card, self._config, self._formats = ops, ops.card, config, formats
        self._offloads, self._cpu_copy, self._on_gpu = offloads, cpu_copy, ops.device.type == "cuda"
        self.tuning, self.finished = Tuning.of(ops.card, ops.dtype, config), False

    def run(self, seconds: float, offloading_only: bool = False) -> Iterator[Result]:
        """It stops when the next case might not end in time."""
        self._card.tuned, deadline, longest = self.tuning.winners, time.monotonic() + seconds, 0.0
        with torch.cuda.device(self._ops.device if self._on_gpu else -1), torch.no_grad():
            timer = CudaTimer() if self._on_gpu else Timer()
            for case, offloaded in self._cases():
                if offloading_only and not offloaded:
                    return
                if (began := time.monotonic()) + longest > deadline and longest:
                    return
                for result in self._tune(case, offloaded, timer):
                    yield result
                    longest = max(longest, time.monotonic() - began)
        self.tuning.finished.add(summary(self._formats))
        self.tuning.save()
        self.finished = True

    def _cases(self) -> Iterator[tuple[Case, bool]]:
        """What gains most comes first."""
        config, make = self._config, Inputs(self._config, self._formats, self._ops.device, self._ops.dtype)
        sizes = [config.canvas, _DRAFT] if config.canvas else [_DRAFT, config.lookahead]
        for rows in sizes if self._offloads else ():
            yield next(matmuls.offloaded(make, rows, self._cpu_copy)), True
        for rows in sizes + [_PREFILL] * self._on_gpu:
            yield from ((case, False) for case in matmuls.cases(make, rows))
            if rows == sizes[0]:
                yield from ((case, False) for case in head.cases(make))
            for kind in dict.fromkeys(config.layers):
                yield from (
                    (case, False) for case in attention.cases(make, kind, rows, 1, _CONTEXT if self._on_gpu else 9)
                )

    def _tune(self, case: Case, offloaded: bool, timer: Timer) -> Iterator[Result]:
        if case.bind is None:
            return
        call = case.bind(self._ops)
        self._card.asked.clear()
        self._compile([call])
        asked = [key for key in self._card.asked if (key[0] in (FETCH[0], CPU_EXPERTS)) == offloaded]
        asked.sort(key=FETCH.__ne__)  # whether the CPU helps depends on how the rest are copied
        trials = {key: self._untried(key) for key in asked if key not in self.tuning.choices}
        self._compile([partial(self._with, key, choice, call) for key, own in trials.items() for choice in own])
        for key in filter(trials.get, trials):
            result = self._race(key, trials[key], case, call, timer, offloaded)
            self.tuning.choices[key] = result.choice
            self.tuning.save()
            self._card.tuned = self.tuning.winners
            yield result

    def _untried(self, key: Key) -> list[Choice]:
        own = (choice for choice in candidates(self._card, key) if choice != self._card.asked[key])
        return [choice for choice in own if _trial(key, choice) not in self.tuning.started]

    def _compile(self, calls: list[Call]) -> None:
        """On all cores. Nothing runs, and a kernel that does not compile fails again when it is raced."""
        self._card.compile_only = True
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
                for call in calls:
                    with suppress(Exception):
                        call()
        finally:
            self._card.compile_only = False

    def _race(self, key: Key, choices: list[Choice], case: Case, call: Call, timer: Timer, offloaded: bool) -> Result:
        def ready() -> Call:
            return timer.ready(call, graphed=not offloaded or self._ops.fetches_on_device)

        try:
            runners: dict[Choice | None, Call] = {None: ready()}
        except Exception as failure:
            raise SfumatoError(f"{case.op} ({case.label}) does not run on this card: {failure}") from failure
        for choice in choices:
            with self._attempt(key, choice):
                runners[choice] = partial(self._with, key, choice, self._with(key, choice, ready))
        times = dict(zip(runners, timer.compare([*runners.values()], offloaded), strict=True))
        wrong = list[Choice]()
        for best in sorted(times, key=times.__getitem__):
            if best is None or times[best] * _MIN_GAIN > times[None]:
                break
            if self._agrees(key, best, case):
                return Result(key, times[None], times[best], best, wrong)
            wrong.append(best)
        return Result(key, times[None], times[None], None, wrong)

    def _agrees(self, key: Key, choice: Choice, case: Case) -> bool:
        self._card.poison = True
        try:
            return self._with(key, choice, lambda: run_case(case, self._ops)).problem is None
        finally:
            self._card.poison = False

    def _with(self, key: Key, choice: Choice, call: Callable[[], T]) -> T:
        before = self._card.tuned
        self._card.tuned = before | {key: choice}
        try:
            return call()
        finally:
            self._card.tuned = before

    @contextmanager
    def _attempt(self, key: Key, choice: Choice) -> Iterator[None]:
        """A candidate that does not compile or fit is left out.

        One that faults leaves CUDA unusable in this process, so the next run must know to pass it over.
        """
        self.tuning.started.append(_trial(key, choice))
        self.tuning.save()
        try:
            yield
        except KeyboardInterrupt:
            self.tuning.started.pop()
            self.tuning.save()
            raise
        except Exception as failure:
            if not self._still_works():
                message = f"{_trial(key, choice)} crashed; tune again to go on without it: {failure}"
                raise SfumatoError(message) from failure
        self.tuning.started.pop()
        self.tuning.save()

    def _still_works(self) -> bool:
        with suppress(RuntimeError):
            torch.get_device_module(self._ops.device).synchronize()
            return True
        return False


def _trial(key: Key, choice: Choice) -> str:
    return f"{' '.join(filter(None, key))} with {choice}"
