"""Tasks that stop at the logits. Each has one event: float32 [rows, V]."""

import torch
from torch import Tensor

from sfumato.decoding.masked import Predictor
from sfumato.decoding.passes import Forward, Prefill, Task
from sfumato.runners.model_runner import ModelRunner


def causal_logits(runner: ModelRunner, ids: list[int]) -> Task[Tensor, None]:
    result, size = torch.empty(len(ids), runner.config.vocab, device=runner.device), runner.config.lookahead
    for start in range(0, len(ids), size):
        hidden = yield from Forward(ids, start, ids[start : start + size])
        result[start : start + size] = _finite(runner, hidden.logits(0, size))
    yield result


def canvas_logits(
    runner: ModelRunner, prompt: list[int], canvas: list[int], previous: Tensor | None
) -> Task[Tensor, None]:
    prefilled = yield from Prefill(prompt, len(prompt))
    yield _finite(runner, runner.canvas_logits(prefilled.table, canvas, previous))


def masked_logits(runner: ModelRunner, prompt: list[int], canvas: list[int]) -> Task[Tensor, None]:
    hidden = yield from Predictor(runner, prompt).predict(canvas, len(canvas))
    yield _finite(runner, hidden.logits(0, len(canvas)))


def _finite(runner: ModelRunner, logits: Tensor) -> Tensor:
    """The error also has the engine clear the cache, where a NaN would spoil the next request."""
    if not logits.sum().isfinite():
        raise runner.not_finite()
    return logits
