"""Reads users' examples, for training and for scoring: conversations, prompts with responses, or plain text."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sfumato.data import dialogue, layouts
from sfumato.data.columns import STANDARD, Columns
from sfumato.data.embedded import as_text, maybe_parsed, parsed
from sfumato.data.files import name_of
from sfumato.data.layouts import CHATS, PROMPTS, RESPONSES, first
from sfumato.data.records import column_name, records
from sfumato.data.tool_use import Json
from sfumato.errors import DataError, PromptError
from sfumato.text.fields import expect, plain
from sfumato.text.messages import read_turns

_THOUGHTS = (*dialogue.THOUGHTS, "chain_of_thought", "complex_cot", "cot")
_MAX_NAMED = 100  # a file whose keys are data may have new ones in every row


@dataclass(frozen=True)
class Row:
    where: str  # as in "data.jsonl, line 3"
    fields: Json  # its tools, and the columns that are not in its messages, named in lower case, without empty ones
    messages: list[Json]  # all before the response. Empty for plain text
    response: Json | None  # an assistant's message; plain text is its content. None if there is only a prompt

    def data(self, name: str) -> Any:
        """A column that holds JSON, which in a CSV file is a string. None if it is absent."""
        try:
            return parsed(self.fields.get(name), name)
        except PromptError as error:
            raise DataError(f"{self.where}: {error}") from None

    def unread(self) -> list[str]:
        """The columns and message fields that are no part of its conversation or text."""
        columns = [name for name, value in self.fields.items() if value not in ([], {})]
        fields = dialogue.unread_fields([*self.messages, self.response] if self.response else self.messages)
        return [*(name for name in columns if name != "tools" or not self.messages), *fields]


@dataclass(frozen=True)
class Rows:
    name: str
    rows: list[Row]
    undesirable: int  # rows that were left out

    def notes(self, unused: Callable[[Row], Iterable[str]]) -> list[str]:
        """What of the file goes to waste. `unused` names that of one row."""
        counts, total = Counter(name for row in self.rows for name in dict.fromkeys(unused(row))), len(self.rows)
        names = [
            f"{name!r:.60}" + (f" (in {count:,} of {total:,} rows)" if count < total else "")
            for name, count in counts.most_common(_MAX_NAMED)
        ]
        more = f" and {len(counts) - len(names):,} more" if len(counts) > len(names) else ""
        notes = [f"{self.name}: not used: {', '.join(names)}{more}"] if names else []
        if self.undesirable:
            share = f"{self.undesirable:,} of {total + self.undesirable:,} rows"
            notes.append(f"{self.name}: left out {share}, whose label or kto_tag is false")
        return notes


def read_rows(path: Path, literal: bool = False, columns: Columns = STANDARD) -> Rows:
    """Raises DataError, naming the line, for the first bad row. With `literal`, no layout is rewritten."""
    rows, undesirable = [], 0
    for where, record in records(path, columns.headers, unique_keys=not literal):
        if isinstance(record, DataError):
            raise record
        try:
            fields, blank = named(record)
            fields, aside = columns.mapped(fields, blank)
            if (standard := _literal(fields) if literal else layouts.standard(fields, blank)) is None:
                undesirable += 1
            else:
                row = row_of(where, standard, literal)
                rows.append(replace(row, fields=row.fields | aside))
        except PromptError as error:
            raise DataError(f"{where}: {error}") from None
    if not rows:
        but = " but those whose label or kto_tag is false" if undesirable else ""
        raise DataError(f"{name_of(path)} has no rows{but}")
    return Rows(name_of(path), rows, undesirable)


def named(record: object) -> tuple[Json, list[str]]:
    """The columns that hold something, and the names of the rest."""
    fields, blank = Json(), []
    for key, value in plain(expect(record, dict, "the row"), "row").items():
        if (name := column_name(key)) in fields:
            raise PromptError(f"there are two columns named {name!r:.40}")
        if value is None or (isinstance(value, str) and not value.strip()):
            blank.append(name)
        else:
            fields[name] = value
    return fields, blank


def _literal(fields: Json) -> Json:
    """A ShareGPT turn is then only its speaker and its text."""
    if not (name := first(fields, CHATS)) or not dialogue.are_messages(turns := maybe_parsed(fields[name])):
        return fields
    return fields | {name: [one if "role" in one else {key: one[key] for key in ("from", "value")} for one in turns]}


def row_of(where: str, fields: Json, literal: bool = False) -> Row:
    """Each column that is read is taken out of `fields`, so that none can be dropped unseen."""
    if not first(fields, (*CHATS, *PROMPTS)):
        if "text" in fields and not first(fields, RESPONSES):
            return Row(where, fields, [], {"role": "assistant", "content": expect(fields.pop("text"), str, "text")})
        found = ", ".join(f"{name!r:.30}" for name in list(fields)[:8]) or "no column"
        raise PromptError(f"a row needs messages, or prompt and response, or text alone; this one has text in {found}")
    messages = _conversation(fields, literal)
    if not literal:
        messages, tools = dialogue.standard(messages, fields.pop("tools", None))
        fields.update({"tools": tools} if tools else {})
        _add_thought(messages, fields)
    read_turns(messages)
    if messages[-1]["role"] != "assistant":
        return Row(where, fields, messages, None)
    if len(messages) == 1:
        raise PromptError("there is no message before the assistant's")
    return Row(where, fields, messages[:-1], messages[-1])


def _conversation(fields: Json, literal: bool) -> list[Json]:
    if chat := first(fields, CHATS):
        messages = dialogue.read_messages(parsed(fields.pop(chat), chat), chat)
    else:
        messages = [*(() if literal else layouts.history(fields)), *_prompt(fields)]
    if "system" in fields and messages and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": as_text(fields.pop("system"))})
    responses = [name for name in RESPONSES if name in fields]
    if responses and not (chat and messages and messages[-1].get("role") == "assistant"):
        if len(responses) > 1 and fields[responses[0]] != fields[responses[1]]:
            raise PromptError(f"it has both {responses[0]} and {responses[1]}; keep the one that is the response")
        messages += _turns("assistant", fields.pop(responses[0]), responses[0])
    return messages


def _prompt(fields: Json) -> list[Json]:
    name = next(name for name in PROMPTS if name in fields)
    # Alpaca's files keep what an instruction is about in `input`, and Dolly's in `context`.
    if isinstance(prompt := fields.pop(name), str):
        prompt = "\n\n".join([prompt, *(as_text(fields.pop(one)) for one in ("input", "context") if one in fields)])
    return _turns("user", prompt, name)


def _turns(role: str, value: Any, name: str) -> list[Json]:
    """TRL's files may hold messages where others hold a string."""
    if isinstance(value, list) and value and all(isinstance(one, dict) and "role" in one for one in value):
        return dialogue.read_messages(value, name)
    return [{"role": role, "content": as_text(value)}]


def _add_thought(messages: list[Json], fields: Json) -> None:
    """A column of reasoning is the response's, unless that has its own."""
    name = next((name for name in _THOUGHTS if isinstance(fields.get(name), str)), None)
    if name and messages and messages[-1].get("role") == "assistant" and not messages[-1].get("reasoning_content"):
        messages[-1] = messages[-1] | {"reasoning_content": fields.pop(name)}
