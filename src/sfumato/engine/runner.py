"""Run passes of the model over the cache. The runner knows tensors and nothing of requests or text."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sfumato import denoise
from sfumato.cache import Cache, Placement, Sequence
from sfumato.denoise import Canvas, Draw, Outcome
from sfumato.engine.graph import Graphed, Pass
from sfumato.model import Model


def chunk_for(device: torch.device) -> int:
    """Tokens in a prefill pass. Each pass reads every expert, which a GPU needs many rows to pay for."""
    return 4096 if device.type == "cuda" else 512


class Launched:
    """The first request's results of a step, on their way to the host. Reading them waits for no later step."""

    def __init__(self, *results: Tensor) -> None:
        device = results[0].device
        self._results = [tensor[0].to("cpu", non_blocking=device.type == "cuda") for tensor in results]
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def read(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._results]


class Runner:
    def __init__(self, model: Model, context: int, chunk: int | None = None) -> None:
        self.model, self.context, self.device = model, context, model.ops.device
        self.chunk = chunk or chunk_for(self.device)
        self.cache = Cache(model.config, context, self.chunk, self.device, model.ops.cache_dtype)
        self.runs_ahead = graphs = model.ops.capturable
        self._step: Pass = Graphed(self._step_pass) if graphs else self._step_pass
        self._commit: Pass | None = Graphed(self._prefill_pass) if graphs else None

    @torch.no_grad()
    def prefill(self, sequence: Sequence, ids: list[int]) -> None:
        """Add at most a chunk of tokens to the cache."""
        run: Pass = self._prefill_pass
        padded, canvas = ids, self.model.config.canvas
        if self._commit and len(ids) <= canvas:
            # Short prompts share the commit's graph. The pass is causal, so no real token sees the padding.
            run, padded = self._commit, ids + [0] * (canvas - len(ids))
        placement = self.place(sequence, len(padded))
        with self.on_device():
            run(torch.tensor([padded], device=self.device), *placement)
        sequence.ids += ids

    @torch.no_grad()
    def encode(self, sequence: Sequence, ids: list[int]) -> Tensor:
        """As `prefill`, and also gives the tokens' final hidden states."""
        placement, tokens = self.place(sequence, len(ids)), torch.tensor([ids], device=self.device)
        with self.on_device():
            hidden = self.model.encode(tokens, placement.lengths, self.cache.past(placement, causal=True))
        sequence.ids += ids
        return hidden

    def place(self, sequence: Sequence, tokens: int) -> Placement:
        self.cache.reserve(sequence, tokens)
        return self.cache.place([sequence])

    @torch.no_grad()
    def step(self, placement: Placement, canvas: Canvas, draw: Draw) -> tuple[Canvas, Outcome]:
        with self.on_device():
            results = self._step(*placement, *canvas, *draw)
        return Canvas(*results[:4]), Outcome(*results[4:])

    @torch.no_grad()
    def logits(self, sequence: Sequence, ids: list[int], previous: Tensor | None) -> Tensor:
        """One step that stops at the logits, [C, V]."""
        model, placement = self.model, self.place(sequence, len(ids))
        canvas = denoise.blank_canvas(model, torch.tensor([ids], device=self.device))
        with self.on_device():
            if previous is not None:
                probabilities = previous.to(self.device).softmax(-1, dtype=torch.float32)
                canvas = canvas._replace(expected=model.ops.expect(probabilities, model.embedding))
            past = self.cache.past(placement, causal=False)
            return model.logits(model.denoise(canvas.ids, canvas.expected, placement.lengths, past)).float()

    def on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current GPU, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def wait(self) -> None:
        """For honest timings: a GPU returns before its work is done."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    # The two passes, as functions of tensors alone, which is what a CUDA graph can hold.

    def _prefill_pass(self, ids: Tensor, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        self.model.prefill(ids, lengths, self.cache.past(Placement(tables, lengths), causal=True))
        return ()

    def _step_pass(self, tables: Tensor, lengths: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        past = self.cache.past(Placement(tables, lengths), causal=False)
        canvas, outcome = denoise.step(self.model, Canvas(*rest[:4]), Draw(*rest[4:]), lengths, past)
        return (*canvas, *outcome)
