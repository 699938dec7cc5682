"""sfumato against llama.cpp on a CPU, on the same Q4_K_M blocks. It needs `pip install llama-cpp-python`.

python benchmarks/llama.py speed [--layers 30 --apart] [--experts 84]
python benchmarks/llama.py speed --gemma4 E4B
python benchmarks/llama.py error

Mainline llama.cpp cannot denoise, but runs the same layers and head under the name gemma4. Its causal pass over 256
tokens, with all their logits, stands against our whole step. Each engine follows the file's own routers.
"""

import argparse
import ctypes
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from random_gguf import write_random

import sfumato
from sfumato.bench.shapes import GEMMA4
from sfumato.bench.speed import Bench
from sfumato.bench.synthetic import real_shape, synthetic_model
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops.cpu import CpuOps

PROMPT, LONG_PROMPT = 256, 1024
SMALL = DiffusionGemmaConfig(
    vocab=4096, hidden=512, mlp_width=352, experts=16, top_k=4, expert_width=96, is_sliding=(True,) * 5 + (False,),
    sliding=gemma_attention(8, 4, 64, 1e4, window=128), full=gemma_attention(8, 2, 128, 1e6, 0.25),
)  # fmt: skip


def random_ids(count, vocab, seed=0):
    return torch.randint(vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def skewed(router, experts):
    """Rows of zeros are never chosen, and longer rows more often, whichever engine reads them."""
    if experts == len(router):
        return router
    lengths = torch.arange(1, len(router) + 1) ** -0.25
    return router * (lengths * (torch.arange(len(router)) < experts))[:, None]


class Llama:
    def __init__(self, path, threads, flash):
        import llama_cpp

        self.api = api = llama_cpp
        self.quiet = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self.quiet, ctypes.c_void_p())
        api.llama_backend_init()
        model = api.llama_model_load_from_file(str(path).encode(), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 2 * LONG_PROMPT, threads, threads
        settings.flash_attn_type = int(flash)
        self.context, self.batch = api.llama_init_from_model(model, settings), api.llama_batch_init(LONG_PROMPT, 0, 1)
        self.vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def decode(self, ids, start, outputs):
        """Seconds to read `ids` at position `start`, with the logits of the last `outputs` of them."""
        api, batch = self.api, self.batch
        api.llama_memory_seq_rm(api.llama_get_memory(self.context), 0, start, -1)
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, start + i, 1, 0
            batch.logits[i] = i >= len(ids) - outputs
        began = time.perf_counter()
        if api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        api.llama_synchronize(self.context)
        return time.perf_counter() - began

    def logits(self, ids):
        self.decode(ids, 0, len(ids))
        return torch.tensor(np.ctypeslib.as_array(self.api.llama_get_logits(self.context), (len(ids), self.vocab)))

    def step(self):
        return self.decode(random_ids(256, self.vocab, 1), PROMPT, 256)

    def token(self):
        return statistics.median(self.decode([n], PROMPT, 1) for n in range(5))

    def prefill(self):
        return self.decode(random_ids(LONG_PROMPT, self.vocab), 0, 1)  # it begins with the short prompt

    def warm_up(self):
        self.decode(random_ids(PROMPT, self.vocab), 0, PROMPT)


class Sfumato:
    def __init__(self, config, threads, experts):
        torch.set_num_threads(threads)
        model = synthetic_model(
            config, CpuOps(torch.device("cpu"), torch.float32, config.eps, half_cache=True), "q4_k_m"
        )
        for layer in model.layers if config.experts else ():
            layer.router.copy_(skewed(layer.router, experts))
        self.short, self.long = (Bench(model, n, n + 256, fix_routing=False) for n in (PROMPT, LONG_PROMPT))

    def step(self):
        return self.short.step(2)

    def token(self):
        return self.short.causal_token()

    def prefill(self):
        return self.long.prefill()

    def warm_up(self):
        self.short.causal_token(4)
        if self.short.model.config.canvas:
            self.short.step(1)


engine = None  # in a worker


def start(make):
    global engine
    engine = make()
    engine.warm_up()


def ask(what):
    return getattr(engine, what)()


def speed(options, folder):
    path, config = folder / "gemma4.gguf", GEMMA4[options.gemma4] if options.gemma4 else real_shape(options.layers)

    def change(name, weight):
        return skewed(weight, options.experts) if name.endswith("router.proj.weight") else weight

    write_random(path, config, "q4_k_m", architecture="gemma4", change=change)
    makers = {
        "sfumato": partial(Sfumato, config, options.threads, options.experts),
        "llama.cpp": partial(Llama, path, options.threads, options.flash_attention),
    }
    workers, measures = {}, ["step", "token", *["prefill"] * (not options.apart)]
    measures = ["token", "prefill"] if options.gemma4 else measures
    times = {what: {name: [] for name in makers} for what in measures}
    for _ in range(options.rounds):
        for batch in [measures] if options.apart else [[what] for what in measures]:
            for name, make in makers.items():
                if name not in workers:
                    workers[name] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, (make,))
                for what in batch:
                    times[what][name].append(workers[name].submit(ask, what).result())
                if options.apart:
                    workers.pop(name).shutdown()
    experts = min(options.experts, config.experts)
    print(f"{len(config.layers)} layers, {experts} experts, {options.threads} threads; seconds")
    for what, sides in times.items():
        ours, theirs = map(statistics.median, sides.values())
        runs = "; ".join(f"{name} {' '.join(f'{t:.3f}' for t in side)}" for name, side in sides.items())
        print(f"{what:8} sfumato {ours:7.3f}  llama.cpp {theirs:7.3f}  {theirs / ours:.2f} times faster  ({runs})")


def error(options, folder):
    """Causal logits against float32 on the same decoded weights. Gemma has channels far larger than the rest."""
    ids = random_ids(256, SMALL.vocab)
    print(f"{'gains':10}{'engine':11}{'median row':>11}{'all rows':>10}")
    for label, outlier in (("even", 1), ("outliers", 20)):

        def change(name, weight, outlier=outlier):
            if "input_layernorm" in name or "pre_feedforward" in name:
                weight[7::128] *= outlier
            return weight

        for architecture in ("gemma4", "diffusion-gemma"):
            write_random(folder / f"{label}-{architecture}.gguf", SMALL, "q4_k_m", None, architecture, change)
        logits = {"llama.cpp": Llama(folder / f"{label}-gemma4.gguf", options.threads, False).logits(ids)}
        for backend in ("cpu", "reference"):
            with warnings.catch_warnings(action="ignore"):  # it has no tokenizer
                runner = sfumato.load(folder / f"{label}-diffusion-gemma.gguf", "cpu", backend=backend).engine.runner
            logits[backend] = runner.model.logits(runner.forward([runner.cache.open()], [ids])[0].rows)
        exact = logits.pop("reference")
        for name, own in logits.items():
            rows = (own - exact).norm(dim=1) / exact.norm(dim=1)
            print(f"{label:10}{name:11}{rows.median():11.2%}{(own - exact).norm() / exact.norm():10.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speed", "error"])
    parser.add_argument("--gemma4", choices=GEMMA4, help="this size of Gemma 4, whole, in place of DiffusionGemma")
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=128, help="how many the routers may choose from")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--apart", action="store_true", help="alternate whole processes, where two do not fit")
    parser.add_argument("--flash-attention", action="store_true", help="in llama.cpp")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "error": error}[options.mode](options, Path(folder))


if __name__ == "__main__":
    main()
