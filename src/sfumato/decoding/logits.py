"""Tasks that stop at the logits. Each has one event: float32 [rows, V]."""

from itertools import pairwise

import torch
from torch import Tensor

from sfumato.decoding.masked import Predictor
from sfumato.decoding.passes import Forward, Prefill, Task
from sfumato.images import image_spans, outside_images
from sfumato.runners.model_runner import ModelRunner
from sfumato.runners.outputs import HiddenStates


def causal_logits(runner: ModelRunner, ids: list[int]) -> Task[Tensor, None]:
    result, size = torch.empty(len(ids), runner.config.vocab, device=runner.device), runner.config.lookahead
    images = image_spans(ids)
    cuts = {outside_images(ids, at) for at in range(0, len(ids), size)}
    cuts |= {at for span in images for at in (span.start, span.stop)}
    for start, end in pairwise([*sorted(cuts), len(ids)]):
        if range(start, end) in images:
            prefilled = yield from Prefill(ids, start, last=False)
            hidden = HiddenStates(runner.head, runner.image_pass(runner.model.encode, prefilled.table, ids[start:end]))
        else:
            hidden = yield from Forward(ids, start, ids[start:end])
        result[start:end] = _finite(runner, hidden.logits(0, end - start))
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
