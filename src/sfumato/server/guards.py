"""The checks that every request passes before any route sees it."""

import asyncio
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from sfumato.server.budget import Share
from sfumato.server.errors import ApiError
from sfumato.server.settings import MAX_BYTES, Settings

_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_OPEN = re.compile(r"/|/health|/playground/[^/]+")  # to GET: a browser cannot send a key when it loads a page
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::\d*)?")
_PAUSES = 10  # a whole body may take as long as so many, so that a trickle cannot hold its memory for ever


def check_caller(method: str, path: str, headers: Headers, settings: Settings) -> None:
    host, origin = headers.get("host", "").lower(), headers.get("origin")
    # A page whose name has been rebound to this machine does not have the key, so with one any name will do.
    if settings.api_key is None and not _is_ours(host, settings):
        message = f"this server does not answer to the host {host!r:.80}; start it with --allow-host or --api-key"
        raise ApiError(403, message, "host_not_allowed")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}", *settings.origins):
        message = f"pages from {origin!r:.80} may not call this server; start it with --allow-origin"
        raise ApiError(403, message, "origin_not_allowed")
    if settings.api_key is None or (method in ("GET", "HEAD") and _OPEN.fullmatch(path)):
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(one.encode("latin-1"), settings.api_key.encode()) for one in offered):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})


def _is_ours(host: str, settings: Settings) -> bool:
    """Only a name can be rebound, so every address passes."""
    if not (found := _HOST.fullmatch(host)):
        return False
    name = (found[1] or found[2]).removesuffix(".")
    if name in _LOCAL_NAMES or name in settings.hosts or name.endswith(".localhost"):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def read_body(headers: Headers, receive: Receive, patience: float, share: Share) -> bytes:
    if (encoding := headers.get("content-encoding", "identity").lower()) not in ("identity", "zstd"):
        raise ApiError(415, f"a body must be plain or zstd, but this one is {encoding!r:.40}")
    if headers.get("content-type", "").startswith("multipart/"):
        raise ApiError(415, "a body must be JSON, not a form with files; send an image as a data URL")
    if int(headers.get("content-length", 0)) > MAX_BYTES:
        raise too_long()
    body, more, clock = bytearray(), True, asyncio.get_running_loop().time
    deadline = clock() + _PAUSES * patience
    while more:
        try:
            async with asyncio.timeout_at(min(clock() + patience, deadline)):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, "the body stopped arriving, or is too slow", headers={"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > MAX_BYTES:
            raise too_long()
        if body:
            share.hold_body(len(body))
    return bytes(body)


def too_long() -> ApiError:
    return ApiError(413, f"a body may have at most {MAX_BYTES >> 20} MiB", "request_too_large")
