"""Questions about a state, as a prompt and a template in which each answer is one token."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from string import ascii_uppercase
from typing import Any

from sfumato.editing.passage import fenced
from sfumato.errors import PromptError
from sfumato.text import Tokenizer
from sfumato.text.fields import child, expect, plain

ASK = "Answer each question about the text at the end. Reply with a line for each: its number, a colon and one label."
YES, NO = "yes", "no"
MAX_QUESTIONS, MAX_CHOICES, MAX_LEVELS = 1024, 255, 10


@dataclass(frozen=True)
class Question:
    kind: str  # "noul" (yes or no), "choice" or "score"
    instructions: str
    options: dict[str, Any]  # each one's name and description, as given

    def labels(self, tokenizer: Tokenizer) -> list[str]:
        """What the model writes for each option. A name may be many tokens, so a choice goes by letters."""
        if self.kind != "choice":
            return [YES, NO] if self.kind == "noul" else list(self.options)
        letters = list(islice(_letters(tokenizer), len(self.options)))
        if len(letters) < len(self.options):
            raise PromptError(f"this model's tokenizer has labels for {len(letters)} choices, not {len(self.options)}")
        return letters

    def lines(self, number: int, tokenizer: Tokenizer) -> Iterator[str]:
        yield f"{number}. {self.instructions}"
        for label, (name, description) in zip(self.labels(tokenizer), self.options.items(), strict=True):
            notes = [name] * (self.kind == "choice") + [_text(description)]
            yield " - ".join(filter(None, [f" {label}", *notes]))


def prompt(state: object, questions: Sequence[Question], tokenizer: Tokenizer, images: bool = False) -> str:
    """The questions come first, so that asking them of another state finds them in the cache."""
    lines = [line for number, question in enumerate(questions, 1) for line in question.lines(number, tokenizer)]
    ask = ASK.replace("the text", "what is shown, and the text") if images else ASK
    return "\n".join([ask, *lines, fenced(_text(plain(state, "state")))])


def answer_line(number: int, question: Question, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids before a question's slot, and the id that stands in the slot for each option."""
    lines = [tokenizer.encode(f"{number}: {label}") for label in question.labels(tokenizer)]
    if any(line[:-1] != lines[0][:-1] for line in lines):
        raise PromptError(f"this model's tokenizer does not give the labels of a {question.kind} one token each")
    return lines[0][:-1], [line[-1] for line in lines]


def read_questions(questions: object) -> dict[str, Question]:
    given = expect(plain(questions, "questions"), dict, "questions")
    if not 1 <= len(given) <= MAX_QUESTIONS:
        raise PromptError(f"questions must hold 1 to {MAX_QUESTIONS:,} entries, not {len(given):,}")
    return {name: _question(fields, child("questions", name)) for name, fields in given.items()}


def _question(fields: object, where: str) -> Question:
    given: Mapping[str, Any] = {"type": "noul", "instructions": fields} if isinstance(fields, str) else {}
    given = given or expect(fields, dict, where)
    kind, criteria, where = given.get("type"), given.get("criteria"), f"{where}.criteria"
    if kind == "noul":
        meanings = {} if criteria is None else expect(criteria, dict, where)
        options = {name: meanings.get(name) for name in ("true", "false")}
    elif kind == "choice":
        names = isinstance(criteria, list) and all(isinstance(name, str) for name in criteria)
        options = _sized(dict.fromkeys(criteria or ()) if names else expect(criteria, dict, where), MAX_CHOICES, where)
    elif kind == "score":
        levels = enumerate(expect(criteria, list, where))
        options = _sized({str(level): meaning for level, meaning in levels}, MAX_LEVELS, where)
    else:
        raise PromptError(f"{where.removesuffix('criteria')}type must be 'noul', 'choice' or 'score', not {kind!r:.40}")
    return Question(kind, _text(given.get("instructions")), options)


def _sized(options: dict[str, Any], most: int, where: str) -> dict[str, Any]:
    if not 1 <= len(options) <= most:
        raise PromptError(f"{where} must hold 1 to {most} entries, not {len(options):,}")
    return options


def _letters(tokenizer: Tokenizer) -> Iterator[str]:
    """A to Z, then the pairs that are also one token."""
    stem = tokenizer.encode(": A")[:-1]
    for letters in map("".join, [*ascii_uppercase, *product(ascii_uppercase, repeat=2)]):
        if tokenizer.encode(f": {letters}")[:-1] == stem and not re.fullmatch("NO|OK", letters):
            yield letters


def _text(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
