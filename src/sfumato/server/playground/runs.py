"""What the page may ask for, and the engine's task for it."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from sfumato.decoding import Task
from sfumato.editing.infill import fill
from sfumato.engine import InputProcessor, Prompt
from sfumato.errors import OptionError, PromptError
from sfumato.outputs import Commit, Event, Finished
from sfumato.params import Mode, SamplingParams
from sfumato.server.bodies import Body
from sfumato.server.playground.watch import watched
from sfumato.text.images import as_parts

MAX_TOKENS = 8192  # the page keeps every step of a run
MAX_TEXT = 1_000_000  # characters; the engine's own thread reads a text once for each hole
_SUDOKU_NOTE = "Reply with only the solved grid, as nine lines of nine digits. 0 marks a blank."


class Run(Body):
    model_config = ConfigDict(extra="forbid")

    task: Literal["write", "fill", "schema", "sudoku"]
    text: Annotated[str, Field(max_length=MAX_TEXT)]  # a prompt, a text with holes, or 81 cells
    # The page sends the text that was typed, since JavaScript would round its numbers.
    answer_schema: Annotated[str, Field(max_length=MAX_TEXT)] | dict[str, Any] | None = Field(None, alias="schema")
    images: list[str] = Field(default_factory=list)  # data URLs, for writing and for a schema
    pin: bool = False  # a Sudoku's clues
    think: bool = False  # for writing
    mode: Mode | None = None
    seed: int | None = None
    steps: int | None = None
    max_tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)] = 512
    sfumato: None = None


def task_of(run: Run, processor: InputProcessor, crowded: Callable[[], bool]) -> Task[Any, None]:
    seed, budget = None if run.seed == -1 else run.seed, min(run.max_tokens, processor.context)
    params = SamplingParams(max_tokens=budget, seed=seed, mode=run.mode, steps=run.steps, cache_salt=run.cache_salt)

    def reply(prompt: Prompt, **options: Any) -> Task[Any, None]:
        return watched(processor.generate(prompt, params.updated(options), drafts=True), crowded)

    if (run.task == "schema") != (run.answer_schema is not None):
        raise OptionError("the schema task needs a schema, and no other task takes one")
    if run.task == "fill":
        return watched(fill(processor, run.text, "<|hole|>", params, drafts=True), crowded)
    if run.task != "sudoku":
        return reply(run.text, schema=run.answer_schema, think=run.think, images=as_parts(run.images, "images"))

    if not re.fullmatch("[0-9]{81}", run.text):
        raise PromptError("a Sudoku is 81 digits, with 0 for a blank")
    rows = "\n".join(run.text[start : start + 9] for start in range(0, 81, 9))
    chat = [{"role": "system", "content": _SUDOKU_NOTE}, {"role": "user", "content": f"Solve this sudoku:\n{rows}"}]
    if not run.pin:
        return reply(chat)
    if not (thought := processor.chat_format.reply_opening):
        return reply(chat, pins=_clues(rows, []))
    plain, after_thought = (reply(chat, pins=_clues(rows, opening)) for opening in ([], thought))
    probe = SamplingParams(mode="causal", max_tokens=1, temperature=0, cache_salt=run.cache_salt)
    first_token = processor.generate(chat, probe)
    return _by_opening(first_token, thought[:1], after_thought, plain)


def _clues(rows: str, opening: list[int]) -> dict[int, int | str]:
    """Each digit and each line end is one token."""
    pins: dict[int, int | str] = {at: cell for at, cell in enumerate(rows, len(opening)) if cell != "0"}
    return pins | dict(enumerate(opening))


def _by_opening(
    probe: Task[Event, None], marker: list[int], if_marker: Task[Any, None], otherwise: Task[Any, None]
) -> Task[Any, None]:
    """The released model opens a reply with an empty thought, and `mini` does not. One causal token tells which."""
    item = next(probe)
    while not isinstance(item, Finished):
        item = probe.send(None if isinstance(item, Commit) else (yield item))
    yield from if_marker if item.reply.token_ids == marker else otherwise
