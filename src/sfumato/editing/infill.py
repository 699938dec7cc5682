"""Fill a hole of unknown length.

`anchor`: the model rewrites a few lines with the hole filled in. Their start is pinned, and the hole ends where the
text after it turns up, so the length solves itself. `slots`: both sides are pinned around a fixed number of free
positions, and the encoder says which number gave the likeliest text.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from typing import Literal, Never, get_args

from sfumato.config import check_integer
from sfumato.decoding import Task
from sfumato.decoding.auto import HOLE
from sfumato.decoding.passes import Forward
from sfumato.editing.attempts import Attempts
from sfumato.editing.hole import MARK, Hole, end_of_hole, unfenced
from sfumato.editing.masked_hole import fill_masks
from sfumato.editing.surroundings import (
    REACH,
    checked_text,
    fitted,
    line_end,
    reply_size,
    require_chat,
    with_line_feeds,
)
from sfumato.engine import InputProcessor
from sfumato.errors import OptionError, PromptError
from sfumato.outputs import UNSOLVED, Commit, Draft, Event, Finished, Logprob, Reply
from sfumato.params import MAX_MASKS, SamplingParams
from sfumato.sampling.tokens import logprobs
from sfumato.text.formats.base import Plain

Strategy = Literal["anchor", "slots"]
SLOT_LENGTHS = range(49)
SLOT_STEPS = 6  # a wrong length never settles
# A text fails if the encoder gives any token in it, or just after it, less than this. A bound on the whole text's
# probability would fail every long hole that has several good answers.
UNLIKELY = 1e-3
MAX_HOLES = 1024
_UNSOLVED = f"{UNSOLVED}: no length that was tried gave a likely text"


def infill(
    processor: InputProcessor,
    prefix: str,
    suffix: str,
    params: SamplingParams,
    strategy: Strategy | None = None,
    length: int | None = None,
    others: Sequence[str] = (),
    drafts: bool = False,
) -> Task[Event, None]:
    """`others` are texts from other files, the most useful last."""
    filler = Filler(processor, params, strategy, length, drafts)
    gap = Gap(filler, checked_text(prefix, "prefix"), checked_text(suffix, "suffix"), others=others)

    def task() -> Task[Event, None]:
        middle = yield from gap.fill()
        if not gap.solved:
            filler.attempts.note(f"the hole was {_UNSOLVED}")
        reply = filler.attempts.summed(middle)
        yield Commit(reply.text, reply.token_ids, logprobs=reply.logprobs)
        yield Finished(reply)

    return task()


def fill(
    processor: InputProcessor,
    text: str,
    hole: str,
    params: SamplingParams,
    strategy: Strategy | None = None,
    length: int | None = None,
    drafts: bool = False,
) -> Task[Event, None]:
    """From left to right, so that each hole sees what went into those before it."""
    filler = Filler(processor, params, strategy, length, drafts)
    if not checked_text(hole, "hole"):
        raise OptionError("hole must not be empty")
    pattern = re.compile(f"(?:{re.escape(hole)})++")
    marks = list(islice(pattern.finditer(checked_text(text, "text")), MAX_HOLES + 1))
    if not 1 <= len(marks) <= MAX_HOLES:
        found = "more" if marks else "none"
        raise PromptError(f"the text must have 1 to {MAX_HOLES:,} holes marked {hole!r:.40}, but it has {found}")
    first, *parts = pattern.split(text)

    def task() -> Task[Event, None]:
        pieces, replies, unsolved, before, later = [first], [], [], first, MARK.join(parts)
        at = 0  # in `later`
        yield Commit(first, [])
        for mark, part in zip(marks, parts, strict=True):
            # Only what is within reach is handled for each hole. It is cut in strides, which spares the cache.
            before, at = before[max(0, len(before) // REACH - 1) * REACH :], at + len(part)
            gap = Gap(filler, before, part, later[at : at + REACH])
            reply = yield from gap.fill()
            if stays := not gap.solved and length is None:  # with a length, even a poor text is what was asked for
                reply = _without_tokens(reply, mark[0])
            unsolved += [mark.start()] * (not gap.solved)
            before, at = before + (MARK if stays else reply.text) + part, at + len(MARK)
            pieces.append(reply.text + part)
            replies.append(reply)
            yield Commit(pieces[-1], reply.token_ids, logprobs=reply.logprobs)
        if unsolved:
            line, more = with_line_feeds(text[: unsolved[0]]).count("\n") + 1, len(unsolved) - 1
            which = f"the hole on line {line:,} " + (f"and {more:,} more were" if more else "was")
            filler.attempts.note(f"{which} {_UNSOLVED}")
        yield Finished(replace(filler.attempts.summed(*replies), text="".join(pieces)))

    return task()


def _without_tokens(reply: Reply, text: str) -> Reply:
    logprobs = None if reply.logprobs is None else list[Logprob]()
    return replace(reply, text=text, token_ids=[], confidence=[], logprobs=logprobs)


class Filler:
    """The settings and the running totals of one call."""

    def __init__(
        self,
        processor: InputProcessor,
        given: SamplingParams,
        strategy: Strategy | None = None,
        length: int | None = None,
        drafts: bool = False,
    ) -> None:
        config, chats = processor.config, not isinstance(processor.chat_format, Plain)
        by_anchor = length is None and (chats or not config.is_two_way)
        self.processor, self.length, self.strategy = processor, length, strategy or ("anchor" if by_anchor else "slots")
        if self.strategy == "slots" and given.mode in (None, "auto"):
            given = given.updated({"mode": "diffusion"})
        self.attempts = Attempts(processor, "infill", given, drafts, HOLE)
        self.params = self.attempts.params
        if self.strategy not in get_args(Strategy) or (length is not None and self.strategy != "slots"):
            raise OptionError(f"strategy must be 'slots', or 'anchor' without a length, not {strategy!r:.40}")
        if self.strategy == "slots" and self.params.mode != "diffusion":
            raise OptionError("strategy 'slots' needs mode 'diffusion': only a canvas sees the pins to its right")
        if self.strategy == "slots" and config.masking and not config.is_two_way:
            raise OptionError("a length or strategy 'slots' needs a model that sees the text after its block")
        if self.strategy == "anchor":
            require_chat(processor, "strategy 'anchor'")
        most = config.canvas or min(MAX_MASKS, processor.context - 1)
        self.lengths = SLOT_LENGTHS if length is None else [check_integer("length", length, 0, most)]
        steps = given.steps or (SLOT_STEPS if length is None else None)
        self.slot_params = self.params.updated({"mode": "diffusion", "steps": steps})


class Gap:
    def __init__(self, filler: Filler, prefix: str, suffix: str, later: str = "", others: Sequence[str] = ()) -> None:
        """`later` follows the suffix, and is no part of the anchor."""
        self.filler, self.processor, self.tokenizer = filler, filler.processor, filler.processor.tokenizer
        self.solved = True  # until no text for it turns out to be likely
        self.line_end = line_end(prefix, suffix + later)
        self._sides, self.opening = (prefix, suffix + later), list[int]()
        if self.processor.config.masking and filler.strategy == "slots":
            return
        hole = Hole.between(
            with_line_feeds(prefix), with_line_feeds(suffix), self.tokenizer, reply_size(self.processor)
        )
        self.hole = replace(hole, after=hole.after + with_line_feeds(later))
        passage = fitted(self.processor, self.hole.passage, [checked_text(other, "others") for other in others])
        self.prompt, self.fence = self.processor.prompt_ids(passage.prompt(hole.request)), passage.fence
        self.opening = self.processor.chat_format.reply_opening + self.tokenizer.encode(f"{self.fence}\n{hole.lead}")
        self.closing = self.tokenizer.encode(f"{hole.anchor}\n{self.fence}")
        self.budget = self.processor.context - len(self.prompt)
        self.processor.check_length(self.prompt + self.opening + self.closing)

    def fill(self) -> Task[Draft, Reply]:
        params, is_masked = self.filler.params, self.processor.config.masking is not None
        if self.filler.strategy == "slots" and is_masked:
            reply = yield from fill_masks(self.filler.attempts, *self._sides, self.filler.length)
            return self._cut(reply, self.filler.attempts.text_of(reply.token_ids), complete=True)
        if self.filler.strategy == "slots":
            return (yield from self._by_slots(self.filler.lengths))
        reply, written = yield from self._rewrite(params)
        if self._missed(reply, written) and is_masked:  # it has no causal pass to fall back on, or to rank lengths with
            self.solved = False
            return self._cut(reply, "", complete=False)
        if self._missed(reply, written) and params.mode == "diffusion":
            # A canvas must guess where the anchor begins before it knows the hole. Token by token it need not.
            self.filler.attempts.note("a canvas lost the text after the hole, so the hole was written in verified mode")
            verified = params.updated({"mode": "verified"} | self.processor.decoders["verified"].defaults.given())
            reply, written = yield from self._rewrite(verified)
        if not self._missed(reply, written):
            end = self._end_of_hole(written)
            return self._cut(reply, written[:end], complete=end is not None)
        # It changed the anchor, or wrote the hole's text alone.
        size = len(self.tokenizer.encode(unfenced(written, self.fence)))
        guess = size - len(self.tokenizer.encode(self.hole.anchor))
        self.filler.attempts.note("the reply did not reach the text after the hole, so exact slots were used")
        return (yield from self._by_slots(max(0, length) for length in (guess, size, guess + 1, guess - 1, 0)))

    def _rewrite(self, params: SamplingParams) -> Task[Draft, tuple[Reply, str]]:
        """The reply, and its text after the lead."""
        # The lead's last token is left free, since with the hole's first characters it may make a longer one.
        for pinned in dict.fromkeys((len(self.opening) - bool(self.hole.lead), len(self.opening))):
            most = len(self.opening) + (params.max_tokens or self.budget) + len(self.closing) + 1
            reply = yield from self._write(params, dict(enumerate(self.opening[:pinned])), most)
            if (written := self._after_lead(reply.token_ids)) is not None:
                break
        return reply, written or ""

    def _missed(self, reply: Reply, written: str) -> bool:
        """It lost the anchor, or copied the passage with the hole still in it."""
        end = self._end_of_hole(written)
        return (reply.finish_reason != "length" and end is None) or written[:end].strip() == self.hole.mark

    def _by_slots(self, lengths: Iterable[int]) -> Task[Draft, Reply]:
        ending = [*self.closing, self.processor.chat_format.turn_end]
        longest = min(self.processor.config.canvas, self.budget) - len(self.opening) - len(ending)
        fitting = [length for length in dict.fromkeys(lengths) if length <= longest]
        if not fitting:
            raise OptionError(
                f"this hole's slots and the text around them must fit in a canvas: at most {max(0, longest)} do"
            )
        ranked = []
        for length in fitting:
            pins = dict(enumerate(self.opening)) | dict(enumerate(ending, len(self.opening) + length))
            reply = yield from self._write(self.filler.slot_params, pins, len(pins) + length)
            middle = reply.token_ids[len(self.opening) :][:length]
            if len(middle) == length and self.tokenizer.special_ids.isdisjoint(middle):
                each = yield from self._logprobs(middle + ending)
                ranked.append((sum(each), -length, min(each), reply, middle))
                if sum(each) > math.log(0.5):  # no other text can be likelier
                    break
        *_, worst, reply, middle = max(ranked, key=lambda one: one[:2], default=(0, 0, -math.inf, reply, []))
        text = self.tokenizer.decode(middle)
        self.solved = worst >= math.log(UNLIKELY) and text.strip() != self.hole.mark
        # The encoder has judged the text, so it no longer matters whether its canvas settled.
        return self._cut(replace(reply, notes=[]), text, complete=True)

    def _logprobs(self, tokens: list[int]) -> Task[Never, list[float]]:
        context = self.prompt + self.opening
        hidden = yield from Forward(context, len(context) - 1, context[-1:] + tokens[:-1])
        self.filler.attempts.passes += 1
        blocks = (logprobs(logits, tokens[first : first + len(logits)], 0) for first, logits in hidden.blocks())
        return [one.logprob for block in blocks for one in block]

    def _write(self, params: SamplingParams, pins: dict[int, int], most: int) -> Task[Draft, Reply]:
        def preview(draft: Draft, committed: list[int]) -> str:
            written = self._after_lead(committed + draft.token_ids) or ""
            return written[: self._end_of_hole(written)]

        return (yield from self.filler.attempts.write(self.prompt, params, min(most, self.budget), pins, preview))

    def _after_lead(self, ids: list[int]) -> str | None:
        text, lead = (self.filler.attempts.text_of(part) for part in (ids, self.opening))
        return text[len(lead) :] if text.startswith(lead) else None

    def _end_of_hole(self, written: str) -> int | None:
        anchor = self.tokenizer.decode(self.tokenizer.encode(self.hole.anchor))  # as the model can spell it
        return end_of_hole(written, self.fence, anchor, self.hole.after)

    def _cut(self, reply: Reply, middle: str, complete: bool) -> Reply:
        """The reply with only the hole's text and tokens, and with `max_tokens` and `stop` applied to those."""
        params, pieces = self.filler.params, map(self.filler.attempts.bytes_of, reply.token_ids)
        lead = sum(len(self.filler.attempts.bytes_of(token)) for token in self.opening)
        ends = [end - lead for end in accumulate(map(len, pieces))]
        first, stop_string = bisect_left(ends, 1), None
        if params.max_tokens and first + params.max_tokens <= len(ends):
            kept = middle.encode()[: ends[first + params.max_tokens - 1]].decode(errors="ignore")
            middle, complete = kept, complete and kept == middle
        if stops := [(at, string) for string in params.stops if (at := middle.find(string)) >= 0]:
            (at, stop_string), complete = min(stops), True
            middle = middle[:at]
        own = slice(first, bisect_left(ends, len(middle.encode())) + 1 if middle else first)
        return replace(
            reply, text=middle.replace("\n", self.line_end), token_ids=reply.token_ids[own],
            finish_reason="stop" if complete and self.solved else "length", confidence=reply.confidence[own],
            logprobs=reply.logprobs and reply.logprobs[own], stop_string=stop_string,
        )  # fmt: skip
