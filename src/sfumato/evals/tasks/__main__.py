"""`python -m sfumato.evals.tasks`: print a model's scores on the held-out cases."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sfumato.api import load
from sfumato.config import check_integer
from sfumato.errors import OptionError, SfumatoError
from sfumato.evals.tasks.abilities import abilities
from sfumato.evals.tasks.score import Score, held_out_trials, score, trials_from_file


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m sfumato.evals.tasks", description="Score mini's tasks.")
    parser.add_argument("--model", default="mini")
    parser.add_argument("--cases", type=int, default=100, help="for each task (default 100)")
    parser.add_argument("--only", default="", help="score the tasks whose name holds this text")
    parser.add_argument("--puzzles", type=Path, help="score this file instead: one Sudoku of 81 cells a line")
    parser.add_argument("--threads", type=int)
    for name in ("--device", "--backend", "--quantize"):
        parser.add_argument(name)
    try:
        _report(parser.parse_args(arguments))
    except SfumatoError as error:
        sys.exit(f"sfumato: {error}")


def _report(options: argparse.Namespace) -> None:
    cases = check_integer("--cases", options.cases, 1, 1_000_000)
    if options.puzzles:
        tasks = [(options.puzzles.name, trials_from_file(options.puzzles)[:cases])]
    else:
        tasks = [(name, trials) for name, trials in held_out_trials(cases) if options.only in name]
    attempts = [(name, attempt) for name, attempt in abilities() if options.only in name and not options.puzzles]
    if not tasks and not attempts:
        raise OptionError(f"no task's name holds {options.only!r}")
    llm = load(
        options.model, options.device, backend=options.backend, threads=options.threads, quantize=options.quantize
    )
    print(f"{'task':<28}{'cases':>6}{'exact':>8}{'steps':>7}{'passes':>8}")
    for name, trials in tasks:
        _print(name, score(llm, trials))
    for name, attempt in attempts:
        _print(name, Score.of([attempt(llm, number) for number in range(cases)]))


def _print(name: str, result: Score) -> None:
    print(f"{name:<28}{result.cases:>6}{result.exact:>8.1%}{result.steps:>7.1f}{result.passes:>8.1f}", flush=True)


if __name__ == "__main__":
    main()
