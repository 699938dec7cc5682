"""Rich's progress bar on stderr, as the callback that the library takes. Only a terminal gets it."""

import math
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from sfumato.cli.render.terminal import can_draw, complain, sanitize

_LOG_SECONDS = 30


class ProgressBar:
    """Call it with (done, total). Work of less than `min_work` is not shown; with a `unit`, the counts are."""

    def __init__(self, label: str, min_work: int, unit: str = "") -> None:
        self._label, self._min_work = sanitize(label), min_work
        self._task: TaskID | None = None
        amount = f"{{task.completed:,}} of {{task.total:,}} {unit}" if unit else "{task.percentage:.0f}%"
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            TextColumn(amount),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=math.inf,  # one update may take minutes
            redirect_stdout=False,  # it may be a pipe
            redirect_stderr=False,
        )

    def __call__(self, done: int, total: int) -> None:
        if self._task is None:
            if total - done < self._min_work or not can_draw(self._progress.console):
                return
            self._task = self._progress.add_task(self._label, total=total, completed=done)
        self._progress.update(self._task, completed=done, total=total)
        if done < total:
            self._progress.start()
        else:
            self.close()
            self._progress.remove_task(self._task)
            self._task = None  # a request may go on to another prompt

    def close(self) -> None:
        """Wipes the bar until the next call."""
        if self._progress.live.is_started:
            self._progress.stop()


class RowCounter:
    """For work that may take hours: a bar where one can be drawn, and otherwise a line now and then, for a log."""

    def __init__(self, done: int, total: int | None, drawn: bool) -> None:
        self._first, self._total, self._began = done, total, time.monotonic()
        self._said = self._began
        self._bar = ProgressBar("answering", 2, "rows") if total and drawn and can_draw(Console(stderr=True)) else None
        self(done)

    def __call__(self, done: int) -> None:
        if self._bar and self._total:
            self._bar(done, self._total)
        elif (now := time.monotonic()) - self._said > _LOG_SECONDS:
            self._said, rate = now, 60 * (done - self._first) / (now - self._began)
            complain(f"{done:,}{f' of {self._total:,}' if self._total else ''} rows, at {rate:,.1f} a minute")

    def close(self) -> None:
        if self._bar:
            self._bar.close()
