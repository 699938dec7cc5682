"""The constraint on an answer: JSON to a schema, a regular expression, or one of a few strings."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from math import inf

import numpy as np
import torch
from llguidance import regex_to_lark
from torch import Tensor

from sfumato.errors import OptionError
from sfumato.structured.grammar import cost, length, trial
from sfumato.structured.grammar.digits import IN_NUMBERS, Tail
from sfumato.structured.grammar.form import Form, read_form
from sfumato.structured.grammar.gate import Allowance, Gate
from sfumato.structured.grammar.lark import Lark
from sfumato.structured.grammar.matching import Matcher
from sfumato.structured.grammar.schema import MAX_BYTES
from sfumato.structured.grammar.strings import check_intersections
from sfumato.structured.grammar.values import PUNCTUATION, Values
from sfumato.text import Tokenizer
from sfumato.text.tokenizer import check_unicode

Pick = Callable[[Tensor], int]  # chooses a token, given which are allowed
_SHOWN = 10
_FENCED = r"""
start: SPACE? (value | OPEN value SPACE? "```") SPACE?
OPEN: /```(json)?\r?\n/
SPACE: /[ \t\r\n]{1,16}/
"""


class Vocabulary:
    """The tokens as llguidance sees them. The real one takes a second or two to index, so it is made once."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: frozenset[int]) -> None:
        self.tokenizer, self.pieces = tokenizer, tokenizer.pieces(size)
        special = {index for index, piece in enumerate(self.pieces) if not piece} | tokenizer.special_ids | stop_ids
        self.text = torch.ones(size, dtype=torch.bool)
        self.text[sorted(index for index in special if index < size)] = False
        self.blank = torch.tensor([piece.isspace() for piece in self.pieces])
        names = [f"<{index}>".encode() if index in special else piece for index, piece in enumerate(self.pieces)]
        bytes_ = {name[0]: index for index, name in enumerate(names) if len(name) == 1}
        self.numeric = torch.tensor([piece.startswith(IN_NUMBERS) for piece in self.pieces])
        self.newline = bytes_[ord("\n")]
        self.gate = Gate(trial.index(names, (~self.text).nonzero()[:, 0].tolist(), partial(_encode, tokenizer, bytes_)))


def _encode(tokenizer: Tokenizer, bytes_: dict[int, int], forced: bytes) -> list[int]:
    """The start of the text that a grammar forces, which llguidance would have encoded whole for each token."""
    text = forced[: trial.MAX_FORCED].decode(errors="ignore")
    data = text.encode() if len(forced) > trial.MAX_FORCED else forced
    if tokenizer.decode_bytes(ids := tokenizer.encode(text)) == data:  # it may change text as it reads it
        return ids
    return [bytes_[byte] for byte in takewhile(bytes_.__contains__, data)]  # SmolLM2 lacks a few bytes


@dataclass
class Constraint:
    """A grammar, and how far an answer has come in it."""

    vocabulary: Vocabulary
    matcher: Matcher
    name: str
    form: Form | None = None  # of JSON
    tail: Tail | None = None  # where the grammar does not end its numbers
    written: Sequence[int] = ()  # the last few tokens
    longest: float = inf  # tokens of a whole answer, as `length.py` reckons them

    @property
    def is_json(self) -> bool:
        return self.form is not None

    @property
    def complete(self) -> bool:
        return self.matcher.complete

    def copy(self) -> "Constraint":
        return replace(self, matcher=self.matcher.copy())

    def take(self, tokens: list[int]) -> int:
        """Takes as many as fit, and says how many. It computes no mask, so valid text costs next to nothing."""
        tail, runs_away = self._after(tokens)
        if runs_away:
            tokens = tokens[: bisect_left(range(len(tokens)), True, key=lambda at: self._runs_away(tokens[: at + 1]))]
        count = self.matcher.take(tokens)
        self.tail = tail if count == len(tokens) and not runs_away else self._after(tokens[:count])[0]
        self.written = [*self.written, *tokens[:count]][-_SHOWN:]
        return count

    def choose(self, pick: Pick, stop_ids: frozenset[int]) -> int:
        """Takes the token that `pick` likes best of those that fit. It is a stop id only if the answer is complete."""
        bits = np.unpackbits(np.frombuffer(self.matcher.mask(), np.uint8), bitorder="little")
        allowed = torch.from_numpy(bits[: len(self.vocabulary.text)]).bool() & self.vocabulary.text
        allowed[list(stop_ids)] = self.complete
        if not allowed.any():
            last = self.vocabulary.tokenizer.decode(self.written)
            raise OptionError(f"{self.name} cannot be enforced: no token can follow {last!r}")
        # A model that may not write what it wants would otherwise pad with spaces, or with digits.
        useful = allowed & ~self.vocabulary.blank if self.is_json else allowed
        if self._number_may_end(allowed):
            useful &= ~self.vocabulary.numeric
        while useful.any() and (token := pick(useful)) not in stop_ids and self._runs_away([token]):
            useful[token] = False
        token = token if useful.any() else pick(allowed)
        if token not in stop_ids:
            self.matcher.take([token])
            self.written, self.tail = [*self.written, token][-_SHOWN:], self._after([token])[0]
        return token

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        return self.matcher.forced_tokens()

    def _number_may_end(self, allowed: Tensor) -> bool:
        """No string holds a bare line break."""
        last = self.vocabulary.tokenizer.decode_bytes(self.written[-1:])[-1:]
        return self.is_json and last.isdigit() and bool(allowed[self.vocabulary.newline])

    def _runs_away(self, tokens: list[int]) -> bool:
        return self._after(tokens)[1]

    def _after(self, tokens: list[int]) -> tuple[Tail | None, bool]:
        return self.tail.after(self.vocabulary.tokenizer.decode_bytes(tokens)) if self.tail else (None, False)


def of_schema(vocabulary: Vocabulary, schema: object) -> Constraint:
    """`schema` is a JSON Schema or a type."""
    form = read_form(schema)
    lark = Lark("schema")
    values = Values(lark, form.document)
    text, form = f"{_FENCED}value: {values.start}{PUNCTUATION}\n{lark}", replace(form, exact=values.exact)
    check_intersections(lark, allowance := Allowance(lark.clock.left()))
    matcher = vocabulary.gate.matcher(text, lark.cost, "schema", allowance)
    constraint = Constraint(vocabulary, matcher, "schema", form, Tail() if lark.has_endless_numbers else None)
    probe = constraint.copy()  # a fence can always be written, so look at what may follow one
    probe.take(vocabulary.tokenizer.encode("```\n"))
    probe.matcher.mask()
    return replace(constraint, longest=length.of_schema(form.document))


