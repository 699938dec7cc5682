"""`load()` and the object it returns: the one place that wires the parts together."""

import asyncio
import os
import secrets
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sfumato import text
from sfumato.checkpoint import Checkpoint
from sfumato.config import SamplerConfig, check_integer
from sfumato.engine.events import Event, Finished, Reply
from sfumato.engine.loader import Loader
from sfumato.engine.memory import AGENT_CONTEXT, Plan
from sfumato.engine.request import Request
from sfumato.engine.runner import Runner
from sfumato.engine.scheduler import Scheduler
from sfumato.errors import CheckpointError, ContextError, FallbackWarning, OptionError, PromptError
from sfumato.model import Progress, load_model
from sfumato.text.messages import read_turns, refuse_placeholders

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages | Sequence[int]
_CHARACTERS_A_TOKEN = 6  # more than prose or code has
_PIECE = 1 << 16


def load(
    model: str | os.PathLike[str] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    backend: str | None = None,
    adapter: None = None,
    context: int | None = None,
    threads: int | None = None,
    quantize: str | None = None,
) -> "LLM":
    """Load a folder, a GGUF file, a repository or `mini`, on the fastest back end that works. See docs/api.md."""
    if adapter is not None:
        raise OptionError("adapters cannot be loaded yet")
    return load_with(Loader(model, device, dtype, backend, context, threads, quantize))


def load_with(
    loader: Loader, planned: Callable[[Checkpoint, Plan], None] | None = None, progress: Progress | None = None
) -> "LLM":
    """`planned` sees the plan before any weight is read. Without it, the plan's bad news comes as warnings."""
    checkpoint = loader.open()
    ops, plan = loader.start(checkpoint)
    if planned:
        planned(checkpoint, plan)
    elif plan.hosted:
        warnings.warn(plan.cost, FallbackWarning, stacklevel=3)
    if loader.context is None and plan.context < (wanted := min(AGENT_CONTEXT, plan.config.max_context)):
        message = f"there is memory for a context of only {plan.context:,} tokens, not {wanted:,}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    tokenizer = _tokenizer_of(checkpoint)
    runner = Runner(load_model(checkpoint, ops, loader.recipe, plan.hosted, progress), plan.context)
    return LLM(runner, tokenizer, checkpoint.sampler, checkpoint.stop_ids)


def _tokenizer_of(checkpoint: Checkpoint) -> text.Tokenizer | None:
    if (backend := checkpoint.tokenizer()) is None:
        message = f"{checkpoint.path} has no tokenizer: prompts and replies are token ids only"
        warnings.warn(message, FallbackWarning, stacklevel=4)
        return None
    try:
        return text.Tokenizer(backend)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.path}: {error}") from None


