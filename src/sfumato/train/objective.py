"""DiffusionGemma's loss: denoise one canvas of each reply, and predict the next token in the encoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.model import Model
from sfumato.train.batch import Batch, Objective, conditioned
from sfumato.train.ops import TrainingOps
from sfumato.train.past import CanvasPast, EncoderPast, canvas_mask, causal_mask


class Losses(NamedTuple):
    total: Tensor
    canvas: Tensor  # [B]
    causal: Tensor
    imbalance: Tensor


def losses(model: Model, batch: Batch[Tensor], objective: Objective) -> Losses:
    ops, cap = _ops(model), model.config.soft_cap
    hidden, encoded = encode(model, batch.tokens)
    surprise = ops.surprise(hidden, batch.tokens.roll(-1, 1), model.embedding, cap)
    causal = (surprise * batch.scored.flatten()).sum() / batch.scored.sum().clamp(min=1)

    expected = self_conditioning(model, batch, encoded)
    ops.imbalances.clear()  # only the canvas's rows count: many of the encoder's are padding
    hidden = denoise(model, batch.noisy, expected, batch.starts, encoded)
    canvas = ops.surprise(hidden, batch.clean, model.embedding, cap).view_as(batch.clean).mean(1)
    imbalance = torch.stack(ops.imbalances).mean()
    ops.imbalances.clear()
    total = canvas.mean() + objective.causal_weight * causal + objective.balance_weight * imbalance
    return Losses(total, canvas, causal, imbalance)


def encode(model: Model, tokens: Tensor) -> tuple[Tensor, list[EncoderPast]]:
    layers = model.config.layers
    masks = {kind: causal_mask(tokens, kind.window, _ops(model).compute) for kind in dict.fromkeys(layers)}
    past = [EncoderPast(len(tokens), masks[kind]) for kind in layers]
    return model.encode(tokens, tokens.new_zeros(len(tokens)), past), past


def denoise(model: Model, noisy: Tensor, expected: Tensor | None, starts: Tensor, encoded: list[EncoderPast]) -> Tensor:
    """No self-conditioning is a zero vector, as in the sampler's first step, and not the mean of all embeddings."""
    layers, sizes = model.config.layers, (encoded[0].keys.shape[1], noisy.shape[1])
    masks = {kind: canvas_mask(starts, *sizes, kind.window, _ops(model).compute) for kind in dict.fromkeys(layers)}
    if expected is None:
        expected = torch.zeros(noisy.numel(), model.config.hidden, device=noisy.device)
    past = [CanvasPast(encoder, masks[kind]) for encoder, kind in zip(encoded, layers, strict=True)]
    return model.denoise(noisy, expected, starts, past)


def self_conditioning(model: Model, batch: Batch[Tensor], encoded: list[EncoderPast]) -> Tensor:
    """[R, H]: a first pass's mean embedding for the conditioned rows, zeros for the rest. No gradient flows back."""
    rows = conditioned(len(batch.noisy))
    # Compiled ops would compile a second time for no_grad, so they record a graph that is then dropped.
    with torch.set_grad_enabled(_ops(model).compiled):
        hidden = denoise(model, batch.noisy[:rows], None, batch.starts[:rows], encoded).detach()
    with torch.no_grad():
        expected = model.ops.expect(model.logits(hidden).softmax(-1), model.embedding)
    return torch.cat([expected, expected.new_zeros(batch.noisy.numel() - len(expected), expected.shape[1])])


def _ops(model: Model) -> TrainingOps:
    assert isinstance(model.ops, TrainingOps)
    return model.ops
