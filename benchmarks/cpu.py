"""A denoising step on the CPU against transformers in float32: `python benchmarks/cpu.py`. It needs 14 GiB.

Both have the real width and vocabulary, six layers, the same prompt, routes and threads, and they take turns.
"""

import argparse
import statistics

import torch
import transformers
from peer import fix_routing, transformers_model, transformers_step

from sfumato.evals.speed import Bench
from sfumato.evals.synthetic import real_shape
from sfumato.ops import choose_ops
from sfumato.quant import recipe_named


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    config, recipe, cpu = real_shape(6), recipe_named("q4_0"), torch.device("cpu")
    ours = Bench(config, choose_ops("cpu", cpu, torch.float32, config, recipe), recipe, prompt=256, context=512)
    theirs = transformers_model(config, cpu, torch.float32, share_experts=True)
    fix_routing(theirs, config)
    ours.step(1)

    print(f"{torch.get_num_threads()} threads; torch {torch.__version__}; transformers {transformers.__version__}")
    pairs = []
    for _ in range(rounds):
        pairs.append((ours.step(2), transformers_step(theirs, ours.prompt, 1)))
        print("sfumato {:.2f} s, transformers {:.2f} s".format(*pairs[-1]), flush=True)
    fast, slow = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"medians: sfumato {fast:.2f} s, transformers {slow:.2f} s: {slow / fast:.1f} times faster")


if __name__ == "__main__":
    main()
