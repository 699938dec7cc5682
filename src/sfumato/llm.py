"""`load()` and the object it returns: the one place that wires the parts together."""

import asyncio
import os
import warnings
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from re import Pattern
from typing import Any, Unpack

import torch
from torch import Tensor

from sfumato import text
from sfumato.checkpoint import Checkpoint
from sfumato.decoding.logits import canvas_logits, causal_logits, masked_logits
from sfumato.decoding.passes import Output, Task
from sfumato.editing.decide import Decisions, decide
from sfumato.editing.edit import edit
from sfumato.editing.infill import Strategy, fill, infill
from sfumato.engine import Engine, EngineLoop, InputProcessor, Prompt
from sfumato.errors import CheckpointError, FallbackWarning, OptionError, PromptError, SfumatoError
from sfumato.loading.find import tokenizer_of
from sfumato.loading.loader import Loader
from sfumato.loading.memory import Footprint, Plan
from sfumato.models import adapt, adapted, family_of, load_model
from sfumato.outputs import Event, Finished, Reply
from sfumato.params import (
    OPTIONS,
    EditingKeywords,
    KeywordOnly,
    Keywords,
    Messages,
    Mode,
    Progress,
    SamplingParams,
    Schema,
    ToolChoice,
)
from sfumato.runners.model_runner import ModelRunner


def load(
    model: str | os.PathLike[str] | None = None,
    device: str | None = None,
    dtype: str | None = None,
    backend: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    context: int | None = None,
    threads: int | None = None,
    quantize: str | None = None,
    *,
    allow_other_base: bool = False,
    drafter: str | os.PathLike[str] | None = None,
) -> "LLM":
    """Load a folder, a GGUF file, a repository or `mini`, on the fastest back end that works. See docs/api.md."""
    options = model, device, dtype, backend, context, threads, quantize, adapter
    return load_with(Loader(*options, allow_other_base=allow_other_base, drafter=drafter))


def load_with(
    loader: Loader, planned: Callable[[Checkpoint, Plan], None] | None = None, progress: Progress | None = None
) -> "LLM":
    """`planned` sees the plan before any weight is read. Without it, the plan's bad news comes as warnings."""
    checkpoint = loader.open()
    ops, plan = loader.start(checkpoint)
    if planned:
        planned(checkpoint, plan)
    elif plan.host_experts:
        warnings.warn(plan.cost, FallbackWarning, stacklevel=3)
    if ops.untuned:
        warnings.warn(ops.untuned, FallbackWarning, stacklevel=3)
    if loader.context is None and plan.context < plan.wanted_context:
        message = f"there is memory for a context of only {plan.context:,} tokens, not {plan.wanted_context:,}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    chat_format = _chat_format_of(checkpoint)
    model = load_model(checkpoint, ops, loader.recipe, plan.expert_cache(ops), progress)
    if loader.adapter:
        adapt(model, loader.adapter)
    footprint = loader.footprint(checkpoint)
    drafter = loader.drafter.load(model, footprint) if loader.drafter else None
    runner = ModelRunner(model, plan.context, slots=loader.slots, drafter=drafter, tower=loader.vision)
    settings = chat_format, checkpoint.defaults, checkpoint.stop_ids, loader.looks_up
    llm = LLM(runner, *settings)
    llm.footprint = footprint
    for name, adapter in loader.loras.items():
        llm.loras[name] = InputProcessor(runner.with_model(adapted(model, adapter)), *settings)
        llm.loras[name].share_structure(llm.processor)
    return llm


def _chat_format_of(checkpoint: Checkpoint) -> text.ChatFormat | None:
    if (backend := tokenizer_of(checkpoint)) is None:
        message = f"{checkpoint.path} has no tokenizer: prompts and replies are token ids only"
        warnings.warn(message, FallbackWarning, stacklevel=4)
        return None
    template, family = checkpoint.chat_template(), family_of(checkpoint.config)
    try:
        return family.chat_format(checkpoint.config, text.Tokenizer(backend), template)
    except CheckpointError as error:
        raise CheckpointError(f"{checkpoint.path}: {error}") from None


