"""A tool call while it is being written: whether a control token stands in a string, where it is data."""

import copy
import re
from collections import Counter

from sfumato.text.growing import GrowingText
from sfumato.text.syntax import QUOTE_SIGN, ReplySyntax

MAX_QUOTED_STOPS = 64  # of one stop id in one string

_BODIES = {quote: re.compile(rf"(?:[^{quote}\\]++|\\.)*+", re.DOTALL) for quote in "\"'"}
_BODIES[QUOTE_SIGN] = re.compile(f"[^{QUOTE_SIGN}]*+")
_QUOTE = re.compile(f"[{''.join(_BODIES)}]")


class OpenCall:
    """A string that has lost its closing quote looks like one that holds the call's end. Only what follows can tell.

    Attributes:
        source: all of it, with the control tokens in its strings spelled out.
        text: the same without them, for when it is no call.
        shorter: the call as it was at an end marker in a string, if it may have ended there.
        rest: the ids since then.
    """

    def __init__(self, syntax: ReplySyntax) -> None:
        self._syntax, self.source, self.text = syntax, GrowingText(), GrowingText()
        self.shorter: OpenCall | None = None
        self.rest: list[int] = []
        self._quote = ""
        self._escaping = False
        self._last: str | int = ""  # character or marker, blanks aside
        self._before_last: str | int = ""
        self._brackets = 0  # opened less closed, in this string
        self._markers = Counter[int]()  # in this string

    @property
    def in_string(self) -> bool:
        return bool(self._quote)

    def copy(self) -> "OpenCall":
        other = copy.copy(self)
        other.source, other.text = self.source.copy(), self.text.copy()
        other.rest, other._markers = list(self.rest), self._markers.copy()
        return other

    def add(self, text: str) -> None:
        self.source.add(text)
        self.text.add(text)
        at = 0
        while at < len(text):
            at = self._scan_string(text, at) if self._quote else self._scan_structure(text, at)

    def add_marker(self, marker: int, spelling: str) -> None:
        """One that stands in a string."""
        if marker == self._syntax.call_end and not self._markers[marker] and self._closes_call and not self.shorter:
            self.shorter = self.copy()
        self._markers[marker] += 1
        if self._later_calls < 0:
            self.shorter, self.rest = None, []
        self.source.add(spelling)
        self.text.add(spelling * (self._syntax.markers_are_words and marker in self._syntax.delimiters))
        self._before_last, self._last, self._escaping = self._last, marker, False

    def takes_as_data(self, stop_id: int) -> bool:
        """Not after what looks like the call's end, nor when the model writes nothing else, or goes on for ever."""
        end = self._syntax.call_end
        ended = self._closes_call if end is None else self._last == end and self._brackets < 0
        insists = self._before_last == self._last == stop_id or self._markers[stop_id] >= MAX_QUOTED_STOPS
        return self.in_string and not ended and not insists

    @property
    def _closes_call(self) -> bool:
        return self._brackets < 0 and self._last in ("}", ")")

    @property
    def _later_calls(self) -> int:
        """Those that are open in this string, if its first end marker was this call's."""
        start, end = self._syntax.call_start, self._syntax.call_end
        return 0 if start is None or end is None else self._markers[start] - self._markers[end] + 1

    def _scan_structure(self, text: str, at: int) -> int:
        found = _QUOTE.search(text, at)
        self._saw(text[at : found.start() if found else None])
        if not found:
            return len(text)
        if self._last in (*":=,[{(",):  # elsewhere, one lacks its partner
            self._quote, self._brackets = found[0], 0
        self._saw(found[0])
        return found.end()

    def _scan_string(self, text: str, at: int) -> int:
        body = _BODIES[self._quote].match(text, at + self._escaping)
        end = body.end() if body else len(text)
        self._brackets += sum(text.count(one, at, end) for one in "{[(") - sum(
            text.count(one, at, end) for one in "}])"
        )
        self._saw(text[at : end + 1])
        self._escaping = text[end : end + 1] == "\\"
        if end < len(text) and not self._escaping:
            if self.shorter and self._markers and self._later_calls == 0:  # no later call's quote, so the string's own
                self.shorter, self.rest = None, []
            self._quote, self._markers, self._last = "", Counter(), ","  # which the model may leave out
        return end + 1

    def _saw(self, text: str) -> None:
        if words := text.rstrip():
            self._before_last, self._last = "", words[-1]
