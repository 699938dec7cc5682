"""A GGUF file with the released tensor table and random weights: `python benchmarks/random_gguf.py OUT.gguf`.

Predictions are peaked, as in `bench.synthetic`. With `--architecture gemma4`, mainline llama.cpp loads the very same
blocks, less the tensors that only diffusion uses; it wants two layers or more.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import tokenizers
import torch

from sfumato.bench.pools import GGUF_MIXES, random_blocks, tensor_table
from sfumato.bench.shapes import GEMMA4
from sfumato.bench.synthetic import real_shape, synthetic_weight
from sfumato.checkpoint.gguf import FILE_TYPES, tokenizer_to_keys, write_gguf
from sfumato.config import ModelConfig
from sfumato.models import family_of, slots
from sfumato.params import SamplingParams
from sfumato.quant import Weight


def write_random(
    path: Path,
    config: ModelConfig,
    mix: str,
    tokenizer: Path | None = None,
    architecture: str = "diffusion-gemma",
    change: Callable[[str, Weight], Weight] = lambda _, weight: weight,
) -> None:
    """`change` has the last word on each tensor."""
    owners, tensors = {name: slot for slot in slots(config) for name in slot.parts}, tensor_table(config, mix)
    vocabulary = tokenizers.Tokenizer.from_file(str(tokenizer)) if tokenizer else None
    keys = family_of(config).to_keys(config, SamplingParams()) | {"general.file_type": FILE_TYPES[mix]}
    keys |= tokenizer_to_keys(vocabulary, config.vocab, frozenset({1, 106, 50}))
    if architecture == "gemma4" and config.canvas:
        tensors = {name: stored for name, stored in tensors.items() if not re.search("conditioning|encoder", name)}
        keys = {key.replace("diffusion-gemma.", "gemma4."): value for key, value in keys.items() if "causal" not in key}
        keys["general.architecture"] = "gemma4"

    def source(name: str) -> Iterator[Weight]:
        if owners[name].role:
            yield change(name, random_blocks(name, *tensors[name]))
        else:
            yield change(name, synthetic_weight(config, owners[name], {}, torch.device("cpu"), torch.float32))

    write_gguf(path, family_of(config), config, keys, tensors, source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--mix", type=str.lower, choices=GGUF_MIXES, default="q4_k_m", help="q4_0 is sfumato's own")
    parser.add_argument("--layers", type=int, choices=range(1, 31), default=30, metavar="N", help="the last N")
    parser.add_argument("--tokenizer", type=Path, metavar="tokenizer.json")
    parser.add_argument("--architecture", choices=["diffusion-gemma", "gemma4"], default="diffusion-gemma")
    parser.add_argument("--gemma4", choices=GEMMA4, help="this size of Gemma 4, whole, in place of DiffusionGemma")
    options = parser.parse_args()
    config = GEMMA4[options.gemma4] if options.gemma4 else real_shape(options.layers)
    write_random(options.out, config, options.mix, options.tokenizer, options.architecture)
    print(f"{options.out}: {options.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
