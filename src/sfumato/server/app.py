"""Puts the routes behind the admission middleware."""

from fastapi import APIRouter, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import sfumato
from sfumato.llm import LLM
from sfumato.server import playground
from sfumato.server.admission import AdmissionMiddleware
from sfumato.server.apis import (
    anthropic,
    chat,
    completions,
    decisions,
    llama_cpp,
    mercury,
    ollama,
    ollama_models,
    responses,
    status,
)
from sfumato.server.errors import ApiError, explain
from sfumato.server.service import Service
from sfumato.server.settings import Settings
from sfumato.server.wire import FAILURE, Json, refusal

ROUTERS: list[APIRouter] = [
    chat.router,
    completions.router,
    responses.router,
    anthropic.router,
    llama_cpp.router,
    mercury.router,
    ollama.router,
    ollama_models.router,
    decisions.router,
    playground.router,
    status.router,
]


def create_app(llm: LLM, settings: Settings | None = None) -> FastAPI:
    service = Service(llm, settings or Settings())
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(title="sfumato", version=sfumato.__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router, responses={"4XX": {"description": "A refusal, in the error shape of this API"}})
    app.add_exception_handler(HTTPException, _refuse)
    app.add_middleware(AdmissionMiddleware, service=service)
    if origins := service.settings.origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return app


async def _refuse(http: Request, error: Exception) -> Json:
    failure, path = explain(error), http.scope["path"]
    if failure.status in (404, 405):
        failure = ApiError(failure.status, f"there is no route {http.method} {path!r:.80}", headers=failure.headers)
    http.scope[FAILURE] = failure
    return refusal(failure, http.scope)
