"""Tasks from a user's own rows."""

import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from sfumato.data.columns import STANDARD, Columns
from sfumato.data.rows import Row, read_rows
from sfumato.errors import DataError, SfumatoError
from sfumato.evals.evaluator import Sample, Task
from sfumato.evals.judging import matches, validator
from sfumato.text.fields import expect
from sfumato.text.messages import read_turns


def data_tasks(
    path: Path,
    schema: dict[str, Any] | None,
    system: str | None,
    limit: int | None,
    must_score: bool = True,
    columns: Columns = STANDARD,
) -> list[Task]:
    """The rows as they are; and those with a schema, or all if `schema` is given, once more with it enforced."""
    validator_of: Callable[[str], Callable[[str], bool]] = cache(lambda spelled: validator(json.loads(spelled)))
    free, enforced = list[Sample](), list[Sample]()
    file = read_rows(path, columns=columns)
    for number, row in enumerate(file.rows):
        own, tools = row.data("schema"), row.data("tools")
        try:
            row_schema = schema if own is None else expect(own, dict, "schema")
            is_valid = None if row_schema is None else validator_of(json.dumps(row_schema))
            expected = _expected(row, may_lack=row_schema is not None or not must_score)
        except SfumatoError as error:
            raise DataError(f"{row.where}: {error}") from None
        preamble = [{"role": "system", "content": system}] if system and row.messages[0]["role"] != "system" else []
        arguments, options = (preamble + row.messages,), {"tools": tools}
        sample = Sample(number, arguments, expected, options, judge=matches, is_valid=is_valid, source=row.where)
        if limit is None or number < limit:
            free.append(sample)
            enforced += [] if row_schema is None else [replace(sample, options=options | {"schema": row_schema})]
    for note in file.notes(_unused):
        warnings.warn(note, stacklevel=2)
    return [Task(name, samples) for name, samples in (("data", free), ("data-schema", enforced)) if samples]


def _unused(row: Row) -> list[str]:
    has_thought = bool(row.response and row.response.get("reasoning_content"))
    return [name for name in row.unread() if name != "schema"] + ["reasoning of the response"] * has_thought


def _expected(row: Row, may_lack: bool) -> str | None:
    if not row.messages:
        raise DataError("plain text has no prompt to answer; a row needs a prompt or messages")
    if row.response is None:
        if not may_lack:
            raise DataError("there is nothing to score the reply by; give the row a response or a schema")
        return None
    answer = read_turns([*row.messages, row.response])[-1]
    if answer.calls:
        raise DataError("the response is a tool call, and only text can be scored")
    return "".join(answer.texts)
