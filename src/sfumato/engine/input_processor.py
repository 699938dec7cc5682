"""From a prompt and its `SamplingParams` to a task. Everything is checked here, before the engine sees it."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sfumato.config import check_integer
from sfumato.decoding import DECODERS, Decoder, Request, Task
from sfumato.errors import CheckpointError, ContextError, OptionError, PromptError
from sfumato.outputs import Event
from sfumato.params import Messages, SamplingParams
from sfumato.runners.model_runner import ModelRunner
from sfumato.structured.request import Structure
from sfumato.text import ChatFormat, Tokenizer

Prompt = str | Messages | Sequence[int]

_NEED_TOKENIZER = {"stop", "think_budget", "schema", "regex", "choices", "tool_choice"}


class InputProcessor:
    def __init__(
        self, runner: ModelRunner, chat_format: ChatFormat | None, defaults: SamplingParams, stop_ids: frozenset[int]
    ) -> None:
        """`defaults` and `stop_ids` are the checkpoint's. A model without a tokenizer has no chat format."""
        self.runner, self.config, self.context = runner, runner.config, runner.context
        self.defaults = SamplingParams(mode="diffusion" if self.config.canvas else "causal").updated(defaults.given())
        self.stop_ids = stop_ids | (chat_format.stop_ids if chat_format else frozenset())
        self.has_tokenizer = chat_format is not None
        self._structure = None if chat_format is None else Structure(chat_format, self.config.vocab, self.stop_ids)

    @property
    def structure(self) -> Structure:
        if self._structure is None:
            raise CheckpointError("this model has no tokenizer, so it takes token ids only")
        return self._structure

    @property
    def chat_format(self) -> ChatFormat:
        return self.structure.chat_format

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat_format.tokenizer

    def generate(self, prompt: Prompt, params: SamplingParams, drafts: bool = False) -> Task[Event, None]:
        """With `drafts`, the task yields a Draft after each step."""
        return self.decoder(params).generate(self.runner, self.request(prompt, params, drafts))

    def request(self, prompt: Prompt, given: SamplingParams, drafts: bool = False) -> Request:
        params, is_chat = self.resolve(given), isinstance(prompt, str) or _has_messages(prompt)
        if not is_chat and (params.think or params.tools):
            raise OptionError("think and tools are part of the chat format; a prompt of token ids is used as it is")
        if not (is_chat or self.has_tokenizer or _NEED_TOKENIZER & params.given().keys()):
            ids = self.check_length(self.check_ids(prompt, "prompt"))
            return Request(
                ids, params, self.budget(ids, params), self.stop_ids, None, None, self._pins(params, ids), drafts
            )

        plan = self.structure.plan(params)
        if is_chat:
            ids = self.prompt_ids(prompt, bool(params.think), params.tools, plan.note)
        else:
            self.chat_format.check_ids(ids := self.check_length(self.check_ids(prompt, "prompt")))
        pins, parser = self._pins(params, ids), plan.parser(ids)
        rules, notes = plan.rules(ids, pins, is_chat), [*plan.notes, *self.unused(given)]
        return Request(ids, params, self.budget(ids, params), self.stop_ids, parser, rules, pins, drafts, notes)

    def decoder(self, params: SamplingParams) -> Decoder:
        return DECODERS[params.mode or self.defaults.mode or "causal"]

    def resolve(self, given: SamplingParams) -> SamplingParams:
        """With the decoder's and the checkpoint's defaults for what was not given, and with a seed."""
        decoder = self.decoder(given)
        for name in [f"mode {given.mode!r}"] * decoder.needs_canvas + [*given.given("canvas")]:
            self.require_canvas(name)
        params = self.defaults.updated(decoder.defaults.given() | given.given())
        # Between its canvases, a diffusion model samples tokens at the temperature that its steps end near.
        temperature = params.sampler.t_min if self.config.canvas else 0.0
        seed = 0 if given.temperature == 0 else secrets.randbits(32)  # a canvas starts from noise at any temperature
        return params.updated({"temperature": temperature, "seed": seed} | params.given())

    def unused(self, given: SamplingParams) -> list[str]:
        """A note, if filters or penalties were asked of a mode that has no use for them."""
        names = [name for name in given.given("tokens") if name != "temperature"]
        idle = names and not self.decoder(given).samples_tokens
        return [f"a canvas is not sampled with {' or '.join(names)}; the causal and verified modes are"] if idle else []

    def require_canvas(self, what: str) -> None:
        if not self.config.canvas:
            raise OptionError(f"{what} needs a canvas, and this model has none: it writes token by token")

    def budget(self, prompt: list[int], params: SamplingParams) -> int:
        return min(self.context - len(prompt), params.max_tokens or self.context)

    def render(
        self, messages: Any, think: bool = False, tools: Messages | None = None, note: str = "", fit: bool = False
    ) -> list[int]:
        """A conversation, or one user turn, in the chat format."""
        if isinstance(messages, str):
            if not messages.strip():
                raise PromptError("the prompt is empty")
            messages = [{"role": "user", "content": messages}]
        return self.chat_format.prompt_ids(messages, think, tools, note, self.context if fit else None)

    def prompt_ids(
        self, messages: Any, think: bool = False, tools: Messages | None = None, note: str = ""
    ) -> list[int]:
        """As `render`, for one that has to fit in the context."""
        return self.check_length(self.render(messages, think, tools, note, fit=True))

    def check_length(self, prompt: list[int]) -> list[int]:
        if len(prompt) >= self.context:
            raise ContextError(f"the prompt has {len(prompt)} tokens, but the context holds {self.context} in all")
        return prompt

    def check_ids(self, ids: Any, name: str, may_be_empty: bool = False) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise PromptError(f"the {name} must be a list, not {type(ids).__name__}")
        if not ids and not may_be_empty:
            raise PromptError(f"the {name} is empty")
        for token in ids:
            if type(token) is not int or not 0 <= token < self.config.vocab:
                raise PromptError(f"{token!r:.40} in the {name} is not a token id (0 to {self.config.vocab - 1:,})")
        return list(ids)

    def _pins(self, params: SamplingParams, prompt: list[int]) -> dict[int, int]:
        """Text takes as many positions as it has tokens."""
        if not isinstance(params.pins, Mapping | None):
            raise OptionError(f"pins must map positions to token ids or text, not {params.pins!r:.40}")
        pins: dict[int, int] = {}
        room = self.context - len(prompt)
        for first, value in (params.pins or {}).items():
            check_integer("a position in pins", first, 0, room - 1)
            if isinstance(value, str):
                self.chat_format.check_text(value, room, "pinned text")
            ids = self.tokenizer.encode(value) if isinstance(value, str) else self.check_ids([value], "pins")
            if first + len(ids) > room:
                raise OptionError(f"the pins from position {first:,} go past the {room:,} tokens that a reply may have")
            for position, token in enumerate(ids, first):
                if pins.setdefault(position, token) != token:
                    raise OptionError(f"pins give position {position} two different tokens")
        return pins


def _has_messages(prompt: object) -> bool:
    return isinstance(prompt, Sequence) and any(isinstance(message, Mapping) for message in prompt)
