"""Random matrices that are born packed. Packing 25 billion values would take a CPU many minutes, so each block is
drawn from a small pool: blocks recur, but rows do not."""

import functools
import math
import re
import zlib

import numpy as np
import torch
from numpy.typing import NDArray

from sfumato.checkpoint import Stored
from sfumato.config import ModelConfig
from sfumato.models import slots
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.ops.random import SIBLINGS, random_embedding
from sfumato.quant import FORMATS, MIXES, RECIPES, Blocks, allocate, format_in_mix

GGUF_MIXES = (*MIXES, "q4_0", "q8_0")
_POOL = 4096


def tensor_table(config: ModelConfig, mix: str) -> dict[str, Stored]:
    """As in a GGUF file. Layers with experts stand for the released model's last ones, and have their types."""
    whole = DiffusionGemmaConfig() if config.experts else config
    skipped = len(whole.layers) - len(config.layers)
    table = {}
    for slot in slots(config):
        for name, shape in slot.parts.items():
            if slot.role and mix in MIXES:
                there = re.sub(r"(?<=layers\.)\d+", lambda layer: str(int(layer[0]) + skipped), name)
                table[name] = Stored(shape, format_in_mix(mix, whole, there, shape[-1]))
            else:
                table[name] = Stored(shape, RECIPES[mix][slot.role] if slot.role else "f32")
    return table


def random_blocks(name: str, shape: tuple[int, ...], format: str) -> Blocks:
    """A matrix that keeps its input's size, or the embedding."""
    rng, count = np.random.default_rng(zlib.crc32(name.encode())), shape[-1] // FORMATS[format].values
    if embedding := "embed_tokens" in name:  # a family's look-alikes draw the same numbers, each from its own pool
        families = rng.integers(_POOL, size=(-(-shape[0] // SIBLINGS), count), dtype=np.int32)
        drawn = np.concatenate([families + sibling * _POOL for sibling in range(SIBLINGS)])[: shape[0]]
    else:
        drawn = rng.integers(_POOL, size=(*shape[:-1], count), dtype=np.int32)
    data = allocate((*drawn.shape, FORMATS[format].bytes))
    _pool(format, shape[-1], embedding).take(drawn, axis=0, out=data.numpy(), mode="clip")  # which needs no buffer
    return Blocks(format, data)


@functools.cache
def _pool(format: str, width: int, embedding: bool) -> NDArray[np.uint8]:
    block, generator = FORMATS[format].values, torch.Generator().manual_seed(0)
    if embedding:
        values = random_embedding(SIBLINGS * _POOL, block, None, torch.float32, generator)
    else:
        values = torch.randn(_POOL, block, generator=generator) / math.sqrt(block)
    assert isinstance(values, torch.Tensor)
    return FORMATS[format].encode(values * math.sqrt(block / width)).numpy()
