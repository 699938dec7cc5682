"""From the outcomes of a task's trials to one row of results. docs/evaluation.md defines each figure."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from sfumato.errors import SfumatoError
from sfumato.evals.stats import Interval, wilson
from sfumato.evals.trials import Examiner, Outcome, Task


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


def score(examiner: Examiner, task: Task, progress: Callable[[int, int], None] = lambda *_: None) -> Score:
    outcomes = list[Outcome]()
    for trial in task.trials:
        progress(len(outcomes), len(task.trials))
        try:
            outcomes.append(examiner.attempt(trial))
        except SfumatoError as error:
            raise type(error)(f"{trial.source or f'{task.name}, case {trial.case}'}: {error}") from None
    progress(len(outcomes), len(outcomes))
    return summed(task.name, examiner.mode, outcomes)


def summed(task: str, mode: str, outcomes: Sequence[Outcome]) -> Score:
    tokens = sum(one.tokens for one in outcomes)
    return Score(
        task,
        mode,
        "exact",
        len(outcomes),
        *share(one.correct for one in outcomes),
        *share(one.valid for one in outcomes),
        steps=fmean(one.steps for one in outcomes),
        forward_passes=fmean(one.passes for one in outcomes),
        tokens_per_forward=tokens / sum(one.passes for one in outcomes),
        tokens_per_second=tokens / sum(one.seconds for one in outcomes),
        cut_off=sum(one.cut_off for one in outcomes),
        wrong=[one.case for one in outcomes if False in (one.correct, one.valid)],
        notes=dict(Counter(note for one in outcomes for note in one.notes)),
    )


def share(verdicts: Iterable[bool | None]) -> tuple[float | None, Interval | None]:
    """Of the cases that have a verdict."""
    known = [one for one in verdicts if one is not None]
    return (fmean(known), wilson(sum(known), len(known))) if known else (None, None)
