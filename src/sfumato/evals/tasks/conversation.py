"""Put a case at the end of a conversation. Nothing that comes before it changes its answer."""

from collections.abc import Iterable
from random import Random

from sfumato.evals.tasks import other
from sfumato.evals.tasks.case import Case, expand

Message = dict[str, str]
SYSTEM = (
    "[You are [a helpful|a friendly|an expert|a concise] [assistant|tutor|AI]|Be brief|Answer carefully"
    "|Always reply in JSON|You solve sudoku puzzles|Follow the user's instructions][.|.|]"
)


def system_prompt(rng: Random) -> str:
    return expand(rng, SYSTEM) if rng.random() < 0.5 else other.other(rng, rng.randint(1, 3)).prompt


def messages(case: Case, history: Iterable[Case] = (), system: str | None = None) -> list[Message]:
    turns = [{"role": "system", "content": system}] if system else []
    for earlier in history:
        turns += [{"role": "user", "content": earlier.prompt}, {"role": "assistant", "content": earlier.reply}]
    return [*turns, {"role": "user", "content": case.prompt}]
