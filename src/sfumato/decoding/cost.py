"""What a pass costs, from the model's shape and a table of rates. It reads no clock, so a seed still gives one text."""

import math
from collections import Counter
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from sfumato.models import Model, slots
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.quant import FORMATS, Adapted, format_of


class Rates(NamedTuple):
    """Of one thread, or of a GPU. `benchmarks/cost.py` fits them."""

    packed: float  # billions of operations a second, with block-quantised weights
    plain: float  # with floating-point ones
    memory: float  # GB of weights a second


RATES = {
    "avx512": Rates(280, 70, 19),
    "avx2": Rates(200, 55, 17),
    "portable": Rates(30, 15, 3),
    "reference": Rates(45, 45, 0.5),  # which unpacks the weights for each pass
    # Not measured:
    "avxvnni": Rates(280, 55, 15),
    "neon": Rates(200, 45, 20),
    "i8mm": Rates(250, 30, 15),
    "gpu": Rates(200_000, 100_000, 900),
}
_DESKTOP_MEMORY, _SERVER_MEMORY = 70, 5  # GB/s: all that two channels give, and what larger machines have for each core
_LAYER_SECONDS = 1e-4  # of launching a layer's ops, and of its norms and attention
_HEAD_OPERATIONS = 40  # to sample from one logit
_SKEW = 0.66  # the share of its experts that a canvas reaches: 84 of 128


class _Weights(NamedTuple):
    values: int
    bytes: int
    packed: bool
    routed: bool


_WEIGHTS = WeakKeyDictionary[Model, list[_Weights]]()


class PassCost:
    def __init__(self, model: Model, threads: int | None = None) -> None:
        self._config, ops = model.config, model.ops
        self._weights = _WEIGHTS.get(model) or _WEIGHTS.setdefault(model, _weights_of(model))
        if ops.device.type == "cpu":
            own, threads = RATES[getattr(ops, "instructions", ops.name)], threads or torch.get_num_threads()
            memory = min(own.memory * threads, max(_DESKTOP_MEMORY, _SERVER_MEMORY * threads))
            self.rates = Rates(own.packed * threads, own.plain * threads, memory)
        else:
            self.rates = RATES["gpu"]
        self.seconds = lru_cache(partial(self.at_rates, self.rates))

    @property
    def parameters(self) -> int:
        return sum(one.values for one in self._weights)

    def at_rates(self, rates: Rates, rows: int) -> float:
        """The seconds of a pass with its head. Reading the weights and multiplying by them overlap, but not wholly."""
        config = self._config
        share = config.top_k / config.experts if isinstance(config, DiffusionGemmaConfig) else 1
        reached = max(share, _SKEW * (1 - (1 - share / _SKEW) ** rows)) if share < _SKEW else 1
        total = _HEAD_OPERATIONS * rows * config.vocab / rates.plain
        for one in self._weights:
            work = 2 * rows * one.values * (share if one.routed else 1) / (rates.packed if one.packed else rates.plain)
            total += math.hypot(work, one.bytes * (reached if one.routed else 1) / rates.memory)
        return total / 1e9 + _LAYER_SECONDS * len(config.layers)


def _weights_of(model: Model) -> list[_Weights]:
    """The matrices, by kind."""
    values, sizes = Counter[tuple[bool, bool]](), Counter[tuple[bool, bool]]()
    for slot in slots(model.config):
        weight = model.get_weight(slot.name)
        if slot.role and (slot.role != "embedding" or weight is model.head):
            base = weight.base if isinstance(weight, Adapted) else weight
            format = format_of(getattr(base, "parts", [base])[0])
            kind = format in FORMATS and format not in ("bf16", "f16", "fp8"), slot.role == "experts"
            values[kind] += math.prod(slot.shape)
            sizes[kind] += weight.nbytes
    return [_Weights(values[kind], sizes[kind], *kind) for kind in values]
