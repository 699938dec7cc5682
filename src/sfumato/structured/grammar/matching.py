"""Following a compiled grammar. This runs inside the engine's step, so its time is metered."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from llguidance import LLMatcher

from sfumato.errors import OptionError

T = TypeVar("T")

# A reply earns processor time as it goes, some hundred times what ordinary grammars use, and can save up this much.
_MAX_CREDIT = 0.3
_MAX_CHARGE = 0.2  # for one call, so that a pass of the garbage collector within it fails no reply
_PER_TOKEN = 0.0005
_PER_MASK = 0.05
_PIECE = 16  # tokens in one call, which holds the GIL
_REFUEL_AFTER = 256  # tokens
_WORN_AFTER = 1.0  # seconds of matching

_TOO_COMPLEX = "it is too complex"
_REWORDED = {  # so that each error names the keyword at fault
    r"^at \d+\(\d+\): |failed to compile JSON schema: |<non-verbose/>": "",
    r"^(invalid regex .*)?regex parse error:(.* error:)?": "its pattern cannot be read:",
    r"Failed to generate regex for (\w+) range": r"minimum or maximum is too large for a \1",
    r"NoExtension\w*": "nothing matches it",
    r"(lexer (error|precomputation)|fuel exhausted|initial lexer|Unable to determine if regex).*": (
        f"{_TOO_COMPLEX}; simplify its patterns, repeats, enums or multipleOf"
    ),
    r"(schema too large|Current row has|(Parser Error: )?Too many items).*": f"{_TOO_COMPLEX}; give it fewer options",
}


def refusal(name: str, error: str) -> OptionError:
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*+(\d+ )?\||[\s^]*+$", line)]
    cause = " ".join(
        line if len(line) < 400 else f"{line[:200]}...{line[-200:]}" for line in lines[:4] + lines[4:][-2:]
    )
    for theirs, ours in _REWORDED.items():
        cause = re.sub(theirs, ours, cause)
    return OptionError(f"{name} cannot be enforced: {cause.strip():.300}")


@dataclass
class Compiled:
    """All copies of an `LLMatcher` share one lexer, which grows as it is used and does not recover from an error."""

    start: LLMatcher
    at_choice: LLMatcher
    memory: int
    seconds: float = 0
    tokens: int = 0  # since it was last given fuel
    failed: bool = False

    @property
    def is_worn(self) -> bool:
        return self.failed or self.seconds > _WORN_AFTER

    def refuel(self) -> None:
        """Only a mask renews the lexer's limit on work, so a long reply that needs none would run out."""
        self.tokens = 0
        self.at_choice.deep_copy().compute_bitmask()


@dataclass
class _Credit:
    seconds: float = _MAX_CREDIT


@dataclass
class Matcher:
    """A place in a grammar. Any method may raise OptionError, which blames the option `name`."""

    compiled: Compiled
    native: LLMatcher
    name: str
    credit: _Credit = field(default_factory=_Credit)

    @property
    def complete(self) -> bool:
        return self._run(_PER_TOKEN, self.native.is_accepting)

    def copy(self) -> "Matcher":
        """For the same reply, whose time it shares."""
        return replace(self, native=self.native.deep_copy())

    def take(self, tokens: Sequence[int]) -> int:
        """Takes as many as fit, and says how many. Unlike looking ahead, this checks the parser's size at each."""
        for start in range(0, len(tokens), _PIECE):
            piece = list(tokens[start : start + _PIECE])
            if (count := self._read(self.native.try_consume_tokens, piece)) < len(piece):
                return start + count
        return len(tokens)

    def fits(self, tokens: Sequence[int]) -> bool:
        """For a few tokens, which are not taken."""
        return self._read(self.native.validate_tokens, list(tokens)) == len(tokens)

    def mask(self) -> bytes:
        return self._run(_PER_MASK, self.native.compute_bitmask)

    def forced_tokens(self) -> list[int]:
        return [] if self.native.is_stopped() else self._run(_PER_MASK, self.native.compute_ff_tokens)

    def forced_bytes(self) -> bytes:
        return self._run(_PER_MASK, self.native.compute_ff_bytes)

    def _read(self, how: Callable[[list[int]], int], tokens: list[int]) -> int:
        if self.native.is_stopped():
            return 0
        self.compiled.tokens += len(tokens)
        if self.compiled.tokens > _REFUEL_AFTER:
            self._run(_PER_MASK, self.compiled.refuel)
        return self._run(_PER_TOKEN * len(tokens), how, tokens)

    def _run(self, earned: float, call: Callable[..., T], *arguments: Any) -> T:
        began = time.thread_time()
        result = call(*arguments)
        spent = min(time.thread_time() - began, _MAX_CHARGE)
        self.compiled.seconds += spent
        self.credit.seconds = min(_MAX_CREDIT, self.credit.seconds + earned - spent)
        if self.native.is_error() or self.credit.seconds < 0:
            self.compiled.failed = True
            raise refusal(self.name, self.native.get_error() or f"{_TOO_COMPLEX} to check as the reply is written")
        return result
