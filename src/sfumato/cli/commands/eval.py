"""`sfumato eval`: how often a model is right, and at what cost, in each mode."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.eval_selection import Selection
from sfumato.cli.eval_trace import TraceRecorder
from sfumato.cli.options import ModelOptions, WritingOptions, with_option_groups
from sfumato.cli.render.failures import show_failures
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.table import Table
from sfumato.cli.render.terminal import complain
from sfumato.cli.trace import Trace
from sfumato.errors import OptionError
from sfumato.evals.tables import score_cells
from sfumato.outputs import UNSETTLED

if TYPE_CHECKING:
    from sfumato.evals.evaluator import Evaluator, Task
    from sfumato.evals.scores import Score
    from sfumato.llm import LLM

_reply = partial(typer.Option, rich_help_panel="Reply")
_Modes = Annotated[
    list[str] | None,
    _reply(metavar="NAME", help="diffusion, causal, verified, one-step or all. Repeatable. Default: the model's own."),
]


@dataclass(frozen=True)
class EvalOptions(WritingOptions):
    mode: _Modes = None  # type: ignore[assignment]
    think: Annotated[bool | None, _reply("--think", metavar="", help="Let the model think before it answers.")] = None

    def modes(self) -> list[str]:
        """As they were named, so possibly none, or `all`."""
        from sfumato.evals.evaluator import MODES

        names = [name.strip() for given in self.mode or () for name in given.split(",")]
        if unknown := [name for name in names if name not in (*MODES, "all")]:
            raise typer.BadParameter(f"{unknown[0]!r:.40} is not one of {', '.join(MODES)} or all", param_hint="--mode")
        return ["all"] if "all" in names else list(dict.fromkeys(names))

    def modes_for(self, llm: "LLM") -> list[str]:
        from sfumato.evals.evaluator import MODES

        processor = llm.processor
        modes = self.modes() or ["verified" if processor.has_drafter else processor.modes[0]]
        if modes == ["all"]:
            modes = [name for name, own in MODES.items() if own["mode"] in processor.modes]
        for mode in modes:
            processor.require_mode(MODES[mode]["mode"], f"--mode {mode}")
        if vars(self)["temperature"] is not None and not any(
            processor.may_sample_tokens(MODES[mode]["mode"]) for mode in modes
        ):
            complain("--temperature acts only in the causal and verified modes")
        return modes

    def keywords(self) -> dict[str, Any]:
        return WritingOptions.keywords(replace(self, mode=None))


@with_option_groups
def evaluate(
    selection: Selection,
    options: EvalOptions,
    model: ModelOptions,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="TASK", help="Names or patterns. Default: all built-in tasks.")
    ] = None,
    as_list: Annotated[bool, typer.Option("--list", metavar="", help="List the built-in tasks.")] = False,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print one JSON object.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="PATH", help="Write every step, for analyze.")] = None,
    failures: Annotated[int, typer.Option(metavar="N", min=0, help="Failed cases to show, for each task.")] = 3,
) -> None:
    """Score a model on the built-in tasks, on your own file, or on tasks of lm-evaluation-harness."""
    if as_list:
        return _list(as_json)
    named, settings = options.modes(), options.keywords()
    tasks, harness = selection.tasks(names or []), selection.harness_tasks()
    if named and not harness and not any({"all", *task.modes} & set(named) for task in tasks):
        raise OptionError(_no_such_mode(tasks))
    with ExitStack() as stack:
        inputs = chain(selection.inputs(harness), model.files())
        log = stack.enter_context(Trace(trace, inputs)) if trace else None
        llm = model.load()
        modes = options.modes_for(llm)
        tasks = _runnable(llm, tasks, modes, must=not harness)
        if trace and (untraced := [task.name for task in tasks if not task.only_generates]):
            complain(f"only plain replies are traced, so not those of {', '.join(untraced)}")
        with_valid = any(sample.is_valid for task in tasks for sample in task.samples)
        widest = {"95% interval": "99.9 to 100.0%", "valid": "100.0%", "mode": max(modes, key=len)}
        titles = [task.name for task in tasks] + [f"{name} (exact_match,flexible-extract)" for name in harness]
        table, scores = Table([widest, *({"task": title} for title in titles)]), []
        try:
            for score in _Evaluation(llm, modes, settings, log).scores(tasks, harness, selection.cases):
                scores.append(score)
                if not as_json:
                    table.add(score_cells(score, with_valid, llm.processor.config.diffuses))
        finally:  # a task that fails must not cost the hours that went into those before it
            for score in () if as_json else scores:
                show_failures(score, failures)
            for note in dict.fromkeys(note for score in scores for note in _notes(score)):
                complain(note)
            if as_json and scores:
                setup = {"model": model.model, "adapter": model.adapter, "drafter": model.drafter}
                setup |= {"backend": llm.backend}
                print(
                    json.dumps(setup | {"fallbacks": llm.fallbacks, "results": list(map(asdict, scores))}), flush=True
                )


def _list(as_json: bool) -> None:
    from sfumato.evals.tasks.catalogue import BUILT_IN

    about = {name: entry.about for name, entry in BUILT_IN.items()}
    print(json.dumps(about) if as_json else "\n".join(f"{name:22}{words}" for name, words in about.items()))


def _runnable(llm: "LLM", tasks: "list[Task]", modes: list[str], must: bool) -> "list[Task]":
    """Says what is left out. With `must`, it is an error if that is everything."""
    if llm.processor.config.canvas:
        kept = [task for task in tasks if set(modes) & set(task.modes)]
        lacking = [task for task in tasks if set(modes) - set(task.modes)]
        reason = _no_such_mode(lacking)
    else:
        needs = {task.name: _needs(llm, task) for task in tasks}
        kept, lacking = ([task for task in tasks if bool(needs[task.name]) == out] for out in (False, True))
        what = " and no ".join(dict.fromkeys(filter(None, needs.values())))
        reason = f"this model has no {what}, so it cannot run {', '.join(task.name for task in lacking)}"
    if lacking and must and not kept:
        raise OptionError(reason)
    if lacking:
        complain(reason)
    return kept


def _needs(llm: "LLM", task: "Task") -> str | None:
    """What a model without DiffusionGemma's canvas lacks for a task."""
    from sfumato.text.formats.base import Plain

    config, method = llm.processor.config, task.samples[0].method
    if not task.only_generates and not (config.is_two_way or (config.masking and method != "decide")):
        return "canvas"
    if method in ("edit", "decide") and isinstance(llm.processor.chat_format, Plain):
        return "chat format"
    return "thinking" if task.samples[0].options.get("think") and not llm.processor.chat_format.can_think else None


