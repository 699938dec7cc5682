"""Judges a finished reply by what its grammar could not hold, and finds the token to write again from."""

import json
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

from sfumato.structured.grammar import Call
from sfumato.structured.grammar.form import Form, Span, describe, repeated_key, spans
from sfumato.structured.grammar.validation import Fault
from sfumato.structured.rules import Rules
from sfumato.text import Tokenizer

_LONGEST_TOKEN = 32  # bytes worth trying


class Turn(NamedTuple):
    """A place at which the reply could go another way, and the tokens there that lead the same way again."""

    position: int
    shunned: frozenset[int]


class Verdict(NamedTuple):
    parsed: Any = None
    fault: str = ""
    turns: tuple[Turn, ...] = ()  # the least drastic first
    call: int | None = None  # the number of the one at fault


class _Written(NamedTuple):
    """JSON, by the tokens that wrote it."""

    start: int
    pieces: list[bytes]


def judge(rules: Rules, ids: list[int], text: str | None) -> Verdict:
    """`rules` have taken `ids`. `text` is the answer, if it is complete."""
    for number, (written, call) in enumerate(_calls(rules, len(ids))):
        if fault := _in_call(call, written):
            name, found, offset, source = fault
            turns = _turns(rules.tokenizer, ids, written, _span(source, found), offset, found.repeats)
            return Verdict(None, describe(found, f"the call to {name:.40}"), turns, number)
    form = rules.constraint.form if rules.constraint else None
    if form is None or text is None or rules.answer_at is None:
        return Verdict()
    if not isinstance(read := form.read(text), Fault):
        return Verdict(read)
    written = _Written(rules.answer_at, [rules.tokenizer.decode_bytes([token]) for token in ids[rules.answer_at :]])
    whole = b"".join(written.pieces)
    offset = whole.find(source := text.encode(), whole.find(b"\n", whole.find(b"```")) if _is_fenced(whole) else 0)
    turns = _turns(rules.tokenizer, ids, written, _span(source, read), offset, read.repeats)
    return Verdict(None, describe(read, "the answer"), turns)


def _is_fenced(answer: bytes) -> bool:
    return answer.lstrip().startswith(b"```")


def _calls(rules: Rules, length: int) -> Iterator[tuple[_Written, Call]]:
    """The reply's parser also reads a last call that lacks only its closing marker."""
    unclosed = [(rules.position, rules.call)] if rules.call and rules.call.matcher.complete else []
    for end, call in [*rules.calls, *unclosed]:
        if end <= length:
            yield _Written(end - len(call.pieces), call.pieces), call


def _in_call(call: Call, written: _Written) -> tuple[str, Fault, int, bytes] | None:
    """The tool's name, the fault, and where the arguments start and what they are."""
    if not call.late:
        return None
    name, offset, source = _arguments(b"".join(written.pieces))
    form: Form | None = call.late.get(name)
    read = form and (repeated_key(source) or form.read(source.decode()))
    return (name, read, offset, source) if isinstance(read, Fault) else None


def _arguments(call: bytes) -> tuple[str, int, bytes]:
    if call.startswith(b"call:"):
        offset = call.index(b"{")
        return call[len(b"call:") : offset].decode(), offset, call[offset:]
    keys = {span.path[0]: span.end for span in spans(call) if span.is_key and len(span.path) == 1}
    offset = call.index(b"{", keys.get("arguments") or keys["parameters"])
    rest = call[offset:].decode()
    return json.loads(call)["name"], offset, rest[: json.JSONDecoder().raw_decode(rest)[1]].encode()


def _span(source: bytes, fault: Fault) -> Span:
    """The last, since that is the one that a reader keeps of a key that is written twice."""
    return next(span for span in reversed(spans(source)) if (span.path, span.is_key) == (fault.path, fault.in_key))


def _turns(
    tokenizer: Tokenizer, ids: list[int], written: _Written, span: Span, offset: int, repeats: bool
) -> tuple[Turn, ...]:
    """At the value's first character. A repeat for which the model has nothing else can also be left out."""
    whole, ends = b"".join(written.pieces), list(accumulate(map(len, written.pieces)))
    first = offset + span.start + (whole[offset + span.start] == ord('"'))
    turns = []
    for byte in [first, *([offset + span.comma] if repeats and span.comma is not None else [])]:
        index = bisect_right(ends, byte)
        position, begins = written.start + index, ends[index] - len(written.pieces[index])
        starts = (whole[begins:end] for end in range(byte + 1, min(offset + span.end, byte + _LONGEST_TOKEN) + 1))
        alike = (tokenizer.encode(start.decode(errors="ignore")) for start in starts)
        turns.append(Turn(position, frozenset([ids[position], *(one[0] for one in alike if len(one) == 1)])))
    return tuple(turns)
