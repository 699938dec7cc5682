"""The CPU's experts in each 4-bit format, against Q4_K, in alternating runs. Widths are of 256 so that it can be."""

import statistics
import time

import torch

from sfumato.ops.cpu import CpuOps
from sfumato.ops.random import random_matrix, skewed_routes

FORMATS, EXPERTS, HIDDEN, WIDTH = ("q4_k", "iq4_xs", "iq4_nl", "mxfp4", "odd4"), 128, 2816, 768

ops, generator = CpuOps(torch.device("cpu"), torch.float32, 1e-6), torch.Generator().manual_seed(0)
shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
stacks = {
    format: [ops.prepare(random_matrix(shape, format, torch.float32, generator), "experts") for shape in shapes]
    for format in FORMATS
}
print(f"{ops.instructions}, {torch.get_num_threads()} threads; ms, and times Q4_K's")
for rows, rounds in ((1, 200), (256, 15), (512, 7)):
    x, times = torch.randn(rows, HIDDEN), {format: [] for format in FORMATS}
    for _ in range(rounds):
        routes = skewed_routes(rows, EXPERTS, 8, 84 if rows <= 256 else EXPERTS, generator)
        for format, each in times.items():
            began = time.perf_counter()
            ops.experts(x, routes, *stacks[format], "gelu_tanh")
            each.append(1000 * (time.perf_counter() - began))
    ms = {format: statistics.median(each) for format, each in times.items()}
    print(f"{rows:4} rows  " + "  ".join(f"{name} {one:.2f} ({one / ms['q4_k']:.2f})" for name, one in ms.items()))
