"""The two kinds of answer: one JSON value, or server-sent events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sfumato.server.errors import ApiError, Dialect, explain

DONE = b"data: [DONE]\n\n"
FAILURE = "sfumato.failure"  # in a request's scope, for the log: a stream fails after its 200


def _encoded(data: Any) -> bytes:
    """In ASCII, since some clients also split lines at U+2028 and its like."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).encode()


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _encoded(content)


def refusal(error: ApiError, path: str) -> Json:
    return Json(error.body(Dialect.of(path)), error.status, error.headers)


def sse(data: Any, event: str | None = None) -> bytes:
    return (f"event: {event}\n".encode() if event else b"") + b"data: " + _encoded(data) + b"\n\n"


class EventStream(Response):
    """Sends `frames` as they come, `ping` into any silence, and an error in the route's own shape if they raise."""

    media_type = "text/event-stream"

    def __init__(self, frames: AsyncGenerator[bytes, None], ping: bytes = b": keep-alive\n\n") -> None:
        self.frames, self.ping, self.status_code, self.background = frames, ping, 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        interval, last = scope["app"].state.service.settings.keep_alive, time.monotonic()

        async def write(frame: bytes) -> None:
            nonlocal last
            last = time.monotonic()
            await send({"type": "http.response.body", "body": frame, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(last + interval - time.monotonic())
                if time.monotonic() >= last + interval:
                    await write(self.ping)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pinging, ending = asyncio.create_task(keep_alive()), b""
        try:
            async with aclosing(self.frames):
                async for frame in self.frames:
                    await write(frame)
        except Exception as error:
            failure, dialect = explain(error), Dialect.of(scope["path"])
            ending = sse(failure.body(dialect), "error" if dialect is Dialect.ANTHROPIC else None)
            scope[FAILURE] = failure
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": ending})
