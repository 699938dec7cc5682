"""From a prompt and its `SamplingParams` to a task. Everything is checked here, before the engine sees it."""

import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from sfumato.config import check_integer
from sfumato.decoding import WITH_LOOKUP, WITH_MODEL, Decoder, Request, Task, decoders_for, missing_mode
from sfumato.decoding.auto import CHAT, STRUCTURED, Forecast, default_mode, quicker_mode
from sfumato.decoding.masked import check_options
from sfumato.engine.image_input import Shown, with_images
from sfumato.errors import CheckpointError, ContextError, OptionError, PromptError
from sfumato.images import ImageToken, image_spans
from sfumato.outputs import Event
from sfumato.params import Messages, Mode, SamplingParams
from sfumato.runners.model_runner import ModelRunner
from sfumato.structured.request import Structure
from sfumato.text import ChatFormat, Tokenizer
from sfumato.text.formats.base import Rendered
from sfumato.text.history import read_history

Prompt = str | Messages | Sequence[int]

_NEED_TOKENIZER = {"stop", "think_budget", "schema", "regex", "choices", "tool_choice"}
_NEED_MESSAGES = ("system", "think", "tools", "continue_final_message", "truncate_prompt_tokens", "images")
_REPLY_SHARE = 8  # truncation leaves a reply this part of the context, unless it asks for less


