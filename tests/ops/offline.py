"""Compile every kernel of the real model for a card that is not here, and report what the compiler made.

Run as `python offline.py CAPABILITY NAME...`, with Triton's interpreter off. It prints one JSON object a kernel.

For the name of a recipe or a mix, the model runs on the meta device, so the launches are exactly those of a real step
and a real prefill. A name such as `experts_gated:q5_k:256` compiles one job, for one format and number of rows,
and one such as `smollm2:q8_0` or `E4B:q8_0` another model's passes. Names after `roads` take the roads that only the
tuner chooses, and those after `candidates` are compiled once for each of its candidates.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial

import torch
import triton
from sass import clobbered_operands, inner_loop
from shapes import llama
from triton.backends.compiler import GPUTarget

from sfumato.bench.shapes import GEMMA4, assistant_for, dflash_for
from sfumato.bench.synthetic import real_shape
from sfumato.cache import PagedKVView
from sfumato.config import SamplerConfig
from sfumato.models import build
from sfumato.ops import Pages, Routes
from sfumato.ops.triton import layout, matmul
from sfumato.ops.triton.backend import TritonOps
from sfumato.ops.triton.candidates import candidates, new_roads
from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels.fetch import fetch
from sfumato.quant import FORMATS, FP8, MIXES, Blocks, Scaled, concatenate, format_in_mix, recipe_named
from sfumato.runners.model_runner import ModelRunner
from sfumato.sampling import Noise, blank_canvas

META = torch.device("meta")
CARDS = {86: (82, 99 << 10), 89: (128, 99 << 10), 90: (132, 227 << 10), 120: (170, 99 << 10)}  # processors, shared
JOBS = {
    "widen": (8192, 2816), "narrow": (2816, 4096), "gated": (4224, 2816), "down": (2816, 2112),
    "experts_gated": (128, 1408, 2816), "experts_down": (128, 2816, 704), "head": (262144, 2816),
    "logits": (262144, 2816),
}  # fmt: skip

DENSE = {
    "smollm2": llama(960, 2560, 15, 5, 64, vocab=49152),
    "qwen2": llama(3584, 18944, 28, 4, 128, vocab=152064, qkv_bias=True),
    "qwen3": llama(2560, 9728, 32, 8, 128, vocab=151936, qk_norm=True),
}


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
        compiled = super().launch(kernel, grid, *args, **options)
        named = dict(zip(kernel.arg_names, args, strict=False))
        self.kernels[compiled.hash] = compiled, {name: str(value) for name, value in named.items() if name.isupper()}


def absent_ops(capability):
    layout.MAX_SLICE = 1 << 40  # these weights take no memory, and each slice would take time
    triton.runtime.driver.set_active(AbsentDriver(capability))
    return TritonOps(AbsentCard(META, capability, *CARDS[capability], compile_only=True), torch.bfloat16, 1e-6)


def meta_weight(shape, format):
    if format is None:
        return torch.empty(shape, device=META, dtype=torch.bfloat16)
    if format == "fp8":
        return Scaled(torch.empty(shape, device=META, dtype=FP8), torch.empty(*shape[:-1], 1, device=META))
    blocks = *shape[:-1], shape[-1] // FORMATS[format].values, FORMATS[format].bytes
    factors = torch.empty(*shape[:-1], 1, device=META) if format == "nvfp4" else None
    return Blocks(format, torch.empty(blocks, device=META, dtype=torch.uint8), factors)


def run_job(ops, job, format, rows):
    def empty(dtype, *shape):
        return torch.empty(shape, device=META, dtype=dtype)

    rows, routes = int(rows), None
    if job.startswith("attend"):
        kind = real_shape().full if job.endswith("512") else real_shape().sliding
        pool, table = empty(ops.dtype, 128, 64, kind.kv_heads, kind.head_size), empty(torch.int32, 1, 64)
        pages, queries = Pages(pool, pool, table, table[0, :1], kind.window), empty(ops.dtype, rows, 16, kind.head_size)
        ops.attend(queries, pages._replace(block=4 if format == "block" else 1), bool(format), pool, True)
        return
    if job == "fetch":
        words, counts = empty(torch.int32, rows, 557_568), empty(torch.int32, rows)
        ops.card.launch(fetch, (8,), empty(torch.int64, rows), counts, words, *words.shape, 128, 4096, num_warps=4)
        return
    weight = ops.prepare(meta_weight(JOBS[job], None if format == "bf16" else format), "dense")
    if job == "head":
        ops.predict(ops.embed(empty(torch.int64, rows), weight), weight, 30.0, *[empty(torch.float32, rows)] * 2)
        return
    if job.startswith("experts"):
        lists = empty(torch.int32, 128), empty(torch.int32, 128, rows)
        routes = Routes(empty(torch.int32, rows, 8), empty(torch.float32, rows, 8), *lists)
    activation = "gelu_tanh" if job.endswith("gated") else None
    x = matmul.new_operand(ops.card, ops.dtype, weight, rows, weight.shape[-1])
    matmul.project(ops.card, ops.dtype, job, x, weight, routes, activation)


def run_passes(ops, name):
    # Of a mix's last three layers, one has the finer format for its values and one has not.
    config, recipe = real_shape(3), recipe_named(None if name in ("bfloat16", *MIXES) else name)

    def source(slot):
        if name not in MIXES or slot.role is None:
            return meta_weight(slot.shape, recipe.get(slot.role))
        parts = slot.parts.items()
        return concatenate([meta_weight(shape, format_in_mix(name, config, part, shape[-1])) for part, shape in parts])

    model = build(config, ops, source, recipe)
    runner = ModelRunner(model, 8192, 4096)
    sequence = runner.cache.open()
    runner.prefill(sequence, [0] * 4096)
    runner.prefill(sequence, [0] * config.canvas)
    runner.forward([sequence], [[0] * 4])[0].logits(0, 4)
    noise = Noise(0, 0, config, SamplerConfig(), META)
    runner.step(runner.prepare([sequence], config.canvas), blank_canvas(model, noise.start), noise.at(0))
    for rows in config.short_canvases:
        noise = Noise(0, 0, config, SamplerConfig(), META, rows)
        inputs = *runner.prepare([sequence], config.canvas + rows), *blank_canvas(model, noise.start), *noise.at(0)
        runner.step_pass(*inputs)
        runner.step_pass(*inputs, torch.empty(1, config.canvas, device=META, dtype=torch.int64))


def run_dense(ops, name, format):
    """A prompt, one token, and two drafts that share a pass."""
    config, recipe = DENSE[name], recipe_named(None if format == "bfloat16" else format)
    model = build(config, ops, lambda slot: meta_weight(slot.shape, recipe.get(slot.role)), recipe)
    (kind,), table = config.layers, torch.empty(2, 64, device=META, dtype=torch.int32)
    pool = torch.empty(128, 64, kind.kv_heads, kind.head_size, device=META, dtype=ops.dtype)
    for requests, tokens in ((1, 1024), (1, 1), (2, 64)):
        pages = Pages(pool, pool, table[:requests], table.new_empty(requests), None)
        hidden = model.encode(table.new_empty(requests, tokens).long(), pages.lengths, [PagedKVView(pages, True)])
    model.logits(hidden[:1])


def run_gemma(ops, size, format):
    """A prompt, a token and a draft, with each drafter."""
    config, recipe = GEMMA4[size], recipe_named(None if format == "bfloat16" else format)

    def built(config):
        return build(config, ops, lambda slot: meta_weight(slot.shape, recipe.get(slot.role)), recipe)

    model, ids = built(config), torch.empty(1, 1, device=META, dtype=torch.int64)
    for drafter in map(built, (assistant_for(config), dflash_for(config))):
        drafter.bind(model)
        runner = ModelRunner(model, 8192, 4096, drafter=drafter)
        runner.prefill(table := runner.cache.open(), [0] * 1024)
        for rows in (1, 4):
            hidden = runner.forward([table], [[0] * rows])[0]
        hidden.logits(0, 4)
        runner.drafter._pass(ids[0], hidden.rows[:1], *runner.prepare([table], 16))


def dump(*arguments):
    tool = triton.knobs.nvidia.cuobjdump.path
    beside = {"PATH": os.path.dirname(tool)}  # it calls nvdisasm
    return subprocess.run([tool, *arguments], env=beside, capture_output=True, text=True, check=True).stdout


def loops_that_store(ptx):
    """How many loops around the tensor cores write to shared memory from registers."""
    loops = re.findall(r"^(\$L__BB\w+):((?:(?!^\$L__BB).)*?)bra(?:\.uni)?\s+\1;", ptx, re.M | re.S)
    return sum("mma" in body and bool(re.search(r"st\.shared|stmatrix", body)) for _, body in loops)


def describe(compiled, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        asynchronous = "wgmma.mma_async" in compiled.asm["ptx"]
        usage, sass = (
            dump("--dump-resource-usage", cubin.name),
            dump("--dump-sass", cubin.name) if "mma" in compiled.asm["ptx"] else "",
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "kernel": compiled.name,
        "triton": triton.__version__,
        "registers": registers,
        "spilled": stack,
        "shared": compiled.metadata.shared,
        "tensor_cores": "wgmma" if asynchronous else "mma" if "mma.sync" in compiled.asm["ptx"] else None,
        "int8": bool(re.search(r"\bIG?MMA\b", sass)),
        "warps": compiled.metadata.num_warps,
        "loop": inner_loop(sass, compiled.metadata.num_warps),
        "clobbered": clobbered_operands(sass) if asynchronous else [],
        "detours": loops_that_store(compiled.asm["ptx"]),
        "constants": " ".join(f"{name}={value}" for name, value in constants.items()),
    }


if __name__ == "__main__":
    ops = absent_ops(int(sys.argv[1]))
    every = False
    for name in sys.argv[2:]:
        first, *rest = name.split(":")
        if name in ("roads", "candidates"):
            ops.card.tuned, every = new_roads(ops.card, {"dense": [*FORMATS]}), name == "candidates"
            continue
        ops.card.asked.clear()
        kind = run_dense if first in DENSE else run_gemma if first in GEMMA4 else run_job if rest else run_passes
        (run := partial(kind, ops, first, *rest))()
        for key in list(ops.card.asked) * every:
            for choice in candidates(ops.card, key):
                ops.card.tuned[key] = choice
                run()
    for found in ops.card.kernels.values():
        print(json.dumps(describe(*found)))
