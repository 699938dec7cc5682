"""From a file's rows to jobs. A job is plain data, so any process can run it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sfumato.data import layouts
from sfumato.data.columns import STANDARD, Columns, fields_in, filled
from sfumato.data.embedded import as_text
from sfumato.data.files import STANDARD_INPUT
from sfumato.data.records import column_name, records
from sfumato.data.rows import named, row_of
from sfumato.data.tool_use import Json
from sfumato.errors import DataError, PromptError
from sfumato.text.fields import expect, plain
from sfumato.text.images import Located


@dataclass(frozen=True)
class Job:
    """It has `messages`, or a `url`, or an `error`."""

    id: Any
    where: str
    messages: list[Json] = field(default_factory=list)
    options: Json = field(default_factory=dict)  # the row's own keywords of `generate`; or the body for its `url`
    url: str | None = None  # of a request in OpenAI's batch format
    error: str | None = None

    def seed(self, base: int) -> int:
        """The same wherever and whenever the row runs. It is short enough for any reader of JSON."""
        return int.from_bytes(hashlib.sha256(f"{base} {as_text(self.id)}".encode()).digest()[:6])


@dataclass(frozen=True)
class JobReader:
    path: Path
    columns: Columns = STANDARD
    id_column: str | None = None
    system: str | None = None  # for rows that have none
    images: Sequence[str] = ()  # paths, which may name columns as a template does

    def __iter__(self) -> Iterator[Job]:
        """One for each row, good or bad. The first good one tells whether the file is in OpenAI's format."""
        are_requests = None
        for number, (where, record) in enumerate(self._records(), 1):
            if isinstance(record, DataError):
                yield Job(number, where, error=str(record))
                continue
            if are_requests is None and isinstance(record, dict):
                are_requests = "custom_id" in record and isinstance(record.get("body"), dict)
            own_id = number
            try:
                own_id = self._id(record, "custom_id" if are_requests else self.id_column, number)
                job = _request(own_id, where, record) if are_requests else self._job(own_id, where, record)
            except PromptError as error:
                job = Job(own_id, where, error=f"{where}: {error}")
            except DataError as error:
                job = Job(own_id, where, error=str(error))
            yield job

    def count(self) -> int | None:
        """Reads a file through, so that what spoils all of it is found before any work. None for a pipe."""
        return sum(1 for _ in self._records()) if self.path != STANDARD_INPUT and self.path.is_file() else None

    def _records(self) -> Iterator[tuple[str, Any]]:
        headers = self.columns.headers | {name for image in self.images for name in fields_in(image)}
        return records(self.path, headers, unique_keys=True, or_lines=True)

    def _id(self, record: Any, column: str | None, number: int) -> Any:
        cells = {column_name(name): value for name, value in record.items()} if isinstance(record, dict) else {}
        if column and column_name(column) not in cells:
            raise PromptError(f"there is no column {column!r:.40}, for the row's id")
        own = cells.get(column_name(column or "id"))
        return number if own in (None, "") else plain(own, "its id")

    def _job(self, own_id: Any, where: str, record: Any) -> Job:
        if isinstance(record, str):  # all of a line, or a JSON string, is whichever column is asked for
            record = dict.fromkeys(self.columns.of_prompt or ["prompt"], record)
            columns = Columns(self.columns.template or f"{{{next(iter(record))}}}")  # so that it stays text
        else:
            columns = self.columns
        fields, blank = named(record)
        paths = (os.path.expanduser(filled(one, fields, blank)) for one in self.images)
        images = [Located({"type": "image", "image": Path(path)}, path) for path in paths]
        if not (standard := layouts.prompt_only(columns.mapped(fields, blank)[0], blank)).keys() & _PROMPTING:
            if empty := [name for name in blank if name in layouts.ASKING]:
                raise PromptError(f"the column {empty[0]!r} is empty")
            found = ", ".join(f"{name!r:.30}" for name in list(fields)[:8]) or "no column"
            raise PromptError(f"there is no prompt among {found}; name it with --prompt-column or --template")
        row = row_of(where, standard)
        opening = self.system and row.messages[0]["role"] != "system"
        own = {name: row.data(name) for name in ("schema", "tools")} | {"images": images or None}
        options = own | {"system": self.system if opening else None}
        return Job(own_id, where, row.messages, {name: value for name, value in options.items() if value is not None})


_PROMPTING = {*layouts.CHATS, *layouts.PROMPTS}


def _request(own_id: Any, where: str, record: Any) -> Job:
    body = expect(expect(record, dict, "the row").get("body"), dict, "body")
    if record.get("method", "POST") != "POST":
        raise PromptError("method must be POST")
    return Job(own_id, where, options=body, url=expect(record.get("url", "/v1/chat/completions"), str, "url"))
