"""All the chance in a reply, as a function of (seed, canvas, step, position).

It is drawn on the host, a canvas at a time, so a seed means the same on every device and in any batch.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sfumato.config import ModelConfig, SamplerConfig

FREE = -1
_CAUSAL = 2**32 - 1  # in place of a canvas's number
_BITS = 24  # as many as a float32 holds


class Draw(NamedTuple):
    """What one step needs besides the canvas. Settings are tensors too, so that one CUDA graph serves them all."""

    noise: Tensor  # int64 [B, C]: uniform over the whole vocabulary
    uniform: Tensor  # float32 [B, C] in [0, 1): picks each position's sample
    settings: Tensor  # float32 [B, 4]: temperature, entropy bound, confidence threshold, stability threshold
    pins: Tensor  # int64 [B, C]: the token that a position is fixed to, or FREE. [B, 0] if none is, which saves work


class Noise:
    def __init__(
        self,
        seed: int,
        canvas: int,
        config: ModelConfig,
        sampler: SamplerConfig,
        device: torch.device,
        rows: int | None = None,
    ) -> None:
        """A canvas of fewer `rows` gets the start of a whole one's noise."""
        # The generator's raw words, since numpy promises to keep those and not its distributions.
        words = np.random.PCG64([canvas, seed % 2**64]).random_raw((sampler.steps + 1, 1, config.canvas))[..., :rows]
        self._ids = torch.from_numpy(((words >> _BITS) % config.vocab).astype(np.int64)).to(device)
        self._uniform = _uniform(words).to(device)
        rule = sampler.entropy_bound, sampler.confidence_threshold, sampler.stability_threshold
        settings = [[(sampler.temperature(step), *rule)] for step in range(sampler.steps)]
        self._settings = self._free_settings = torch.tensor(settings, dtype=torch.float32, device=device)
        self._pins = self._ids[0, :, :0]

    @property
    def start(self) -> Tensor:
        """The canvas before the first step, [1, C]."""
        return self.before(0)

    def before(self, step: int) -> Tensor:
        """A canvas of noise around the pins, to start from at this step."""
        noise = self._ids[step]
        return torch.where(self._pins == FREE, noise, self._pins) if self._pins.numel() else noise

    def at(self, step: int) -> Draw:
        return Draw(self._ids[step + 1], self._uniform[step + 1], self._settings[step], self._pins)

    def pin(self, pins: Mapping[int, int]) -> None:
        """Fix these positions of the canvas from now on."""
        size, device = self._ids.shape[-1], self._ids.device
        self._pins = torch.tensor([[pins.get(position, FREE) for position in range(size)]], device=device)
        # A pin has no entropy, so this turns the stop rule's mean into one over the free positions.
        self._settings = self._free_settings.clone()
        self._settings[..., 2] *= max(1, size - len(pins)) / size


def token_noise(seed: int, first: int, count: int) -> Tensor:
    """float32 [count, 2], for the causal modes: one number to sample each token, and one for its repair.

    It goes by the position in the reply alone, so a token is the same whether or not a draft led up to it.
    """
    generator = np.random.PCG64([_CAUSAL, seed % 2**64]).advance(2 * first)
    return _uniform(generator.random_raw((count, 2)))


def mask_noise(seed: int, block: int, step: int, count: int) -> Tensor:
    """float32 [count, 3], for each position of a masked block: to sample its token, to reveal it, and to repair it."""
    return _uniform(np.random.PCG64([block, step, seed % 2**64]).random_raw((count, 3)))


def _uniform(words: NDArray[np.uint64]) -> Tensor:
    return torch.from_numpy((words % 2**_BITS).astype(np.float32) / 2**_BITS)