class LLM:
    """A loaded model. Make one with `sfumato.load`. It may be shared between threads.

    Every method that writes takes its options as keywords, as `params`, or both; a keyword wins.
    """

    def __init__(
        self,
        runner: ModelRunner,
        chat_format: text.ChatFormat | None,
        defaults: SamplingParams,
        stop_ids: frozenset[int],
        lookup: bool = False,
    ) -> None:
        self.processor = InputProcessor(runner, chat_format, defaults, stop_ids, lookup)
        self.engine = Engine(runner, self.processor.stop_ids)
        self.loop = EngineLoop(self.engine)
        self.footprint = Footprint((), 0, 0, {})  # what its weights take
        self.loras: dict[str, InputProcessor] = {}  # the server's named adapters

    @property
    def backend(self) -> str:
        return self.engine.runner.model.ops.name

    @property
    def fallbacks(self) -> list[str]:
        """The ops whose kernel was replaced by its reference op."""
        runner = self.engine.runner
        return [
            *dict.fromkeys(runner.model.ops.fallbacks + (runner.drafter.model.ops.fallbacks if runner.drafter else []))
        ]

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self.processor.context

    def generate(
        self, prompt: Prompt, max_tokens: int | SamplingParams | None = None, seed: int | None = None,
        steps: int | None = None, stop: str | Sequence[str] | None = None, think: bool | None = None,
        mode: Mode | None = None, schema: Schema | None = None, regex: str | Pattern[str] | None = None,
        choices: Sequence[str] | None = None, tools: Messages | None = None, tool_choice: ToolChoice | None = None,
        logprobs: int | None = None, *, params: SamplingParams | None = None, **options: Unpack[KeywordOnly],
    ) -> Reply:  # fmt: skip
        """Write a reply. A `SamplingParams` may also stand second, as in vLLM. See docs/api.md for the options."""
        return _reply(self._last(self.processor.generate(prompt, _gathered(locals()))))

    def stream(
        self, prompt: Prompt, max_tokens: int | SamplingParams | None = None, seed: int | None = None,
        steps: int | None = None, stop: str | Sequence[str] | None = None, think: bool | None = None,
        mode: Mode | None = None, schema: Schema | None = None, regex: str | Pattern[str] | None = None,
        choices: Sequence[str] | None = None, tools: Messages | None = None, tool_choice: ToolChoice | None = None,
        logprobs: int | None = None, *, params: SamplingParams | None = None, **options: Unpack[KeywordOnly],
    ) -> Generator[Event, None, None]:  # fmt: skip
        """As `generate`, but yields a Draft after each step, a Commit for final text, then Finished.

        Closing it cancels the reply.
        """
        return self.loop.stream(self.processor.generate(prompt, _gathered(locals()), drafts=True))

    async def astream(
        self, prompt: Prompt, max_tokens: int | SamplingParams | None = None, seed: int | None = None,
        steps: int | None = None, stop: str | Sequence[str] | None = None, think: bool | None = None,
        mode: Mode | None = None, schema: Schema | None = None, regex: str | Pattern[str] | None = None,
        choices: Sequence[str] | None = None, tools: Messages | None = None, tool_choice: ToolChoice | None = None,
        logprobs: int | None = None, *, params: SamplingParams | None = None, **options: Unpack[KeywordOnly],
    ) -> AsyncGenerator[Event, None]:  # fmt: skip
        """`stream` for asyncio. The work runs in other threads, so the event loop stays free."""
        task = await asyncio.to_thread(self.processor.generate, prompt, _gathered(locals()), drafts=True)
        async with aclosing(self.loop.astream(task)) as events:
            async for event in events:
                yield event

    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = None, **options: Unpack[Keywords]
    ) -> Reply:
        """`generate` for asyncio. Concurrent calls share passes, and cancelling one stops its work."""
        task = await asyncio.to_thread(self.processor.generate, prompt, _merged(params, options))
        async with aclosing(self.loop.astream(task)) as events:
            return _reply([event async for event in events][-1])

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        **options: Unpack[Keywords],
    ) -> list[Reply]:
        """A reply to each prompt, in their order and in shared passes. `params` is one for all, or one for each.

        Every prompt is checked before the first is run.
        """
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise PromptError(f"prompts must be a list of prompts, not {type(prompts).__name__}")
        prompts = list(prompts)
        if isinstance(params, Sequence) and not isinstance(params, str):
            each = [_merged(one, options) for one in params]
        else:
            each = [_merged(params, options)] * len(prompts)
        if len(each) != len(prompts):
            raise OptionError(f"params has {len(each):,} entries for {len(prompts):,} prompts")
        tasks = []
        for index, (prompt, own) in enumerate(zip(prompts, each, strict=True)):
            try:
                tasks.append(self.processor.generate(prompt, own))
            except SfumatoError as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return [_reply(event) for event in self.loop.run(tasks)]

    def infill(
        self,
        prefix: str,
        suffix: str,
        params: SamplingParams | None = None,
        *,
        strategy: Strategy | None = None,
        length: int | None = None,
        **options: Unpack[EditingKeywords],
    ) -> Reply:
        """What belongs between the two. The reply's text is the middle alone."""
        return _reply(self._last(infill(self.processor, prefix, suffix, _merged(params, options), strategy, length)))

    def fill(
        self,
        text: str,
        hole: str = "<|hole|>",
        *,
        params: SamplingParams | None = None,
        strategy: Strategy | None = None,
        length: int | None = None,
        **options: Unpack[EditingKeywords],
    ) -> Reply:
        """`text` with every `hole` filled."""
        return _reply(self._last(fill(self.processor, text, hole, _merged(params, options), strategy, length)))

    def edit(
        self,
        text: str,
        instruction: str,
        lines: int | tuple[int, int] | None = None,
        *,
        params: SamplingParams | None = None,
        **options: Unpack[EditingKeywords],
    ) -> Reply:
        """`text` with `lines` rewritten: the first and the last, counted from 1, or by default all."""
        return _reply(self._last(edit(self.processor, text, instruction, lines, _merged(params, options))))

    def decide(
        self,
        state: Any,
        questions: Mapping[str, Any],
        seed: int | None = None,
        *,
        cache_salt: str | None = None,
        images: Sequence[object] | None = None,
        image_tokens: int | None = None,
    ) -> Decisions:
        """Answer yes-or-no, choice and score questions about text, JSON or images, in one pass, with probabilities."""
        params = SamplingParams(seed=seed, cache_salt=cache_salt, images=images, image_tokens=image_tokens)
        return self._last(decide(self.processor, state, questions, params))

    def tokenize(self, text: str) -> list[int]:
        """Plain text: no BOS is added, and the spelling of a marker stays text."""
        return self.processor.tokenizer.encode(text, at_start=True)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self.processor.tokenizer.decode(self.processor.check_ids(ids, "ids", may_be_empty=True))

    def prompt_ids(self, messages: str | Messages, think: bool = False, tools: Messages | None = None) -> list[int]:
        """A conversation, or one user turn, in the chat format."""
        return self.processor.render(messages, think, tools)

    def logits(
        self, prompt_ids: Sequence[int], canvas_ids: Sequence[int] | None = None, previous: Tensor | None = None
    ) -> Tensor:
        """The causal logits, float32 [prompt, vocabulary], in which each row predicts the next token.

        With `canvas_ids`, those of one denoising step, [canvas, vocabulary], in which row i predicts token i.
        `previous` is then the last step's logits divided by its temperature, for self-conditioning.
        """
        processor, config = self.processor, self.processor.config
        prompt = processor.check_length(processor.check_ids(prompt_ids, "prompt"))
        if canvas_ids is None:
            if previous is not None:
                raise OptionError("previous belongs to a denoising step, so it needs canvas_ids")
            processor.require_mode("causal", "logits without canvas_ids")
            return self._last(causal_logits(processor.runner, prompt))
        processor.require_canvas("canvas_ids")
        room = config.canvas or self.context - len(prompt)
        if len(canvas := processor.check_ids(canvas_ids, "canvas")) > room:
            raise PromptError(f"the canvas has {len(canvas)} tokens; this model's holds {room}")
        if config.masking:
            if previous is not None:
                raise OptionError("previous is for self-conditioning, which a masked model does not have")
            return self._last(masked_logits(processor.runner, prompt, canvas))
        if previous is not None:
            previous, shape = torch.as_tensor(previous), (len(canvas), config.vocab)
            if previous.shape not in (shape, (1, *shape)):
                raise OptionError(f"previous must have shape {list(shape)}, not {list(previous.shape)}")
            previous = previous.reshape(shape)
        return self._last(canvas_logits(processor.runner, prompt, canvas, previous))

    def _last(self, task: Task[Output, None]) -> Output:
        return deque(self.loop.stream(task), maxlen=1)[0]


def _reply(last: Event) -> Reply:
    assert isinstance(last, Finished)
    return last.reply


def _merged(params: object, options: Mapping[str, Any]) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise OptionError(f"params must be a SamplingParams, not {params!r:.40}")
    return (params or SamplingParams()).updated(options)


def _gathered(arguments: Mapping[str, Any]) -> SamplingParams:
    """From the arguments of a method that takes some options by position."""
    options = {name: value for name, value in arguments.items() if name in OPTIONS} | arguments["options"]
    second = isinstance(options["max_tokens"], SamplingParams) and arguments["params"] is None
    return _merged(options.pop("max_tokens") if second else arguments["params"], options)