def of_regex(vocabulary: Vocabulary, regex: object) -> Constraint:
    if not isinstance(pattern := getattr(regex, "pattern", regex), str) or not pattern:
        raise OptionError(f"regex must be a string that is not empty, not {regex!r:.40}")
    if getattr(regex, "flags", 0) & re.VERBOSE:
        raise OptionError("regex cannot be compiled with re.VERBOSE: its spaces would be taken as text")
    _check_text(pattern, "regex")
    lark = f"start: /{regex_to_lark(pattern, 'dws')}/"
    return replace(_constraint(vocabulary, lark, cost.of_pattern(pattern), "regex"), longest=length.of_regex(pattern))


def one_of(vocabulary: Vocabulary, choices: object) -> Constraint:
    listed = choices if isinstance(choices, Sequence) and not isinstance(choices, str) else ()
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise OptionError("choices must be a list of strings, and neither it nor they may be empty")
    _check_text("".join(listed), "choices")
    lark = "start: ONE\nONE: " + " | ".join(json.dumps(one, ensure_ascii=False) for one in listed)
    return replace(_constraint(vocabulary, lark, len(lark), "choices"), longest=length.of_choices(listed))


def _check_text(text: str, name: str) -> None:
    if len(text) > MAX_BYTES:
        raise OptionError(f"{name} has {len(text):,} characters; the limit is {MAX_BYTES:,}")
    check_unicode(text, name)


def _constraint(vocabulary: Vocabulary, lark: str, estimate: float, name: str) -> Constraint:
    return Constraint(vocabulary, vocabulary.gate.matcher(lark, estimate, name), name)
