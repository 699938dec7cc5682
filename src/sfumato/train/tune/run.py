"""The fine-tuning loop, with its reports and checkpoints."""

import math
import time
from collections.abc import Callable
from statistics import fmean

from sfumato.checkpoint import write_whole
from sfumato.errors import CheckpointError, OptionError
from sfumato.loading.loader import Loader
from sfumato.params import Progress
from sfumato.train.folder import check_folder, check_still_free, claim_folder
from sfumato.train.state import STATE
from sfumato.train.tune.group import Group, joined
from sfumato.train.tune.plot import loss_plot, loss_table
from sfumato.train.tune.prepare import Prepared, prepare
from sfumato.train.tune.settings import Tuning

_REPORT_SECONDS = 10
_VALIDATIONS, _MIN_VALIDATION_INTERVAL = 10, 10  # in a run; steps


def tune(tuning: Tuning, say: Callable[[str], None], progress: Progress | None = None) -> None:
    """Writes an adapter or a model to `tuning.out`. Only rank 0 says anything."""
    options = {name: getattr(tuning, name) for name in ("device", "threads", "quantize", "adapter", "allow_other_base")}
    loader = Loader(tuning.model, **options)
    with joined(loader.device) as group:
        _check_folder(tuning, loader, group)
        say = say if group.is_main else lambda _: None
        _Run(tuning, prepare(tuning, loader, group, say, progress if group.is_main else None), say).go()


def _check_folder(tuning: Tuning, loader: Loader, group: Group) -> None:
    """`prepare` checks it against the model, once that has been found."""
    out = tuning.out
    check_folder(out, tuning.resume, [tuning.data, tuning.validation, loader.adapter.path if loader.adapter else None])
    if group.any_rank((out / STATE).exists()) and not (out / STATE).exists():
        raise CheckpointError(f"to resume, every machine needs {out / STATE}")


class _Run:
    def __init__(self, tuning: Tuning, job: Prepared, say: Callable[[str], None]) -> None:
        self.tuning, self.job, self.say = tuning, job, say
        self.tuner, self.group = job.tuner, job.tuner.group
        self.plots, self.owns_state = True, False

    def go(self) -> None:
        tuning, tuner, training = self.tuning, self.tuner, self.job.training
        self._begin()
        rate, every = tuning.peak_rate(training.config), max(_MIN_VALIDATION_INTERVAL, tuning.steps // _VALIDATIONS)
        first = reported = len(tuner.history)
        began = reported_at = time.monotonic()
        save_at, right = began + tuning.save_seconds, 0
        for step in range(first + 1, tuning.steps + 1):
            right += tuner.learn(training(step - 1), training.objective, rate * tuning.scale(step - 1))
            last = step == tuning.steps
            if validates := bool(self.job.validation.examples) and (last or step % every == 0):
                tuner.history[-1][1] = self._validate()
            if (now := time.monotonic()) - reported_at >= _REPORT_SECONDS or validates or last or step == first + 1:
                self._report(reported, right, (now - began) / (step - first))
                reported, reported_at, right = step, now, 0
            if not last and self.group.any_rank(self.group.is_main and now >= save_at):
                self._save()
                # A large model takes minutes to write, and should spend at most a tenth of its time so.
                save_at = time.monotonic() + (
                    tuning.save_seconds and max(tuning.save_seconds, 9 * (time.monotonic() - now))
                )
        self._save()
        self.say(f"wrote {tuning.out}; run it with {'--model' if tuning.all_weights else '--adapter'} {tuning.out}")

    def _begin(self) -> None:
        tuning, tuner, state = self.tuning, self.tuner, self.tuning.out / STATE
        counts = f"{len(self.job.training.examples):,} examples, and {len(self.job.validation.examples):,} to validate"
        weights = f"{sum(weight.numel() for weight in tuner.weights.values()):,} weights"
        where = self.group.device if self.group.size == 1 else f"{self.group.size} processes"
        self.say(f"training {weights} on {where}: {counts}")
        if state.exists():
            tuner.restore(state, self.job.identity)
            self.owns_state = True
            if len(tuner.history) > tuning.steps:
                raise OptionError(f"{tuning.out} has taken {len(tuner.history):,} steps, more than --steps")
            self.say(f"resuming after step {len(tuner.history):,}")
        elif tuning.resume:
            self.say(f"{tuning.out} has no checkpoint yet, so the run starts at its first step")
        if self.group.is_main:
            claim_folder(tuning.out)
        if self.job.validation.examples and not tuner.history:
            self.say(f"step 0 of {tuning.steps:,}  validation {self._validate():.4f}")

    def _validate(self) -> float:
        """The same examples under the same noise every time."""
        batches = self.job.validation
        count = -(-len(batches.examples) // batches.rows)
        return fmean(self.tuner.measure(batches(n), batches.objective) for n in range(count))

    def _report(self, since: int, right: int, pace: float) -> None:
        history, steps = self.tuner.history, self.tuning.steps
        parts = [f"step {len(history):,} of {steps:,}", f"loss {fmean(row[0] for row in history[since:]):.4f}"]
        if not math.isnan(validation := history[-1][1]):
            parts.append(f"validation {validation:.4f}")
        if self.tuning.distill:
            parts.append(f"{2 * right / ((len(history) - since) * self.job.training.rows):.0%} of runs kept")
        self.say("  ".join([*parts, f"{pace:.2f} s a step, {(steps - len(history)) * pace / 60:,.0f} min left"]))

    def _save(self) -> None:
        """The state comes first. If the run is killed before the rest is written, resuming writes it."""
        out, history = self.tuning.out, self.tuner.history
        if self.group.is_main and not self.owns_state:
            check_still_free(out)
        self.owns_state = True
        self.tuner.save(out / STATE, len(history) / self.tuning.steps, self.job.identity)
        self.tuner.learner.write(out, self.group)
        if self.group.is_main:
            write_whole(out / "loss.csv", loss_table(history).encode())
            self._save_plot()

    def _save_plot(self) -> None:
        """A GPU host may have little more than torch."""
        path = self.tuning.out / "loss.svg"
        try:
            if self.plots:
                write_whole(path, loss_plot(self.tuner.history))
        except ImportError as error:
            self.plots = False
            path.unlink(missing_ok=True)  # one from before a resume would be out of date
            self.say(f"left out {path.name}, which needs matplotlib ({error}); loss.csv has the losses")
