"""All the chance in a reply, as a function of (seed, canvas, step, position).

It is drawn on the host, a canvas at a time, so a seed means the same on every device and in any company.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfumato.config import ModelConfig, SamplerConfig

_BITS = 24  # as many as a float32 holds


class Draw(NamedTuple):
    """What one step needs besides the canvas. Settings are tensors too, so that one CUDA graph serves them all."""

    noise: Tensor  # int64 [B, C]: uniform over the whole vocabulary
    uniform: Tensor  # float32 [B, C] in [0, 1): picks each position's sample
    dials: Tensor  # float32 [B, 4]: temperature, entropy bound, confidence threshold, stability threshold


class Noise:
    def __init__(self, seed: int, canvas: int, config: ModelConfig, sampler: SamplerConfig, device: torch.device):
        # The generator's raw words, since numpy promises to keep those and not its distributions.
        words = np.random.PCG64([canvas, seed % 2**64]).random_raw((sampler.steps + 1, 1, config.canvas))
        self._ids = torch.from_numpy(((words >> _BITS) % config.vocab).astype(np.int64)).to(device)
        self._uniform = torch.from_numpy((words % 2**_BITS).astype(np.float32) / 2**_BITS).to(device)
        rule = sampler.entropy_bound, sampler.confidence_threshold, sampler.stability_threshold
        dials = [[(sampler.temperature(step), *rule)] for step in range(sampler.steps)]
        self._dials = torch.tensor(dials, dtype=torch.float32, device=device)

    @property
    def start(self) -> Tensor:
        """The canvas before the first step, [1, C]."""
        return self._ids[0]

    def at(self, step: int) -> Draw:
        return Draw(self._ids[step + 1], self._uniform[step + 1], self._dials[step])
