"""The one request type that every route translates onto, and its way into the engine."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sfumato.decoding import Task
from sfumato.decoding.prefill import prefill
from sfumato.editing import decide, edit, infill
from sfumato.engine import InputProcessor, Prompt
from sfumato.errors import OptionError, PromptError
from sfumato.outputs import Event, Finished, Reply, Timings, Usage
from sfumato.params import Messages, SamplingParams, Schema
from sfumato.server.bodies import Body, SamplingBody
from sfumato.server.settings import LONGEST_STOP, MAX_STOPS
from sfumato.server.workers import Cost
from sfumato.text.images import as_parts, has_images

_BILLING = re.compile(r"\s*+x-anthropic-billing-header:[^\n]*\n?", re.IGNORECASE)
_WRITE = "Write a text."
_FOR_CHAT = ("think_budget", "regex", "choices", "pins", "allow_empty")
_FOR_THINKING = ("reasoning_effort", "reasoning", "think", "thinking", "chat_template_kwargs", "thinking_token_budget")
_FOR_HOLES = ("strategy", "length")


@dataclass(frozen=True)
class Chat:
    prompt: Messages | Sequence[int]  # OpenAI-style messages, or token ids that are used as they are
    tools: Messages | None = None
    tool_choice: object = None
    schema: Schema | None = None
    think: bool = False
    think_budget: int | None = None
    continues: bool = False  # the last message is the start of the reply

    def thinks(self, processor: InputProcessor) -> bool:
        """Agents ask for thought whatever the model is, so one that cannot think just answers."""
        return self.think and processor.chat_format.can_think

    def options(self, processor: InputProcessor) -> dict[str, Any]:
        return {
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "schema": self.schema,
            "think": self.thinks(processor),
            "think_budget": self.think_budget if self.thinks(processor) else None,
            "continue_final_message": self.continues,
        }


@dataclass(frozen=True)
class Continue:
    """A text to go on with, or a prompt that is already in the chat format."""

    text: str


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    others: Sequence[str] = ()  # texts from other files, the most useful last


@dataclass(frozen=True)
class Fill:
    text: str
    hole: str = "<|hole|>"


@dataclass(frozen=True)
class Rewrite:
    """Its reply is the new region."""

    before: str
    region: str
    after: str
    instruction: str
    others: Sequence[str] = ()


@dataclass(frozen=True)
class Decide:
    state: object
    questions: object
    seed: int | None = None
    images: Sequence[object] = ()


@dataclass(frozen=True)
class Custom:
    """A route's own task, which takes none of the request's options."""

    build: Callable[[InputProcessor], Task[Any, None]]
    cost: Cost = Cost.SEVERAL_PASSES


@dataclass(frozen=True)
class GenerationRequest:
    kind: Chat | Continue | Infill | Fill | Rewrite | Decide | Custom
    body: Body  # for its sampling fields, its `sfumato` options and its unknown fields
    max_tokens: int | None = None  # cut to what the context has left; -1 is no limit, as in llama.cpp
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None  # how many alternatives
    drafts: bool = False
    unused: Sequence[str] = ()  # fields that the route declares, but did not act on this time
    options: Mapping[str, Any] = field(default_factory=dict)  # more of `SamplingParams`, from the route's own fields
    only_prefill: bool = False  # for a Chat or a Continue
    choice: int = 0  # which of several replies to one prompt; each has its own seed

    def ignored(self, processor: InputProcessor) -> list[str]:
        sent = self.body.token_options() if isinstance(self.body, SamplingBody) else {}
        unused = list(self.unused)
        if isinstance(self.kind, Chat) and self.kind.think and not self.kind.thinks(processor):
            unused += [name for name in _FOR_THINKING if getattr(self.body, name, None) is not None]
        return sorted({*self.body.ignored, *unused, *sent.keys() - self._token_options(processor)})

    @property
    def cost(self) -> Cost:
        """Of making its task."""
        kind, own = self.kind, self.body.sfumato
        if isinstance(kind, Custom):
            return kind.cost
        if isinstance(kind, Decide) or (isinstance(kind, Chat) and (kind.schema is not None or kind.tools)):
            return Cost.SECONDS
        if isinstance(kind, Chat) and has_images(kind.prompt):  # a few bytes may take a second to decode
            return Cost.SECONDS
        if self.options.keys() & {"schema", "regex", "choices", "truncate_prompt_tokens"}:
            return Cost.SECONDS
        if own is not None and (own.regex is not None or own.choices is not None):
            return Cost.SECONDS
        return Cost.ONE_PASS if isinstance(kind, Chat | Continue) else Cost.SEVERAL_PASSES

    def task(self, processor: InputProcessor) -> Task[Any, None]:
        """Checks everything and tokenises, so it blocks."""
        if isinstance(kind := self.kind, Custom):
            return kind.build(processor)
        own = self._extensions()
        if isinstance(kind, Decide):
            images = as_parts(kind.images, "images")
            params = SamplingParams(seed=kind.seed, cache_salt=self.body.cache_salt, images=images, **own)
            return decide.decide(processor, kind.state, kind.questions, params)
        strategy, length = own.pop("strategy", None), own.pop("length", None)
        params, drafts = self._params(processor), self.drafts
        try:
            params = params.updated(own)
        except OptionError as error:
            raise OptionError(f"sfumato.{error}") from None  # each message begins with its option's name
        match kind:
            case Chat(prompt):
                params = params.updated(kind.options(processor)).updated(own)
                return self._written(processor, without_billing_line(prompt), params)
            case Continue(text):
                params = params.updated({"allow_empty": not processor.config.canvas} | own)
                return self._written(processor, _begun(processor, text), params)
            case Infill(prefix, suffix, others):
                return infill.infill(processor, prefix, suffix, params, strategy, length, others, drafts)
            case Fill(text, hole):
                return infill.fill(processor, text, hole, params, strategy, length, drafts)
            case Rewrite(before, region, after, instruction, others):
                return edit.rewrite(processor, before, region, after, instruction, params, others, drafts=drafts)

    def _written(self, processor: InputProcessor, prompt: Prompt, params: SamplingParams) -> Task[Event, None]:
        if self.only_prefill:
            return prefill_only(processor, processor.request(prompt, params).prompt, params.cache_salt)
        return processor.generate(prompt, params, self.drafts)

    def _params(self, processor: InputProcessor) -> SamplingParams:
        """What the fields that all APIs share ask for."""
        body, limit = self.body, None if self.max_tokens == -1 or self.only_prefill else self.max_tokens
        params = SamplingParams(
            max_tokens=limit and min(limit, processor.context),
            stop=self._stops(),
            logprobs=self.logprobs,
            cache_salt=body.cache_salt,
            **self.options,
        )
        if not isinstance(body, SamplingBody):
            return params
        sent = self._token_options(processor)
        options = {"repetition_penalty": sent.pop("repeat_penalty", None)} | sent
        return params.updated(options | {"seed": None if body.seed in (None, -1) else (body.seed or 0) + self.choice})

    def _token_options(self, processor: InputProcessor) -> dict[str, Any]:
        """Those that have an effect. A canvas has its own schedule of temperatures, and neither filters nor penalties.

        Still, a temperature of 0 makes its reply repeat.
        """
        sent = self.body.token_options() if isinstance(self.body, SamplingBody) else {}
        mode = self.body.sfumato.mode if self.body.sfumato else None
        if processor.may_sample_tokens(mode):
            return sent
        return {"temperature": 0.0} if sent.get("temperature") == 0 else {}

    def _extensions(self) -> dict[str, Any]:
        own = self.body.sfumato.model_dump(exclude_none=True) if self.body.sfumato else {}
        for name in own:
            kinds = (Chat, Continue) if name in _FOR_CHAT else (Infill, Fill) if name in _FOR_HOLES else (object,)
            applies = isinstance(self.kind, kinds) and not isinstance(self.kind, Decide)
            if not (isinstance(self.kind, Chat | Decide) if name == "image_tokens" else applies):
                raise OptionError(f"sfumato.{name} does not apply to this kind of request")
        return own

    def _stops(self) -> list[str]:
        stops = [one for one in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if one]
        if len(stops) > MAX_STOPS or any(len(one) > LONGEST_STOP for one in stops):
            raise OptionError(f"stop may hold at most {MAX_STOPS} strings of {LONGEST_STOP:,} characters")
        return stops


def prefill_only(processor: InputProcessor, prompt: list[int], salt: str | None) -> Task[Event, None]:
    """Only encodes the prompt, so that a later request finds it in the cache."""
    began = time.perf_counter()
    usage = Usage(
        len(prompt), 0, (yield from prefill(processor.runner, prompt, len(prompt), SamplingParams(cache_salt=salt)))
    )
    took = time.perf_counter() - began
    yield Finished(Reply("", [], "length", "", [], 0, 0, 0, usage, Timings(took, took, took, 0.0)))


def _begun(processor: InputProcessor, text: str) -> list[int]:
    if not text.strip():
        raise PromptError("the prompt is empty")
    chat_format = processor.chat_format
    if chat_format.is_templated(text):
        ids = chat_format.templated_ids(text, processor.context)
        if not processor.config.canvas or not chat_format.tokenizer.special_ids.isdisjoint(ids[1:]):
            return ids
        return _begun(processor, chat_format.tokenizer.decode(ids[1:]))  # plain text after a BOS
    if not processor.config.canvas:
        return chat_format.text_ids(text, processor.context)
    # A canvas is trained only on replies, so the text becomes the start of one.
    if len(text) > processor.context:
        processor.prompt_ids(text)  # refuses one that is far too long before it is tokenised whole
    return processor.render(_WRITE) + chat_format.reply_opening + processor.tokenizer.encode(text)


def without_billing_line(messages: Any) -> Any:
    """Claude Code opens its system prompt with a line that changes every time, and would defeat the prefix cache."""
    first = messages[0] if messages else None
    if not isinstance(first, Mapping) or first.get("role") not in ("system", "developer"):
        return messages
    match content := first.get("content"):
        case str() if line := _BILLING.match(content):
            content = content[line.end() :]
        case [{"text": str(text)} as part, *rest] if line := _BILLING.match(text):
            content = [{**part, "text": kept}, *rest] if (kept := text[line.end() :]).strip() else rest
        case _:
            return messages
    return [{**first, "content": content}, *messages[1:]] if content else messages[1:]
