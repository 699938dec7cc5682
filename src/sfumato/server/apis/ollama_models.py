"""What Ollama's clients ask before they chat: the version, and the models."""

import hashlib
import math
from datetime import UTC, datetime
from typing import Any

import torch
from fastapi import APIRouter, Request, Response

from sfumato.models import family_of, slots
from sfumato.quant import format_of
from sfumato.server.bodies import Body
from sfumato.server.errors import ApiError
from sfumato.server.routing import Route
from sfumato.server.service import LATEST, Service, service_of
from sfumato.server.wire import Json

router = APIRouter(route_class=Route)
_VERSION = "0.12.11"  # of the API that is served: clients turn features on by it
_NEVER = "2200-01-01T00:00:00Z"


@router.get("/api/version", summary="The version of Ollama's API")
async def version() -> Response:
    return Json({"version": _VERSION})


@router.get("/api/tags", summary="The model and its named adapters, as Ollama's API")
async def tags(http: Request) -> Response:
    return Json({"models": [_card(service_of(http), name) for name in service_of(http).models]})


@router.get("/api/ps", summary="The same, since all are loaded")
async def running(http: Request) -> Response:
    service = service_of(http)
    on_card = service.processor.runner.device.type != "cpu"
    cards = [_card(service, name) for name in service.models]
    more = {"expires_at": _NEVER, "context_length": service.llm.context}
    return Json({"models": [card | more | {"size_vram": card["size"] * on_card} for card in cards]})


@router.post("/api/show", summary="What a model can do, as Ollama's API")
async def show(body: Body, http: Request) -> Response:
    service = service_of(http)
    card, processor = _card(service, service.model_named(body.model)), service.processor
    config, chat_format, family = processor.config, processor.chat_format, card["details"]["family"]
    able = {"completion": True, "tools": chat_format.has_tools, "thinking": chat_format.can_think}
    able |= {"insert": config.diffuses, "vision": processor.sees}
    sizes = {"context_length": service.llm.context, "embedding_length": config.hidden}
    return Json(
        {
            "details": card["details"],
            "modified_at": card["modified_at"],
            "capabilities": [name for name, is_able in able.items() if is_able],
            "model_info": {"general.architecture": family} | {f"{family}.{name}": one for name, one in sizes.items()},
            "parameters": f"num_ctx {service.llm.context}",
            # No template is run. Editors look for .Suffix in it, to learn whether they may send one.
            "template": "{{ .Prompt }}" + "{{ .Suffix }}" * config.diffuses,
        }
    )


async def _managed_elsewhere() -> Response:
    raise ApiError(400, "this server has the models that it was started with; `sfumato pull` gets others")


async def _no_embeddings() -> Response:
    raise ApiError(400, "this model does not support embeddings")


for _name in ("pull", "push", "create", "copy", "delete"):
    router.add_api_route(f"/api/{_name}", _managed_elsewhere, methods=["POST", "DELETE"], include_in_schema=False)
for _name in ("embed", "embeddings"):
    router.add_api_route(f"/api/{_name}", _no_embeddings, methods=["POST"], include_in_schema=False)


def _card(service: Service, name: str) -> dict[str, Any]:
    config, footprint = service.processor.config, service.llm.footprint
    family, weights = family_of(config).model_type, sum(math.prod(slot.shape) for slot in slots(config))
    plain = format_of(torch.empty(0, dtype=service.processor.runner.model.ops.dtype))
    formats = footprint.formats.get("experts") or footprint.formats.get("dense") or [plain]
    return {
        "name": name + LATEST * (":" not in name),
        "model": name + LATEST * (":" not in name),
        "modified_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "size": footprint.total,
        "digest": hashlib.sha256(name.encode(errors="replace")).hexdigest(),  # clients only tell models apart by it
        "details": {
            "format": "sfumato",
            "family": family,
            "families": [family],
            "parameter_size": f"{weights / 1e9:.1f}B" if weights >= 1e9 else f"{weights / 1e6:.1f}M",
            "quantization_level": "+".join(sorted(formats)).upper(),
        },
    }
