"""All that a process needs to answer jobs, as plain data."""

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from sfumato.batch.jobs import Job
from sfumato.data.tool_use import Json
from sfumato.server.settings import Settings

if TYPE_CHECKING:
    from sfumato.llm import LLM


class Answerer(Protocol):
    def rows(self, jobs: Iterable[Job]) -> Generator[Json, None, None]: ...


@dataclass(frozen=True)
class BatchSettings:
    load: Json  # keywords of `Loader`
    options: Json = field(default_factory=dict)  # keywords of `generate`
    server: Settings | None = None  # for jobs in OpenAI's format

    def worker(self, llm: "LLM") -> Answerer:
        if self.server:
            from sfumato.batch.requests import RequestWorker

            return RequestWorker(llm, self.server, self.options.get("seed", 0))
        from sfumato.batch.worker import Worker

        llm.processor.generate("Hello", (worker := Worker(llm, self.options)).params).close()  # or every row would fail
        return worker
