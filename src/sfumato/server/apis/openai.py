"""What OpenAI's chat and text completions share: their common fields, and the wrapping of an answer."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Request
from pydantic import Field

from sfumato.errors import OptionError
from sfumato.outputs import Reply
from sfumato.server.bodies import Part, SamplingBody
from sfumato.server.request import GenerationRequest
from sfumato.server.service import RequestHandle, admit, timings
from sfumato.server.settings import MAX_CHOICES
from sfumato.server.wire import DONE, sse

Frames = AsyncGenerator[bytes, None]


class StreamOptions(Part):
    include_usage: bool | None = None


class OpenAIBody(SamplingBody):
    max_tokens: Annotated[int, Field(ge=-1)] | None = Field(None, description="Clamped to the context. -1 is no limit.")
    stop: str | list[str] | None = None
    n: Annotated[int, Field(ge=1, le=1)] | None = None
    stream_options: StreamOptions | None = None


class Envelope:
    """One answer's id and totals, around its choices. Its `timings` and `sfumato` are the first choice's."""

    def __init__(self, handles: Sequence[RequestHandle], body: OpenAIBody, prefix: str, kind: str) -> None:
        self._handles, self._wants_usage = handles, bool(body.stream_options and body.stream_options.include_usage)
        name = handles[0].model
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": name}
        self._ended: dict[int, tuple[Reply, int]] = {}  # with the count of its thought's tokens

    def chunk(self, choice: dict[str, Any], index: int = 0) -> bytes:
        return sse(self._head | {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | choice]})

    def finish(self, choice: dict[str, Any], reply: Reply, thought_tokens: int, index: int = 0) -> dict[str, Any]:
        self._ended[index] = reply, thought_tokens
        return {"index": index, "logprobs": None, "finish_reason": reply.finish_reason} | choice

    def whole(self, choices: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Of those that `finish` returned."""
        answer = self._last(choices) | {"usage": self._usage()}
        notes = answer["sfumato"]["notes"]
        notes += [
            f"choice {at}: {note}"
            for at, (reply, _) in sorted(self._ended.items())
            for note in reply.notes
            if note not in notes
        ]
        return answer

    def ending(self, choice: dict[str, Any]) -> bytes:
        """The chunk for what `finish` returned."""
        return sse(self._last([choice]))

    async def stream(self, choices: Sequence[Frames]) -> Frames:
        async with aclosing(choices[0] if len(choices) == 1 else _merged(choices)) as frames:
            async for frame in frames:
                yield frame
        yield sse(self._head | {"choices": [], "usage": self._usage()}) * self._wants_usage + DONE

    def _last(self, choices: Sequence[dict[str, Any]]) -> dict[str, Any]:
        index = choices[0]["index"]
        handle, (reply, _) = self._handles[index], self._ended[index]
        return self._head | {"choices": choices, "timings": timings(reply), "sfumato": handle.report(reply)}

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many replies it has."""
        prompts = [reply.usage for at, (reply, _) in self._ended.items() if not self._handles[at].request.choice]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(reply.usage.completion_tokens for reply, _ in self._ended.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
            "completion_tokens_details": {"reasoning_tokens": sum(thought for _, thought in self._ended.values())},
        }


async def admit_each(http: Request, requests: Sequence[GenerationRequest], n: int | None) -> list[RequestHandle]:
    """`n` replies to each, which share passes as any requests do."""
    if len(requests) * (n or 1) > MAX_CHOICES:
        raise OptionError(f"a request may ask for at most {MAX_CHOICES} replies; send several, side by side")
    return [await admit(http, replace(request, choice=choice)) for request in requests for choice in range(n or 1)]


async def together(work: Iterable[Awaitable[dict[str, Any]]]) -> list[dict[str, Any]]:
    """As `asyncio.gather`, but one's failure ends the others."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def _merged(streams: Sequence[Frames]) -> Frames:
    """Each one's frames, in the order in which they are made."""
    made: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(1)

    async def read(stream: Frames) -> None:
        try:
            async with aclosing(stream):
                async for frame in stream:
                    await made.put(frame)
            await made.put(None)
        except Exception as error:
            await made.put(error)

    tasks = [asyncio.create_task(read(stream)) for stream in streams]
    try:
        for _ in tasks:
            while (frame := await made.get()) is not None:
                if isinstance(frame, Exception):
                    raise frame
                yield frame
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running)
