"""From the results of a task's samples to one row of results. docs/evaluation.md defines each figure."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from sfumato.errors import SfumatoError
from sfumato.evals.evaluator import Evaluator, SampleResult, Task
from sfumato.evals.stats import Interval, wilson


@dataclass(frozen=True)
class Failure:
    case: int
    source: str | None  # the file and line of a user's row
    expected: str | None  # None where only a schema was to be met
    got: str


@dataclass(frozen=True)
class Score:
    """Its fields are the keys of `sfumato eval --json`."""

    task: str
    mode: str
    metric: str
    cases: int
    accuracy: float | None
    accuracy_interval: Interval | None
    valid: float | None
    valid_interval: Interval | None
    steps: float
    forward_passes: float
    tokens_per_forward: float
    tokens_per_second: float
    cut_off: int
    wrong: list[int] | None  # None for a metric that is not right or wrong
    notes: dict[str, int]  # each fallback, and the number of replies that took it
    failures: list[Failure] = field(default_factory=list)


def score(evaluator: Evaluator, task: Task, progress: Callable[[int, int], None] = lambda *_: None) -> Score:
    results = list[SampleResult]()
    for sample in task.samples:
        progress(len(results), len(task.samples))
        try:
            results.append(evaluator.run(sample))
        except SfumatoError as error:
            raise type(error)(f"{sample.source or f'{task.name}, case {sample.case}'}: {error}") from None
    progress(len(results), len(results))
    failures = [
        Failure(sample.case, sample.source, sample.expected, result.got)
        for sample, result in zip(task.samples, results, strict=True)
        if False in (result.correct, result.valid)
    ]
    return replace(aggregate(task.name, evaluator.mode, results), failures=failures)


def aggregate(task: str, mode: str, results: Sequence[SampleResult]) -> Score:
    tokens = sum(one.tokens for one in results)
    return Score(
        task,
        mode,
        "exact",
        len(results),
        *share(one.correct for one in results),
        *share(one.valid for one in results),
        steps=fmean(one.steps for one in results),
        forward_passes=fmean(one.passes for one in results),
        tokens_per_forward=tokens / sum(one.passes for one in results),
        tokens_per_second=tokens / sum(one.seconds for one in results),
        cut_off=sum(one.cut_off for one in results),
        wrong=[one.case for one in results if False in (one.correct, one.valid)],
        notes=dict(Counter(note for one in results for note in one.notes)),
    )


def share(verdicts: Iterable[bool | None]) -> tuple[float | None, Interval | None]:
    """Of the cases that have a verdict."""
    known = [one for one in verdicts if one is not None]
    return (fmean(known), wilson(sum(known), len(known))) if known else (None, None)
