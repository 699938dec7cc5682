"""Runs jobs on one engine, and keeps that full. Each gives one row of results, in the jobs' order."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Any

from sfumato.batch.jobs import Job
from sfumato.data.tool_use import Json
from sfumato.decoding import Task
from sfumato.errors import SfumatoError
from sfumato.llm import LLM
from sfumato.outputs import Event, Finished, Reply, as_data, form_is_unmet
from sfumato.params import SamplingParams


class Worker:
    def __init__(self, llm: LLM, options: Mapping[str, Any]) -> None:
        """`options` are keywords of `generate`. Their seed is mixed with each row's id."""
        self.llm, self.params = llm, SamplingParams(**options)

    def rows(self, jobs: Iterable[Job]) -> Generator[Json, None, None]:
        taken = deque[Job]()

        def tasks() -> Iterable[Task[Event, None]]:
            for job in jobs:
                taken.append(job)
                yield self._task(job)

        with closing(self.llm.loop.each(tasks())) as outcomes:
            for outcome in outcomes:
                job = taken.popleft()
                if isinstance(outcome, Finished):
                    yield self._row(job, outcome.reply)
                elif isinstance(outcome, SfumatoError):
                    yield {"id": job.id, "error": job.error or f"{job.where}: {outcome}"}
                else:  # no fault of the row's, such as a lost GPU: the rest would fail too, and could not be resumed
                    assert isinstance(outcome, Exception)
                    raise outcome

    def _task(self, job: Job) -> Task[Event, None]:
        if job.error:
            raise SfumatoError(job.error)
        yield from self.llm.processor.generate(job.messages, self._params(job))

    def _params(self, job: Job) -> SamplingParams:
        return self.params.updated(job.options | {"seed": job.seed(self.params.seed or 0)})

    def _row(self, job: Job, reply: Reply) -> Json:
        data, given = as_data(reply, self.llm.detokenize), self.params.given() | job.options
        row = {"id": job.id, "text": reply.text}
        if form_is_unmet(reply, given):
            row["error"] = f"{job.where}: {'; '.join(reply.notes) or 'the reply was cut off before its form was whole'}"
        elif "schema" in given and not reply.tool_calls:
            row["parsed"] = reply.parsed
        row |= {name: data[name] for name in ("thought", "tool_calls", "logprobs", "notes") if data[name]}
        counts = {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": reply.usage.completion_tokens}
        return row | {"finish_reason": reply.finish_reason, "seed": reply.seed, "usage": counts}
