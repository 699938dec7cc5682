"""What the two kinds of grammar share: compiling under limits, and keeping JSON's numbers finite."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sfumato.errors import OptionError

_LIMITS = LLParserLimits(verbose_errors=False)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*+"?')
# JSON lets a number go on for ever, and a float keeps only 17 digits of it.
_RUNAWAY = re.compile(rb"[0-9]{25}|[0-9][eE][-+]?[0-9]{3}")
_LONGEST_RUNAWAY = 25


@dataclass
class _Source:
    """A vocabulary in the form that llguidance reads."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return self.encode(data)


def lexicon(tokens: Sequence[bytes], special: Sequence[int], encode: Callable[[bytes], list[int]]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Source(tokens, special, special[0], encode)))


def compiled(words: LLTokenizer, lark: str, name: str) -> LLMatcher:
    """A matcher at its start. `name` is the option to blame."""
    return _compiled(words, lark, name).deep_copy()


@lru_cache(32)
def _compiled(words: LLTokenizer, lark: str, name: str) -> LLMatcher:
    matcher = LLMatcher(words, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
    matcher.deep_copy().compute_bitmask()
    check(matcher, name)
    return matcher


def check(matcher: LLMatcher, name: str) -> None:
    if matcher.is_error():
        lines = [line.strip() for line in matcher.get_error().splitlines() if not re.match(r"\s*(\d+ )?\|", line)]
        cause = re.sub(r"^at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>", "", " ".join(lines))
        raise OptionError(f"{name} cannot be enforced: {cause.strip():.300}")


def runs_away(written: bytes, more: bytes) -> bool:
    """Whether `more` would make a number in this JSON too long."""
    if not _RUNAWAY.search(written[1 - _LONGEST_RUNAWAY :] + more):
        return False
    before, after = (_STRING.sub(b'""', text) for text in (written, written + more))
    return bool(_RUNAWAY.search(after, max(0, len(before) + 1 - _LONGEST_RUNAWAY)))
