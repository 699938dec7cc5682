"""Counting: the task whose answer spans several canvases."""

from random import Random

from sfumato.evals.tasks.case import Case, expand, recase

HIGHEST = 200
COMMAND = "Count from {0} to {1}"
PHRASINGS = (
    "[Count|Count|Please count|Count up|List the numbers|Write the numbers] from {0} [to|to|up to] {1}[|.|!| please]",
    "[Can|Could] you count from {0} to {1}[?|| for me?]",
)
FROM_ONE = "[Count|Please count|Can you count] [to|up to] {1}[|.|!]"


def request(rng: Random, first: object, last: object) -> str:
    if first == 1 and rng.random() < 0.2:
        template = FROM_ONE
    else:
        template = COMMAND + "[||.]" if rng.random() < 0.6 else rng.choice(PHRASINGS)
    return recase(rng, expand(rng, template).format(first, last))


def short(rng: Random) -> Case:
    first, last = sorted(rng.sample(range(10), 2))
    return _case(rng, first, last)


def count(rng: Random) -> Case:
    first, last = sorted(rng.randint(0, HIGHEST) for _ in range(2))
    if rng.random() < 0.25:  # what people ask for most
        first, last = rng.choice((1, 1, 1, 0, 10)), rng.choice((100, 10 * rng.randint(1, 20), max(last, 10)))
    elif rng.random() < 0.2:  # a few ranges in a thousand, if left to chance
        first, last = sorted((rng.choice((0, 1, 1, rng.randint(0, 9))), rng.randint(1, 12)))
    return _case(rng, first, last)


def _case(rng: Random, first: int, last: int) -> Case:
    return Case("count", request(rng, first, last), ", ".join(map(str, range(first, last + 1))))
