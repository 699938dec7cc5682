"""A tool call that must name a tool and fit its schema, in JSON or in Gemma's notation."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sfumato.errors import OptionError
from sfumato.structured.grammar.constraint import Pick
from sfumato.structured.grammar.digits import IN_NUMBERS, Tail
from sfumato.structured.grammar.form import Form
from sfumato.structured.grammar.gate import Allowance, gate_of_bytes
from sfumato.structured.grammar.gemma_notation import Place, translate
from sfumato.structured.grammar.lark import Lark
from sfumato.structured.grammar.matching import Matcher
from sfumato.structured.grammar.schema import Document, Schema
from sfumato.structured.grammar.strings import check_intersections, literal
from sfumato.structured.grammar.values import MAX_KEYS, PUNCTUATION, Values
from sfumato.text import ChatFormat
from sfumato.text.fields import child

_CANDIDATES = 64
_ITEMS = 8  # that the parser holds for an object, besides its keys


@dataclass
class Call:
    """The grammar reads bytes of JSON. Tokens in another notation are translated as they come."""

    chat_format: ChatFormat
    matcher: Matcher
    place: Place | None  # in Gemma's notation; None for JSON
    late: Mapping[str, Form]  # by name, the tools whose arguments are checked once they are complete
    tail: Tail | None  # where the grammar does not end its numbers
    pieces: list[bytes] = field(default_factory=list)  # what each token came to
    written: bytes = b""  # the end of it
    closed: bool = False

    def __post_init__(self) -> None:
        self.tokenizer, syntax = self.chat_format.tokenizer, self.chat_format.syntax
        self._quote = syntax.quote
        self._end = self.chat_format.turn_end if syntax.call_end is None else syntax.call_end
        self._ends = self.chat_format.stop_ids if syntax.call_end is None else {self._end}

    def copy(self) -> "Call":
        return replace(self, matcher=self.matcher.copy(), pieces=list(self.pieces))

    def take(self, token: int, careful: bool = True) -> bool:
        if token in self._ends:
            self.closed = self.matcher.complete
            return self.closed
        if not (fit := self._fit(token, careful)):
            return False
        self.place, data = fit
        self._write(data)
        return True

    def take_spelling(self, token: int) -> bool:
        """A control token in a string is data."""
        data = json.dumps(self.tokenizer.piece(token), ensure_ascii=False)[1:-1].encode()
        if fits := self.matcher.fits(data):
            self._write(data)
        return fits

    def choose(self, logits: Tensor, pick: Pick) -> int:
        """A grammar of bytes gives no mask over tokens, so the likeliest tokens are tried, and then every byte."""
        token = self._end
        if not self.take(token):
            quote = [] if self._quote is None else [self._quote]
            candidates = {*logits.topk(_CANDIDATES).indices.tolist(), *quote, *self.tokenizer.byte_ids}
            fitting = [one for one in candidates if self._fit(one, careful=False)]
            if not fitting:
                raise OptionError(f"tools cannot be enforced: no token can follow {self.written!r}")
            useful = [one for one in fitting if self.tokenizer.piece(one).strip() and self._fit(one, careful=True)]
            if self.written[-1:].isdigit() and self.matcher.fits(b"\n"):  # a number that may end gets no more digits
                useful = [one for one in useful if not self.tokenizer.decode_bytes([one]).startswith(IN_NUMBERS)]
            allowed = torch.zeros(len(logits), dtype=torch.bool)
            allowed[useful or fitting] = True
            self.take(token := pick(allowed), careful=False)
        return token

    def forced(self) -> list[int]:
        """As much of `call:name` as is certain, less a last token that a longer one might replace."""
        if self.place is None or self.place.within != "name":
            return []
        name, brace, _ = self.matcher.forced_bytes().partition(b"{")
        return self.tokenizer.encode(name.decode(errors="ignore"))[: None if brace else -1]

    def _write(self, data: bytes) -> None:
        self.matcher.take(data)
        self.pieces.append(data)
        self.written, self.tail = (self.written + data)[-40:], self.tail and self.tail.after(data)[0]

    def _fit(self, token: int, careful: bool) -> tuple[Place | None, bytes] | None:
        place, data = self.place, b""
        if place is None:
            data = b"" if token in self.tokenizer.special_ids else self.tokenizer.decode_bytes([token])
        elif token == self._quote and place.within not in ("name", "key"):
            place, data = place._replace(within="values" if place.within == "string" else "string"), b'"'
        elif token not in self.tokenizer.special_ids:
            for byte in self.tokenizer.decode_bytes([token]):
                if not (translated := translate(place, byte, (data or self.written)[-1:])):
                    return None
                place, data = translated[0], data + translated[1]
        if not data or not self.matcher.fits(data):
            return None
        return None if careful and self.tail and self.tail.after(data)[1] else (place, data)


def call_to(chat_format: ChatFormat, tools: Mapping[str, Schema], allowance: Allowance | None = None) -> Call:
    """A call to any of `tools`, which maps each name to the schema of its arguments."""
    key, allowance = chat_format.syntax.arguments_key, allowance or Allowance()
    blamed = child("tools", next(iter(tools))) if len(tools) == 1 else "tools"
    sharing: dict[str, list[str]] = {}  # the names of each schema, which is compiled once
    for name, schema in tools.items():
        sharing.setdefault(json.dumps(schema), []).append(name)
    lark, calls, late, keys = Lark(blamed, allowance.seconds), list[tuple[str, str]](), dict[str, Form](), 0
    try:
        for names in sharing.values():
            document = Document(tools[names[0]] | {"type": "object"}, child("tools", names[0]))
            values = Values(lark, document, bare_keys=key is None)
            spelled = (
                _quoted(_in_gemma_notation(name)) if key is None else f"/{literal(lark, name)}/" for name in names
            )
            calls.append((lark.terminal(" | ".join(spelled)), values.start))
            keys += values.keys + _ITEMS
            if not values.exact or values.may_repeat_keys:
                late |= dict.fromkeys(names, Form(document.root, document, exact=values.exact))
    finally:
        allowance.seconds -= lark.clock.spent
    start = " | ".join(map(" ".join, calls)) if key is None else _in_json(calls, keys <= MAX_KEYS)
    check_intersections(lark, allowance)
    matcher = gate_of_bytes().matcher(f"start: {start}{PUNCTUATION}\n{lark}", lark.cost, blamed, allowance)
    tail = Tail() if lark.has_endless_numbers else None
    return Call(chat_format, matcher, Place("name") if key is None else None, late, tail)


def _in_gemma_notation(name: str) -> str:
    if not re.fullmatch(r"""[^\s{}()\[\]"']+""", name):
        raise OptionError(f"tools: a tool call cannot spell the name {name!r:.40}")
    return f"call:{name}"


def _in_json(calls: list[tuple[str, str]], name_may_be_last: bool) -> str:
    """Until the name has come, the arguments are followed in every tool's grammar at once."""
    kind, named = r'"\"type\"" COLON "\"function\""', r'"\"name\"" COLON'  # Llama 3.2 often adds the type
    given, between = '/"(arguments|parameters)"/ COLON', f"COMMA ({kind} COMMA)?"
    orders = [f"{named} ({' | '.join(f'{name} between given {value}' for name, value in calls)})"]
    if name_may_be_last:
        orders.append(f"given ({' | '.join(f'{value} between {named} {name}' for name, value in calls)})")
    whole = f"SPACE? BRACE ({kind} COMMA)? ({' | '.join(orders)}) (COMMA {kind})? END_BRACE SPACE?"
    return "\n".join([whole, f"between: {between}", f"given: {given}", r"SPACE: /[ \t\r\n]{1,16}/"])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
