"""Admits requests and runs them."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.requests import Request

from sfumato.checkpoint import hub
from sfumato.decoding import Task
from sfumato.editing.decide import Decisions
from sfumato.errors import ContextError, SfumatoError
from sfumato.llm import LLM
from sfumato.outputs import Finished, Reply
from sfumato.server.budget import Budget, Share, queue_full
from sfumato.server.errors import ApiError, Overflow
from sfumato.server.metrics import Metrics
from sfumato.server.request import GenerationRequest
from sfumato.server.settings import Settings
from sfumato.server.workers import Cost, Workers

Result = TypeVar("Result")
VISIT = "sfumato.visit"  # in a request's scope
_REAL_NAME = re.compile(r"diffusion[\W_]?gemma|gemma[\W_]?diffusion", re.IGNORECASE)  # with any owner, size or tag
LATEST = ":latest"  # Ollama's clients add it to a name
_LONGEST_NAME = 1024
_POLL = 0.002  # seconds


@dataclass
class Visit:
    """What one HTTP request holds. The middleware lets go of it all when that ends, however it ends."""

    share: Share
    body: bytes = b""  # until it is parsed
    size: int = 0  # of the body, unpacked
    notes: list[str] = field(default_factory=list)  # what was repaired in it
    handles: list["RequestHandle"] = field(default_factory=list)


class Service:
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings, self.processor, self.engine = llm, settings, llm.processor, llm.engine
        self.models = {settings.name: llm.processor} | llm.loras
        self.handles: set[RequestHandle] = set()
        self.budget, self.workers = Budget(settings.queue_bytes), Workers()
        self.line = asyncio.Lock()  # of those that wait to enter the engine
        self.metrics = Metrics(self.engine, self.handles, self.budget)
        self.started, self.draining = int(time.time()), False
        self._busy_since = time.monotonic()

    def warm(self) -> None:
        """Before serving: the vocabulary's index, which the first grammar needs, holds the GIL for seconds."""
        with suppress(SfumatoError):  # a request that needs a grammar is told why there is none
            _ = self.processor.structure.vocabulary

    def check_model(self, name: str | None) -> None:
        """Agents send names of their own, so any will do, unless one model would pass for another."""
        name = (name or "")[:_LONGEST_NAME]
        if self.llm.loras and name and name.removesuffix(LATEST) not in self.models:  # a slip must not get the base
            message = f"there is no model {name!r:.80} here, only {', '.join(self.models)}"
            raise ApiError(404, message, "model_not_found", "model")
        if self.settings.is_fallback and (_REAL_NAME.search(name) or hub.release_named(name)):
            message = (
                f"the model {name!r:.80} is not here: this server has only mini, a tiny demonstration model. "
                "Run `sfumato pull` and start the server again, or ask for the model mini"
            )
            raise ApiError(404, message, "model_not_found", "model")

    def model_named(self, name: str | None) -> str:
        """The one of `models` that answers."""
        name = (name or "").removesuffix(LATEST)
        return name if name in self.models else self.settings.name

    def enter(self, request: GenerationRequest, size: int) -> "RequestHandle":
        if self.draining:
            raise ApiError(503, "the server is shutting down", "shutting_down", headers={"Retry-After": "5"})
        if len(self.handles) >= self.settings.queue:
            raise queue_full(f"{len(self.handles):,} requests", Connection="close")  # or it would hold a file
        if not self.engine.sequences:  # a stuck engine keeps its sequences, even when their clients have left
            self._busy_since = time.monotonic()
        self.handles.add(handle := RequestHandle(self, request, size))
        return handle

    @property
    def silence(self) -> float:
        """Seconds for which the engine has had work and finished no pass."""
        if not self.llm.loop.stepping and not any(sequence.runnable for sequence in self.engine.sequences):
            return 0.0
        return time.monotonic() - max(self._busy_since, self.engine.stats.last_pass)


