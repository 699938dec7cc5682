"""A schema's `pattern`: its parts, for the grammar, and a search of bounded cost, for the validator."""

import re
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import inf

import numpy as np
import regex

from sfumato.errors import OptionError
from sfumato.structured.grammar.lark import Clock
from sfumato.structured.grammar.trial import MAX_SECONDS
from sfumato.text.fields import MAX_DEPTH

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends
MAX_UNROLLED = 200_000  # parts of a pattern, once its repeats are written out
MAX_SEARCHED = 10_000  # characters of a pattern that the validator needs, or of one class

_PART = re.compile(
    r"""(?P<flags>\(\?[isu]+\))
      | (?P<open>\((?:\?(?:<?[=!]|P?<\w+>|[isu]*:)|(?![?*])))
      | (?P<repeat>(?:[*+?]|\{[0-9]{1,9}(?:,[0-9]{0,9})?\}|\{,[0-9]{1,9}\})\??)
      | (?P<sign>[|)^$]|\\[AzZbB]|\\[1-9]|\\k<\w+>)
      | (?P<one>\[\^?\]?(?:\[:\w+:\]|[^\]\\]|\\.)*+\] | \\[pPxu]\{[\w=^ -]+\} | \\[pP]\w
               | \\x\w{2} | \\u\w{4} | \\U\w{8} | \\[dDwWsSnrtfv0] | \\[^A-Za-z0-9] | [^\\(\[])""",
    re.VERBOSE | re.DOTALL,
)
_RESPELLED = re.compile(r"\\[xu]\{(\w+)\}|\\k<(\w+)>|\\.", re.DOTALL)
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]|\[\^|\\[DWsSpPxuU0-7]|\[:|^\.$")
_SIGNS = {r"\A": "^", r"\z": "$", r"\Z": "$"}


@dataclass
class Part:
    """One character of a class, a group of `options`, or else a `sign` such as an anchor or a look-around."""

    one: str = ""
    flags: str = ""
    options: list[list["Part"]] = field(default_factory=list)
    sign: str = ""
    least: int = 1
    most: float = 1
    size: int = 1  # unrolled


def parse(pattern: str, clock: Clock) -> Part:
    """What ECMAScript, Python and Rust have in common. Anything else is refused."""
    groups, at = [Part(options=[[]], size=0)], 0
    while at < len(pattern):
        clock.left()
        if not (found := _PART.match(pattern, at)):
            raise _unreadable(pattern, f"nothing can begin at {pattern[at : at + 10]!r}")
        group, text, at = groups[-1], found[0], found.end()
        sequence = group.options[-1]
        if found["flags"]:
            group.flags += text[2:-1]
        elif found["open"]:
            flags = group.flags + (text[2:-1] if text.endswith(":") else "")
            groups.append(Part(flags=flags, options=[[]], sign=text if text[-1] in "=!" else ""))
        elif found["repeat"]:
            if not sequence or (sequence[-1].least, sequence[-1].most) != (1, 1):
                raise _unreadable(pattern, f"{text} has nothing to repeat")
            last = sequence[-1]
            last.least, last.most = _counts(text)
            if last.least > last.most:
                raise _unreadable(pattern, f"{text} is out of order")
            group.size += last.size * last.least
        elif text == "|":
            group.options.append([])
        elif text == ")":
            if len(groups) == 1:
                raise _unreadable(pattern, "a parenthesis was never opened")
            groups[-2].options[-1].append(groups.pop())
            groups[-1].size += group.size
        else:
            sequence.append(Part(text, group.flags) if found["one"] else Part(sign=_SIGNS.get(text, text)))
            group.size += 1
        if len(groups) > MAX_DEPTH or groups[-1].size > MAX_UNROLLED:
            raise _unreadable(pattern, "it is too complex; simplify its groups and repeats")
    if len(groups) > 1:
        raise _unreadable(pattern, "a parenthesis is never closed")
    return groups[0]


def _counts(repeat: str) -> tuple[int, float]:
    if repeat[0] != "{":
        return {"*": (0, inf), "+": (1, inf), "?": (0, 1)}[repeat[0]]
    least, comma, most = repeat.strip("{}?").partition(",")
    return int(least or 0), int(most) if most else inf if comma else int(least)


def ranges_of(part: Part) -> Ranges:
    return _ranges(part.one, "".join(sorted(set(part.flags))))


@lru_cache(1024)
def _ranges(one: str, flags: str) -> Ranges:
    if len(one) == 1 and one != "." and "i" not in flags:
        return ((ord(one), ord(one)),)
    one = r"[^\n\r\u2028\u2029]" if one == "." and "s" not in flags else regex.escape(one) if one in "{}]" else one
    characters = _characters(0x110000 if "u" in flags or _BEYOND_ASCII.search(one) else 128)
    runs = _compiled(f"(?{flags}:{one})+").finditer(characters, timeout=MAX_SECONDS)
    try:
        return tuple((run.start(), run.end() - 1) for run in runs)
    except TimeoutError:
        raise _unreadable(one, "it is too complex") from None


@cache
def _characters(count: int) -> str:
    return np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


def searcher(pattern: str, clock: Clock) -> "regex.Pattern[str]":
    """Unlike those of `re`, its searches can be given a time limit. Compiling unrolls repeats, which `parse` bounds."""
    parse(pattern, clock)
    return _compiled(pattern)


def _compiled(pattern: str) -> "regex.Pattern[str]":
    def respelled(found: re.Match[str]) -> str:
        return rf"\U{found[1]:0>8}" if found[1] else f"(?P={found[2]})" if found[2] else found[0]

    if len(pattern) > MAX_SEARCHED:
        raise _unreadable(pattern, f"the limit for it is {MAX_SEARCHED:,} characters")
    # JSON Schema's \d and \w are ASCII, but the flag for that would narrow the other classes too.
    narrow = re.search(r"\\[dDwWbB]", pattern) and not re.search(r"\\[pP]|\(\?[is]*u", pattern)
    try:
        return regex.compile(_RESPELLED.sub(respelled, pattern), regex.ASCII if narrow else 0, cache_pattern=False)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise _unreadable(pattern, str(error)) from None


def _unreadable(pattern: str, cause: str) -> OptionError:
    return OptionError(f"the pattern {pattern!r:.60} cannot be enforced: {' '.join(cause.split()):.100}")
