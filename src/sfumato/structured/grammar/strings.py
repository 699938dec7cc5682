"""JSON's strings as terminals. A character may be spelled in any way, except that printable ASCII is not `\\u` escaped
where the text is prescribed: no writer does that, and a key or a choice could then never be forced."""

import re
from functools import lru_cache
from itertools import groupby
from math import inf

from sfumato.structured.grammar import patterns
from sfumato.structured.grammar.gate import Allowance, gate_of_bytes
from sfumato.structured.grammar.lark import Lark, repeated
from sfumato.structured.grammar.matching import refusal
from sfumato.structured.grammar.patterns import Part, Ranges

_ALL: Ranges = ((0, 0x10FFFF),)
_BARE: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_ESCAPED: Ranges = (*((code, code) for code in b"\"&'<>\\"), (0, 0x1F), (0x7F, 0xD7FF), (0xE000, 0xFFFF))  # & < >: Go's
_SHORT = {'"': '"', "\\": r"\\", "/": r"\/", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_NOT_A_WORD = re.compile("[^A-Za-z0-9_ ]")
_HEX = "[0-9a-fA-F]"
_ANY = (
    rf'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)


def literal(lark: Lark, text: str) -> str:
    """A regular expression, with the quotation marks."""

    def spelled(other: re.Match[str]) -> str:
        lark.clock.left()
        return _spellings(((ord(other[0]), ord(other[0])),))

    return f'"{_NOT_A_WORD.sub(spelled, text)}"'


def check_intersections(lark: Lark, allowance: Allowance) -> None:
    """llguidance compiles one that nothing fits, and a reply would find out only on getting there."""
    if lark.intersections:
        start = " | ".join(f'"{at}:" {terminal}' for at, terminal in enumerate(lark.intersections))
        text = "\n".join(
            [f'start: "-" | {start}', 'COLON: ":"', *(line for line in lark.lines if line.startswith("T"))]
        )
        matcher = gate_of_bytes().matcher(text, lark.cost, lark.name, allowance)
        for at, pattern in enumerate(lark.intersections.values()):
            if not matcher.fits(f'{at}:"'.encode()):
                raise refusal(lark.name, f"no string fits {pattern!r:.60} and the format, lengths or pattern beside it")


def of_length(lark: Lark, least: int, most: float) -> str:
    return lark.regex(f'"{repeated(_ANY, least, most)}"')


def plainly_spelled(lark: Lark) -> str:
    """Any string, in the spellings that `literal` and `matching` know. Only among those can they rule a string out."""
    return lark.regex(f'"{_spellings(_ALL)}*"')


def matching(lark: Lark, pattern: str) -> tuple[str, bool]:
    """And whether that is exact. Look-around and back-references are left out, so it then allows more."""
    writer = _Writer(lark)
    body = writer.group(patterns.parse(pattern, lark.clock), True, True)
    return lark.terminal(f'"\\"" {body} "\\""'), writer.exact


class _Writer:
    def __init__(self, lark: Lark) -> None:
        self.lark, self.exact = lark, True

    def group(self, group: Part, first: bool, last: bool) -> str:
        """A pattern is searched for, so anything may come before its `first` part and after its `last`."""
        return self.lark.terminal(" | ".join(self._sequence(parts, first, last) or '""' for parts in group.options))

    def _sequence(self, parts: list[Part], first: bool, last: bool) -> str:
        if first and parts and parts[0].sign == "^" and parts[0].least:
            parts, first = parts[1:], False
        if last and parts and parts[-1].sign == "$" and parts[-1].least:
            parts, last = parts[:-1], False
        opens, closes = first and _is_plain_group(parts[:1]), last and _is_plain_group(parts[-1:])
        written = [self._part(one, opens and at == 0, closes and at == len(parts) - 1) for at, one in enumerate(parts)]
        before, after = (self._anything() if free else "" for free in (first and not opens, last and not closes))
        return " ".join(filter(None, [before, *written, after]))

    def _part(self, part: Part, first: bool, last: bool) -> str:
        self.lark.clock.left()
        if part.sign:
            self.exact = False
            return self._anything() if part.sign[-1] in "123456789>" else ""
        one = self.lark.regex(_spellings(patterns.ranges_of(part))) if part.one else self.group(part, first, last)
        return one if (part.least, part.most) == (1, 1) else repeated(one, part.least, part.most)

    def _anything(self) -> str:
        return repeated(self.lark.regex(_spellings(_ALL)), 0, inf)


def _is_plain_group(parts: list[Part]) -> bool:
    return any(part.options and not part.sign and (part.least, part.most) == (1, 1) for part in parts)


@lru_cache(1024)
def _spellings(ranges: Ranges) -> str:
    """Of one character out of `ranges`."""
    bare = "".join(rf"\x{{{low:x}}}" + rf"-\x{{{high:x}}}" * (high > low) for low, high in _common(ranges, _BARE))
    ways = [f"[{bare}]"] if bare else []
    ways += [rf"\\{letter}" for one, letter in _SHORT.items() if _common(ranges, ((ord(one), ord(one)),))]
    codes = [_hexadecimal(low, high) for low, high in _common(ranges, _ESCAPED)]
    for low, high in _common(ranges, ((0x10000, 0x10FFFF),)):
        for (lead, last_lead), (trail, last_trail) in _blocks(low - 0x10000, high - 0x10000, 1024):
            pair = _hexadecimal(0xD800 + lead, 0xD800 + last_lead), _hexadecimal(0xDC00 + trail, 0xDC00 + last_trail)
            codes.append(r"\\u".join(pair))
    ways += [rf"\\u({'|'.join(codes)})"] if codes else []
    return f"({'|'.join(ways)})" if ways else r"[^\x00-\x{10ffff}]"


def _common(ranges: Ranges, others: Ranges) -> list[tuple[int, int]]:
    both = ((max(low, start), min(high, end)) for low, high in ranges for start, end in others)
    return [(low, high) for low, high in both if low <= high]


def _blocks(low: int, high: int, size: int) -> list[Ranges]:
    """A range as at most three pairs of a range of quotients and a range of remainders."""

    def remainders(quotient: int) -> tuple[int, int]:
        return max(low - quotient * size, 0), min(high - quotient * size, size - 1)

    runs = [(rest, list(run)) for rest, run in groupby(range(low // size, high // size + 1), remainders)]
    return [((run[0], run[-1]), rest) for rest, run in runs]


def _hexadecimal(low: int, high: int, places: int = 4) -> str:
    if not places or (low, high) == (0, 16**places - 1):
        return _HEX * places
    ways = []
    for (first, last), rest in _blocks(low, high, 16 ** (places - 1)):
        digits = "0123456789abcdef"[first : last + 1]
        ways.append(f"[{digits}{digits.lstrip('0123456789').upper()}]{_hexadecimal(*rest, places - 1)}")
    return ways[0] if len(ways) == 1 else f"({'|'.join(ways)})"
