"""A grammar in llguidance's Lark notation, while it is put together."""

import math
import time

from sfumato.errors import OptionError
from sfumato.structured.grammar.matching import refusal
from sfumato.structured.grammar.trial import MAX_SECONDS


class Clock:
    """Bounds work in Python on what a user sent. Any loop that a schema can prolong calls `left`."""

    def __init__(self, seconds: float, overrun: OptionError) -> None:
        self._began, self._seconds, self.overrun = time.thread_time(), seconds, overrun

    @property
    def spent(self) -> float:
        return time.thread_time() - self._began

    def left(self) -> float:
        if (seconds := self._seconds - self.spent) <= 0:
            raise self.overrun
        return seconds


class Lark:
    def __init__(self, name: str, seconds: float = MAX_SECONDS) -> None:
        """`name` is the option to blame."""
        self.clock = Clock(seconds, refusal(name, f"it takes over {MAX_SECONDS:g} s to compile"))
        self.name = name
        self.intersections: dict[str, str] = {}  # strings with several conditions, and a name for one of those
        self.lines: list[str] = []
        self.extra_cost = 0.0  # beyond what its length says
        self.has_endless_numbers = False  # llguidance's own, which `digits.py` has to end
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def cost(self) -> float:
        """As in `cost.py`. Spelling out each character's escapes makes the text long, but no harder."""
        return sum(map(len, self.lines)) / 2 + self.extra_cost

    def fresh(self, prefix: str) -> str:
        self.clock.left()
        self._count += 1
        return f"{prefix}{self._count}"

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def regex(self, pattern: str) -> str:
        return self.terminal(f"/{pattern}/")

    def _named(self, prefix: str, body: str) -> str:
        if (name := self._names.get((prefix, body))) is None:
            name = self._names[prefix, body] = self.fresh(prefix)
            self.lines.append(f"{name}: {body}")
        return name


def repeated(item: str, least: int, most: float) -> str:
    return "" if most == 0 else f"({item}){{{least},{'' if most == math.inf else most}}}"
