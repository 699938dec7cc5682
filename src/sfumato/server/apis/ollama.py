"""Ollama's /api/chat and /api/generate."""

from collections.abc import AsyncGenerator, Sequence
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.outputs import Commit, Reply, ToolCall
from sfumato.server.apis.ollama_input import GenerateBody, OllamaBody, OllamaChatBody
from sfumato.server.apis.tokens import Tokens
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, admit, off_loop, service_of
from sfumato.server.wire import Encoded, Json, LineStream, line

router = APIRouter(route_class=Route)


@router.post("/api/chat", summary="Chat, as Ollama's API")
async def chat(body: OllamaChatBody, http: Request) -> Response:
    if not body.messages:
        return _loaded(body, http)
    return await _Answer(body, await admit(http, await off_loop(http, body.request))).response()


@router.post("/api/generate", summary="Answer a prompt or fill a hole, as Ollama's API")
async def generate(body: GenerateBody, http: Request) -> Response:
    if not (body.prompt or body.suffix or body.images):
        return _loaded(body, http)
    request = await off_loop(http, lambda: body.request(service_of(http).processor))
    return await _Answer(body, await admit(http, request)).response()


class _Answer:
    def __init__(self, body: OllamaBody, handle: RequestHandle) -> None:
        self.body, self.handle, self.tokens = body, handle, Tokens(handle.processor.chat_format)

    async def response(self) -> Response:
        if self.body.stream is not False:  # the client fails on a blank line, so a ping is a piece with no text
            return LineStream(self._lines(), lambda: line(_piece(self.body, self.handle.model)))
        reply = await self.handle.result()
        return Json(await self._written(reply) | self._totals(reply))

    async def _lines(self) -> AsyncGenerator[bytes, None]:
        calls = 0
        async for event in self.handle:
            if not isinstance(event, Commit):
                yield line(_piece(self.body, self.handle.model) | self._totals(event.reply))
            elif event.text or event.thought or event.tool_calls or event.logprobs:
                yield line(await self._written(event, calls))
                calls += len(event.tool_calls)

    async def _written(self, event: Commit | Reply, calls_before: int = 0) -> dict[str, Any]:
        piece = _piece(self.body, self.handle.model, event.text, event.thought, event.tool_calls, calls_before)
        rows = await self.tokens.rows(event)
        return piece | ({"logprobs": Encoded.of_list(rows)} if rows else {})

    def _totals(self, reply: Reply) -> dict[str, Any]:
        total, prefill = (round(1e9 * seconds) for seconds in (reply.timings.total, reply.timings.prefill))
        return {
            "done": True,
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            "total_duration": total,
            "load_duration": 0,
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": prefill,
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": max(1, total - prefill),  # clients divide by it
            "sfumato": self.handle.report(reply),
        }


def _loaded(body: OllamaBody, http: Request) -> Response:
    """An empty request loads a model. It may also ask to unload one, which this server never does."""
    return Json(_piece(body, service_of(http).model_named(body.model)) | {"done": True, "done_reason": "load"})


def _piece(
    body: OllamaBody, model: str, text: str = "", thought: str = "", calls: Sequence[ToolCall] = (), first: int = 0
) -> dict[str, Any]:
    head = {"model": model, "created_at": datetime.now(UTC).isoformat(), "done": False}
    more: dict[str, Any] = {"thinking": thought} if thought else {}
    if calls:
        more["tool_calls"] = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": call.arguments}}
            for index, call in enumerate(calls, first)
        ]
    if isinstance(body, GenerateBody):
        return head | {"response": text} | more
    return head | {"message": {"role": "assistant", "content": text} | more}