class LLM:
    """A loaded model. Make one with `sfumato.load`. It may be shared between threads."""

    def __init__(
        self, runner: Runner, tokenizer: text.Tokenizer | None, sampler: SamplerConfig, stop_ids: frozenset[int]
    ) -> None:
        self._runner, self._scheduler = runner, Scheduler(runner)
        self._config, self._sampler, self._stop_ids = runner.model.config, sampler, stop_ids
        self._maybe_tokenizer = tokenizer

    @property
    def backend(self) -> str:
        return self._runner.model.ops.name

    @property
    def fallbacks(self) -> list[str]:
        """The ops whose kernel was replaced by its PyTorch twin."""
        return list(self._runner.model.ops.fallbacks)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._runner.context

    def generate(self, prompt: Prompt, *args: Any, **options: Any) -> Reply:
        """Write a reply. The options are `max_tokens`, `seed`, `steps`, `stop`, `think`, `mode`, `tools`,
        `progress`, `entropy_bound`, `t_min`, `t_max`, `stability_threshold` and `confidence_threshold`."""
        *_, last = self._scheduler.run(self._request(False, prompt, *args, **options))
        assert isinstance(last, Finished)
        return last.reply

    def stream(self, prompt: Prompt, *args: Any, **options: Any) -> Generator[Event, None, None]:
        """As `generate`, but yields a Draft after each step, a Commit for final text, then Finished.

        Closing it cancels the reply.
        """
        return self._scheduler.run(self._request(True, prompt, *args, **options))

    async def astream(self, prompt: Prompt, *args: Any, **options: Any) -> AsyncGenerator[Event, None]:
        """`stream` for asyncio. The work runs in other threads, so the event loop stays free."""
        request = await asyncio.to_thread(self._request, True, prompt, *args, **options)
        events = self._scheduler.run(request)
        try:
            while event := await asyncio.to_thread(next, events, None):
                yield event
        finally:
            request.cancelled.set()  # the thread may be in the middle of a long prompt

    def tokenize(self, text: str) -> list[int]:
        """Plain text: no BOS is added, and the spelling of a marker stays text."""
        return self._tokenizer.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(self._checked(ids, "ids", may_be_empty=True))

    def prompt_ids(self, messages: str | Messages, think: bool = False, tools: Messages | None = None) -> list[int]:
        """A conversation, or one user turn, in the chat format."""
        if isinstance(messages, str):
            if not messages.strip():
                raise PromptError("the prompt is empty")
            messages = [{"role": "user", "content": messages}]
        return text.prompt_ids(self._tokenizer, messages, think=think, tools=tools)

    def logits(self, prompt_ids: Sequence[int], canvas_ids: Sequence[int], previous: Tensor | None = None) -> Tensor:
        """One denoising step's soft-capped logits, float32 [canvas, vocabulary].

        `previous` is the last step's logits divided by its temperature, for self-conditioning.
        """
        prompt, canvas = self._fitting(self._checked(prompt_ids, "prompt")), self._checked(canvas_ids, "canvas")
        if len(canvas) > self._config.canvas:
            raise PromptError(f"the canvas has {len(canvas)} tokens; this model's holds {self._config.canvas}")
        if previous is not None:
            previous, shape = torch.as_tensor(previous), (len(canvas), self._config.vocab)
            if previous.shape not in (shape, (1, *shape)):
                raise OptionError(f"previous must have shape {list(shape)}, not {list(previous.shape)}")
            previous = previous.reshape(shape)
        return self._scheduler.logits(prompt, canvas, previous)

    def _request(
        self,
        drafts: bool,
        prompt: Prompt,
        max_tokens: int | None = None,
        seed: int | None = None,
        steps: int | None = None,
        stop: str | Sequence[str] | None = None,
        think: bool = False,
        mode: str = "diffusion",
        *,
        tools: Messages | None = None,
        progress: Progress | None = None,
        **settings: Any,
    ) -> Request:
        if unknown := settings.keys() - {field.name for field in fields(SamplerConfig)}:
            raise OptionError(f"there is no option {min(unknown)!r}")
        if mode != "diffusion":
            raise OptionError(f"mode must be 'diffusion', not {mode!r:.40}")
        if progress is not None and not callable(progress):
            raise OptionError(f"progress must be a function of (done, total), not {progress!r:.40}")
        given = {name: value for name, value in (settings | {"steps": steps}).items() if value is not None}
        sampler = replace(self._sampler, **given)
        seed = secrets.randbits(32) if seed is None else check_integer("seed", seed, -(2**63), 2**64 - 1)
        stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(one, str) and one for one in stops):
            raise OptionError("stop must be a non-empty string or a list of them")

        ids = self._fitting(self._ids_of(prompt, think, tools))
        budget = self.context - len(ids)
        if max_tokens is not None:
            budget = min(budget, check_integer("max_tokens", max_tokens, 1, 2**63))
        parser = text.ReplyParser(self._tokenizer, ids, stops) if self._maybe_tokenizer or stops else None
        return Request(ids, budget, seed, sampler, self._stop_ids, parser, drafts, progress)

    def _ids_of(self, prompt: Any, think: bool, tools: Messages | None) -> list[int]:
        if not isinstance(think, bool):
            raise OptionError(f"think must be True or False, not {think!r:.40}")
        if isinstance(prompt, str) or (isinstance(prompt, Sequence) and any(isinstance(m, Mapping) for m in prompt)):
            self._refuse_far_too_long([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            return self.prompt_ids(prompt, think, tools)
        if think or tools:
            raise OptionError("think and tools are part of the chat format; a prompt of token ids is used as it is")
        ids = self._checked(prompt, "prompt")
        if self._maybe_tokenizer:
            refuse_placeholders(self._maybe_tokenizer, ids)
        return ids

    def _refuse_far_too_long(self, messages: Any) -> None:
        """Tokenising takes about 100 bytes a character, so a text that may be many contexts long is tried in pieces."""
        texts = [part.strip() for turn in read_turns(messages) if turn.role != "assistant" for part in turn.texts]
        if sum(map(len, texts)) <= max(_PIECE, _CHARACTERS_A_TOKEN * self.context):
            return
        pieces = (part[start : start + _PIECE] for part in texts for start in range(0, len(part), _PIECE))
        counts = accumulate(len(self._tokenizer.encode(piece)) - 8 for piece in pieces)  # a cut may add a few
        if count := next((count for count in counts if count > self.context), None):
            raise ContextError(f"the prompt has over {count} tokens, but the context holds {self.context} in all")

    def _checked(self, ids: Any, name: str, may_be_empty: bool = False) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple | range):
            raise PromptError(f"the {name} must be a list, not {type(ids).__name__}")
        if not ids and not may_be_empty:
            raise PromptError(f"the {name} is empty")
        for token in ids:
            if type(token) is not int or not 0 <= token < self._config.vocab:
                raise PromptError(f"{token!r:.40} in the {name} is not a token id (0 to {self._config.vocab - 1:,})")
        return list(ids)

    def _fitting(self, prompt: list[int]) -> list[int]:
        if len(prompt) >= self.context:
            raise ContextError(f"the prompt has {len(prompt)} tokens, but the context holds {self.context} in all")
        return prompt

    @property
    def _tokenizer(self) -> text.Tokenizer:
        if self._maybe_tokenizer is None:
            raise CheckpointError("this model has no tokenizer, so it takes token ids only")
        return self._maybe_tokenizer
