"""Compile every kernel of the real model for a card that is not here, and report what the compiler made.

Run as `python offline.py CAPABILITY RECIPE...`, with Triton's interpreter off. It prints one JSON object a kernel.
The model runs on the meta device, so the launches are exactly those of a real step and a real prefill.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field

import torch
import triton
from hazards import clobbered_operands
from triton.backends.compiler import GPUTarget

from sfumato.config import SamplerConfig
from sfumato.denoise import Noise, blank_canvas
from sfumato.engine.runner import Runner
from sfumato.evals.synthetic import real_shape
from sfumato.model import build
from sfumato.ops.triton.backend import TritonOps
from sfumato.ops.triton.card import Card
from sfumato.quant import FORMATS, FP8, Blocks, Scaled, recipe_named

META = torch.device("meta")
CARDS = {86: (82, 99 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}  # processors, shared


@dataclass
class AbsentDriver:
    capability: int

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@dataclass
class AbsentCard(Card):
    kernels: dict = field(default_factory=dict)

    def launch(self, kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, HOPPER=self.hopper, launch_pdl=self.hopper, **options)
        named = dict(zip(kernel.arg_names, args, strict=False))
        self.kernels[compiled.hash] = compiled, {name: str(value) for name, value in named.items() if name.isupper()}


def absent_ops(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    return TritonOps(AbsentCard(META, capability, *CARDS[capability]), torch.bfloat16, 1e-6)


def meta_weight(shape, format):
    if format is None:
        return torch.empty(shape, device=META, dtype=torch.bfloat16)
    if format == "fp8":
        return Scaled(torch.empty(shape, device=META, dtype=FP8), torch.empty(*shape[:-1], 1, device=META))
    blocks = *shape[:-1], shape[-1] // 32, FORMATS[format].bytes
    return Blocks(format, torch.empty(blocks, device=META, dtype=torch.uint8))


def run_passes(ops, quantize):
    config, recipe = real_shape(2), recipe_named(quantize)
    model = build(config, ops, lambda slot: meta_weight(slot.shape, recipe.get(slot.role)), recipe)
    runner = Runner(model, 8192, 4096)
    sequence = runner.cache.open()
    runner.encode(sequence, [0] * 4096)
    runner.encode(sequence, [0] * config.canvas)
    noise = Noise(0, 0, config, SamplerConfig(), META)
    runner.step(runner.place(sequence, config.canvas), blank_canvas(model, noise.start), noise.at(0))


def dump(*arguments):
    tool = triton.knobs.nvidia.cuobjdump.path
    beside = {"PATH": os.path.dirname(tool)}  # it calls nvdisasm
    return subprocess.run([tool, *arguments], env=beside, capture_output=True, text=True, check=True).stdout


def describe(compiled, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        asynchronous = "wgmma.mma_async" in compiled.asm["ptx"]
        usage, sass = dump("--dump-resource-usage", cubin.name), dump("--dump-sass", cubin.name) if asynchronous else ""
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": compiled.name,
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": "wgmma" if asynchronous else "mma" if "mma.sync" in compiled.asm["ptx"] else None,
        "clobbered": clobbered_operands(sass),
        "constants": " ".join(f"{name}={value}" for name, value in constants.items()),
    }


if __name__ == "__main__":
    ops = absent_ops(int(sys.argv[1]))
    for name in sys.argv[2:]:
        run_passes(ops, None if name == "bfloat16" else name)
    for found in ops.card.kernels.values():
        print(json.dumps(describe(*found)))
