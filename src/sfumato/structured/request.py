"""From a request's options to the rules of its reply."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sfumato.errors import OptionError
from sfumato.params import SamplingParams
from sfumato.structured.rules import Rules
from sfumato.structured.tools import Calling, read_calling
from sfumato.text import SCHEMA_NOTE, ChatFormat, ReplyParser

if TYPE_CHECKING:
    from sfumato.structured.grammar import Call, Constraint, Vocabulary


class Structure:
    """Structured output for one model. It may be shared between threads."""

    def __init__(self, chat_format: ChatFormat, vocab_size: int, stop_ids: frozenset[int]) -> None:
        self.chat_format, self.vocab_size, self.stop_ids = chat_format, vocab_size, stop_ids
        self._vocabulary: Vocabulary | None = None
        self._indexing = threading.Lock()

    @property
    def vocabulary(self) -> "Vocabulary":
        from sfumato.structured.grammar import Vocabulary

        with self._indexing:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self.chat_format.tokenizer, self.vocab_size, self.stop_ids)
            return self._vocabulary

    def plan(self, params: SamplingParams) -> "Plan":
        """Compiles the grammars that `params` asks for."""
        constraint, note = self._constraint(params)
        calling, call, notes = read_calling(self.chat_format, params.tools, params.tool_choice, constraint is not None)
        if constraint and params.stops:
            notes.append(f"stop was ignored: with {constraint.name}, it would cut the answer before it is valid")
        return Plan(self, params, constraint, calling, call, note, notes)

    def _constraint(self, params: SamplingParams) -> tuple["Constraint | None", str]:
        """And what to tell the model, since a grammar can only reject what it writes."""
        if params.schema is None and params.regex is None and params.choices is None:
            return None, ""
        from sfumato.structured import grammar

        if params.schema is not None:
            constraint = grammar.of_schema(self.vocabulary, params.schema)
            assert constraint.form
            return constraint, f"{SCHEMA_NOTE}\n{json.dumps(constraint.form.shown, ensure_ascii=False)}"
        if params.regex is not None:
            pattern = getattr(params.regex, "pattern", params.regex)
            note = f"Reply with nothing but text that matches this regular expression:\n{pattern}"
            return grammar.of_regex(self.vocabulary, params.regex), note
        constraint = grammar.one_of(self.vocabulary, params.choices)
        return constraint, "\n".join(["Reply with nothing but one of these lines:", *(params.choices or ())])


@dataclass(frozen=True)
class Plan:
    """What one request asks of its reply, known before its prompt is rendered."""

    structure: Structure
    params: SamplingParams
    constraint: "Constraint | None"
    calling: Calling
    call: "Call | None"  # the grammar of a tool call, if calls are held to one
    note: str  # for the end of the system message
    notes: list[str]  # fallbacks, to report

    @property
    def is_constrained(self) -> bool:
        """Whether the answer has a grammar."""
        return self.constraint is not None

    def parser(self, prompt_ids: Sequence[int]) -> ReplyParser:
        stops = () if self.is_constrained else self.params.stops
        return self.structure.chat_format.parser(prompt_ids, stops, not self.is_constrained, self.params.tools)

    def rules(self, prompt_ids: Sequence[int], pins: Mapping[int, int], is_chat: bool) -> Rules:
        """Fresh rules for one reply. `is_chat` is false for a prompt that came as token ids."""
        params, chat_format = self.params, self.structure.chat_format
        if pins and (self.constraint or self.call):
            other = self.constraint.name if self.constraint else "enforced tool calls"
            raise OptionError(f"pins cannot be used with {other}: they may conflict")
        think_budget = params.think_budget
        if think_budget is None and not params.think and (self.constraint or self.calling == "required"):
            think_budget = 0  # a model may open an empty thought, and nothing longer may hold up the answer
        return Rules(
            chat_format,
            chat_format.parser(prompt_ids, tags=not self.is_constrained, tools=params.tools),
            self.structure.stop_ids,
            pins,
            not is_chat if params.allow_empty is None else params.allow_empty,
            think_budget,
            self.constraint and self.constraint.copy(),
            self.calling,
            self.call,
        )
