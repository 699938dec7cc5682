"""Inception's Mercury routes for editors: fill in the middle, and the next edit."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sfumato.errors import PromptError
from sfumato.outputs import Reply
from sfumato.server.apis.completions import CompletionBody, completions
from sfumato.server.apis.history import text_of
from sfumato.server.apis.next_edit import read_next_edit
from sfumato.server.apis.openai import Envelope, OpenAIBody
from sfumato.server.request import GenerationRequest, Rewrite
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, admit, off_loop, service_of
from sfumato.server.wire import EventStream, Json

router = APIRouter(route_class=Route)


class FimBody(CompletionBody):
    prompt: str


class EditBody(OpenAIBody):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]

    def kind(self, context: int) -> Rewrite:
        """Continue sends a system message first, which tells Mercury what the route itself says here."""
        if self.messages[-1].get("role") != "user":
            raise PromptError("the last of messages must be the user's, with the tagged prompt")
        where = f"messages[{len(self.messages) - 1}].content"
        return read_next_edit(text_of(self.messages[-1].get("content"), where), context)


@router.post("/v1/fim/completions", summary="Fill a hole, as Mercury's API")
async def fim(body: FimBody, http: Request) -> Response:
    body.suffix = body.suffix or ""  # without one, the hole is at the end of the file
    return await completions(body, http)


@router.post("/v1/edit/completions", summary="Predict the next edit, as Mercury's API")
async def edit(body: EditBody, http: Request) -> Response:
    kind = await off_loop(http, lambda: body.kind(service_of(http).llm.context))
    # A stop string would end the region early, and the editor would delete the rest.
    unused = ["stop"] * bool(body.stop) + ["messages[:-1]"] * (len(body.messages) > 1)
    handle = await admit(http, GenerationRequest(kind, body, body.max_tokens, None, unused=unused))
    if body.stream:
        envelope = Envelope([handle], body, "edit", "edit.completion.chunk")
        return EventStream(envelope.stream([_frames(handle, envelope)]))
    reply: Reply = await handle.result()
    message = {"role": "assistant", "content": _fenced(reply)}
    envelope = Envelope([handle], body, "edit", "edit.completion")
    answer = envelope.whole([envelope.finish({"message": message}, reply, 0)])
    return Json(answer | ({"warning": "; ".join(reply.notes)} if reply.notes else {}))


async def _frames(handle: RequestHandle, envelope: Envelope) -> AsyncGenerator[bytes, None]:
    yield envelope.chunk({"delta": {"role": "assistant", "content": ""}})
    reply: Reply = await handle.result()
    yield envelope.chunk({"delta": {"content": _fenced(reply)}})
    yield envelope.ending(envelope.finish({"delta": {}}, reply, 0))


def _fenced(reply: Reply) -> str:
    """Editors cut at the first fence and the last, and expect exactly these two whatever the code holds."""
    return "```\n" + reply.text.removesuffix("\n") + "\n```"
