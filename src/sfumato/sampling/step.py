"""One denoising step.

The model predicts every position at once. The surest positions keep a sample of their prediction and the rest get
fresh noise. That choice is made anew at each step, so nothing is frozen and the model can correct itself. What it
believed about the renoised positions is not lost either: it returns as self-conditioning.

The step reads nothing back to the host, so on a GPU it is one CUDA graph.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.models import DiffusionGemma, KVView, Model
from sfumato.ops import Prediction
from sfumato.sampling.noise import FREE, Draw


class Canvas(NamedTuple):
    """All that passes from one step to the next."""

    ids: Tensor  # int64 [B, C]: the next input
    best: Tensor  # int64 [B, C]: the likeliest tokens so far; these, not `ids`, are what gets committed
    streak: Tensor  # int64 [B]: for how many steps `best` has not changed
    expected: Tensor  # [R, H]: self-conditioning


class Outcome(NamedTuple):
    entropy: Tensor  # float32 [B, C]
    accepted: Tensor  # bool [B, C]
    status: Tensor  # int64 [B]: UNSETTLED, SETTLED or NOT_FINITE
    hidden: Tensor  # [R, H]: the final states, which give the logits of any row that needs a closer look


def blank_canvas(model: Model, noise: Tensor) -> Canvas:
    expected = torch.zeros(noise.numel(), model.config.hidden, dtype=model.ops.dtype, device=noise.device)
    return Canvas(noise, torch.full_like(noise, -1), noise.new_zeros(len(noise)), expected)


def step(
    model: DiffusionGemma, canvas: Canvas, draw: Draw, starts: Tensor, kv: Sequence[KVView]
) -> tuple[Canvas, Outcome]:
    return finish_step(model, canvas, draw, model.denoise(canvas.ids, canvas.expected, starts, kv))


def finish_step(model: DiffusionGemma, canvas: Canvas, draw: Draw, hidden: Tensor) -> tuple[Canvas, Outcome]:
    """The rest of a step, once the layers have given their final states."""
    shape = canvas.ids.shape
    prediction = _predict(model, hidden, draw)
    if draw.pins.numel():
        prediction = _pinned(model, prediction, draw.pins.flatten())
    verdict = model.ops.accept(prediction, draw.noise, canvas.best, canvas.streak, draw.settings[:, 1:])
    return (
        Canvas(verdict.ids, prediction.best.view(shape), verdict.streak, prediction.expected),
        Outcome(prediction.entropy.view(shape), verdict.accepted, verdict.status, hidden),
    )


def _predict(model: DiffusionGemma, hidden: Tensor, draw: Draw) -> Prediction:
    """A canvas at a time: the head's memory is most of a step's, and must not grow with the batch."""
    temperatures = draw.settings[:, :1].expand(draw.uniform.shape).contiguous()
    each = [
        model.ops.predict(rows, model.embedding, model.config.soft_cap, temperature, uniform)
        for rows, temperature, uniform in zip(hidden.chunk(len(temperatures)), temperatures, draw.uniform, strict=True)
    ]
    return each[0] if len(each) == 1 else Prediction(*map(torch.cat, zip(*each, strict=True)))


def _pinned(model: DiffusionGemma, prediction: Prediction, pins: Tensor) -> Prediction:
    """As if the model were certain of each pin. So a pin is accepted, fed back and committed like any sure token."""
    free, own = pins == FREE, model.ops.embed(pins.clamp(min=0), model.embedding)
    best, sample = (torch.where(free, tokens, pins) for tokens in prediction[:2])
    return Prediction(best, sample, prediction.entropy * free, torch.where(free[:, None], prediction.expected, own))
