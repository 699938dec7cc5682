"""What every task's generator makes, and the small template language in which they are written."""

import re
from random import Random
from typing import NamedTuple

_CHOICE = re.compile(r"\[([^\[\]]*)\]")


class Case(NamedTuple):
    task: str
    prompt: str
    reply: str


def expand(rng: Random, template: str) -> str:
    """Replace each `[one|another|]` by one of its options. Choices may nest."""
    while "[" in template:
        template = _CHOICE.sub(lambda choice: rng.choice(choice[1].split("|")), template)
    return template


def recase(rng: Random, text: str) -> str:
    """Mostly as written, otherwise in one of the ways that people type."""
    roll = rng.random()
    if roll < 0.04:
        return "".join(rng.choice((letter.lower(), letter.upper())) for letter in text)
    if roll < 0.36:
        return rng.choice((str.lower, str.lower, str.upper, str.title))(text)
    return text
