"""A GGUF file with the released tensor table and random weights: `python benchmarks/random_gguf.py OUT.gguf`.

Predictions are peaked, as in `evals.synthetic`. With `--architecture gemma4`, mainline llama.cpp loads the very same
blocks, less the tensors that only diffusion uses; it wants two layers or more.
"""

import argparse
import functools
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tokenizers
import torch

from sfumato.checkpoint import Stored
from sfumato.checkpoint.gguf import FILE_TYPES, settings_to_keys, tokenizer_to_keys, write_gguf
from sfumato.config import ModelConfig, SamplerConfig
from sfumato.evals.synthetic import real_shape, synthetic_weight
from sfumato.model import Slot, slots
from sfumato.ops.random import SIBLINGS, random_embedding
from sfumato.quant import FORMATS, MIXES, RECIPES, Blocks, Weight, format_in_mix, pack

POOL = 4096  # distinct blocks of each kind


def random_blocks(name: str, shape: tuple[int, ...], format: str) -> Blocks:
    """A matrix that keeps its input's size, or the embedding. Packing 25 billion values would take many minutes, so
    each block is drawn from a small pool: blocks recur, but rows do not."""
    rng, count = np.random.default_rng(zlib.crc32(name.encode())), shape[-1] // FORMATS[format].values
    if "embed_tokens" in name:  # the look-alikes of a family draw the same numbers, each from its own pool
        families = rng.integers(POOL, size=(-(-shape[0] // SIBLINGS), count), dtype=np.int32)
        drawn = np.concatenate([families + sibling * POOL for sibling in range(SIBLINGS)])[: shape[0]]
    else:
        drawn = rng.integers(POOL, size=(*shape[:-1], count), dtype=np.int32)
    return Blocks(format, torch.from_numpy(_pool(format, shape[-1], "embed_tokens" in name).take(drawn, axis=0)))


@functools.cache
def _pool(format: str, width: int, embedding: bool) -> np.ndarray:
    block, generator = FORMATS[format].values, torch.Generator().manual_seed(0)
    if embedding:
        values = random_embedding(SIBLINGS * POOL, block, None, torch.float32, generator) * math.sqrt(block / width)
    else:
        values = torch.randn(POOL, block, generator=generator) / math.sqrt(width)
    return pack(values, format).data[:, 0].numpy()


def format_for(mix: str, config: ModelConfig, slot: Slot, name: str) -> str:
    """A layer has the types that it has in the file with all the layers."""
    if slot.role is None or mix not in MIXES:
        return RECIPES[mix][slot.role] if slot.role else "f32"
    whole = ModelConfig()
    skipped = len(whole.layers) - len(config.layers)
    renumbered = re.sub(r"(?<=layers\.)\d+", lambda layer: str(int(layer[0]) + skipped), name)
    return format_in_mix(mix, whole, renumbered, slot.shape[-1])


def write_random(
    path: Path, config: ModelConfig, mix: str, tokenizer: Path | None = None, architecture: str = "diffusion-gemma"
) -> None:
    owners = {name: slot for slot in slots(config) for name in slot.parts}
    tensors = {name: Stored(slot.parts[name], format_for(mix, config, slot, name)) for name, slot in owners.items()}
    vocabulary = tokenizers.Tokenizer.from_file(str(tokenizer)) if tokenizer else None
    keys = settings_to_keys(config, SamplerConfig()) | {"general.file_type": FILE_TYPES[mix]}
    keys |= tokenizer_to_keys(vocabulary, config.vocab, frozenset({1, 106, 50}))
    if architecture == "gemma4":
        tensors = {name: stored for name, stored in tensors.items() if not re.search("conditioning|encoder", name)}
        keys = {key.replace("diffusion-gemma.", "gemma4."): value for key, value in keys.items() if "causal" not in key}
        keys["general.architecture"] = "gemma4"

    def source(name: str) -> Iterator[Weight]:
        if owners[name].role:
            yield random_blocks(name, *tensors[name])
        else:
            yield synthetic_weight(config, owners[name], {}, torch.device("cpu"), torch.float32)

    write_gguf(path, config, keys, tensors, source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", type=str.lower, choices=FILE_TYPES, default="q4_k_m", help="q4_0 is sfumato's own")
    parser.add_argument("--layers", type=int, choices=range(1, 31), default=30, metavar="N", help="the last N")
    parser.add_argument("--tokenizer", type=Path, metavar="tokenizer.json")
    parser.add_argument("--architecture", choices=["diffusion-gemma", "gemma4"], default="diffusion-gemma")
    options = parser.parse_args()
    write_random(options.out, real_shape(options.layers), options.mix, options.tokenizer, options.architecture)
    print(f"{options.out}: {options.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
