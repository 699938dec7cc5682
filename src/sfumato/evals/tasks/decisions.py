"""A short text and a few questions about it, one of each type."""

from random import Random
from typing import Any, NamedTuple

from sfumato.evals.tasks import counting, extraction, names, other

KINDS = ("person", "numbers", "other")
AGES = ("child", "adult", "senior")
QUESTIONS: dict[str, dict[str, Any]] = {
    "person": {"type": "noul", "instructions": "Is it about a person?"},
    "numbers": {"type": "noul", "instructions": "Is it a list of numbers?"},
    "kind": {"type": "choice", "instructions": "What kind of text is it?", "criteria": list(KINDS)},
    "age": {"type": "score", "instructions": "How old is the person?", "criteria": list(AGES)},
}


class Decision(NamedTuple):
    state: str
    questions: dict[str, dict[str, Any]]
    answers: list[int]  # the right option of each, where yes is 0


def decision(rng: Random, held_out: bool = False) -> Decision:
    (kind,), level = rng.choices(range(len(KINDS)), (2, 1, 1)), rng.randrange(len(AGES))
    answers = {"person": int(kind != 0), "numbers": int(kind != 1), "kind": kind}
    if kind == 0:
        answers["age"], age = level, rng.randint(*((1, 17), (18, 64), (65, 99))[level])
        name = names.held_out_person(rng) if held_out else names.person(rng)
        state = extraction.sentence(rng, name, age, rng.choice(names.HELD_OUT_PLACES) if held_out else names.place(rng))
    elif kind == 1:
        state = ", ".join(str(rng.randint(0, counting.HIGHEST)) for _ in range(rng.randint(3, 12)))
    else:
        state = other.words(rng, 12).capitalize() + rng.choice(".?!")
    asked = rng.sample(list(answers), rng.randint(1, len(answers)))
    return Decision(state, {name: QUESTIONS[name] for name in asked}, [answers[name] for name in asked])
