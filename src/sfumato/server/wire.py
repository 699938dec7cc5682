"""The kinds of answer: one JSON value, server-sent events, or lines of JSON."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sfumato.server.errors import ApiError, Dialect, explain
from sfumato.server.workers import paced

DONE = b"data: [DONE]\n\n"
FAILURE = "sfumato.failure"  # in a request's scope, for the log: a stream fails after its 200
_COMMENT = b": keep-alive\n\n"
_MAX_UNSENT = 32  # frames; then a slow reader holds up its own request
_PLACE = secrets.token_hex()  # stands for an `Encoded`; no client sees it, so none can spell it
# In ASCII, since some clients also split lines at U+2028 and its like.
_STYLE: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False}


@dataclass(frozen=True)
class Encoded:
    """A part of an answer that is JSON already. `json.dumps` stops every thread, so what may be long is made so."""

    data: bytes

    @staticmethod
    def of_list(items: Iterable[bytes]) -> "Encoded":
        return Encoded(b"[%b]" % b",".join(items))

    @staticmethod
    async def of(value: Any) -> "Encoded":
        words = json.JSONEncoder(**_STYLE).iterencode(value)
        return Encoded(b"".join(await paced(iter(lambda: "".join(islice(words, 256)).encode(), b""))))


def encoded(data: Any) -> bytes:
    return b"".join(_pieces(data))


def _pieces(data: Any) -> list[bytes]:
    parts: list[bytes] = []

    def place(part: Encoded) -> str:
        parts.append(part.data)
        return _PLACE

    first, *rest = json.dumps(data, default=place, **_STYLE).encode().split(f'"{_PLACE}"'.encode())
    return [first, *(piece for pair in zip(parts, rest, strict=True) for piece in pair)]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encoded(content)


def refusal(error: ApiError, scope: Scope) -> Json:
    return Json(error.body(Dialect.of(scope)), error.status, error.headers)


def sse(data: Any, event: str | None = None) -> bytes:
    return b"".join([f"event: {event}\n".encode() if event else b"", b"data: ", *_pieces(data), b"\n\n"])


class EventStream(Response):
    """Sends `frames` as they come, `ping` into any silence, and an error in the route's own shape if they raise."""

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[bytes, None], ping: bytes | Callable[[], bytes] = _COMMENT) -> None:
        self.frames, self.ping = frames, ping if callable(ping) else lambda: ping
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        interval, more = scope["app"].state.service.settings.keep_alive, True
        ready: asyncio.Queue[bytes | None] = asyncio.Queue(_MAX_UNSENT)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        making = asyncio.create_task(self._make(ready, scope))
        try:
            while more:
                try:
                    async with asyncio.timeout(interval):
                        batch = [await ready.get()]
                except TimeoutError:
                    batch = [self.ping()] if ready.empty() else []  # a ping may be numbered, so it must not overtake
                batch += [ready.get_nowait() for _ in range(ready.qsize())]  # one write costs more than many frames
                more = batch[-1] is not None
                await send({"type": "http.response.body", "body": b"".join(filter(None, batch)), "more_body": more})
        finally:
            if making.cancel():
                await asyncio.wait([making])

    async def _make(self, ready: asyncio.Queue[bytes | None], scope: Scope) -> None:
        try:
            async with aclosing(self.frames):
                async for frame in self.frames:
                    await ready.put(frame)
        except Exception as error:
            failure = scope[FAILURE] = explain(error)
            await ready.put(self._failed(failure, Dialect.of(scope)))
        await ready.put(None)

    def _failed(self, failure: ApiError, dialect: Dialect) -> bytes:
        return sse(failure.body(dialect), "error" if dialect is Dialect.ANTHROPIC else None)


def line(data: Any) -> bytes:
    return encoded(data) + b"\n"


class LineStream(EventStream):
    media_type = "application/x-ndjson"

    def _failed(self, failure: ApiError, dialect: Dialect) -> bytes:
        return line(failure.body(dialect))
