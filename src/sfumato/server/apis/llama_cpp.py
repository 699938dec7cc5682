"""llama.cpp's `/infill` and `/tokenize`, as llama.vim and llama.vscode use them."""

import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache, partial, reduce
from operator import getitem
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from sfumato.decoding import Task
from sfumato.editing.infill import Filler, Gap
from sfumato.engine import InputProcessor
from sfumato.outputs import Event, Reply
from sfumato.params import SamplingParams
from sfumato.server.bodies import Body, Part, SamplingBody
from sfumato.server.request import Custom, GenerationRequest, Infill, prefill_only
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, admit, off_loop, service_of, timings
from sfumato.server.wire import Encoded, EventStream, Json, encoded, sse
from sfumato.text import Tokenizer

router = APIRouter(route_class=Route)

MAX_COUNTED = 2_000_000  # characters; tokenising takes about 100 bytes for each
_RUN = 1 << 14  # tokens that one native call writes out
_LATER_LINE = re.compile(r"\r?\n([ \t]*+)(?=\S)")


class Chunk(Part):
    text: str
    filename: str | None = Field(None, description="Shown to the model; no file is opened.")


class InfillBody(SamplingBody):
    input_prefix: str
    input_suffix: str
    prompt: str | None = Field(None, description="Follows the prefix.")
    input_extra: Annotated[list[Chunk], Field(max_length=1024)] | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = Field(None, description="0 only fills the cache; -1 is no limit.")
    n_indent: Annotated[int, Field(ge=0)] | None = None
    stop: str | list[str] | None = None
    response_fields: Annotated[list[str], Field(max_length=64)] | None = None


class TokenizeBody(Body):
    content: Annotated[str, Field(max_length=MAX_COUNTED)]
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


@router.post("/infill", summary="Fill a hole, as llama.cpp's server")
async def infill(body: InfillBody, http: Request) -> Response:
    others = ["\n".join(filter(None, [chunk.filename, chunk.text])) for chunk in body.input_extra or ()]
    hole = Infill(body.input_prefix + (body.prompt or ""), body.input_suffix, others)
    kind = Custom(partial(_prefill_only, hole, body.cache_salt)) if body.n_predict == 0 else hole
    handle = await admit(http, GenerationRequest(kind, body, body.n_predict, body.stop))
    if body.stream:
        return EventStream(_frames(handle, body))
    return Json(_selected(await _answer(handle, body), body.response_fields))


@router.post("/tokenize", summary="Tokenise text, as llama.cpp's server")
async def tokenize(body: TokenizeBody, http: Request) -> Response:
    def answer() -> Response:
        chat_format = service_of(http).processor.chat_format
        tokenizer, bos = chat_format.tokenizer, chat_format.bos
        ids = tokenizer.encode_runs(tokenizer.split(body.content) if body.parse_special else [body.content])
        if body.add_special and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)

        @cache
        def spelled(token: int) -> bytes:
            return encoded({"id": token, "piece": _piece(tokenizer, token)} if body.with_pieces else token)

        runs = (ids[start : start + _RUN] for start in range(0, len(ids), _RUN))
        tokens = Encoded.of_list(b",".join(map(spelled, run)) for run in runs)
        return Json({"tokens": tokens, "sfumato": {"ignored": body.ignored, "notes": []}})

    return await off_loop(http, answer)


def _piece(tokenizer: Tokenizer, token: int) -> str | list[int]:
    data = tokenizer.decode_bytes([token])
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _prefill_only(hole: Infill, salt: str | None, processor: InputProcessor) -> Task[Event, None]:
    """Other files open the prompt, so the next request that brings the same ones finds them encoded."""
    gap = Gap(Filler(processor, SamplingParams()), hole.prefix, hole.suffix, others=hole.others)
    return prefill_only(processor, gap.prompt, salt)


async def _frames(handle: RequestHandle, body: InfillBody) -> AsyncGenerator[bytes, None]:
    """A hole's text is final only when its end is found, so it comes in one piece."""
    answer = await _answer(handle, body)
    yield sse({"index": 0, "content": answer["content"], "stop": False})
    yield sse(_selected(answer | {"content": ""}, body.response_fields))


async def _answer(handle: RequestHandle, body: InfillBody) -> dict[str, Any]:
    reply: Reply = await handle.result()
    outdented = (line.start() for line in _LATER_LINE.finditer(reply.text) if len(line[1]) < (body.n_indent or 0))
    content, usage = reply.text[: next(outdented, None)], reply.usage
    limited = reply.finish_reason == "length" or content != reply.text
    return {
        "index": 0,
        "content": content,
        "model": handle.model,
        "stop": True,
        "stop_type": "limit" if limited else "eos" if reply.stop_string is None else "word",
        "stopping_word": "" if limited else reply.stop_string or "",
        "truncated": reply.finish_reason == "length" and usage.completion_tokens != body.n_predict,
        "tokens_evaluated": usage.prompt_tokens,
        "tokens_predicted": usage.completion_tokens,
        "tokens_cached": usage.cached_tokens,
        "timings": timings(reply),
        "sfumato": handle.report(reply),
    }


def _selected(answer: dict[str, Any], paths: list[str] | None) -> dict[str, Any]:
    """A path such as `timings/prompt_n` becomes one flat key. One that leads nowhere is left out."""
    selected = {}
    for path in paths or ():
        with suppress(KeyError, TypeError):
            selected[path] = reduce(getitem, path.split("/"), answer)
    return selected if paths else answer
