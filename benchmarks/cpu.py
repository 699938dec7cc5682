"""A denoising step on the CPU, at the real width and vocabulary with six layers. The two sides take turns.

python benchmarks/cpu.py transformers   against transformers in float32, with the same routes; it needs 14 GiB
python benchmarks/cpu.py threads        against itself on one thread
python benchmarks/cpu.py ceiling        against x86's byte products alone; it needs a C++ compiler
"""

import argparse
import math
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

from sfumato.bench.pools import GGUF_MIXES
from sfumato.bench.speed import Bench
from sfumato.bench.synthetic import real_shape, synthetic_model
from sfumato.models import slots
from sfumato.ops.cpu import CpuOps

CONFIG, CPU = real_shape(6), torch.device("cpu")


def medians(rounds, run):
    runs = []
    for _ in range(rounds):
        runs.append(run())
        print(*(f"{figure:.2f}" for figure in runs[-1]), flush=True)
    return [statistics.median(side) for side in zip(*runs, strict=True)]


def transformers(ours, rounds):
    from peer import fix_routing, transformers_model, transformers_step
    from transformers import __version__

    theirs = transformers_model(CONFIG, CPU, torch.float32, share_experts=True)
    fix_routing(theirs, CONFIG)
    fast, slow = medians(rounds, lambda: (ours.step(2), transformers_step(theirs, ours.prompt, 1)))
    print(f"sfumato {fast:.2f} s, transformers {__version__} {slow:.2f} s: {slow / fast:.1f} times faster")


def threads(ours, rounds):
    def on(count):
        torch.set_num_threads(count)
        return ours.step(2)

    count = torch.get_num_threads()
    fast, slow = medians(rounds, lambda: (on(count), on(1)))
    torch.set_num_threads(count)
    print(f"{count} threads {fast:.2f} s, one thread {slow:.2f} s: {slow / fast:.2f} times faster")


def ceiling(ours, rounds):
    """Only the packed products count as work. The step's time also covers attention, norms and the sampler."""
    shares = {"experts": CONFIG.top_k / CONFIG.experts, "dense": 1, "embedding": 1, None: 0}
    work = 2e-9 * CONFIG.canvas * sum(math.prod(slot.shape) * shares[slot.role] for slot in slots(CONFIG))
    with tempfile.TemporaryDirectory() as folder:
        program = [f"{folder}/ceiling", str(torch.get_num_threads()), ours.model.ops.instructions]
        subprocess.run(
            ["c++", "-O2", "-pthread", Path(__file__).with_name("ceiling.cpp"), "-o", program[0]], check=True
        )
        rate, most = medians(rounds, lambda: (work / ours.step(2), float(subprocess.check_output(program))))
    print(f"{work:.0f} GOP a step at {rate:.0f} GOP/s: {rate / most:.0%} of the ceiling ({most:.0f})")


def main():
    modes = {mode.__name__: mode for mode in (transformers, threads, ceiling)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modes", nargs="+", choices=modes)
    parser.add_argument("--mix", choices=GGUF_MIXES, default="q4_k_m")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    ops = CpuOps(CPU, torch.float32, CONFIG.eps, half_cache=True)
    ours = Bench(synthetic_model(CONFIG, ops, options.mix), prompt=256, context=512)
    ours.step(1)
    print(f"{torch.get_num_threads()} threads; {ops.instructions}; torch {torch.__version__}")
    for mode in options.modes:
        modes[mode](ours, options.rounds)


if __name__ == "__main__":
    main()
