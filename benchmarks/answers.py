"""Seconds to a whole answer on a CPU, after a cold prompt of 256 tokens: `python benchmarks/answers.py llama-bench`.

llama.cpp runs the same random Q4_K_M blocks under the name gemma4, and does not sample. Our replies are so hot that
they repeat nothing, so prompt lookup gains nothing. Diffusion is one canvas's time, scaled to the published 15 steps.
"""

import argparse
import json
import math
import multiprocessing
import random
import statistics
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from compare import CHAT_STEPS, write_file

import sfumato

LENGTHS, PROMPT = (20, 256, 1000), 256


def ours(path):
    """By default, and by diffusion. The shorter answers are the start of the longest."""
    with warnings.catch_warnings(action="ignore"):  # it has no tokenizer
        llm = sfumato.load(path, "cpu", backend="cpu", context=2048)
    llm.generate([5] * 16, max_tokens=4)
    prompt, began, times = random.Random(0).choices(range(1000, 200_000), k=PROMPT), time.perf_counter(), []
    for event in llm.stream(prompt, max_tokens=LENGTHS[-1], seed=1, temperature=50, ignore_eos=True):
        times += [time.perf_counter() - began] * len(getattr(event, "token_ids", ()))
    assert event.reply.mode == "causal", "the default on this machine is diffusion"
    prefill = event.reply.timings.prefill

    def diffusion(tokens):
        timings = llm.generate(prompt, max_tokens=min(tokens, 256), steps=2, confidence_threshold=0).timings
        canvases = math.ceil(tokens / 256)
        return canvases * (prefill + CHAT_STEPS * (timings.total - timings.prefill) / 2)  # a commit is a prefill

    return [times[tokens - 1] for tokens in LENGTHS], [diffusion(tokens) for tokens in LENGTHS]


def theirs(program, path):
    pairs = [part for tokens in LENGTHS for part in ("-pg", f"{PROMPT},{tokens}")]
    command = [program, "-m", path, "-p", "0", "-n", "0", *pairs, "-t", str(torch.get_num_threads()), "-r", "1"]
    runs = json.loads(subprocess.run([*command, "-o", "json"], capture_output=True, check=True).stdout)
    return [run["avg_ns"] / 1e9 for run in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=Path, metavar="llama-bench")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="where to keep the files for the next run")
    options, rounds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        own = write_file(folder / f"{options.layers}.gguf", options.layers)
        twin = write_file(folder / f"{options.layers}-gemma4.gguf", options.layers, "gemma4")
        for _ in range(options.rounds):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:  # two do not fit in memory
                default, diffusion = worker.submit(ours, own).result()
            rounds.append((default, diffusion, theirs(options.program, twin)))
            print(rounds[-1], flush=True)
    for at, tokens in enumerate(LENGTHS):
        default, diffusion, other = (statistics.median(one[side][at] for one in rounds) for side in range(3))
        print(f"{tokens:5} tokens: default {default:6.1f}, diffusion {diffusion:6.1f}, llama.cpp {other:6.1f}")


if __name__ == "__main__":
    main()
