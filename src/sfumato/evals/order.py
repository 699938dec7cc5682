"""The order in which a model settles on its tokens. docs/evaluation.md defines each figure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sfumato.evals.stats import Interval, auroc, bootstrap, order_tau, tied_share
from sfumato.evals.traces import Canvas, Run

BLOCKS = (4, 8, 16, 32, 64)
_CONTROL_BLOCK = 16


class Accepts(NamedTuple):
    """For each position of a canvas that is not pinned."""

    positions: NDArray[np.intp]
    steps: NDArray[
        np.intp
    ]  # the first that accepted it; if none did, one more than the last, which stands for the commit
    entropy: NDArray[np.float32]  # at that step, or the last
    never: NDArray[np.bool_]
    unaccepts: NDArray[np.intp]


@dataclass(frozen=True)
class Order:
    """Of the replies to one task in one mode. Its fields are the keys of `sfumato analyze --json`."""

    task: str | None
    mode: str
    replies: int
    tokens: float
    steps: float
    tau: float | None
    tau_interval: Interval | None
    tau_replies: int
    tau_control: float | None
    block_tau: dict[int, float | None]
    same_step: float | None
    tokens_per_accepting_step: float | None
    unaccepts: float
    replies_with_unaccepts: int
    never_accepted: float
    right: int
    wrong: int
    auroc: float | None
    auroc_interval: Interval | None


def first_accepts(canvas: Canvas) -> Accepts:
    positions = np.flatnonzero(~canvas.pinned)
    accepted = canvas.accepted[:, positions]
    never = accepted.sum(0) == 0
    steps = np.where(never, len(accepted), accepted.argmax(0))
    return Accepts(
        positions, steps, canvas.entropy[steps - never, positions], never, (accepted[:-1] & ~accepted[1:]).sum(0)
    )


def grouped(runs: Sequence[Run]) -> tuple[list[list[Run]], list[str]]:
    """By task and mode, since pooled tasks mislead. The second result says what was left out."""
    groups: dict[tuple[str | None, str], list[Run]] = {}
    left_out = dict.fromkeys(("causal", "unfinished", "empty", "tokens"), 0)
    for run in runs:
        if run.mode in ("causal", "verified"):
            left_out["causal"] += 1
        elif all(canvas.pinned.all() for canvas in run.canvases):
            left_out["empty" if run.finished else "unfinished"] += 1
        else:
            groups.setdefault((run.task, run.mode), []).append(run)
            left_out["tokens"] += run.causal_tokens
    what = {
        "causal": "replies in the causal or verified mode, which write from left to right",
        "unfinished": "replies that were interrupted before their first commit",
        "empty": "replies in which no canvas chose a token",
        "tokens": "tokens that were written one at a time to finish a canvas",
    }
    return list(groups.values()), [f"left out: {what[kind]} ({count:,})" for kind, count in left_out.items() if count]


def order_of(runs: Sequence[Run]) -> Order:
    replies = [[first_accepts(canvas) for canvas in run.canvases if not canvas.pinned.all()] for run in runs]
    canvases = [canvas for reply in replies for canvas in reply]
    tokens = sum(len(canvas.steps) for canvas in canvases)
    never = sum(int(canvas.never.sum()) for canvas in canvases)
    accepting_steps = sum(len(np.unique(canvas.steps[~canvas.never])) for canvas in canvases)
    taus = _each(replies, lambda canvas: order_tau(canvas.steps))
    unaccepts = [sum(int(canvas.unaccepts.sum()) for canvas in reply) for reply in replies]
    confidence = [-np.concatenate([canvas.entropy for canvas in reply]).mean(dtype=float) for reply in replies]
    right, wrong = (
        [one for one, run in zip(confidence, runs, strict=True) if run.correct is verdict] for verdict in (True, False)
    )
    return Order(
        runs[0].task,
        runs[0].mode,
        len(runs),
        tokens=tokens / len(runs),
        steps=fmean(sum(len(canvas.accepted) for canvas in run.canvases) for run in runs),
        tau=_mean(taus),
        tau_interval=bootstrap(np.mean, taus),
        tau_replies=len(taus),
        tau_control=_mean(_each(replies, lambda canvas: order_tau(canvas.positions // _CONTROL_BLOCK))),
        block_tau={size: _block_tau(replies, size) for size in BLOCKS},
        same_step=_mean(_each(replies, lambda canvas: tied_share(canvas.steps))),
        tokens_per_accepting_step=(tokens - never) / accepting_steps if accepting_steps else None,
        unaccepts=fmean(unaccepts),
        replies_with_unaccepts=sum(map(bool, unaccepts)),
        never_accepted=never / tokens,
        right=len(right),
        wrong=len(wrong),
        auroc=auroc(right, wrong) if right and wrong else None,
        auroc_interval=bootstrap(auroc, right, wrong),
    )


def _block_tau(replies: list[list[Accepts]], size: int) -> float | None:
    def of(canvas: Accepts) -> float | None:
        counts, sums = (np.bincount(canvas.positions // size, weights) for weights in (None, canvas.steps))
        return order_tau(sums[counts > 0] / counts[counts > 0])

    return _mean(_each(replies, of))


def _each(replies: Iterable[list[Accepts]], measure: Callable[[Accepts], float | None]) -> list[float]:
    """One value for each reply that has any. Canvases always come in order, so only pairs within one are compared."""
    measured = [[(value, len(one.steps)) for one in reply if (value := measure(one)) is not None] for reply in replies]
    return [fmean(*zip(*pairs, strict=True)) for pairs in measured if pairs]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None
