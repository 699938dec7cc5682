"""Typed decisions: TypeSafe's System One, and Inception's route with the same body."""

from typing import Any

from fastapi import APIRouter, Request, Response

from sfumato.editing.decide import Decisions
from sfumato.errors import PromptError
from sfumato.server.bodies import Body
from sfumato.server.request import Decide, GenerationRequest
from sfumato.server.routing import Route
from sfumato.server.service import admit
from sfumato.server.wire import Encoded, Json

router = APIRouter(route_class=Route)


class DecisionsBody(Body):
    state: str | dict[str, Any] | list[Any]
    questions: dict[str, Any]
    images: list[str | dict[str, Any]] | None = None
    seed: int | None = None


@router.post("/v1/systemone", summary="Answer typed questions, as TypeSafe's API")
@router.post("/v1/decisions", summary="Answer typed questions, as Inception's API")
async def decide(body: DecisionsBody, http: Request) -> Response:
    if (body.model_extra or {}).get("assets"):  # ignored, they would leave confident answers about a picture never seen
        raise PromptError("assets is not supported; give images, a list of data URLs")
    handle = await admit(
        http, GenerationRequest(Decide(body.state, body.questions, body.seed, body.images or ()), body)
    )
    decisions: Decisions = await handle.result()
    usage = {"input_tokens": decisions.usage.prompt_tokens, "output_tokens": decisions.usage.completion_tokens}
    name, answers = handle.model, await Encoded.of(decisions.answers)
    return Json({"model": name, "answers": answers, "usage": usage, "sfumato": handle.report(decisions)})
