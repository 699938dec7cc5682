"""Measure peak resident memory on Linux. docs/memory.md gives the method.

python benchmarks/memory.py long [--tokens 262144]
python benchmarks/memory.py model FILE --context 32768 [--limit-gib 18]
"""

import argparse
import multiprocessing
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MIB, GIB = 1 << 20, 1 << 30


def resident(field="VmHWM"):
    """The peak, or with VmRSS the present. Unlike getrusage's, it leaves out the parent's."""
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def write_small_model(folder, context):
    """One head of 16, since attention's arithmetic does grow with the square of the length."""
    import torch

    from sfumato.bench.synthetic import synthetic_model
    from sfumato.config import SamplerConfig
    from sfumato.models import export
    from sfumato.models.diffusion_gemma import DiffusionGemmaConfig, write_checkpoint
    from sfumato.models.gemma4 import gemma_attention
    from sfumato.ops import Ops

    config = DiffusionGemmaConfig(
        vocab=512, hidden=32, mlp_width=32, experts=4, top_k=2, expert_width=32, is_sliding=(True, False),
        sliding=gemma_attention(1, 1, 16, 1e4, window=1024), full=gemma_attention(1, 1, 16, 1e6, 0.25),
        max_context=context,
    )  # fmt: skip
    model = synthetic_model(config, Ops(torch.device("cpu"), torch.float32, config.eps), {})
    write_checkpoint(folder, config, SamplerConfig(), export(model), torch.float32)


def read_prompt(folder, tokens, backend):
    import warnings

    import sfumato

    warnings.filterwarnings("ignore", ".*has no tokenizer")
    llm = sfumato.load(folder, device="cpu", backend=backend, context=tokens + 256)
    llm.generate([3] * 600, max_tokens=256, steps=2, seed=0)  # what any prompt needs is not growth
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    reply = llm.generate(random.Random(0).choices(range(512), k=tokens), max_tokens=256, steps=2, seed=0)
    return before, resident(), reply.timings.total


def long(options):
    with tempfile.TemporaryDirectory() as folder:
        write_small_model(Path(folder), options.tokens + 256)
        growths = []
        print(f"{'tokens':>8} {'seconds':>8} {'peak MiB':>9} {'growth MiB':>11} {'bytes a token':>14}")
        for tokens in (options.tokens // 10, options.tokens):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                before, peak, seconds = fresh.submit(read_prompt, folder, tokens, options.backend).result()
            growths.append(growth := peak - before)
            print(f"{tokens:8,} {seconds:8.1f} {peak / MIB:9.1f} {growth / MIB:11.1f} {growth / tokens:14.0f}")
    bound = 10 * (growths[0] + 2 * MIB)  # memory comes in huge pages, so the short run may read one too few
    linear = growths[1] <= bound
    print(f"linear growth allows {bound / MIB:.1f} MiB: {'ok' if linear else 'FAILED'}")
    return linear


def model(options):
    started = time.perf_counter()
    from sfumato import api, text
    from sfumato.loading.loader import Loader

    imported, plans, tokenizing = time.perf_counter(), [], []
    loader = Loader(options.model, "cpu", backend=options.backend, context=options.context)

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            result = function(*args)
            tokenizing.append(time.perf_counter() - start)
            return result

        return call

    loader.open, api._tokenizer_of = timed(loader.open), timed(api._tokenizer_of)
    llm = api.load_with(loader, lambda _, plan: plans.append(plan))
    ready, loading_peak = time.perf_counter(), resident()
    print(*plans[0].lines(), sep="\n")
    print(f"back end {llm.backend}; fallbacks: {', '.join(llm.fallbacks) or 'none'}")
    print(f"ready after           {ready - started:7.1f} s, of which imports {imported - started:.1f}")
    print(f"header and tokenizer  {sum(tokenizing):7.1f} s")
    print(f"peak while loading    {loading_peak / GIB:7.2f} GiB", flush=True)

    for pages in llm.engine.runner.storage.layers:
        pages.fill_(0.01)
    if isinstance(llm._maybe_tokenizer, text.Tokenizer):
        llm.tokenize("A prompt as long as the context. " * (llm.context // 8))
    # A whole chunk, so that prefill takes all the workspace that it ever does.
    length = min(llm.engine.runner.chunk, llm.context // 2)
    reply = llm.generate(random.Random(0).choices(range(110, 500), k=length), max_tokens=256, steps=2, seed=0)
    peak, timings = resident(), reply.timings
    print(f"prefill of {length:<4}       {timings.prefill:7.1f} s")
    print(f"a step                {(timings.total - timings.prefill) / reply.steps:7.1f} s")
    planned, limit = plans[0].on_host / GIB, options.limit_gib
    print(f"peak with a full cache{peak / GIB:7.2f} GiB; planned {planned:.2f}; limit {limit:g}")
    return peak <= limit * GIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(required=True)
    first = modes.add_parser("long", help="a small model reads a long prompt, and a tenth of it")
    first.add_argument("--tokens", type=int, default=262_144)
    second = modes.add_parser("model", help="load a model, fill its cache, and generate")
    second.add_argument("model")
    second.add_argument("--context", type=int)
    second.add_argument("--limit-gib", type=float, default=18)
    for mode, run in ((first, long), (second, model)):
        mode.add_argument("--backend", default="cpu")
        mode.set_defaults(run=run)
    options = parser.parse_args()
    sys.exit(0 if options.run(options) else 1)
