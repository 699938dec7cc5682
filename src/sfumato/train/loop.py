"""The training loop: its schedule, by steps or by the clock, its progress lines and its checkpoints."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from sfumato.train.batch import HostBatch
from sfumato.train.objective import Losses
from sfumato.train.trainer import Trainer


@dataclass(frozen=True)
class Schedule:
    """Rates rise over `warmup` steps, hold, and fall to zero over the last `cooldown` of the run."""

    steps: int
    deadline: float | None = None  # on `time.monotonic`; if given, the run ends then, whatever `steps` is
    warmup: int = 100
    cooldown: float = 0.5
    report_seconds: float = 10
    save_seconds: float = 60

    def scale(self, step: int, progress: float) -> float:
        return min(1, (step + 1) / self.warmup) * min(1, (1 - progress) / self.cooldown)


def train(
    trainer: Trainer, batches: Iterator[HostBatch], schedule: Schedule, tasks: Sequence[str], save: Callable[[], None]
) -> None:
    tally, saved = _Tally(tasks, trainer.model.ops.device), time.monotonic()
    origin: tuple[float, float] | None = None
    while trainer.progress < 1:
        asked = time.monotonic()
        batch = next(batches)
        tally.waited += time.monotonic() - asked
        tally.add(batch, trainer.step(batch, schedule.scale(trainer.steps, trainer.progress)))

        now, first = time.monotonic(), origin is None
        # The clock starts after the first step, which compiles. A resumed run spreads what is left over its own time.
        began, progress = origin = origin or (now, trainer.progress)
        if schedule.deadline is None:
            trainer.progress = trainer.steps / schedule.steps
        elif now < schedule.deadline:
            trainer.progress = progress + (1 - progress) * (now - began) / (schedule.deadline - began)
        else:
            trainer.progress = 1.0

        if first or trainer.progress >= 1 or now - tally.began >= schedule.report_seconds:
            print(f"step {trainer.steps} ({trainer.progress:.0%})  {tally.line()}", flush=True)
            tally = _Tally(tasks, trainer.model.ops.device)
        if trainer.progress < 1 and now - saved >= schedule.save_seconds:
            save()
            saved = time.monotonic()
    save()


class _Tally:
    """Sums stay on the device until a line is printed."""

    def __init__(self, tasks: Sequence[str], device: torch.device) -> None:
        self.began, self.waited = time.monotonic(), 0.0
        self._tasks = tasks
        self._rows: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._others = torch.zeros(2, device=device)

    def add(self, batch: HostBatch, losses: Losses) -> None:
        self._rows.append((torch.from_numpy(batch.tasks), losses.canvas.clone()))
        self._others += torch.stack([losses.causal, losses.imbalance])

    def line(self) -> str:
        tasks, canvas = (torch.cat(column).cpu() for column in zip(*self._rows, strict=True))
        causal, imbalance = (self._others / len(self._rows)).tolist()
        seconds = time.monotonic() - self.began
        means = [f"{name} {canvas[tasks == n].mean():.4f}" for n, name in enumerate(self._tasks) if (tasks == n).any()]
        pace = (
            f"{len(tasks) / seconds:,.0f} examples/s over {seconds:.0f} s, {self.waited / seconds:.0%} waiting for data"
        )
        return "  ".join([*means, f"causal {causal:.3f}", f"imbalance {imbalance:.2f}", pace])
