"""The page's files and its stream. None of it is public API, so none of it is in the OpenAPI document."""

from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.decoding import Task
from sfumato.engine import InputProcessor
from sfumato.server.errors import ApiError
from sfumato.server.playground.frames import Frames
from sfumato.server.playground.runs import Run, task_of
from sfumato.server.request import Custom, GenerationRequest
from sfumato.server.routing import Route
from sfumato.server.service import admit, service_of
from sfumato.server.wire import EventStream, sse
from sfumato.server.workers import Cost

router = APIRouter(route_class=Route, include_in_schema=False)

# Not `mimetypes`: on Windows it asks the registry, which often calls a script plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}
_PAGE = _FILES.pop("index.html")
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return _served(_PAGE)


@router.get("/playground/{name}")
async def file(name: str) -> Response:
    if name not in _FILES:
        raise ApiError(404, f"the playground has no file {name!r:.60}")
    return _served(_FILES[name])


@router.post("/playground/run")
async def run(body: Run, http: Request) -> Response:
    service = service_of(http)

    if body.mode in (None, "auto"):  # the page is there to show a canvas, even where that is not the quickest way
        body = body.model_copy(update={"mode": "diffusion" if service.processor.config.diffuses else "causal"})

    def crowded() -> bool:
        return sum(not sequence.finished for sequence in service.engine.sequences) > 1

    def build(processor: InputProcessor) -> Task[Any, None]:
        return task_of(body, processor, crowded)

    handle = await admit(http, GenerationRequest(Custom(build, Cost.SECONDS), body))
    frames = Frames(service.processor, body.max_tokens, commits_drafts=body.task != "fill" and body.mode == "diffusion")

    async def stream() -> AsyncGenerator[bytes, None]:
        async for event in handle:
            yield sse(frames.of(event))

    return EventStream(stream())


def _served(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_TYPES[path.suffix])
