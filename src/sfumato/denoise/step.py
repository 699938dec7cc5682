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

from sfumato.denoise.noise import Draw
from sfumato.model import Model, Past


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


def blank_canvas(model: Model, noise: Tensor) -> Canvas:
    expected = torch.zeros(noise.numel(), model.config.hidden, dtype=model.ops.dtype, device=noise.device)
    return Canvas(noise, torch.full_like(noise, -1), noise.new_zeros(len(noise)), expected)


def step(model: Model, canvas: Canvas, draw: Draw, starts: Tensor, past: Sequence[Past]) -> tuple[Canvas, Outcome]:
    ops, shape = model.ops, canvas.ids.shape
    hidden = model.denoise(canvas.ids, canvas.expected, starts, past)
    temperature = draw.dials[:, :1].expand(shape).contiguous().flatten()
    prediction = ops.predict(hidden, model.embedding, model.config.soft_cap, temperature, draw.uniform.flatten())
    verdict = ops.accept(prediction, draw.noise, canvas.best, canvas.streak, draw.dials[:, 1:])
    return (
        Canvas(verdict.ids, prediction.best.view(shape), verdict.streak, prediction.expected),
        Outcome(prediction.entropy.view(shape), verdict.accepted, verdict.status),
    )
