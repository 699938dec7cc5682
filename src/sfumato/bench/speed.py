"""Time the engine on any model.

Steps and prefill are timed on the wall clock, through the engine that serves real requests, so the host's share
is included. The stop rule is switched off: how many steps a canvas takes is the weights' doing, not the engine's.
"""

import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sfumato.bench.parts import timed_by_part
from sfumato.bench.synthetic import REAL_EXPERTS_HIT, FixedRouting
from sfumato.cache import BlockTable
from sfumato.config import SamplerConfig
from sfumato.decoding import DECODERS, Request
from sfumato.engine import Engine, EngineLoop
from sfumato.models import DiffusionGemma, Model
from sfumato.outputs import Finished, Reply
from sfumato.params import Mode, SamplingParams
from sfumato.runners.model_runner import ModelRunner
from sfumato.sampling import Noise, blank_canvas, step


@dataclass(frozen=True)
class Speeds:
    """Medians, in milliseconds. On a synthetic model: with peaked predictions and 84 experts a layer."""

    step: float
    parts: dict[str, float]  # of a step that is run op by op, so on a GPU they include each launch
    step_flat: float | None  # on a synthetic model only, as is the next
    step_all_experts: float | None
    commit: float  # the causal pass over a finished canvas
    prefill: float
    causal_token: float  # one token of token-by-token decoding, head and sampling included
    peak_gib: float | None  # on a GPU, what PyTorch reserved; else the process's resident memory


class Bench:
    def __init__(self, model: Model, prompt: int, context: int, fix_routing: bool = True) -> None:
        self.model, self.context = model, context
        self.routing = FixedRouting(model) if fix_routing else None
        self.prompt = torch.randint(model.config.vocab, (prompt,), generator=torch.Generator().manual_seed(0)).tolist()
        self.engine = Engine(ModelRunner(model, context))

    def reach(self, experts: int) -> None:
        assert self.routing
        self.routing.hit = experts
        del self.engine  # its graphs hold the old routes, and its cache the memory
        self.engine = Engine(ModelRunner(self.model, self.context))

    def step(self, steps: int) -> float:
        """Seconds a step, over one canvas."""
        timings = self.reply(steps).timings
        return (timings.total - timings.prefill) / steps

    def prefill(self) -> float:
        runner, table = self.engine.runner, self._table()
        runner.cache.rewind(table, 0)
        start = time.perf_counter()
        for first in range(0, len(self.prompt), runner.chunk):
            runner.prefill(table, self.prompt[first : first + runner.chunk])
        runner.synchronize()
        return time.perf_counter() - start

    @torch.no_grad()
    def parts(self) -> dict[str, float]:
        """Seconds by part, of one step outside any CUDA graph."""
        model, runner = self.model, self.engine.runner
        assert isinstance(model, DiffusionGemma)
        metadata = runner.prepare([self._table()], model.config.canvas)
        noise = Noise(0, 0, model.config, SamplerConfig(), runner.device)
        canvas, kv = blank_canvas(model, noise.start), runner.storage.views(metadata, causal=False)
        with runner.on_device(), timed_by_part(model.ops, model.ops.synchronize) as seconds:
            start = time.perf_counter()
            step(model, canvas, noise.at(0), metadata.lengths, kv)
            runner.synchronize()
            return seconds | {"the rest": time.perf_counter() - start - sum(seconds.values())}

    def commit(self) -> float:
        runner, table = self.engine.runner, self._table()
        start = time.perf_counter()
        runner.prefill(table, [0] * self.model.config.canvas)
        runner.synchronize()
        seconds = time.perf_counter() - start
        runner.cache.rewind(table, len(self.prompt))
        return seconds

    def causal_token(self, tokens: int = 8) -> float:
        """Seconds for each of so many after the first."""
        timings = self._write("causal", SamplingParams(temperature=1), tokens + 1).timings
        return (timings.total - timings.first_token) / tokens

    def verification(self, rows: int) -> float:
        """Seconds for a causal pass over a draft, with its logits."""
        runner, table, start = self.engine.runner, self._table(), time.perf_counter()
        runner.forward([table], [self.prompt[:rows]])[0].logits(0, rows)
        runner.synchronize()
        seconds = time.perf_counter() - start
        runner.cache.rewind(table, len(table.ids) - rows)
        return seconds

    def reply(self, steps: int, max_tokens: int | None = None) -> Reply:
        """So many tokens, or one whole canvas. Each canvas takes exactly `steps` steps."""
        params = SamplingParams(steps=steps, confidence_threshold=0)
        return self._write("diffusion", params, max_tokens or self.model.config.canvas)

    def _write(self, mode: Mode, params: SamplingParams, max_tokens: int) -> Reply:
        request = Request(self.prompt, params, max_tokens)
        *_, last = EngineLoop(self.engine).stream(DECODERS[mode].generate(self.engine.runner, request))
        assert isinstance(last, Finished)
        return last.reply

    def _table(self) -> BlockTable:
        """The one that the last reply left, and from which the next takes its prompt."""
        cache = self.engine.cache
        for other in cache.tables[:-1]:
            cache.close(other)
        return cache.tables[-1] if cache.tables else cache.open()


def measure(bench: Bench, rounds: int, steps: int) -> Speeds:
    device, gain = bench.model.ops.device, bench.model.final_gain

    def median(timer: Callable[[], float]) -> float:
        if device.type != "cpu":
            timer()  # compiles and captures
        return 1000 * statistics.median(timer() for _ in range(rounds))

    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)  # drawing random weights takes more than loading real ones
    bench.step(1)  # warms up, and leaves the prompt in the cache
    prefill, step, commit = median(bench.prefill), median(lambda: bench.step(steps)), median(bench.commit)
    peak = peak_gib(device)
    runs, token = [bench.parts() for _ in range(rounds)], median(bench.causal_token)
    parts = {part: 1000 * statistics.median(run[part] for run in runs) for part in runs[0]}
    if bench.routing is None:
        return Speeds(step, parts, None, None, commit, prefill, token, peak)

    gain.div_(64)  # logits all near zero: every row takes the dense self-conditioning product
    flat = median(lambda: bench.step(steps))
    gain.mul_(64)
    bench.reach(bench.model.config.experts)
    all_experts = median(lambda: bench.step(steps))
    bench.reach(REAL_EXPERTS_HIT)
    return Speeds(step, parts, flat, all_experts, commit, prefill, token, peak)


def peak_gib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 2**30
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