class RequestHandle:
    """An admitted request. Its work starts when its events are first awaited.

    Token ids and a compiled grammar can be thousands of times the size of a body. So a request that has to wait drops
    them once they have shown it to be valid, and makes them again in its turn.
    """

    def __init__(self, service: Service, request: GenerationRequest, size: int) -> None:
        self.service, self.request, self.began = service, request, time.perf_counter()
        self.model = service.model_named(request.body.model)
        self.processor = service.models[self.model]
        self.outcome: Reply | Decisions | None = None
        self.notes: list[str] = []
        self._size = size
        self._events: AsyncGenerator[Any, None] | None = None

    async def prepare(self) -> None:
        task, service = await self._task(), self.service
        self._events = self._watched(None if service.line.locked() or service.engine.scheduler.is_full else task)

    def __aiter__(self) -> AsyncIterator[Any]:
        """Drafts if the request asks for them, Commits, then Finished; or for `Decide`, one Decisions."""
        assert self._events
        return self._events

    async def result(self) -> Any:
        """The `Reply`, or the `Decisions`."""
        async for _ in self:
            pass
        return self.outcome

    def report(self, result: Reply | Decisions | None = None) -> dict[str, Any]:
        """What every answer carries under the key `sfumato`."""
        report: dict[str, Any] = {"ignored": self.request.ignored(self.processor), "notes": list(self.notes)}
        if isinstance(result, Reply):
            report["notes"] += result.notes
            report |= {"mode": result.mode, "seed": result.seed, "steps": result.steps, "repairs": result.repairs}
            report |= {"drafted_tokens": result.drafted_tokens, "accepted_tokens": result.accepted_tokens}
        return report | ({"forward_passes": result.forward_passes} if result else {})

    async def close(self) -> None:
        self.service.handles.discard(self)
        if self._events:
            await self._events.aclose()
            self._events = None  # one that never began refers back to this, and would keep the body

    async def _task(self) -> Task[Any, None]:
        service, request = self.service, self.request
        try:
            return await service.workers.run(lambda: request.task(self.processor), self._size, request.cost)
        except ContextError as error:
            raise Overflow(error, service.llm.context) from None

    async def _watched(self, task: Task[Any, None] | None) -> AsyncGenerator[Any, None]:
        if task is None:
            async with self.service.line:
                while self.service.engine.scheduler.is_full:
                    await asyncio.sleep(_POLL)
                task = await self._task()
        async with aclosing(self.service.llm.loop.astream(task, self.processor.runner)) as events:
            try:
                async for event in events:
                    if isinstance(event, Finished | Decisions):
                        self.outcome = event.reply if isinstance(event, Finished) else event
                        self.service.metrics.finished(self.outcome, time.perf_counter() - self.began)
                        self.service.handles.discard(self)  # before the client can see its answer, and ask again
                    yield event
            except ContextError as error:  # a later hole's prompt is only built on the way
                raise Overflow(error, self.service.llm.context) from None


def service_of(http: Request) -> Service:
    return http.app.state.service


def visit_of(http: Request) -> Visit:
    return http.scope[VISIT]


async def off_loop(http: Request, work: Callable[[], Result], cost: Cost = Cost.ONE_PASS) -> Result:
    """For work that grows with the body."""
    return await service_of(http).workers.run(work, visit_of(http).size, cost)


async def admit(http: Request, request: GenerationRequest) -> RequestHandle:
    """Raises whatever is wrong with the request, so a stream that begins has a valid one."""
    visit = visit_of(http)
    visit.handles.append(handle := service_of(http).enter(request, visit.size))
    handle.notes = visit.notes
    await handle.prepare()
    return handle


def timings(reply: Reply) -> dict[str, float]:
    """As llama.cpp reports them. The rate is of delivered tokens over wall time."""
    usage, prefill = reply.usage, reply.timings.prefill
    parts = {
        "prompt": (usage.prompt_tokens - usage.cached_tokens, prefill),
        "predicted": (usage.completion_tokens, reply.timings.total - prefill),
    }
    result: dict[str, float] = {"cache_n": usage.cached_tokens}
    if reply.drafted_tokens:
        result |= {"draft_n": reply.drafted_tokens, "draft_n_accepted": reply.accepted_tokens}
    for name, (count, seconds) in parts.items():
        result[f"{name}_n"], result[f"{name}_ms"] = count, 1000 * seconds
        result[f"{name}_per_token_ms"] = 1000 * seconds / count if count else 0.0
        result[f"{name}_per_second"] = count / seconds if seconds > 0 else 0.0
    return result