class InputProcessor:
    def __init__(
        self,
        runner: ModelRunner,
        chat_format: ChatFormat | None,
        defaults: SamplingParams,
        stop_ids: frozenset[int],
        lookup: bool = False,
    ) -> None:
        """`defaults` and `stop_ids` are the checkpoint's. A model without a tokenizer has no chat format.

        With `lookup`, prompt lookup is the drafter.
        """
        self.runner, self.config, self.context = runner, runner.config, runner.context
        looks_up = runner.model.ops.name != "reference"  # whose sums depend on how many rows a pass has
        self.has_drafter = lookup or runner.drafter is not None
        self.decoders = decoders_for(self.config, WITH_LOOKUP if lookup else WITH_MODEL if runner.drafter else None)
        mode = "verified" if self.has_drafter else default_mode(runner)
        self.defaults = SamplingParams(mode=mode, lookup=looks_up).updated(defaults.given())
        self.stop_ids = stop_ids | (chat_format.stop_ids if chat_format else frozenset())
        self.has_tokenizer = chat_format is not None
        self._structure = None if chat_format is None else Structure(chat_format, self.config.vocab, self.stop_ids)

    def share_structure(self, other: "InputProcessor") -> None:
        """Of the same tokenizer, whose index for grammars takes seconds to build."""
        self._structure = other._structure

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
        request = self.request(prompt, params, drafts)
        return self.decoder_for(request.params).generate(self.runner, request)

    def decoder_for(self, params: SamplingParams) -> Decoder:
        """`params` are resolved."""
        return WITH_LOOKUP if params.mode == "causal" and params.lookup else self.decoders[params.mode or "causal"]

    @property
    def sees(self) -> bool:
        """Whether it has a vision tower, as far as can be told without opening that."""
        return self.runner.images.is_available and self.has_tokenizer and bool(self.chat_format.image_markers)

    @property
    def modes(self) -> list[Mode]:
        """Those that this model can write in."""
        return list(self.decoders)

    def require_mode(self, mode: Mode, name: str) -> None:
        if mode not in self.modes:
            raise missing_mode(self.config, mode, name)

    def request(self, prompt: Prompt, given: SamplingParams, drafts: bool = False) -> Request:
        params, is_chat = self.resolve(given), isinstance(prompt, str) or _has_messages(prompt)
        if not is_chat and (names := [name for name in _NEED_MESSAGES if getattr(params, name)]):
            raise OptionError(f"{names[0]} is part of the chat format; a prompt of token ids is used as it is")
        stop_ids = frozenset(self.check_ids(params.stop_token_ids or [], "stop_token_ids", may_be_empty=True))
        stop_ids |= frozenset() if params.ignore_eos else self.stop_ids
        if not (is_chat or self.has_tokenizer or _NEED_TOKENIZER & params.given().keys()):
            ids = self.check_length(self.check_ids(prompt, "prompt"))
            return Request(ids, params, self.budget(ids, params), stop_ids, None, None, self._pins(params, ids), drafts)

        plan, notes = self.structure.plan(params), list[str]()
        if (plan.constraint or plan.calling == "required") and not params.think:
            params = self.resolve(given, STRUCTURED, plan.constraint.longest if plan.constraint else math.inf)
        if is_chat:
            ids, notes = self.conversation(prompt, params, plan.note, self.context)
            self.check_length(ids)
        else:
            self.chat_format.check_ids(ids := self.check_length(self.check_ids(prompt, "prompt")))
        if stop_ids != self.stop_ids and (plan.is_constrained or plan.calling == "required"):
            stop_ids = self.stop_ids
            notes.append("stop_token_ids and ignore_eos were ignored: the reply ends where its form is complete")
        pins, parser = self._pins(params, ids), plan.parser(ids)
        is_new = is_chat and not params.continue_final_message  # one that is begun may already be whole
        rules, notes = plan.rules(ids, pins, is_new), [*notes, *plan.notes, *self.unused(given, params)]
        return Request(ids, params, self.budget(ids, params), stop_ids, parser, rules, pins, drafts, notes)

    def conversation(self, prompt: Any, params: SamplingParams, note: str, context: int | None) -> Rendered:
        """The prompt that a reply is written from. Without a `context` it may have any length, as to be counted."""
        if (most := params.truncate_prompt_tokens) is not None:
            room = self.context - min(params.max_tokens or self.context, max(1, self.context // _REPLY_SHARE))
            most = room if most == -1 else min(most, room)
        think, continues = bool(params.think), bool(params.continue_final_message)
        messages, images, notes = self._shown(prompt, params)
        if params.system:
            read_history(messages, set())  # so that an error counts messages as the caller does
            messages = [{"role": "system", "content": params.system}, *messages]
        ids, more = self.chat_format.generation_prompt(
            messages, think, params.tools, note, context, continues, most, images
        )
        return Rendered(ids, list(dict.fromkeys(notes + more)))

    def may_sample_tokens(self, mode: Mode | None) -> bool:
        """Whether temperature, filters and penalties can act on a reply that is asked for in this mode."""
        decoder = self.decoders.get(self._asked(mode))
        return decoder is None or decoder.samples_tokens

    def resolve(self, given: SamplingParams, forecast: Forecast = CHAT, most: float = math.inf) -> SamplingParams:
        """With a mode, a seed, and the decoder's and the checkpoint's defaults for what was not given.

        `most` is any bound on the reply's tokens besides `max_tokens`.
        """
        if (mode := self._asked(given.mode)) == "auto":
            most = int(min(most, given.max_tokens or self.context))
            mode = "diffusion" if given.given("canvas") or given.pins else quicker_mode(self.runner, forecast, most)
        elif given.mode in (None, "auto") and self.config.diffuses and (given.given("canvas") or given.given("masks")):
            mode = "diffusion"  # a drafter would have no use for them
        self.require_mode(mode, f"mode {mode!r}")
        self._check_diffusion_options(given)
        self.check_ids(given.suppress_tokens or [], "suppress_tokens", may_be_empty=True)
        decoder = self.decoders[mode]
        params = self.defaults.updated(decoder.defaults.given() | given.given() | {"mode": mode})
        if self.config.masking:  # or a mask might be revealed as a mask
            params = params.updated({"suppress_tokens": (*(params.suppress_tokens or ()), self.config.masking.mask_id)})
        # Between its canvases, a diffusion model samples tokens at the temperature that its steps end near.
        temperature = params.sampler.t_min if self.config.canvas else 0.0
        seed = 0 if given.temperature == 0 else secrets.randbits(32)  # a canvas starts from noise at any temperature
        return params.updated({"temperature": temperature, "seed": seed} | params.given())

    def unused(self, given: SamplingParams, resolved: SamplingParams) -> list[str]:
        """A note, if filters or penalties were asked of a mode that has no use for them."""
        names = [name for name in given.given("tokens") if name != "temperature"]
        names += ["suppress_tokens"] * bool(given.suppress_tokens)
        idle = names and not self.decoder_for(resolved).samples_tokens
        return [f"a canvas is not sampled with {' or '.join(names)}; the causal and verified modes are"] if idle else []

    def require_canvas(self, what: str) -> None:
        """DiffusionGemma's, or a masked model's blocks."""
        self.require_mode("diffusion", what)

    def budget(self, prompt: list[int], params: SamplingParams) -> int:
        return min(self.context - len(prompt), params.max_tokens or self.context)

    def render(self, messages: Any, think: bool = False, tools: Messages | None = None) -> list[int]:
        """A conversation, or one user turn, as the model's template writes it."""
        messages, images, _ = self._shown(messages, SamplingParams())
        return self.chat_format.prompt_ids(messages, think, tools, images=images)

    def prompt_ids(self, messages: Any, params: SamplingParams | None = None) -> list[int]:
        """As `render`, for a prompt to generate from, which has to fit in the context."""
        return self.check_length(self.conversation(messages, params or SamplingParams(), "", self.context).ids)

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
            if (
                type(token) is not int and not (name == "prompt" and type(token) is ImageToken)
            ) or not 0 <= token < self.config.vocab:
                raise PromptError(f"{token!r:.40} in the {name} is not a token id (0 to {self.config.vocab - 1:,})")
        for span in image_spans(ids := list(ids)):
            picture = ids[span.start].picture
            if (
                span.stop == len(ids)
                or not picture
                or ids[span.start : span.stop] != [ids[span.start]] * picture.tokens
            ):
                raise PromptError("the prompt holds part of an image's tokens, or ends with them")
        return ids

    def _check_diffusion_options(self, given: SamplingParams) -> None:
        if self.config.masking:
            return check_options(self.config, given)
        for name in given.given("masks"):
            raise OptionError(f"{name} is for masked models, such as LLaDA and Dream, and this is not one")
        for name in given.given("canvas"):
            self.require_canvas(name)

    def _shown(self, prompt: Any, params: SamplingParams) -> Shown:
        if isinstance(prompt, str):
            if not (prompt.strip() or params.images):
                raise PromptError("the prompt is empty")
            prompt = [{"role": "user", "content": prompt}]
        return with_images(prompt, params, self.chat_format, self.runner.images)

    def _asked(self, mode: Mode | None) -> Mode:
        return (self.defaults.mode or "auto") if mode in (None, "auto") else mode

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
