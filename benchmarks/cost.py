"""Fits the rates in `sfumato.decoding.cost` to this processor: `python benchmarks/cost.py [avx2 reference ...]`.

It times causal passes of 1 to 256 rows with their logits, at the real width, in Q4_K_M and in bfloat16.
"""

import argparse
import math
import statistics
import time
import warnings

import torch
from scipy.optimize import least_squares

from sfumato.bench.synthetic import FixedRouting, real_shape, synthetic_model
from sfumato.decoding.cost import PassCost, Rates
from sfumato.ops import Ops
from sfumato.ops.cpu import CpuOps
from sfumato.ops.cpu.extension import native
from sfumato.runners.model_runner import ModelRunner

CPU = torch.device("cpu")
PACKINGS = "q4_k_m", dict.fromkeys(("dense", "experts", "embedding"), "bf16")


def timed(runner, rows, rounds):
    times = []
    for turn in range(rounds):
        table, began = runner.cache.open(), time.perf_counter()
        (hidden,) = runner.forward([table], [list(range(1000 + turn, 1000 + turn + rows))])
        for first in range(0, rows, 64):
            hidden.logits(first, 64)
        times.append(time.perf_counter() - began)
        runner.cache.close(table)
    return statistics.median(times)


def fit(name, options):
    config, points = real_shape(options.layers), []
    for packing in PACKINGS:
        with warnings.catch_warnings(action="ignore"):
            plain = name == "reference"
            ops = Ops(CPU, torch.float32, config.eps) if plain else CpuOps(CPU, torch.float32, config.eps, name, True)
        model = synthetic_model(config, ops, packing)
        FixedRouting(model)
        runner, cost = ModelRunner(model, 1024), PassCost(model)
        points += [(cost, rows, timed(runner, rows, options.rounds)) for rows in options.rows]

    def misses(logs):
        rates = Rates(*map(math.exp, logs))
        return [math.log(cost.at_rates(rates, rows) / seconds) for cost, rows, seconds in points]

    best, threads = least_squares(misses, [6, 5, 3]), torch.get_num_threads()
    rates = ", ".join(f"{math.exp(one) / threads:.3g}" for one in best.x)
    print(f'"{name}": Rates({rates}), off by at most {math.expm1(max(abs(best.fun))):.0%}')
    print("  measured / the table's:", *(f"{seconds / cost.seconds(rows):.2f}" for cost, rows, seconds in points))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=native.INSTRUCTION_SETS[:1], help="instruction sets, or reference")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 64, 256])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.names:
        fit(name, options)


if __name__ == "__main__":
    main()
