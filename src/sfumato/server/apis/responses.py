"""OpenAI's Responses API, which Codex speaks. Nothing is stored, so each request brings its whole conversation."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.errors import OptionError
from sfumato.outputs import Finished, Reply, ToolCall
from sfumato.server.apis.blocks import Closed, Grown, Kind, Opened, blocks
from sfumato.server.apis.responses_input import Reading, ResponsesBody, read
from sfumato.server.apis.tokens import Tokens
from sfumato.server.errors import ApiError, Dialect, Overflow, explain
from sfumato.server.request import GenerationRequest
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, admit, off_loop, service_of, timings
from sfumato.server.wire import FAILURE, Encoded, EventStream, Json, sse

router = APIRouter(route_class=Route)

_Event = tuple[str, dict[str, Any]]  # its type without "response.", and its fields
_PARTS = {"thought": "reasoning_text", "text": "output_text"}


@router.post("/v1/responses", summary="Chat, as OpenAI's Responses API")
async def responses(body: ResponsesBody, http: Request) -> Response:
    reading = await off_loop(http, lambda: read(body))
    options = {"truncate_prompt_tokens": -1} if body.truncation == "auto" else {}
    request = GenerationRequest(
        reading.chat, body, body.max_output_tokens, body.stop, body.logprobs, unused=reading.unused, options=options
    )
    answer = _Answer(http, body, reading, await _echo(body))
    try:
        handle = await admit(http, request)
    except Overflow as error:
        if not body.stream:
            raise
        return EventStream(_refused(answer, explain(error), http))
    if body.stream:
        # Codex takes a stream of nothing but comments for a dead one.
        return EventStream(
            _frames(answer, handle, http), lambda: answer.frame("in_progress", {"response": answer.response})
        )
    async for _ in answer.events(handle):
        pass
    return Json(answer.response)


async def _echo(body: ResponsesBody) -> dict[str, Encoded]:
    """The parts of the request that several events repeat."""
    fields: dict[str, Any] = {
        "instructions": body.instructions,
        "metadata": body.metadata or {},
        "tools": body.tools or [],
    }
    fields["tool_choice"] = body.tool_choice or "auto"
    try:
        return {name: await Encoded.of(value) for name, value in fields.items()}
    except ValueError:
        raise OptionError("tools or tool_choice holds a number that is too large") from None


async def _frames(answer: "_Answer", handle: RequestHandle, http: Request) -> AsyncGenerator[bytes, None]:
    try:
        async for event in answer.events(handle):
            yield answer.frame(*event)
    except Exception as error:
        yield _failed(answer, explain(error), http)


async def _refused(answer: "_Answer", failure: ApiError, http: Request) -> AsyncGenerator[bytes, None]:
    """Codex compacts its history on this event, and not on a 400."""
    yield answer.frame("created", {"response": answer.response})
    yield _failed(answer, failure, http)


def _failed(answer: "_Answer", failure: ApiError, http: Request) -> bytes:
    http.scope[FAILURE] = failure
    code = (
        failure.code if isinstance(failure, Overflow) else "server_error" if failure.status >= 500 else "invalid_prompt"
    )
    cause = {"code": code, "message": failure.wording(Dialect.OPENAI)}
    return answer.frame("failed", {"response": answer.response | {"status": "failed", "error": cause}})


class _Answer:
    """`response` is complete once `events` has run out."""

    def __init__(self, http: Request, body: ResponsesBody, reading: Reading, echo: dict[str, Encoded]) -> None:
        self.reading, self.parallel, service = reading, body.parallel_tool_calls is not False, service_of(http)
        self.output: list[dict[str, Any]] = []
        self.item_id, self.numbers = "", count()
        in_thought = reading.chat.thinks(service.processor) and reading.after_result
        self.tokens = Tokens(service.processor.chat_format, in_thought)
        self.response: dict[str, Any] = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_named(body.model),
            "status": "in_progress",
            "output": self.output,
            "max_output_tokens": body.max_output_tokens,
            "parallel_tool_calls": self.parallel,
            **echo,
            "store": False,
            "truncation": body.truncation or "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    def frame(self, name: str, fields: dict[str, Any]) -> bytes:
        return sse({"type": f"response.{name}", "sequence_number": next(self.numbers), **fields}, f"response.{name}")

    async def events(self, handle: RequestHandle) -> AsyncGenerator[_Event, None]:
        yield "created", {"response": self.response}
        yield "in_progress", {"response": self.response}
        async for step in blocks(handle, thoughts=True, parallel=self.parallel, tokens=self.tokens):
            if isinstance(step, Finished):
                self.response |= self._ending(handle, step.reply)
                yield self.response["status"], {"response": self.response}
            else:
                for event in self._call(step) if isinstance(step, ToolCall) else self._writing(step):
                    yield event

    def _writing(self, step: Opened | Grown | Closed) -> Iterator[_Event]:
        kind = step.kind
        extra = {"logprobs": Encoded.of_list([] if isinstance(step, Opened) else step.rows)} if kind == "text" else {}
        match step:
            case Opened():
                self.item_id = _new_id("msg" if kind == "text" else "rs")
                yield self._item("added", _holder(kind, []), "in_progress")
                yield self._inside("content_part.added", content_index=0, part=_part(kind, "", extra))
            case Grown(_, text):
                yield self._inside(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **extra)
            case Closed(_, text, _, cut_off):
                part = _part(kind, text, extra)
                yield self._inside(f"{_PARTS[kind]}.done", content_index=0, text=text, **extra)
                yield self._inside("content_part.done", content_index=0, part=part)
                yield self._item("done", _holder(kind, [part]), "incomplete" if cut_off else "completed")

    def _call(self, call: ToolCall) -> Iterator[_Event]:
        item = self.reading.toolbox.item(call)
        key, prefix = ("input", "ctc") if "input" in item else ("arguments", "fc")
        self.item_id = _new_id(prefix)
        yield self._item("added", item | {key: ""}, "in_progress")
        yield self._inside(f"{item['type']}_{key}.delta", delta=item[key])
        yield self._inside(f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]})
        yield self._item("done", item, "completed")

    def _item(self, event: str, fields: dict[str, Any], status: str) -> _Event:
        item, index = {"id": self.item_id, **fields, "status": status}, len(self.output)
        if event == "done":
            self.output.append(item)
        return f"output_item.{event}", {"output_index": index, "item": item}

    def _inside(self, event: str, /, **fields: Any) -> _Event:
        return event, {"item_id": self.item_id, "output_index": len(self.output), **fields}

    def _ending(self, handle: RequestHandle, reply: Reply) -> dict[str, Any]:
        usage, cut_off = reply.usage, reply.finish_reason == "length"
        return {
            "status": "incomplete" if cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.tokens.of_thought},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            "timings": timings(reply),
            "sfumato": handle.report(replace(reply, notes=self.reading.notes + reply.notes)),
        }


def _holder(kind: Kind, content: list[dict[str, Any]]) -> dict[str, Any]:
    if kind == "thought":
        return {"type": "reasoning", "summary": [], "content": content}
    return {"type": "message", "role": "assistant", "content": content}


def _part(kind: Kind, text: str, extra: dict[str, Encoded]) -> dict[str, Any]:
    return {"type": _PARTS[kind], "text": text, **extra, **({"annotations": []} if kind == "text" else {})}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"
