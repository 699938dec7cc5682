"""OpenAI's /v1/chat/completions, with Mercury's `diffusing`."""

import json
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.errors import PromptError
from sfumato.outputs import Commit, Draft, Reply, ToolCall
from sfumato.server.apis.chat_input import ChatBody, Reading, read
from sfumato.server.apis.openai import Envelope, Frames, admit_each, together
from sfumato.server.apis.tokens import Tokens
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, off_loop
from sfumato.server.wire import Encoded, EventStream, Json
from sfumato.text.custom_tools import input_of
from sfumato.text.history import read_history
from sfumato.text.images import replaced
from sfumato.text.messages import RESULT_ROLES

router = APIRouter(route_class=Route)


@router.post("/v1/chat/completions", summary="Chat, as OpenAI's API")
async def chat(body: ChatBody, http: Request) -> Response:
    reading = await off_loop(http, lambda: read(body))
    try:
        handles = await admit_each(http, [reading.request], body.n)
    except PromptError:
        await off_loop(http, lambda: _check_as_sent(body.messages))
        raise
    envelope = Envelope(handles, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    choices = [_Choice(index, handle, body, reading, envelope) for index, handle in enumerate(handles)]
    if body.stream:
        return EventStream(envelope.stream([choice.frames() for choice in choices]))
    return Json(envelope.whole(await together(choice.whole() for choice in choices)))


class _Choice:
    def __init__(self, index: int, handle: RequestHandle, body: ChatBody, reading: Reading, envelope: Envelope) -> None:
        self.index, self.handle, self.body, self.reading, self.envelope = index, handle, body, reading, envelope
        processor, last = handle.service.processor, body.messages[-1]
        after_result = last.get("role") in RESULT_ROLES or bool(last.get("tool_calls"))  # the prompt opens the thought
        self.tokens = Tokens(processor.chat_format, in_thought=reading.chat.thinks(processor) and after_result)
        self.parallel = body.parallel_tool_calls is not False and not body.functions
        self.thoughts = body.include_reasoning is not False

    async def whole(self) -> dict[str, Any]:
        reply = self._limited(await self.handle.result())
        text = self.reading.echoed + reply.text + self.body.last_words(reply)
        message: dict[str, Any] = {"role": "assistant", "content": text or (None if reply.tool_calls else "")}
        if reply.thought and self.thoughts:
            message["reasoning_content"] = reply.thought
        if reply.tool_calls:
            message |= self._calls([self._call(call) for call in reply.tool_calls])
        return self._finish({"message": message, "logprobs": _logprobs(await self.tokens.rows(reply))}, reply)

    async def frames(self) -> Frames:
        text = shown = self.reading.echoed
        calls, diffusing = 0, self.body.diffusing
        yield self._chunk({"role": "assistant", "content": text})
        async for event in self.handle:
            if isinstance(event, Draft):
                if shown != (shown := text + event.text):
                    yield self._chunk({"content": shown})
            elif isinstance(event, Commit):
                text += event.text
                # One kind to a chunk, in the order of a reply: some clients read only one field of a delta.
                if event.thought and self.thoughts:
                    yield self._chunk({"reasoning_content": event.thought})
                rows = await self.tokens.rows(event)
                if text != shown or event.text or rows:
                    yield self._chunk({"content": text if diffusing else event.text}, rows)
                    shown = text
                for call in event.tool_calls:
                    if not calls or self.parallel:
                        yield self._chunk(self._calls([{"index": calls} | self._call(call)]))
                    calls += 1
            else:
                if more := self.body.last_words(event.reply):
                    yield self._chunk({"content": text + more if diffusing else more})
                yield self.envelope.ending(self._finish({"delta": {}}, self._limited(event.reply)))

    def _chunk(self, delta: dict[str, Any], rows: list[bytes] | None = None) -> bytes:
        return self.envelope.chunk({"delta": delta, "logprobs": _logprobs(rows)}, self.index)

    def _finish(self, choice: dict[str, Any], reply: Reply) -> dict[str, Any]:
        if self.body.functions and reply.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return self.envelope.finish(choice, reply, self.tokens.of_thought, self.index)

    def _limited(self, reply: Reply) -> Reply:
        if self.parallel or len(reply.tool_calls) < 2:
            return reply
        field = "functions" if self.body.functions else "parallel_tool_calls"
        note = f"the model made {len(reply.tool_calls)} calls, and {field} allows only the first"
        return replace(reply, tool_calls=reply.tool_calls[:1], notes=[*reply.notes, note])

    def _calls(self, calls: list[dict[str, Any]]) -> dict[str, Any]:
        return {"function_call": calls[0]["function"]} if self.body.functions else {"tool_calls": calls}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name in self.reading.custom:
            return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": input_of(call)}}
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _logprobs(rows: list[bytes] | None) -> dict[str, Any] | None:
    return None if rows is None else {"content": Encoded.of_list(rows), "refusal": None}


def _check_as_sent(messages: list[dict[str, Any]]) -> None:
    """So that an error counts messages as the client does."""
    read_history(replaced(messages, lambda _: ""), set())
