"""What may come next in a reply: its constraint, its tool calls, its thinking budget, and that it is not empty.

Every mode uses this in the same way. It proposes tokens without regard to the rules, `take` says how many hold, and
`repair` replaces the first that does not. A reply that keeps the rules by itself is left as it is.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from sfumato.text import ChatFormat, ReplyParser

if TYPE_CHECKING:
    from sfumato.structured.grammar import Call, Constraint

_MAX_NUDGES = 4  # a model that ends an empty reply this often is let be
_MAX_BLANKS = 16
_UNLIKELY = 1e4


@dataclass
class Rules:
    chat_format: ChatFormat
    parser: ReplyParser  # its own, since it reads tokens that may never be committed
    stop_ids: frozenset[int]
    pins: Mapping[int, int]  # these are never refused, and the reply may not end before the last
    allow_empty: bool = True
    think_budget: int | None = None  # what is left of it
    constraint: "Constraint | None" = None
    calling: Literal["auto", "none", "required"] = "auto"
    new_call: "Call | None" = None  # the grammar of a call, if calls are held to one

    position: int = 0
    call: "Call | None" = None  # the one being written
    due: list[int] = field(default_factory=list)  # the rest of what closes a thought
    nudges: int = 0
    cut_short: bool = False  # a thought was closed for the model, which may not open another
    answer_at: int | None = None  # where the constrained answer began
    calls: tuple[tuple[int, "Call"], ...] = ()  # those that are closed, each with the position of its closing token
    shunned: Mapping[int, frozenset[int]] = field(default_factory=dict)  # by position, tokens that led to a fault

    def __post_init__(self) -> None:
        self.tokenizer, self.syntax = self.chat_format.tokenizer, self.chat_format.syntax
        self._special, self._last_pin = self.tokenizer.special_ids | self.stop_ids, max(self.pins, default=-1)

    @property
    def strict(self) -> bool:
        """Whether there is a grammar, whose errors are worth finding before the canvas settles."""
        return self.constraint is not None or self.new_call is not None

    @property
    def is_checked_late(self) -> bool:
        """Whether a value that keeps these rules may still be found at fault once it is complete."""
        form = self.constraint and self.constraint.form
        return bool((form and form.is_checked_late) or (self.new_call and self.new_call.late))

    @property
    def has_begun_json(self) -> bool:
        return bool(self.call or self.calls) or (self.answer_at is not None and self.is_json)

    @property
    def is_json(self) -> bool:
        return self.constraint is not None and self.constraint.is_json

    @property
    def expected_tokens(self) -> float:
        """The most that are likely still to come before the stop id. It is a guess, which the reply may outgrow."""
        if self.constraint is None or self.calling == "required" or (self.new_call and self.answer_at is None):
            return math.inf
        if self.answer_at is not None:
            left = self.constraint.longest - (self.position - self.answer_at)
            return left if left >= 0 else math.inf
        if self.position and not self.parser.in_thought:  # a thought may only open the reply
            return self.constraint.longest
        thought = math.inf if self.think_budget is None else max(0, self.think_budget)
        return len(self.chat_format.reply_opening) + thought + self.constraint.longest

    def copy(self) -> "Rules":
        other = copy.copy(self)
        other.parser, other.call = self.parser.copy(), self.call and self.call.copy()
        other.constraint = self.constraint and self.constraint.copy()
        return other

    def take(self, tokens: list[int]) -> int:
        """Takes as many as keep the rules, and says how many."""
        taken, start = 0, self.position
        for at, shunned in self.shunned.items():
            if 0 <= at - start < len(tokens) and tokens[at - start] in shunned:
                tokens = tokens[: at - start]
        while taken < len(tokens):
            singly = self.call or self.due or self.parser.may_open_bare_call
            singly = singly or (self.think_budget is not None and not self.parser.answered)
            run = (
                []
                if singly or (self.parser.in_thought and self.think_budget is not None)
                else self._text_at(tokens, taken)
            )
            count = self._take_text(run) if run else int(self._take_one(tokens[taken]))
            self._advance(tokens[taken : taken + count])
            taken += count
            if count < max(1, len(run)):
                break
        return taken

    def repair(self, refused: int, logits: Tensor, choose: Callable[[Tensor], int]) -> int:
        """Takes a token in place of `refused`. `choose` picks from `logits` [V], once they are masked."""
        if shunned := list(self.shunned.get(self.position, ())):  # they stay possible, as the grammar may need one
            logits = logits.clone()
            logits[shunned] = logits[logits.isfinite()].min() - _UNLIKELY

        def pick(allowed: Tensor) -> int:
            return choose(logits.masked_fill(~allowed, -torch.inf))

        ends = refused in self.stop_ids and self.position > self._last_pin
        if not self.due and self.parser.in_thought and (ends or self._closed or self._out_of_thought):
            self.due, self.cut_short = self.parser.end_of_thought(), True
        if self.call:
            token = self.call.choose(logits, pick)
        elif self.due:
            token, *self.due = self.due
        elif self._closed and self.parser.tool_calls:
            token = min(self.stop_ids)
        elif self.calling == "required" or (self.new_call and not self.constraint and self.parser.opens_call(refused)):
            assert self.syntax.call_start is not None
            self._take_one(token := self.syntax.call_start)
        elif self.constraint:
            token = self.constraint.choose(pick, self.stop_ids)
        else:
            allowed = torch.ones(len(logits), dtype=torch.bool)
            allowed[[token for token in self._special if token < len(logits)]] = False
            allowed[list(self.stop_ids)] = self._may_end()
            for _ in range(_MAX_BLANKS):
                if not ends or self.tokenizer.piece(token := pick(allowed)).strip():
                    break
                allowed[token] = False  # a space would leave the reply as empty as it was
            while self.parser.opens_call(token := pick(allowed)):
                allowed[token] = False
            self.nudges += ends
        self._advance([token])
        return token

    def forced(self) -> list[int]:
        """Tokens that are sure to come next. They have not been taken."""
        if self.due or self.parser.in_thought:
            return list(self.due)
        return (
            self.call.forced()
            if self.call
            else self.constraint.forced()
            if self.constraint and self.constraint.written
            else []
        )

    @property
    def _closed(self) -> bool:
        """Whether free text is ruled out."""
        return self.constraint is not None or self.calling == "required"

    @property
    def _out_of_thought(self) -> bool:
        return self.think_budget is not None and self.think_budget <= 0 and self.parser.thinking

    def _text_at(self, tokens: list[int], start: int) -> list[int]:
        end = next((at for at in range(start, len(tokens)) if tokens[at] in self._special), len(tokens))
        return tokens[start:end]

    def _take_text(self, run: list[int]) -> int:
        if not self._closed or self.parser.in_thought:
            return len(run)
        if self.constraint and not self.parser.tool_calls:
            return self.constraint.take(run)
        blank = takewhile(lambda token: self.tokenizer.piece(token).isspace(), run)
        return len(list(blank)) if self.parser.tool_calls else 0

    def _take_one(self, token: int) -> bool:
        if self.position in self.pins:
            return True
        if self.call:
            if token in self._special and token != self.syntax.quote and self.parser.in_string:
                return self.parser.length([token], self.stop_ids) == 1 and self.call.take_spelling(token)
            return self.call.take(token)
        if self.due:
            expected = token == self.due[0]
            self.due = self.due[expected:]
            return expected
        if token == self.syntax.thought_end and self.parser.in_thought and not self.parser.in_tags:
            self.due = self.parser.end_of_thought()[1:] if self._closed else []  # the gap is no part of the answer
            return True
        if self._out_of_thought:
            return False
        if token in self.stop_ids:
            return self._may_end()
        if self.parser.opens_call(token):
            return self._open_call(token)
        if token not in self._special:
            return self._take_text([token]) == 1
        if self.syntax.markers_are_words and self.parser.in_thought and token in self.syntax.delimiters:
            return True
        if token == self.syntax.thought_start:
            return self.position == 0 if self._closed else not self.cut_short
        return not self._closed

    def _open_call(self, token: int) -> bool:
        if self.calling == "none" or (self.constraint and (self.constraint.written or not self.new_call)):
            return False
        call = self.new_call and self.new_call.copy()
        if call and token != self.syntax.call_start and not call.take(token):  # it is the call's first text
            return False
        self.call = call
        return True

    def _may_end(self) -> bool:
        if self.position < self._last_pin:
            return False
        if self._closed:
            complete = self.constraint is not None and self.calling != "required" and self.constraint.complete
            return not self.parser.in_thought and (complete or bool(self.parser.tool_calls))
        return self.allow_empty or self.nudges >= _MAX_NUDGES or not self.parser.empty

    def _advance(self, tokens: list[int]) -> None:
        if self.think_budget is not None and self.parser.thinking:
            self.think_budget -= len(tokens)
        if self.call and self.call.closed:
            self.calls, self.call = (*self.calls, (self.position, self.call)), None
        if self.answer_at is None and self.constraint and self.constraint.written:
            self.answer_at = self.position
        self.parser.feed([token for token in tokens if token not in self.stop_ids or self.call])
        self.position += len(tokens)
