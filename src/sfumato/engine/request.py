"""A request, and the reply that grows from it canvas by canvas."""

import threading
from dataclasses import dataclass, field
from itertools import takewhile

from sfumato.config import SamplerConfig
from sfumato.engine.events import Commit, FinishReason
from sfumato.model import Progress
from sfumato.text import ReplyParser, ToolCall


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int
    sampler: SamplerConfig
    stop_ids: frozenset[int]
    parser: ReplyParser | None  # None for a model that has no tokenizer
    drafts: bool  # whether anyone wants a Draft after each step
    progress: Progress | None = None  # told how many of the prompt's tokens are in the cache
    cancelled: threading.Event = field(default_factory=threading.Event)


class Answer:
    """Decides where a reply ends. A canvas always has its full length, so the last one has to be cut."""

    def __init__(self, request: Request) -> None:
        self.request, self.parser = request, request.parser
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None

    def preview(self, canvas: list[int]) -> str:
        return self.parser.preview(self._before_stop(canvas)[: self._room]) if self.parser else ""

    def commit(self, canvas: list[int]) -> Commit:
        wanted = self._before_stop(canvas)
        ids = wanted[: self._room]
        stopped = len(wanted) < len(canvas) and len(wanted) <= self._room
        ended = stopped or len(ids) == self._room
        text = ""
        if self.parser:
            text = self.parser.feed(ids)
            if ended or self.parser.stopped:
                text += self.parser.finish()
            if self.parser.stopped:
                ids, stopped = ids[: self.parser.consumed - len(self.ids)], True
        self.ids += ids
        if stopped:
            self.finish_reason = "tool_calls" if self.parts[2] else "stop"
        elif ended:
            self.finish_reason = "length"
        return Commit(text, ids)

    @property
    def parts(self) -> tuple[str, str, list[ToolCall]]:
        """The answer's text, the thought and the tool calls."""
        return (self.parser.text, self.parser.thought, self.parser.tool_calls) if self.parser else ("", "", [])

    @property
    def _room(self) -> int:
        return self.request.max_tokens - len(self.ids)

    def _before_stop(self, canvas: list[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self.request.stop_ids, canvas))
