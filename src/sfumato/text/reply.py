"""Splits a reply into answer, thought and tool calls as its ids arrive.

It works on ids, because in decoded text a marker looks like text that spells it. The result does not depend on where
the canvases are cut: whatever could still turn into something else is held back. `calls.py` reads each call.
"""

import codecs
import copy
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any

from sfumato.outputs import ToolCall
from sfumato.text.growing import GrowingText
from sfumato.text.open_call import OpenCall
from sfumato.text.parameters import Parameters
from sfumato.text.stops import Stops
from sfumato.text.syntax import QUOTE_SIGN, STRAY_SIGN, ReplySyntax
from sfumato.text.tokenizer import Tokenizer

_THINK_TAG, _THINK_END_TAG = "<think>", "</think>"
MAX_UNOPENED_THOUGHT = 1_024  # ids that are held back when a thought was asked for, and none has been opened
_SWITCH_WITHIN = 16  # ids of a prompt
_MAX_REREADS = 64  # each may cost as much as the reply so far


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
        functions = [tool["function"] for tool in tools]
        self._tools = {function["name"]: Parameters(function.get("parameters") or {}) for function in functions}
        self._call: OpenCall | None = None
        self._rereads = 0
        self._unsure = False  # what was taken for the answer may yet be closed as a thought, so none is given out
        self._state = _State.ANSWER
        self._partial = b""  # the first bytes of a character
        self._undecided = GrowingText()  # the start of a label or tag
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
        return "" if self._unsure else str(self._text)

    @property
    def answered(self) -> bool:
        """Whether the answer has begun."""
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
    def in_string(self) -> bool:
        """In a string of a call, where a control token is data."""
        return self._call is not None and self._call.in_string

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
            return not (self._syntax.markers_are_words and self.in_thought) and not self.in_string
        return self.may_open_bare_call and self._tokenizer.piece(token_id).lstrip().startswith("{")

    def length(self, ids: Sequence[int], stop_ids: frozenset[int]) -> int:
        """How many of `ids`, were they to come next, precede the one that ends the turn."""
        trial, start = None, 0
        for at, token_id in enumerate(ids):
            if token_id in stop_ids:
                if not self._tools or token_id not in self._tokenizer.special_ids:
                    return at
                trial = trial or self.copy()
                trial.feed(ids[start:at])
                if not (trial._call and trial._call.takes_as_data(token_id)):
                    return at
                start = at
        return len(ids)

    def copy(self) -> "ReplyParser":
        other = copy.copy(self)
        other.tool_calls = list(self.tool_calls)  # only these fields change in place
        other._text, other._thought, other._undecided = self._text.copy(), self._thought.copy(), self._undecided.copy()
        other._new, other._call = self._new.copy(), self._call and self._call.copy()
        return other

    def feed(self, ids: Sequence[int]) -> str:
        """Takes more ids, and returns the answer text that they made final."""
        self.consumed += self._take(ids)
        self._unsure = self._unsure and self.consumed < MAX_UNOPENED_THOUGHT
        return "" if self._unsure else self._new.release()

    def finish(self, cut_off: bool = False) -> str:
        """Ends the reply, and returns the answer text still held back. A call that was `cut_off` is not mended."""
        while not cut_off and self._reread():
            pass
        self._enter(_State.ANSWER, closed=self._syntax.call_end is None and not cut_off)
        self._settle(self._held)
        self._held, self._stop_state, self._unsure = "", 0, False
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
        syntax = self._syntax
        for index in reversed(range(len(prompt_ids))):
            if prompt_ids[index] in self._tokenizer.special_ids:
                if prompt_ids[index] == syntax.turn_start:
                    asks = syntax.thinks_by_default or syntax.think_switch in prompt_ids[:_SWITCH_WITHIN]
                    heading = self._tokenizer.decode(prompt_ids[index + 1 : index + 1 + _SWITCH_WITHIN])
                    self._unsure = asks and self._tags and heading == syntax.role_label
                elif prompt_ids[index] == syntax.thought_start:
                    self._take_marker(prompt_ids[index])
                    self._take_text(self._tokenizer.decode(prompt_ids[index + 1 :]))
                    self._thought.release()
                return

    def _take(self, ids: Sequence[int]) -> int:
        """Returns how many it took before a stop string ended the answer."""
        taken = 0
        for special, group in groupby(ids, self._tokenizer.special_ids.__contains__):
            run = list(group)
            # With stop strings it must be known which id completed one; without, text goes through in bulk.
            for part in [[token_id] for token_id in run] if special or self._stop else [run]:
                if self.stopped:
                    return taken
                taken += len(part)
                if special:
                    self._unsure = self._unsure and self.consumed + taken <= MAX_UNOPENED_THOUGHT
                    self._take_marker(part[0])
                else:
                    self._take_bytes(self._tokenizer.decode_bytes(part), final=False)
                if self._call and self._call.shorter:
                    self._call.rest += part
        return taken

    def _reread(self) -> bool:
        """If the open call makes no sense, goes back to a marker that was taken for data but may have ended it."""
        call = self._call
        if not (call and call.shorter) or self._rereads == _MAX_REREADS:
            return False
        if self._syntax.read_calls(str(call.source), self._tools, False):
            return False
        self._call, self._partial, self._rereads = call.shorter, b"", self._rereads + 1
        self._close_call()
        self._take(call.rest[1:])
        return True

    def _take_marker(self, marker: int) -> None:
        """A marker that means nothing where it stands is dropped, unless it is also a word."""
        syntax = self._syntax
        if self._call and marker != syntax.quote:
            self._take_bytes(b"", final=True)
            while not self.in_string and self._reread():
                pass
            if self._call and self._call.in_string:
                self._call.add_marker(marker, self._tokenizer.piece(marker))
                return
        in_call = self._state is _State.CALL
        under_way = in_call or self.in_thought or self._text.has_words
        if marker == syntax.turn_start:
            self._enter(_State.ROLE)
        elif marker == syntax.thought_start and not (syntax.markers_are_words and under_way):
            self._enter(_State.LABEL if syntax.thought_label else _State.THOUGHT)
            self._begin_thought()
        elif marker == syntax.thought_end and (self.in_thought or self._unsure):
            if self._unsure:
                self._answer_to_thought()
            self._enter(_State.ANSWER if not syntax.thought_gap else _State.AFTER_TAG if self._tags else _State.GAP)
        elif marker == syntax.call_start and self.opens_call(marker):
            self._enter(_State.CALL)
            if syntax.call_gap and self._held.endswith(syntax.call_gap):
                self._held = self._held.removesuffix(syntax.call_gap)
                self._stop_state, _ = self._stop.scan(0, self._held)
        elif marker == syntax.call_end and in_call:
            self._close_call()
        elif marker == syntax.quote:
            self._take_bytes(b"", final=True)
            self._take_text(QUOTE_SIGN if in_call else '"')
        elif syntax.markers_are_words and marker in syntax.delimiters:
            self._unsure = False  # the answer talks about markers
            self._take_bytes(self._tokenizer.decode_bytes([marker]), final=True)
        elif self._call:
            self._call.source.add(STRAY_SIGN)

    def _answer_to_thought(self) -> None:
        """The thought is closed, but was never opened."""
        self._take_bytes(b"", final=True)
        text = self._text.release() + self._held + self._undecided.release()
        self._thought.add(text.removeprefix(self._syntax.thought_label))
        self._new, self._held, self._stop_state, self._unsure = GrowingText(), "", 0, False

    def _close_call(self) -> None:
        self._enter(_State.AFTER_TAG if self._syntax.call_gap else _State.ANSWER, closed=True)

    def _enter(self, state: _State, closed: bool = False) -> None:
        """Settles whatever the current state was holding back."""
        self._take_bytes(b"", final=True)
        text, call = self._undecided.release(), self._call
        if call and (calls := self._syntax.read_calls(str(call.source), self._tools, closed)):
            self.tool_calls += calls
        elif call:
            self._answer(str(call.text).replace(QUOTE_SIGN, '"'))
        elif self._state is _State.ANSWER:
            self._answer(text)
        elif self._state is _State.TAGGED_THOUGHT:
            self._thought.add(text)
        self._state, self._call = state, OpenCall(self._syntax) if state is _State.CALL else None
        self._unsure = self._unsure and not self._call

    def _take_bytes(self, data: bytes, final: bool) -> None:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        self._take_text(text)

    def _take_text(self, text: str) -> None:
        only_blanks = self._state is _State.ANSWER and self._undecided and not self._undecided.has_words
        if self._call:
            self._call.add(text)
            return
        if only_blanks and not text.strip():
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
                    self._state, self._call = _State.CALL, OpenCall(self._syntax)
                    self._call.add(text)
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
        self._unsure = False
        if self._thought:
            self._thought.end_line()