def _no_such_mode(tasks: "list[Task]") -> str:
    return f"there is no causal or verified mode for {', '.join(task.name for task in tasks)}"


def _notes(score: "Score") -> Iterator[str]:
    cut_off = {"the reply was cut off at its limit of tokens": score.cut_off} if score.cut_off else {}
    for note, count in (cut_off | score.notes).items():
        if not (score.mode == "one-step" and UNSETTLED in note):  # which is the point of that mode
            yield f"{score.task}, {score.mode}: in {count:,} of {score.cases:,} cases, {note}"


@dataclass(frozen=True)
class _Evaluation:
    llm: "LLM"
    modes: list[str]
    settings: dict[str, Any]
    trace: Trace | None

    def scores(self, tasks: "list[Task]", harness: dict[str, Any], cases: int | None) -> Iterator["Score"]:
        from sfumato.evals.scores import score

        for mode in self.modes:
            self._evaluator("", mode).warm_up()
        for sample in (sample for task in tasks for sample in task.samples):
            self._evaluator("", self.modes[0]).check(sample)
        for task, mode in ((task, mode) for task in tasks for mode in self.modes if mode in task.modes):
            with closing(ProgressBar(f"{task.name}, {mode}", 2, "cases")) as bar:
                yield score(self._evaluator(task.name, mode), task, bar)
        for name, mode in ((name, mode) for name in harness for mode in self.modes):
            from sfumato.evals.harness import score_task

            with closing(ProgressBar(mode, 2, "cases")) as bar, redirect_stdout(sys.stderr):
                rows = list(score_task(self._evaluator(name, mode), name, harness[name], cases, bar))
            yield from rows

    def _evaluator(self, task: str, mode: str) -> "Evaluator":
        from sfumato.evals.evaluator import Evaluator

        recorder = TraceRecorder(self.trace, self.llm, task, mode) if self.trace else None
        return Evaluator(self.llm, mode, self.settings, recorder)
