"""Keeps JSON's numbers finite: JSON lets one go on for ever, and a float keeps only 17 digits of it."""

import re
from typing import NamedTuple

_BODY = rb'"(?:[^"\\]++|\\.)*+'
_STRING = re.compile(_BODY + b'"', re.DOTALL)
_CLOSED = re.compile(rb'((?:[^"]++|' + _BODY + rb'")*+)(?:(' + _BODY + rb")(\\?))?", re.DOTALL)
_RUNAWAY = re.compile(rb"[0-9.]{41}|[0-9][eE][-+]?(?:[3-9][0-9]{2}|2[6-9][0-9]|[0-9]{4})")
_LONGEST_RUNAWAY = 41
IN_NUMBERS = tuple(bytes([byte]) for byte in b"0123456789.eE")


class Tail(NamedTuple):
    """All that must be remembered of the JSON so far."""

    outside: bytes = b""  # its last bytes, with the strings emptied
    opened: bytes = b""  # within a string: the quotation mark, and a backslash that has yet to escape something

    def after(self, more: bytes) -> tuple["Tail", bool]:
        """And whether `more` makes a number too long."""
        closed, unclosed, escape = next(_CLOSED.finditer(self.opened + more)).groups()
        outside = self.outside + _STRING.sub(b'"', closed)
        opened = b'"' + escape if unclosed else b""
        return Tail(outside[1 - _LONGEST_RUNAWAY :], opened), bool(_RUNAWAY.search(outside))
