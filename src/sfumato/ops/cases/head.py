"""Cases for the embedding, the head and the sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sfumato.ops.cases.compare import ROUNDED, Case
from sfumato.ops.cases.inputs import Inputs, Unprepared, bound, describe, on
from sfumato.ops.random import random_embedding
from sfumato.ops.reference import Ops
from sfumato.ops.types import Operand, Prediction
from sfumato.quant import Weight, unpack


def cases(make: Inputs) -> Iterator[Case]:
    config, rows = make.config, make.config.lookahead
    for format in make.choices("embedding", config.hidden):
        embedding = random_embedding(config.vocab, config.hidden, format, make.dtype, make.generator)
        ids, head = make.integers(config.vocab, rows), Unprepared(embedding, "embedding")
        yield make.simple("embed", describe(f"{rows} ids", format), (ids, head), format)
        if config.canvas:
            for count in (rows, *config.short_canvases):
                yield from _predictions(make, embedding, ids[:count], format)
        for count in (3, 32) if make.device.type == "cuda" else (3,):  # a GPU has a tile for each
            inputs = make.normal(count, config.hidden), head, config.soft_cap
            yield make.simple("logits", describe(f"{count} rows", format), inputs, format)
    if config.canvas:
        yield from (_accept(make, count) for count in (rows, *config.short_canvases))


def _predictions(make: Inputs, embedding: Weight, ids: Tensor, format: str | None) -> Iterator[Case]:
    config, rows = make.config, len(ids)
    targets = unpack(embedding, torch.float32, ids)
    temperature, uniform = 0.4 + 0.4 * make.uniform(rows), make.uniform(rows)
    for label, lowest in (("peaked", 25), ("peaked and flat", 0)):
        hidden = (targets * torch.linspace(lowest, 30, rows, device=make.device)[:, None]).to(make.dtype)
        reference = Ops(make.device, torch.float32, config.eps)
        p = (reference.logits(*on(reference, (hidden, embedding, config.soft_cap))) / temperature[:, None]).softmax(-1)
        inputs = hidden, Unprepared(embedding, "embedding"), config.soft_cap, temperature, uniform

        def call(ops: Ops, inputs: tuple[Any, ...] = inputs, p: Tensor = p) -> list[Operand]:
            best, sample, entropy, expected = ops.predict(*on(ops, inputs))
            # Rounding may fairly change a token, so tokens are judged by how far they miss, in probability.
            above, width = (t.gather(1, sample[:, None])[:, 0] for t in (p.cumsum(1), p))
            miss = (uniform - above).clamp(min=0) + (above - width - uniform).clamp(min=0)
            likeliest = p.gather(1, best[:, None])[:, 0] / p.amax(1)
            return [1 + miss[:, None], likeliest[:, None], 1 + entropy[:, None], expected]

        yield Case("predict", describe(f"{rows} rows, {label}", format), call, ROUNDED, bound("predict", inputs))


def _accept(make: Inputs, rows: int) -> Case:
    shape = 4, rows
    best, sample, noise = (make.integers(make.config.vocab, *shape) for _ in range(3))
    # Multiples of 1/1024 add up exactly in any order, and tie often.
    entropy = make.integers(8, *shape) / 1024 * torch.tensor([[1], [1], [64], [1]], device=make.device)
    previous = best.clone()
    previous[1, -1] += 1
    streak = torch.tensor([0, 5, 5, 0], device=make.device)
    rule = torch.tensor([[0.1, 0.01, 1], [0.01, 0.01, 1], [0.1, 0.01, 1], [0, 0.01, 2]], device=make.device)
    prediction = Prediction(best.flatten(), sample.flatten(), entropy.flatten(), entropy)

    def call(ops: Ops) -> list[Operand]:
        return [1 + t.reshape(-1, 1) for t in ops.accept(prediction, noise, previous, streak, rule)]

    return Case("accept", f"four requests of {rows} rows", call, 0)
