"""OpenAI's /v1/completions: a hole to fill, a text to go on with, or a prompt to use as it is."""

import re
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictInt

from sfumato.engine import InputProcessor
from sfumato.errors import OptionError
from sfumato.outputs import Commit, Reply
from sfumato.params import MAX_ALTERNATIVES
from sfumato.server.apis.openai import Envelope, Frames, admit_each, together
from sfumato.server.apis.tokens import Tokens
from sfumato.server.apis.vllm import VllmBody
from sfumato.server.request import Chat, Continue, GenerationRequest, Infill
from sfumato.server.routing import Route
from sfumato.server.service import RequestHandle, off_loop, service_of
from sfumato.server.settings import MAX_CHOICES, MAX_OTHERS
from sfumato.server.wire import EventStream, Json

router = APIRouter(route_class=Route)

_MARKERS = (  # before the prefix, the suffix and the middle
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<PRE> ", " <SUF>", " <MID>"),  # Code Llama
)
_BETWEEN_FILES = re.compile(r"<\|?(?:file_sep|file_separator|repo_name)\|?>")
_NO_SUFFIX = "<|endoftext|>"  # Continue's, at the end of a file
_MAX_FILES = 64
_NOT_FOR_HOLES = ("echo", "stop_token_ids", "ignore_eos")


class CompletionBody(VllmBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] = Field(examples=["1, 2, 3,"])
    suffix: str | None = None
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    echo: bool | None = None

    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        match self.prompt:
            case [str() | list(), *_]:
                return list(self.prompt)
        return [self.prompt]

    def requests(self, processor: InputProcessor) -> list[GenerationRequest]:
        if self.echo and self.logprobs is not None:
            raise OptionError("echo cannot go with logprobs: a prompt's own tokens are not scored")
        request = GenerationRequest(Chat([]), self, self.max_tokens, self.stop, self.logprobs, options=self.options())
        requests = []
        for prompt in self.prompts()[: MAX_CHOICES + 1]:  # one more is enough to be refused
            kind, unused = self._kind(prompt, processor), self.unused()
            if not isinstance(kind, Infill):
                requests.append(replace(request, kind=kind, unused=unused, only_prefill=self.max_tokens == 0))
                continue
            unused += [name for name in _NOT_FOR_HOLES if getattr(self, name)]
            options = {name: value for name, value in request.options.items() if name not in _NOT_FOR_HOLES}
            requests.append(replace(request, kind=kind, unused=unused, options=options))
        return requests

    def _kind(self, prompt: str | list[int], processor: InputProcessor) -> Chat | Continue | Infill:
        if not isinstance(prompt, str):
            if self.suffix:
                raise OptionError("suffix needs a prompt of text, not of token ids")
            return Chat(prompt)
        if self.suffix is not None:
            return Infill(prompt, "" if self.suffix == _NO_SUFFIX else self.suffix)
        return (None if processor.chat_format.is_templated(prompt) else marked_hole(prompt)) or Continue(prompt)


def marked_hole(prompt: str) -> Infill | None:
    """Editors such as Zed have no `suffix`, and spell out the hole with another model's markers."""
    for opens, parts, closes in _MARKERS:
        earlier, _, rest = prompt.partition(opens)
        prefix, _, rest = rest.partition(parts)
        suffix, found, more = rest.rpartition(closes)
        if found:
            others = [other for other in _BETWEEN_FILES.split(earlier[-MAX_OTHERS:]) if other.strip()]
            return Infill(prefix + more, suffix, others[-_MAX_FILES:])
    if prompt.startswith("[SUFFIX]") and "[PREFIX]" in prompt:  # Codestral
        suffix, _, prefix = prompt.removeprefix("[SUFFIX]").partition("[PREFIX]")
        return Infill(prefix, suffix)
    return None


@router.post("/v1/completions", summary="Fill a hole or continue a text, as OpenAI's API")
async def completions(body: CompletionBody, http: Request) -> Response:
    requests = await off_loop(http, lambda: body.requests(service_of(http).processor))
    handles = await admit_each(http, requests, body.n)
    envelope = Envelope(handles, body, "cmpl", "text_completion")
    choices = [_Choice(index, handle, body, envelope) for index, handle in enumerate(handles)]
    if body.stream:
        return EventStream(envelope.stream([choice.frames() for choice in choices]))
    return Json(envelope.whole(await together(choice.whole() for choice in choices)))


class _Choice:
    def __init__(self, index: int, handle: RequestHandle, body: CompletionBody, envelope: Envelope) -> None:
        self.index, self.handle, self.body, self.envelope = index, handle, body, envelope
        self.chat_format = handle.service.processor.chat_format
        self.tokens = Tokens(self.chat_format)

    async def whole(self) -> dict[str, Any]:
        reply = await self.handle.result()
        text = self._echoed() + reply.text + self._rest(reply)
        return self._finish({"text": text, "logprobs": await self.tokens.table(reply)}, reply)

    async def frames(self) -> Frames:
        yield self.envelope.chunk({"text": self._echoed()}, self.index)
        async for event in self.handle:
            if not isinstance(event, Commit):
                yield self.envelope.ending(self._finish({"text": self._rest(event.reply)}, event.reply))
            elif (rows := await self.tokens.table(event)) or event.text:
                yield self.envelope.chunk({"text": event.text, "logprobs": rows}, self.index)

    def _finish(self, choice: dict[str, Any], reply: Reply) -> dict[str, Any]:
        choice |= {"finish_reason": "stop"} if reply.finish_reason == "tool_calls" else {}
        choice |= {"reasoning_content": reply.thought} if reply.thought else {}
        return self.envelope.finish(choice, reply, self.tokens.of_thought, self.index)

    def _echoed(self) -> str:
        if not self.body.echo or isinstance(self.handle.request.kind, Infill):
            return ""
        prompt = self.body.prompts()[self.index // (self.body.n or 1)]
        return prompt if isinstance(prompt, str) else self.chat_format.tokenizer.decode(prompt)

    def _rest(self, reply: Reply) -> str:
        """This API has no field for tool calls, so they come as the model wrote them."""
        if not reply.tool_calls:
            return self.body.last_words(reply)
        syntax, spelled, inside = self.chat_format.syntax, [], False
        for token in reply.token_ids:
            inside = inside or token == syntax.call_start
            spelled += [token] * inside
            inside = inside and token != syntax.call_end
        return self.chat_format.tokenizer.decode(spelled or reply.token_ids)  # a bare call is the whole reply
