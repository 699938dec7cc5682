"""Exact match on held-out cases, through the public API and nothing else."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

from sfumato.api import LLM
from sfumato.errors import OptionError
from sfumato.evals.tasks import conversation, counting, extraction, other, puzzles, sudoku
from sfumato.evals.tasks.abilities import Outcome, outcome
from sfumato.evals.tasks.case import Case
from sfumato.evals.tasks.puzzles import Puzzle


class Trial(NamedTuple):
    messages: list[conversation.Message]
    reply: str
    think: bool = False


class Score(NamedTuple):
    cases: int
    exact: float  # a share, from 0 to 1
    steps: float  # denoising steps a reply
    passes: float  # those, and the causal passes after the prompt's

    @classmethod
    def of(cls, outcomes: Sequence[Outcome]) -> "Score":
        return cls(len(outcomes), *map(fmean, zip(*outcomes, strict=True)))


def score(llm: LLM, trials: Sequence[Trial]) -> Score:
    outcomes = []
    for seed, trial in enumerate(trials):
        # A reply that runs on is already wrong, so it need not be waited for.
        most = len(llm.tokenize(trial.reply)) + 16
        reply = llm.generate(trial.messages, seed=seed, think=trial.think, max_tokens=most)
        outcomes.append(outcome(reply, reply.text == trial.reply))
    return Score.of(outcomes)


def held_out_trials(cases: int) -> Iterator[tuple[str, list[Trial]]]:
    """Each task's name and trials. They are the same on every run."""
    seeds = [puzzles.seed_puzzle(index, held_out=True) for index in range(min(cases, 100))]

    def grid(form: Callable[[Random, Puzzle], Case], clues: int, rng: Random) -> Case:
        return form(rng, puzzles.vary(rng, rng.choice(seeds), clues))

    skills: list[Callable[[Random], Case]] = [
        partial(grid, sudoku.on_one_line, 45),
        extraction.held_out,
        counting.count,
        other.held_out,
    ]
    alone: dict[str, Callable[[Random], Case]] = {
        **{f"sudoku, {clues} clues": partial(grid, sudoku.on_one_line, clues) for clues in (45, 36, 28)},
        "sudoku, minimal": partial(grid, sudoku.on_one_line, 0),
        "sudoku, 36 clues as a grid": partial(grid, sudoku.as_grid, 36),
        "sudoku, wrong size": partial(grid, sudoku.wrong_size, 36),
        "extraction": extraction.held_out,
        "extraction, new phrasings": partial(extraction.held_out, new_phrasing=True),
        "counting": counting.count,
        "counting, short": counting.short,
        "other": other.held_out,
    }
    for name, make in alone.items():
        rng = Random(f"held out {name}")
        yield name, [_alone(make(rng)) for _ in range(cases)]

    def in_context(rng: Random, turns: int, system: bool, think: bool) -> Trial:
        case, *history = (rng.choice(skills)(rng) for _ in range(turns + 1))
        while sum(len(earlier.prompt + earlier.reply) for earlier in history) > 1400:  # characters: stays in context
            history.pop()
        preamble = conversation.system_prompt(rng) if system else None
        return Trial(conversation.messages(case, history, preamble), case.reply, think)

    rng = Random("held out conversations")
    yield "later turns", [in_context(rng, rng.randint(1, 6), False, False) for _ in range(cases)]
    yield "system prompt", [in_context(rng, 0, True, False) for _ in range(cases)]
    yield "think", [in_context(rng, 0, False, True) for _ in range(cases)]


def trials_from_file(path: Path) -> list[Trial]:
    """One puzzle a line, as `qqwing --generate N --one-line` writes them. Each must have one solution."""
    try:
        lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    trials = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        solution = puzzles.solve(line.replace(".", "0")) if re.fullmatch(r"[0-9.]{81}", line) else None
        if solution is None:
            raise OptionError(f"{path}, line {number}: not a solvable puzzle of 81 cells")
        trials.append(_alone(Case("sudoku", f"{sudoku.COMMAND} {line}", sudoku.rows(solution))))
    if not trials:
        raise OptionError(f"{path} holds no puzzles")
    return trials


def _alone(case: Case) -> Trial:
    return Trial(conversation.messages(case), case.reply)
