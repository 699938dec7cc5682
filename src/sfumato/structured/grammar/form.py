"""What a JSON value must be: a schema, and perhaps the class that it came from. It judges the finished text."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sfumato.errors import OptionError
from sfumato.structured.grammar.lark import Clock
from sfumato.structured.grammar.schema import Document, Schema, read_schema
from sfumato.structured.grammar.validation import Fault, Path, Validator
from sfumato.text.fields import child

if TYPE_CHECKING:
    from sfumato.structured.grammar.classes import Class

_SECONDS, _SECONDS_PER_BYTE = 0.5, 1e-5  # of processor time for one check: several times the usual
_LEXEME = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[-+.\w]++|[\[\]{},]', re.DOTALL)


class Span(NamedTuple):
    """A key or a value in JSON text. A container has the place of the last thing in it, the only one worth changing."""

    path: Path
    is_key: bool
    start: int
    end: int
    comma: int | None  # the one before its item or member


@dataclass
class Form:
    shown: Schema  # to the model
    document: Document
    kind: "Class | None" = None
    exact: bool = True  # its grammar allows nothing that the schema does not

    @property
    def is_checked_late(self) -> bool:
        return not self.exact or (self.kind is not None and not self.kind.is_plain)

    def read(self, text: str) -> Any:
        """The value or instance, or a `Fault`."""
        try:
            value = json.loads(text)
            fault = None if self.exact else repeated_key(text.encode()) or self._fault(value, len(text))
        except RecursionError:
            return Fault((), "it is nested too deeply to check")
        return fault or (self.kind.read(text, value) if self.kind else value)

    def _fault(self, value: Any, size: int) -> Fault | None:
        overrun = OptionError(f"{self.document.where} cannot be enforced: it is too complex to check the reply against")
        clock = Clock(_SECONDS + _SECONDS_PER_BYTE * size, overrun)
        return Validator(self.document, clock).fault(value, self.document.root)


def read_form(schema: Any, where: str = "schema") -> Form:
    if isinstance(schema, Mapping | str | bool | list | tuple | int | float | bytes):
        read = read_schema(schema, where)
        return Form(read, Document(read, where))
    from sfumato.structured.grammar.classes import Class

    kind = Class(schema)
    return Form(kind.shown, Document(kind.held, where), kind)


def spans(text: bytes) -> list[Span]:
    """In the order in which they end. `text` is valid JSON."""
    found: list[Span] = []
    path: list[str | int] = []
    commas: list[int | None] = [None]
    wants_key, previous = False, b""
    for lexeme in _LEXEME.finditer(text):
        word, (start, end) = lexeme[0], lexeme.span()
        if word in (b"{", b"["):
            path.append(0 if word == b"[" else "")
            commas.append(None)
            wants_key = word == b"{"
        elif word == b",":
            commas[-1], wants_key = start, isinstance(path[-1], str)
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else ""
        elif word in (b"}", b"]"):
            start, end = (start, end) if previous in (b"{", b"[") else found[-1][2:4]
            del path[-1], commas[-1]
            found.append(Span(tuple(path), wants_key := False, start, end, commas[-1]))
        else:
            if wants_key:
                path[-1] = json.loads(word)
            found.append(Span(tuple(path), wants_key, start, end, commas[-1]))
            wants_key = False
        previous = word
    return found


def repeated_key(text: bytes) -> Fault | None:
    """A reader would lose one of the two values."""
    seen = set()
    for span in spans(text):
        if span.is_key:
            if span.path in seen:
                return Fault(span.path, "the key is written twice", in_key=True, repeats=True)
            seen.add(span.path)
    return None


def describe(fault: Fault, whole: str) -> str:
    for step in fault.path:
        whole = f"{whole}[{step}]" if isinstance(step, int) else child(whole, step)
    return f"{whole:.120}: {fault.cause:.160}"
