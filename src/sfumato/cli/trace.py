"""Writes a reply's events as JSON Lines, for tools that replay or study a run. docs/cli.md gives the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import sfumato
from sfumato.engine.events import Event
from sfumato.errors import OptionError

VERSION = 1


class Trace:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._errors_named():
            self._file = path.open("w", encoding="utf-8", newline="\n", buffering=1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._errors_named():
            self._file.close()

    def begin(self, backend: str, prompt_ids: list[int]) -> None:
        header = {"format": "sfumato-trace", "version": VERSION, "sfumato": sfumato.__version__}
        self._write({**header, "backend": backend, "prompt_ids": prompt_ids})

    def add(self, event: Event) -> None:
        # `asdict` copies each number, which is too slow for a draft, so it sees only what is nested.
        self._write({"event": type(event).__name__.lower(), **vars(event)})

    def _write(self, record: dict[str, Any]) -> None:
        with self._errors_named():
            self._file.write(json.dumps(record, default=asdict, separators=(",", ":")) + "\n")

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OptionError(f"cannot write the trace {self._path}: {error.strerror}") from None
