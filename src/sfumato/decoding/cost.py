"""What a pass costs, from the model's shape and a table of rates. It reads no clock, so a seed still gives one text."""

import math
from collections import Counter
from functools import lru_cache, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from sfumato.models import DraftConfig, Model, slots
from sfumato.ops.expert_cache import BUS_BYTES_A_SECOND, CANVAS_REACH
from sfumato.quant import STORED, Adapted, Role, Weight, format_of
from sfumato.runners.model_runner import padded_rows


class Rates(NamedTuple):
    """Of one thread, or of a GPU. `benchmarks/cost.py` fits them."""

    packed: float  # billions of operations a second, with block-quantised weights
    plain: float  # with floating-point ones
    memory: float  # GB of weights a second


RATES = {
    # Fitted on Zen 4:
    "avx512": Rates(277, 78, 12.5),
    "avx2": Rates(181, 70, 13),
    "portable": Rates(21, 24, 3.8),
    # Estimated:
    "reference": Rates(45, 45, 0.4),  # it unpacks the weights for each pass
    "avxvnni": Rates(270, 70, 13),
    "neon": Rates(200, 45, 20),
    "i8mm": Rates(250, 30, 13),
    "mlx": Rates(5_000, 5_000, 200),  # between what is reported of an M3 Pro and of an M5 Max
    "gpu": Rates(200_000, 100_000, 900),
}
_DESKTOP_MEMORY, _SERVER_MEMORY = 70, 5  # GB/s: all that two channels give, and what larger machines have for each core
# Seconds that a layer takes besides its matmuls. On a CPU, only a pass of one row is replayed without Python.
_REPLAYED, _LAUNCHED, _A_ROW = 3e-5, 1.1e-4, 2e-5  # the last on one thread
_WITHOUT_GRAPHS = 5e-4  # on a GPU, as estimated
_HEAD_OPERATIONS = 40  # to sample from one logit
_SHARING = 0.7  # a few rows favour the same experts: they reach this power of their number times those of one


class _Weights(NamedTuple):
    values: int
    bytes: int
    packed: bool
    role: Role


_WEIGHTS = WeakKeyDictionary[Model, list[_Weights]]()


class PassCost:
    def __init__(self, model: Model, threads: int | None = None) -> None:
        self._config, ops = model.config, model.ops
        self._weights = _WEIGHTS.get(model) or _WEIGHTS.setdefault(model, _weights_of(model))
        self._on_cpu, self._graphs = ops.device.type == "cpu" and not ops.is_lazy, ops.capturable
        self._host_share = model.expert_cache.host_share if model.expert_cache else 0
        self._threads = threads = threads or torch.get_num_threads()
        if self._on_cpu:
            own = RATES[getattr(ops, "instructions", "reference")]
            memory = min(own.memory * threads, max(_DESKTOP_MEMORY, _SERVER_MEMORY * threads))
            self.rates = Rates(own.packed * threads, own.plain * threads, memory)
        else:
            self.rates = RATES["mlx" if ops.is_lazy else "gpu"]
        self.seconds = lru_cache(partial(self.at_rates, self.rates))

    @property
    def parameters(self) -> int:
        return sum(one.values for one in self._weights)

    def draft_seconds(self, count: int) -> float:
        """Of a drafter, for so many tokens."""
        assert isinstance(self._config, DraftConfig)
        block = self._config.block
        return self.seconds(block, count) if block > 1 and count else count * self.seconds(1)

    def at_rates(self, rates: Rates, rows: int, head_rows: int | None = None) -> float:
        """The seconds of a pass with its head. Reading the weights and multiplying by them overlap, but not wholly.

        Offloaded experts count as used no less than the rest, since the cost must not depend on earlier requests.
        """
        config, rows = self._config, padded_rows(self._config, rows) if self._graphs else rows
        share = config.top_k / config.experts if config.experts else 1
        reached = CANVAS_REACH * (1 - (1 - share / CANVAS_REACH) ** rows) if share < CANVAS_REACH else 1
        reached = min(reached, share * rows**_SHARING)
        uses = {"dense": rows, "experts": rows * share, "embedding": head_rows or rows}
        total = _HEAD_OPERATIONS * uses["embedding"] * config.vocab / rates.plain
        for one in self._weights:
            routed = one.role == "experts"
            work = 2 * uses[one.role] * one.values / (rates.packed if one.packed else rates.plain)
            total += math.hypot(work, one.bytes * (reached if routed else 1) / rates.memory)
            total += routed * one.bytes * reached * self._host_share * 1e9 / BUS_BYTES_A_SECOND
        if self._on_cpu:
            layer = _LAUNCHED + _A_ROW * rows / self._threads if rows > 1 else _REPLAYED
        else:
            layer = _REPLAYED if self._graphs else _WITHOUT_GRAPHS
        return total / 1e9 + layer * len(config.layers)


def _weights_of(model: Model) -> list[_Weights]:
    """The matrices, by kind."""
    config, values, sizes = model.config, Counter[tuple[bool, Role]](), Counter[tuple[bool, Role]]()
    matrices: list[tuple[Role | None, Weight]]
    matrices = [(slot.role, model.get_weight(slot.name)) for slot in slots(config) if slot.role != "embedding"]
    matrices += [] if model.scanned_head is None else [("embedding", model.scanned_head)]
    for role, weight in matrices:
        if role:
            base = weight.base if isinstance(weight, Adapted) else weight
            format = format_of(getattr(base, "parts", [base])[0])
            kind = format in STORED and format not in ("bf16", "f16", "fp8"), role
            values[kind] += math.prod(weight.shape)
            sizes[kind] += weight.nbytes
    return [_Weights(values[kind], sizes[kind], *kind) for kind in values]
