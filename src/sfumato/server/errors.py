"""Every failure becomes one `ApiError`, which is then put in the shape of the API that the route belongs to."""

import logging
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Scope

from sfumato.errors import ContextError, NumericalError, SfumatoError

log = logging.getLogger("sfumato.server")

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 503: "overloaded_error"}
_LLAMA_TYPES = _OPENAI_TYPES | {429: "unavailable_error", 503: "unavailable_error"}
_LONGEST_MESSAGE = 600


class Dialect(Enum):
    OPENAI = "openai"  # Mercury's too
    ANTHROPIC = "anthropic"
    LLAMA = "llama.cpp"
    SYSTEM_ONE = "system one"
    OLLAMA = "ollama"

    @staticmethod
    def of(scope: Scope) -> "Dialect":
        path = scope["path"]
        shared = path.startswith("/v1/models")  # by all APIs
        if path.startswith("/v1/messages") or (shared and "anthropic-version" in Headers(scope=scope)):
            return Dialect.ANTHROPIC
        if path.startswith("/api/"):
            return Dialect.OLLAMA
        if path.startswith(("/infill", "/tokenize", "/detokenize")):
            return Dialect.LLAMA
        return Dialect.SYSTEM_ONE if path.startswith(("/v1/systemone", "/v1/decisions")) else Dialect.OPENAI


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.message = " ".join(message[:_LONGEST_MESSAGE].split())
        self.status, self.code, self.param, self.headers = status, code, param, headers or {}
        super().__init__(self.message)

    def wording(self, dialect: Dialect) -> str:
        return self.message

    def body(self, dialect: Dialect) -> dict[str, Any]:
        message, kind = self.wording(dialect), "invalid_request_error" if self.status < 500 else None
        if dialect is Dialect.OLLAMA:
            return {"error": message}
        if dialect is Dialect.LLAMA:
            kind = _LLAMA_TYPES.get(self.status, kind or "server_error")
            return {"error": {"code": self.status, "message": message, "type": kind}}
        if dialect is Dialect.OPENAI:
            kind = _OPENAI_TYPES.get(self.status, kind or "server_error")
            return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
        kind = _ANTHROPIC_TYPES.get(self.status, kind or "api_error")
        if dialect is Dialect.ANTHROPIC:
            return {"type": "error", "error": {"type": kind, "message": message}}
        return {"detail": {"error_type": kind, "message": message}}


class Overflow(ApiError):
    """Agents compact their history when they recognise this, and they recognise it by its words."""

    def __init__(self, error: ContextError, context: int) -> None:
        super().__init__(400, str(error), "context_length_exceeded")
        found = re.search(r"(\d+) tokens( twice)?", self.message)
        self.context, self.needed = context, int(found[1]) * (2 if found[2] else 1) if found else context

    def wording(self, dialect: Dialect) -> str:
        if dialect is Dialect.ANTHROPIC:
            return f"prompt is too long: {self.needed} tokens > {self.context} maximum"
        if dialect in (Dialect.LLAMA, Dialect.OLLAMA):
            return f"request ({self.needed} tokens) exceeds the available context size ({self.context} tokens)"
        return (
            f"This model's maximum context length is {self.context} tokens. However, your messages resulted in "
            f"{self.needed} tokens. Please reduce the length of the messages."
        )

    def body(self, dialect: Dialect) -> dict[str, Any]:
        body = super().body(dialect)
        if dialect is Dialect.LLAMA:
            body["error"] |= {
                "type": "exceed_context_size_error",
                "n_prompt_tokens": self.needed,
                "n_ctx": self.context,
            }
        return body


def explain(error: Exception) -> ApiError:
    """What the client is told. The text of an unforeseen error may hold paths or addresses, so only the log gets it."""
    failure, cause = _explained(error), error.__context__
    # A traceback's frames hold the body, in a cycle that the collector may not come to for a long time.
    error.__traceback__ = None
    while cause:
        cause.__traceback__, cause = None, cause.__context__
    return failure


def _explained(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, str(error.detail), headers=error.headers)
    if isinstance(error, NumericalError):
        return ApiError(500, str(error), "numerical_error")
    if isinstance(error, SfumatoError):
        return ApiError(400, str(error))
    log.error("a request failed", exc_info=error)
    return ApiError(500, "the server failed on this request; its log has the cause", "internal_error")


def invalid(error: ValidationError) -> ApiError:
    """A union fails once for each of its members, and the failure that got deepest is the one that was meant."""
    problem = max(error.errors(include_url=False, include_input=False), key=lambda one: len(one["loc"]))
    path = ""
    for part in problem["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif not re.fullmatch(r"str|int|float|bool|constrained-\w+|.*\[.*\]", part[:400]):  # a union's member
            path += f".{part[:40]}"
    path, message = path.removeprefix("."), str(problem["msg"]).removeprefix("Value error, ")
    return ApiError(400, f"{path or 'the body'}: {message[:1].lower()}{message[1:]}", param=path or None)
