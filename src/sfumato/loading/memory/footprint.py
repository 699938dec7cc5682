"""What a model's weights will take once they are loaded."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch

from sfumato.checkpoint import Stored
from sfumato.config import ModelConfig
from sfumato.models import DraftConfig, held_format, slots
from sfumato.ops.formats import any_quantised
from sfumato.ops.mlx.formats import REPACKED
from sfumato.quant import RECIPES, Recipe, Role, bytes_a_value, format_of


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes."""

    experts: tuple[int, ...]  # of each layer
    rest: int
    largest_read: int  # the largest tensor of a layer, as the file holds it. An embedding is read while memory is empty
    formats: Mapping[Role | None, frozenset[str]]  # of each role that has packed weights
    table: int = 0  # what stays in host memory whatever the device; it is part of `rest`
    table_read: int = 0  # that as the file holds it, if it is held otherwise
    drafter: DraftConfig | None = None  # its weights are part of `rest` too
    vision: int = 0  # what the first image adds, which is no part of `total`

    @property
    def total(self) -> int:
        return sum(self.experts) + self.rest

    @property
    def quantised(self) -> bool:
        return any_quantised(self.formats)

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        dtype: torch.dtype,
        recipe: Recipe,
        tensors: Mapping[str, Stored] | None = None,
        backend: str = "",
    ) -> Self:
        """From a checkpoint's table of tensors. Without one, the weights are taken to be bfloat16."""
        experts, rest, largest, table, table_read = [0] * len(config.layers), 0, 0, 0, 0
        formats = defaultdict[Role | None, frozenset[str]](frozenset)
        plain = format_of(torch.empty(0, dtype=dtype))
        for slot in slots(config):
            for name, shape in slot.parts.items():
                stored = "bf16" if tensors is None else tensors[name].format
                held = held_format(stored, slot, dtype, recipe, backend)
                size = _bytes(shape, held or plain, "" if slot.on_host else backend, dtype)
                if slot.on_host:
                    table, table_read = size, _bytes(shape, stored) * (stored != (held or plain))
                elif slot.role:
                    formats[slot.role] |= {held or plain}
                if slot.experts_of is None:
                    rest += size
                else:
                    experts[slot.experts_of] += size
                if slot.role != "embedding":
                    largest = max(largest, _bytes(shape, stored))
        packed = {role: own for role, own in formats.items() if own != {plain}}
        return cls(tuple(experts), rest, largest, packed, table, table_read)

    @classmethod
    def estimate(cls, config: ModelConfig, total_bytes: int) -> Self:
        """For a quantised release of which only the size is known. Every value is taken to cost the same."""
        even = cls.of(config, torch.bfloat16, {})
        share = total_bytes / even.total
        experts = tuple(int(size * share) for size in even.experts)
        formats = {role: frozenset([format]) for role, format in RECIPES["q8_0"].items()}  # only "quantised" is meant
        return cls(
            experts, total_bytes - sum(experts), int(even.largest_read * share), formats, int(even.table * share)
        )


def _bytes(shape: tuple[int, ...], format: str, backend: str = "", dtype: torch.dtype = torch.float32) -> int:
    each = bytes_a_value(format)
    if backend == "mlx" and format in REPACKED:
        each = REPACKED[format].bytes_a_value(dtype)
    elif backend == "triton" and format == "mxfp4" and shape[-1] % 128:  # a narrow panel's scales have 16 bits
        each = bytes_a_value("q4_0")
    row_scales = 4 * math.prod(shape[:-1]) if format in ("fp8", "nvfp4") else 0
    return math.ceil(math.prod(shape) * each) + row_scales
