"""Which grammars are plainly cheap to compile. A cost is about a count of characters; a high one only means a trial."""

import math
import re

CHEAP = 24_000
_REPEAT = re.compile(r"(?<!\\[xuU])(?:(?<=([)}*+?\s]))|)\{\s*([0-9]+)")
_IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]{0,8}i")


def of_pattern(pattern: str) -> float:
    """Folding the case of one Unicode class takes milliseconds, and repeats within repeats can force a long text."""
    cost = len(pattern) * (200 if _IGNORES_CASE.search(pattern) else 24)
    if cost > CHEAP:
        return cost
    counts = [(follows_group, max(1, int(count))) for follows_group, count in _REPEAT.findall(pattern)]
    nested = math.prod(count for follows_group, count in counts if follows_group)
    longest = max((count for follows_group, count in counts if not follows_group), default=1)
    return min(cost + nested * longest * len(pattern) // 8, 2 * CHEAP)
