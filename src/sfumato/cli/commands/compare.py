"""`sfumato compare`: the same prompts on two models, modes or drafters."""

import gc
import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.options import ModelOptions, ReplyOptions, System, with_option_groups
from sfumato.cli.prompts import read_prompt
from sfumato.cli.render.comparison import print_figures, print_texts
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import complain
from sfumato.cli.sides import Side
from sfumato.errors import OptionError

if TYPE_CHECKING:
    from sfumato.evals.comparison import Outcome
    from sfumato.evals.evaluator import Sample
    from sfumato.llm import LLM

_SIDE = "A model, a mode, or settings such as MODEL,drafter=lookup."


@with_option_groups
def compare(
    options: ReplyOptions,
    model: ModelOptions,
    first: Annotated[str, typer.Argument(metavar="A", help=_SIDE)],
    second: Annotated[str, typer.Argument(metavar="B", help="The same. The flags apply to both.")],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="What to ask. Without it: --data, --file, or what is piped in."),
    ] = None,
    file: Annotated[Path | None, typer.Option(metavar="PATH", help="A text file to put after the prompt.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="Rows as for eval. They need no answers.")] = None,
    cases: Annotated[int | None, typer.Option(metavar="N", min=1, help="With --data: only the first N rows.")] = None,
    show: Annotated[int, typer.Option(metavar="N", min=0, help="The most rows whose texts are printed.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print one JSON object.")] = False,
    system: System = None,
) -> None:
    """Compare two models, modes or drafters: their texts, their scores and their speed."""
    settings = options.keywords()
    mode = settings.pop("mode", None)
    sides = [Side.parse(text, model, mode) for text in (first, second)]
    samples = _samples(prompt, file, data, settings.get("schema"), system, cases)
    for side in sides:
        side.check()

    llm, outcomes, setups = None, [], []
    for number, side in enumerate(sides):
        if llm is None or side.model != sides[0].model:
            llm = None
            _free_memory()  # one at a time: each then has the machine that it would have alone
            llm = side.model.load()
        outcomes.append(_run(llm, side, samples, settings | {"cache_salt": str(number)}))
        setups.append({"side": side.name, **asdict(side.model), "backend": llm.backend, "fallbacks": llm.fallbacks})

    prompts = [sample.arguments[0] for sample in samples]
    if as_json:
        results = [setup | _as_data(outcome) for setup, outcome in zip(setups, outcomes, strict=True)]
        print(json.dumps({"prompts": prompts, "sides": results}), flush=True)
        return
    print_texts([first, second], list(map(_last_words, prompts)), outcomes, show)
    print_figures([first, second], outcomes)


def _samples(
    prompt: str | None, file: Path | None, data: Path | None, schema: Any, system: str | None, cases: int | None
) -> "list[Sample]":
    from sfumato.evals.evaluator import Sample
    from sfumato.evals.tasks.data_files import data_tasks

    if data is None:
        if cases:
            raise OptionError("--cases needs --data")
        messages = [{"role": "system", "content": system}] if system else []
        return [Sample(0, ([*messages, {"role": "user", "content": read_prompt(prompt, file)}],), None)]
    if prompt is not None or file is not None:
        raise OptionError("give a prompt or --data, not both")
    tasks = data_tasks(data, schema, system, cases, must_score=False)  # the second enforces the rows' schemas
    return list({sample.case: sample for task in tasks for sample in task.samples}.values())


def _run(llm: "LLM", side: Side, samples: "list[Sample]", settings: dict[str, Any]) -> "Outcome":
    from sfumato.evals.comparison import run_side
    from sfumato.evals.evaluator import Evaluator

    with closing(ProgressBar(side.name, 2, "rows")) as bar:
        outcome = run_side(Evaluator(llm, side.mode or "auto", settings), samples, bar)
    for note, count in outcome.score.notes.items():
        complain(f"{side.name}: in {count:,} of {len(samples):,} replies, {note}")
    return outcome


def _free_memory() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def _as_data(outcome: "Outcome") -> dict[str, Any]:
    data = asdict(outcome)
    return {key: value for key, value in data.pop("score").items() if key not in ("task", "metric")} | data


def _last_words(messages: list[dict[str, Any]]) -> str:
    content = messages[-1].get("content")
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
