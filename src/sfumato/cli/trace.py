"""Writes a reply's events as JSON Lines, for tools that replay or study a run. docs/cli.md gives the format."""

import json
from collections.abc import Iterable
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TextIO

import sfumato
from sfumato.cli.output_files import Output

if TYPE_CHECKING:
    from sfumato.decoding import Request
    from sfumato.llm import LLM
    from sfumato.outputs import Event

VERSION = 1


def as_data(record: Any, llm: "LLM") -> dict[str, Any]:
    """An event or a reply for JSON. `asdict` copies each number, which is too slow for a draft."""

    def token(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token_id": token_id, "token": llm.detokenize([token_id]), "logprob": logprob}

    data = {name: as_data(one, llm) if is_dataclass(one) else one for name, one in vars(record).items()}
    if data.get("tool_calls"):
        data["tool_calls"] = [vars(call) for call in record.tool_calls]
    if data.get("logprobs"):
        data["logprobs"] = [
            token(one.token_id, one.logprob) | {"top": [token(*other) for other in one.top]} for one in record.logprobs
        ]
    return data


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
        record = {"event": type(event).__name__.lower(), **as_data(event, self._llm)}
        if record["event"] == "commit":  # so that a reader can label positions without the tokenizer
            record["tokens"] = [self._llm.detokenize([token]) for token in record["token_ids"]]
        self._write(record)

    def _write(self, record: dict[str, Any]) -> None:
        with self._output.errors_named():
            self._opened().write(json.dumps(record, separators=(",", ":")) + "\n")

    def _opened(self) -> TextIO:
        self._file = self._file or self._output.open()
        return self._file
