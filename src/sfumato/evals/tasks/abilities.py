"""Held-out scores of what a canvas adds to plain replies: schemas, modes, pins, infill, edits and decisions."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any, NamedTuple

from sfumato.api import LLM
from sfumato.engine.events import Reply
from sfumato.evals.tasks import decisions, extraction, files, puzzles, sudoku
from sfumato.evals.tasks.case import Case


class Outcome(NamedTuple):
    right: bool
    steps: int
    passes: int


Attempt = Callable[[LLM, int], Outcome]  # of the case with this number
_LONG_FILE = 200  # entries: some 10,000 tokens, which is a hundred of mini's canvases and five of its contexts


def abilities() -> Iterator[tuple[str, Attempt]]:
    """Rows that differ only in an option have the same cases and seeds."""
    for mode in ("diffusion", "causal", "verified"):
        yield f"json, {mode}", partial(_extract, mode=mode)
        yield f"json, {mode}, schema", partial(_extract, mode=mode, schema=extraction.SCHEMA)
    yield "json, one step", partial(_extract, steps=1)
    yield "json, one step, schema", partial(_extract, steps=1, schema=extraction.SCHEMA)
    yield "pinned sudoku, 36 clues", _pinned_sudoku
    yield "infill", partial(_infill, entries=3)
    yield "infill, long file", partial(_infill, entries=_LONG_FILE)
    yield "infill, slots", partial(_infill, entries=3, strategy="slots")
    yield "edit", _edit
    yield "decide", _decide


def _extract(llm: LLM, number: int, **options: Any) -> Outcome:
    case = extraction.held_out(Random(f"held out json {number}"))
    reply, value = llm.generate(case.prompt, seed=number, max_tokens=_enough(llm, case), **options), None
    with suppress(ValueError):
        value = json.loads(reply.text)
    return outcome(reply, value == json.loads(case.reply))


def _pinned_sudoku(llm: LLM, number: int) -> Outcome:
    rng = Random(f"held out pins {number}")
    puzzle = puzzles.vary(rng, puzzles.seed_puzzle(number % 100, held_out=True), 36)
    case, clues = sudoku.on_one_line(rng, puzzle), enumerate(sudoku.rows(puzzle.clues))
    pins = {at: cell for at, cell in clues if cell != "0"}
    reply = llm.generate(case.prompt, seed=number, max_tokens=_enough(llm, case), pins=pins)
    return outcome(reply, reply.text == case.reply)


def _infill(llm: LLM, number: int, entries: int, **options: Any) -> Outcome:
    gap = files.gap(Random(f"held out hole {number}"), entries, held_out=True)
    reply = llm.infill(gap.prefix, gap.suffix, seed=number, max_tokens=96, **options)
    return outcome(reply, reply.text == gap.middle)


def _edit(llm: LLM, number: int) -> Outcome:
    change = files.change(Random(f"held out edit {number}"), 3, held_out=True)
    text, line = change.before + change.line + change.after, change.before.count("\n") + 1
    reply = llm.edit(text, change.instruction, line, seed=number, max_tokens=96)
    return outcome(reply, reply.text == change.before + change.changed + change.after)


def _decide(llm: LLM, number: int) -> Outcome:
    """Right only if every question is."""
    decision = decisions.decision(Random(f"held out decision {number}"), held_out=True)
    result = llm.decide(decision.state, decision.questions, seed=number)
    each = [
        list(one["probabilities"].values()) if "probabilities" in one else [one["noul"], 0.5]
        for one in result.answers.values()
    ]
    return Outcome([odds.index(max(odds)) for odds in each] == decision.answers, 1, result.forward_passes)


def _enough(llm: LLM, case: Case) -> int:
    return len(llm.tokenize(case.reply)) + 16


def outcome(reply: Reply, right: bool) -> Outcome:
    return Outcome(right and reply.finish_reason == "stop", reply.steps, reply.forward_passes)
