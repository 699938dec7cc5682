"""What the server says about itself: its model, its health and its metrics."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from sfumato.params import options_of
from sfumato.server.service import Service, service_of
from sfumato.server.wire import Json
from sfumato.text.formats.base import Plain

router = APIRouter()
_DESCRIPTION = "A local model, served by sfumato"
_FEATURES = ("tools", "json_mode", "structured_outputs", "reasoning", "logprobs")


@router.get("/v1/models", summary="The model and its named adapters, with the context that is really served")
@router.get("/v1/chat/completions/models", include_in_schema=False)
@router.get("/v1/fim/completions/models", include_in_schema=False)
@router.get("/v1/edit/completions/models", include_in_schema=False)
async def models(http: Request) -> Response:
    """OpenAI, Mercury, Anthropic and System One share this route, so it has the fields of each."""
    cards = [_card(service_of(http), name) for name in service_of(http).models]
    briefs = [{"name": one["id"], "description": _DESCRIPTION, "release_date": one["created_at"][:10]} for one in cards]
    paging = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
    return Json({"object": "list", "data": cards, "models": briefs} | paging)


@router.get("/v1/models/{name:path}", summary="A model, by any name that it answers to")
async def model(name: str, http: Request) -> Response:
    service_of(http).check_model(name)
    return Json(_card(service_of(http), service_of(http).model_named(name)))


@router.get("/health", summary="503 if the engine has work and is getting nowhere")
@router.head("/health", include_in_schema=False)
async def health(http: Request) -> Response:
    service = service_of(http)
    silence = service.silence
    status = "draining" if service.draining else "stalled" if silence > service.settings.stall else "ok"
    report = {"status": status, "requests": len(service.handles), "seconds_without_progress": round(silence, 3)}
    return Json(report, 200 if status == "ok" else 503)


@router.get("/metrics", summary="Prometheus metrics", response_class=Response)
async def metrics(http: Request) -> Response:
    return Response(generate_latest(service_of(http).metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _card(service: Service, name: str) -> dict[str, Any]:
    context = service.llm.context
    has_canvas, chat_format = bool(service.processor.config.canvas), service.processor.chat_format
    features = {"tools": chat_format.has_tools, "reasoning": chat_format.can_think}
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "sfumato",
        "parent": service.settings.name if name in service.llm.loras else None,
        "context_length": context,
        "max_model_len": context,
        "modes": ["auto", *service.processor.modes],
        # Mercury's
        "name": name,
        "description": _DESCRIPTION,
        "max_output_length": context,
        "input_modalities": ["text", *["image"] * service.processor.sees],
        "output_modalities": ["text"],
        "pricing": {"prompt": "0", "completion": "0"},
        "supported_endpoints": ["chat.completions", *_editing_endpoints(service)],
        "supported_features": [name for name in _FEATURES if features.get(name, True)],
        "supported_sampling_parameters": ["seed", "stop", *(() if has_canvas else options_of("tokens"))],
        # Anthropic's
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
    }


def _editing_endpoints(service: Service) -> list[str]:
    config, chats = service.processor.config, not isinstance(service.processor.chat_format, Plain)
    whole = bool(config.canvas or config.is_two_way)
    served = {"fim.completions": whole or chats, "edit.completions": chats, "decisions": whole and chats}
    return [name for name, is_served in served.items() if is_served and config.diffuses]
