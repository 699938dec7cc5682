"""LLaDA-8B's shape on a CPU, in Q4_K_M. `pass` needs `pip install llama-cpp-python`.

python benchmarks/masked.py pass     one pass over 256 tokens with all their logits, against llama.cpp
python benchmarks/masked.py cache    Fast-dLLM's caches against the uncached sampler, on 512 tokens and 256 more
"""

import argparse
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from llama import Llama, random_ids
from random_gguf import write_random

import sfumato
from sfumato.config import AttentionConfig, Masking
from sfumato.models.masked.llada import LLaDAConfig

LLADA = LLaDAConfig(
    126_464, 4096, 12_288, max_context=4096, eps=1e-5, attention=AttentionConfig(32, 32, 128, 5e5),
    windows=(None,) * 32, masking=Masking(126_336),
)  # fmt: skip


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def report(sides, rounds):
    """The last side is the one that the others are compared with."""
    runs = [[seconds(side) for side in sides.values()] for _ in range(rounds)]
    for name, own in zip(sides, zip(*runs, strict=True), strict=True):
        ratio = statistics.median(run[-1] / one for run, one in zip(runs, own, strict=True))
        print(f"{name:10}{statistics.median(own):8.2f} s  {ratio:.2f}x  ({' '.join(f'{one:.2f}' for one in own)})")


def one_pass(path, llm, options):
    ids, llama = random_ids(256, LLADA.vocab), Llama(path, torch.get_num_threads(), options.flash_attention)
    llama.api.llama_set_causal_attn(llama.context, False)
    ours, theirs = llm.logits(ids[:1], ids[1:]), llama.logits(ids)[1:]
    print(f"the median row of logits differs by {((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median():.1%}")
    sides = {"sfumato": lambda: llm.logits(ids[:1], ids[1:]), "llama.cpp": lambda: llama.decode(ids, 0, len(ids))}
    report(sides, options.rounds)


def caches(path, llm, options):
    prompt, common = random_ids(512, LLADA.vocab), {"max_tokens": 256, "gen_length": 256, "steps": options.steps}

    def reply(cache):
        return lambda: llm.generate(prompt, block_cache=cache, ignore_eos=True, **common)

    report({cache or "uncached": reply(cache) for cache in (*options.caches, None)}, options.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["pass", "cache"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=32, help="for each block of 32")
    parser.add_argument("--caches", nargs="+", choices=["dual", "prefix"], default=["dual"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flash-attention", action="store_true", help="in llama.cpp")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):  # it has no tokenizer
        write_random(path := Path(folder, "llada.gguf"), replace(LLADA, windows=(None,) * options.layers), "q4_k_m")
        {"pass": one_pass, "cache": caches}[options.mode](path, sfumato.load(path, "cpu"), options)


if __name__ == "__main__":
    main()
