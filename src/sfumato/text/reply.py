"""Splits a reply into answer, thought and tool calls as its ids arrive.

It works on ids, because in decoded text a marker looks like text that spells it. The result does not depend on where
the canvases are cut: whatever could still turn into something else is held back.
"""

import codecs
import copy
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any

from sfumato.outputs import ToolCall
from sfumato.text.growing import GrowingText
from sfumato.text.stops import Stops
from sfumato.text.syntax import QUOTE_SIGN, ReplySyntax
from sfumato.text.tokenizer import Tokenizer

_THINK_TAG, _THINK_END_TAG = "<think>", "</think>"


class _State(Enum):
    ANSWER = auto()
    ROLE = auto()  # after the start of a turn, where the role's label is due
    LABEL = auto()  # after the start of a thought, where its label is due
    THOUGHT = auto()
    TAGGED_THOUGHT = auto()  # between `<think>` and `</think>`, which are ordinary text
    AFTER_TAG = auto()  # where line breaks are layout
    GAP = auto()  # where only the format's own gap is, since a grammar may ask for more
    CALL = auto()


_THINKING = (_State.LABEL, _State.THOUGHT, _State.TAGGED_THOUGHT)


class ReplyParser:
    """Feed it a reply's ids, cut before the id that ended the turn, and then call `finish`.

    Attributes:
        text: the answer so far, which is all that `feed` and `finish` have returned.
        tool_calls: the calls so far. One that cannot be read goes into the answer as text.
        stopped: a stop string turned up in the answer, which ends just before it: `stop_string`. Later ids are ignored.
        consumed: the number of ids taken, up to and including the one that completed a stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: ReplySyntax,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        tags: bool = True,
        tools: Sequence[dict[str, Any]] = (),
    ) -> None:
        """Without `tags`, `<think>` and a leading `{` are ordinary text, as an answer with a grammar needs."""
        self._stop, self._stop_state = Stops((stop,) if isinstance(stop, str) else tuple(stop)), 0
        self._tokenizer, self._syntax, self._tags = tokenizer, syntax, tags
        self._tools = tools
        self._state = _State.ANSWER
        self._partial = b""  # the first bytes of a character
        self._undecided = GrowingText()  # the start of a label or tag, or the call being written
        self._held = ""  # answer text that may be the start of a stop string, or the gap before a call
        self._thought, self._text = GrowingText(), GrowingText()
        self._new = GrowingText()  # the end of the answer, which has yet to be returned
        self.tool_calls: list[ToolCall] = []
        self.stopped = False
        self.stop_string: str | None = None
        self.consumed = 0
        self._resume(prompt_ids)

    @property
    def text(self) -> str:
        return str(self._text)

    @property
    def answered(self) -> bool:
        """Whether there is any `text`."""
        return bool(self._text)

    @property
    def thought(self) -> str:
        return str(self._thought).strip()

    @property
    def in_thought(self) -> bool:
        return self._state in _THINKING

    @property
    def in_tags(self) -> bool:
        return self._state is _State.TAGGED_THOUGHT

    @property
    def thinking(self) -> bool:
        """In a thought, and past its label."""
        return self._state in (_State.THOUGHT, _State.TAGGED_THOUGHT)

    @property
    def may_open_bare_call(self) -> bool:
        waiting = self._syntax.bare_calls and self._state is _State.ANSWER and not (self._undecided or self._partial)
        return waiting and self._at_start

    @property
    def empty(self) -> bool:
        """Whether a reply that ended here would have no answer and no call."""
        if self._text.has_words or self.tool_calls:
            return False
        trial = self.copy()
        trial.finish()
        return not (trial.text.strip() or trial.tool_calls)

    def end_of_thought(self) -> list[int]:
        tokenizer, syntax = self._tokenizer, self._syntax
        if self.in_tags or syntax.thought_end is None:
            return tokenizer.encode(_THINK_END_TAG)
        return [syntax.thought_end, *tokenizer.encode(syntax.thought_gap)]

    def opens_call(self, token_id: int) -> bool:
        if token_id == self._syntax.call_start:
            return not (self._syntax.markers_are_words and self.in_thought)
        return self.may_open_bare_call and self._tokenizer.piece(token_id).lstrip().startswith("{")

    def copy(self) -> "ReplyParser":
        other = copy.copy(self)
        other.tool_calls = list(self.tool_calls)  # only these fields change in place
        other._text, other._thought, other._undecided = self._text.copy(), self._thought.copy(), self._undecided.copy()
        other._new = self._new.copy()
        return other

    def feed(self, ids: Sequence[int]) -> str:
        """Takes more ids, and returns the answer text that they made final."""
        for special, group in groupby(ids, self._tokenizer.special_ids.__contains__):
            run = list(group)
            # With stop strings it must be known which id completed one; without, text goes through in bulk.
            for part in [[token_id] for token_id in run] if special or self._stop else [run]:
                if self.stopped:
                    return self._new.release()
                self.consumed += len(part)
                if not special:
                    self._take_bytes(self._tokenizer.decode_bytes(part), final=False)
                else:
                    self._take_marker(part[0])
        return self._new.release()

    def finish(self) -> str:
        """Ends the reply, and returns the answer text that was still held back."""
        self._enter(_State.ANSWER)
        self._settle(self._held)
        self._held, self._stop_state = "", 0
        return self._new.release()

    def preview(self, ids: Sequence[int]) -> str:
        """The answer text that the reply would gain if it ended with `ids`, less a tool call still being written."""
        trial = self.copy()
        text = trial.feed(ids)
        return text if trial._state is _State.CALL else text + trial.finish()

    @property
    def _at_start(self) -> bool:
        """Whether ordinary text may still open a thought or a call."""
        return self._tags and not (self._text or self._held or self.stopped)

    def _resume(self, prompt_ids: Sequence[int]) -> None:
        """A prompt may itself open the thought, as Gemma's does after a tool result. The reply starts inside it."""
        for index in reversed(range(len(prompt_ids))):
            if prompt_ids[index] in self._tokenizer.special_ids:
                if prompt_ids[index] == self._syntax.thought_start:
                    self._take_marker(prompt_ids[index])
                    self._take_text(self._tokenizer.decode(prompt_ids[index + 1 :]))
                    self._thought.release()
                return

    def _take_marker(self, marker: int) -> None:
        """A marker that means nothing where it stands is dropped, unless it is also a word."""
        syntax, in_call = self._syntax, self._state is _State.CALL
        under_way = in_call or self.in_thought or self._text.has_words
        if marker == syntax.turn_start:
            self._enter(_State.ROLE)
        elif marker == syntax.thought_start and not (syntax.markers_are_words and under_way):
            self._enter(_State.LABEL if syntax.thought_label else _State.THOUGHT)
            self._begin_thought()
        elif marker == syntax.thought_end and self.in_thought:
            self._enter(_State.ANSWER if not syntax.thought_gap else _State.AFTER_TAG if self._tags else _State.GAP)
        elif marker == syntax.call_start and self.opens_call(marker):
            self._enter(_State.CALL)
            if syntax.call_gap and self._held.endswith(syntax.call_gap):
                self._held = self._held.removesuffix(syntax.call_gap)
                self._stop_state, _ = self._stop.scan(0, self._held)
        elif marker == syntax.call_end and in_call:
            self._enter(_State.AFTER_TAG if syntax.call_gap else _State.ANSWER)
        elif marker == syntax.quote:
            self._take_bytes(b"", final=True)
            self._take_text(QUOTE_SIGN if in_call else '"')
        elif syntax.markers_are_words and marker in syntax.delimiters:
            self._take_bytes(self._tokenizer.decode_bytes([marker]), final=True)

    def _enter(self, state: _State) -> None:
        """Settles whatever the current state was holding back."""
        self._take_bytes(b"", final=True)
        text = self._undecided.release()
        if self._state is _State.CALL and (calls := self._syntax.read_calls(text)):
            self.tool_calls += calls
        elif self._state in (_State.CALL, _State.ANSWER):
            self._answer(text.replace(QUOTE_SIGN, '"'))
        elif self._state is _State.TAGGED_THOUGHT:
            self._thought.add(text)
        self._state = state

    def _take_bytes(self, data: bytes, final: bool) -> None:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        self._take_text(text)

    def _take_text(self, text: str) -> None:
        only_blanks = self._state is _State.ANSWER and self._undecided and not self._undecided.has_words
        if self._state is _State.CALL or (only_blanks and not text.strip()):
            self._undecided.add(text)
            return
        text = self._undecided.release() + text
        while text:
            text = self._advance(text)

    def _advance(self, text: str) -> str:
        """Deals with `text` up to the next change of state, and returns the rest."""
        match self._state:
            case _State.ROLE | _State.LABEL | _State.GAP:
                syntax = self._syntax
                label, following = {
                    _State.ROLE: (syntax.role_label, _State.ANSWER),
                    _State.LABEL: (syntax.thought_label, _State.THOUGHT),
                    _State.GAP: (syntax.thought_gap, _State.ANSWER),
                }[self._state]
                if text.startswith(label) or not label.startswith(text):
                    self._state = following
                    return text.removeprefix(label)
                self._undecided.add(text)
            case _State.THOUGHT:
                self._thought.add(text)
            case _State.TAGGED_THOUGHT:
                thought, tag, rest = text.partition(_THINK_END_TAG)
                if tag:
                    self._thought.add(thought)
                    self._state = _State.AFTER_TAG
                    return rest
                last = text.rfind(_THINK_END_TAG[0])
                cut = last if last >= 0 and _THINK_END_TAG.startswith(text[last:]) else len(text)
                self._thought.add(text[:cut])
                self._undecided.add(text[cut:])
            case _State.AFTER_TAG:
                if rest := text.lstrip("\r\n"):
                    self._state = _State.ANSWER
                    return rest
            case _State.ANSWER:
                # The tag counts only before the answer starts: later it is something that the answer talks about.
                at_start, opening = self._at_start and self._syntax.think_tags, text.lstrip()
                if self._at_start and self._syntax.bare_calls and opening.startswith("{"):
                    self._state = _State.CALL
                    self._undecided.add(text)
                    return ""
                if at_start and opening.startswith(_THINK_TAG):
                    self._state = _State.TAGGED_THOUGHT
                    self._begin_thought()
                    return opening.removeprefix(_THINK_TAG)
                if at_start and _THINK_TAG.startswith(opening):
                    self._undecided.add(text)
                else:
                    self._answer(text)
        return ""

    def _answer(self, text: str) -> None:
        if self.stopped:
            return
        self._stop_state, found = self._stop.scan(self._stop_state, text)
        start, text = len(self._held), self._held + text
        if found:
            at, self.stop_string = found
            final, self._held, self.stopped = text[: start + at], "", True
        else:
            cut = len(text) - self._stop.lengths[self._stop_state]
            final, self._held = text[:cut], text[cut:]
            if not self._held and (gap := self._syntax.call_gap) and final.endswith(gap):
                final, self._held = final.removesuffix(gap), gap
        self._settle(final)

    def _settle(self, text: str) -> None:
        self._text.add(text)
        self._new.add(text)

    def _begin_thought(self) -> None:
        if self._thought:
            self._thought.end_line()
