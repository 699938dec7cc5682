"""Anthropic's Messages API, which Claude Code speaks."""

import json
import uuid
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.engine import InputProcessor
from sfumato.outputs import Finished, Reply, ToolCall, Usage
from sfumato.params import SamplingParams
from sfumato.server.apis.anthropic_input import CountBody, MessagesBody, Reading, read
from sfumato.server.apis.blocks import Closed, Grown, Opened, blocks
from sfumato.server.apis.llama_cpp import MAX_COUNTED
from sfumato.server.errors import ApiError
from sfumato.server.request import Chat, GenerationRequest
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, admit, off_loop, service_of, timings
from sfumato.server.wire import EventStream, Json, sse
from sfumato.server.workers import Cost
from sfumato.text.images import replaced

router = APIRouter(route_class=Route)

_TYPES = {"thought": "thinking", "text": "text"}
_SIGNATURE = "sfumato"  # clients drop a thought that has none; nothing checks it


@router.post("/v1/messages", summary="Chat, as Anthropic's API")
async def messages(body: MessagesBody, http: Request) -> Response:
    reading = await off_loop(http, lambda: read(body))
    request = GenerationRequest(
        reading.chat,
        body,
        body.max_tokens,
        body.stop_sequences,
        unused=reading.unused,
        only_prefill=body.max_tokens == 0,
    )
    answer = _Answer(await admit(http, request), body, reading)
    if body.stream:
        return EventStream(
            (sse(event, event["type"]) async for event in answer.events()), sse({"type": "ping"}, "ping")
        )
    async for _ in answer.events():
        pass
    return Json(answer.message)


@router.post("/v1/messages/count_tokens", summary="Count a prompt's tokens, as Anthropic's API")
async def count_tokens(body: CountBody, http: Request) -> Response:
    """A prompt that is too long for the context is counted too, since that is how a client finds out."""

    def count() -> int:
        reading = read(body)
        text = vars(reading.chat) | {"prompt": replaced(reading.chat.prompt, lambda _: "")}
        if len(json.dumps(text, ensure_ascii=False)) > MAX_COUNTED:
            raise ApiError(413, f"at most {MAX_COUNTED:,} characters can be counted at once")
        return _count(service_of(http).processor, reading.chat)

    return Json({"input_tokens": await off_loop(http, count, Cost.SECONDS)})  # it may have a grammar or an image


def _count(processor: InputProcessor, chat: Chat) -> int:
    note = processor.structure.plan(SamplingParams(schema=chat.schema)).note
    return len(processor.conversation(chat.prompt, SamplingParams(**chat.options(processor)), note, None).ids)


class _Answer:
    """`message` is complete once `events` has run out."""

    def __init__(self, handle: RequestHandle, body: MessagesBody, reading: Reading) -> None:
        self.handle, self.body, self.reading = handle, body, reading
        self.content: list[dict[str, Any]] = []
        self.message: dict[str, Any] = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": handle.model,
            "content": self.content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(0, 0, 0)),  # what the cache held is known only later
        }

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        yield {"type": "message_start", "message": self.message}
        parallel = not (self.body.tool_choice and self.body.tool_choice.disable_parallel_tool_use)
        # A client that asked for no thought takes the first block to be the text.
        async for step in blocks(self.handle, self.reading.chat.think, parallel):
            match step:
                case Opened(kind):
                    yield self._block("start", content_block=_written(_TYPES[kind], "", ""))
                case Grown(kind, text):
                    yield self._block("delta", delta={"type": f"{_TYPES[kind]}_delta", _TYPES[kind]: text})
                case Closed(kind, text):
                    if kind == "thought":
                        yield self._block("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
                    yield self._block("stop")
                    self.content.append(_written(_TYPES[kind], text, _SIGNATURE))
                case ToolCall(call_id, name, arguments):
                    use = {"type": "tool_use", "id": call_id.replace("call_", "toolu_"), "name": name, "input": {}}
                    yield self._block("start", content_block=use)
                    yield self._block(
                        "delta", delta={"type": "input_json_delta", "partial_json": json.dumps(arguments)}
                    )
                    yield self._block("stop")
                    self.content.append(use | {"input": arguments})
                case Finished(reply):
                    ending = {"stop_reason": self._reason(reply), "stop_sequence": reply.stop_string}
                    report = self.handle.report(replace(reply, notes=self.reading.notes + reply.notes))
                    totals = {"usage": _usage(reply.usage), "timings": timings(reply), "sfumato": report}
                    self.message |= ending | totals
                    yield {"type": "message_delta", "delta": ending, **totals}
        yield {"type": "message_stop"}

    def _block(self, event: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"content_block_{event}", "index": len(self.content), **fields}

    def _reason(self, reply: Reply) -> str:
        if reply.finish_reason == "length":
            spent = reply.usage.completion_tokens == self.body.max_tokens
            return "max_tokens" if spent else "model_context_window_exceeded"
        return "tool_use" if reply.tool_calls else "end_turn" if reply.stop_string is None else "stop_sequence"


def _written(kind: str, text: str, signature: str) -> dict[str, Any]:
    return {"type": kind, kind: text} | ({"signature": signature} if kind == "thinking" else {})


def _usage(usage: Usage) -> dict[str, int]:
    """Here the three kinds of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
