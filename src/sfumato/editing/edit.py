"""Rewrite some lines to an instruction. The model writes only those, so the rest of the file cannot change."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from sfumato.config import check_integer
from sfumato.decoding import Task
from sfumato.decoding.auto import edit_of
from sfumato.editing.attempts import Attempts
from sfumato.editing.passage import EDIT, INSTRUCTION, Passage
from sfumato.editing.surroundings import checked_text, fitted, line_end, require_chat, with_line_feeds
from sfumato.engine import InputProcessor
from sfumato.errors import ContextError, OptionError, PromptError
from sfumato.outputs import Commit, Draft, Event, Finished
from sfumato.params import SamplingParams

_CHARACTERS_A_TOKEN = 3  # in code
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # `splitlines` also cuts at form feeds and the like


def edit(
    processor: InputProcessor, text: str, instruction: str, lines: object, params: SamplingParams, drafts: bool = False
) -> Task[Event, None]:
    """`lines` is the first and the last, counted from 1. The reply's text is the whole file."""
    body = checked_text(text, "text").removeprefix("\ufeff")
    every = _LINE.findall(body) or [""]
    first, last = _range(lines, len(every))
    before = text[: len(text) - len(body)] + "".join(every[: first - 1])
    region, after = "".join(every[first - 1 : last]), "".join(every[last:])
    return rewrite(processor, before, region, after, instruction, params, whole=True, drafts=drafts)


def rewrite(
    processor: InputProcessor,
    before: str,
    region: str,
    after: str,
    instruction: str,
    params: SamplingParams,
    others: Sequence[str] = (),
    whole: bool = False,
    drafts: bool = False,
) -> Task[Event, None]:
    """The reply's text is the new region, or with `whole` the file. If it is cut off, it is the old one."""
    forecast = edit_of(1 + len(checked_text(region, "text")) // _CHARACTERS_A_TOKEN)
    attempts, tokenizer = Attempts(processor, "edit", params, drafts, forecast), processor.tokenizer
    require_chat(processor, "edit")
    if not checked_text(instruction, "instruction").strip():
        raise PromptError("the instruction is empty")
    if params.stops:
        raise OptionError("stop cannot be used in an edit: the rest of the passage would be lost")
    named = {"text": before + region + after} | {f"others[{index}]": other for index, other in enumerate(others)}
    for name, value in named.items():
        checked_text(value, name)
    above, old, below = map(with_line_feeds, (before, region, after))
    passage = Passage(above.removesuffix("\n"), old.removesuffix("\n"), below)
    size = len(processor.prompt_ids(f"{instruction}\n{passage.text}"))
    if 2 * size > processor.context:
        raise ContextError(
            f"the lines to edit need {size} tokens twice, but the context holds {processor.context} in all"
        )
    passage = fitted(processor, passage, others, reserved=2 * size)
    prompt = processor.prompt_ids(passage.prompt(f"{EDIT}\n{INSTRUCTION} {instruction.strip()}"))
    opening = processor.chat_format.reply_opening + tokenizer.encode(f"{passage.fence}\n")
    budget = min(processor.context - len(prompt), len(opening) + (params.max_tokens or processor.context))

    def passage_in(ids: list[int]) -> tuple[str, bool]:
        return _inside(attempts.text_of(ids[len(opening) :]), passage.fence)

    def preview(draft: Draft, committed: list[int]) -> str:
        return passage_in(committed + draft.token_ids)[0]

    def task() -> Task[Event, None]:
        reply = yield from attempts.write(prompt, attempts.params, budget, dict(enumerate(opening)), preview)
        new, closed = passage_in(reply.token_ids)
        if complete := closed or reply.finish_reason == "stop":
            text = _with_line_ends(new, region, line_end(before, region))
        else:
            text = region
            attempts.note("the new text was cut off, so nothing was changed")
        own = slice(len(opening), None)
        reply = replace(
            reply, text=before + text + after if whole else text, token_ids=reply.token_ids[own],
            finish_reason="stop" if complete else "length", confidence=reply.confidence[own],
            logprobs=reply.logprobs and reply.logprobs[own],
        )  # fmt: skip
        yield Commit(reply.text, reply.token_ids, logprobs=reply.logprobs)
        yield Finished(attempts.summed(reply))

    return task()


def _range(lines: object, count: int) -> tuple[int, int]:
    pair = (1, count) if lines is None else (lines, lines) if isinstance(lines, int) else lines
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise OptionError(f"lines must be a line's number, or the first and the last, not {lines!r:.40}")
    first = check_integer("the first of lines", pair[0], 1, count)
    return first, check_integer("the last of lines", pair[1], first, count)


def _inside(written: str, fence: str) -> tuple[str, bool]:
    """The lines before the closing fence, and whether it came. The model may add code blocks, or chat afterwards."""
    lines, depth = written.split("\n"), 0
    for index, line in enumerate(lines):
        if line.rstrip() == fence and not depth:
            return "".join(f"{line}\n" for line in lines[:index]), True
        if re.fullmatch(rf"{fence}[\w+-]*\s*", line):
            depth += -1 if line.rstrip() == fence else 1
    return written, False


def _with_line_ends(new: str, region: str, end: str) -> str:
    """A line that did not change keeps its own end, and the last has one only if it had one before."""
    old, lines = _LINE.findall(region), [line.removesuffix("\n") + end for line in _LINE.findall(new)]
    was, now = ([line.rstrip("\r\n") for line in side] for side in (old, lines))
    for first, at, count in SequenceMatcher(None, was, now).get_matching_blocks():
        lines[at : at + count] = [line if line[-1] in "\r\n" else line + end for line in old[first : first + count]]
    text = "".join(lines)
    return text if region.endswith(("\r", "\n")) else re.sub(r"(\r\n?|\n)\Z", "", text)
