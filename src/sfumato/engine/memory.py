"""Refuse a model that cannot fit before it is downloaded or read, instead of being killed half-way."""

import math
import os

import torch

from sfumato.cache import cache_bytes
from sfumato.config import ModelConfig
from sfumato.engine.runner import chunk_for
from sfumato.errors import OptionError
from sfumato.model import slots
from sfumato.quant import RECIPES, Recipe

_BYTES_A_VALUE = {"q4_0": 18 / 32, "q8_0": 34 / 32, "fp8": 1.0}
GIB = 1 << 30


def weight_bytes(config: ModelConfig, dtype: torch.dtype, recipe: Recipe) -> float:
    return sum(
        math.prod(slot.shape) * (_BYTES_A_VALUE[recipe[slot.role]] if slot.role in recipe else dtype.itemsize)
        for slot in slots(config)
    )


def check_fit(config: ModelConfig, context: int, device: torch.device, dtype: torch.dtype, recipe: Recipe) -> None:
    weights, room = weight_bytes(config, dtype, recipe), _room(device)
    cache = cache_bytes(config, context, chunk_for(device), dtype)
    if weights + cache > room:
        least = weight_bytes(config, dtype, RECIPES["q4_0"])
        advice = (
            f"with quantize q4_0 the weights take {least / GIB:.1f} GiB" if least < weights else "lower the context"
        )
        raise OptionError(
            f"this model needs {weights / GIB:.1f} GiB for weights and {cache / GIB:.1f} GiB for a context of "
            f"{context:,}, but {device} has {room / GIB:.1f} GiB; {advice}"
        )


def _room(device: torch.device) -> float:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    if not hasattr(os, "sysconf"):  # Windows
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
