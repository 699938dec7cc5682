"""Writes a reply's events as JSON Lines, for tools that replay or study a run. docs/cli.md gives the format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TextIO

import sfumato
from sfumato.cli.output_files import Output
from sfumato.outputs import as_data

if TYPE_CHECKING:
    from sfumato.decoding import Request
    from sfumato.llm import LLM
    from sfumato.outputs import Event

VERSION = 1


class Trace:
    """An earlier file stays until the first line is written, so a command that fails before that has cost nothing."""

    def __init__(self, path: Path, inputs: Iterable[Path | None]) -> None:
        self._output = Output("the trace", path, inputs)
        self._file: TextIO | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._file or not failure:  # after a success, an earlier trace must not pass for this run's
            with self._output.errors_named():
                self._opened().close()

    def begin(self, llm: "LLM", request: "Request") -> None:
        self._llm = llm
        header = {"format": "sfumato-trace", "version": VERSION, "sfumato": sfumato.__version__}
        self._write({**header, "backend": llm.backend, "prompt_ids": request.prompt, "mode": request.params.mode})

    def add(self, event: "Event") -> None:
        record = {"event": type(event).__name__.lower(), **as_data(event, self._llm.detokenize)}
        if record["event"] == "commit":  # so that a reader can label positions without the tokenizer
            record["tokens"] = [self._llm.detokenize([token]) for token in record["token_ids"]]
        self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        with self._output.errors_named():
            self._opened().write(json.dumps(record, separators=(",", ":")) + "\n")

    def _opened(self) -> TextIO:
        self._file = self._file or self._output.open()
        return self._file
