"""Time the engine on a synthetic model.

Steps and prefill are timed on the wall clock, through the scheduler that serves real requests, so the host's share
is included. The stop rule is switched off: how many steps a canvas takes is the weights' doing, not the engine's.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sfumato.cache import Placement
from sfumato.config import ModelConfig, SamplerConfig
from sfumato.engine.events import Finished, Timings
from sfumato.engine.graph import Graphed, Pass
from sfumato.engine.request import Request
from sfumato.engine.runner import Runner
from sfumato.engine.scheduler import Scheduler
from sfumato.evals.synthetic import REAL_EXPERTS_HIT, FixedRouting, synthetic_model
from sfumato.ops import Ops
from sfumato.quant import Recipe


@dataclass(frozen=True)
class Speeds:
    """Medians, in milliseconds. Unless the name says otherwise: peaked predictions and 84 experts a layer."""

    step: float
    step_flat: float
    step_all_experts: float
    commit: float  # the causal pass over a finished canvas
    prefill: float
    causal_token: float  # one token of token-by-token decoding, head and sampling included
    peak_gib: float | None  # on a GPU, what PyTorch reserved


class Bench:
    def __init__(self, config: ModelConfig, ops: Ops, recipe: Recipe, prompt: int, context: int) -> None:
        self.model, self.context = synthetic_model(config, ops, recipe), context
        self.routing = FixedRouting(self.model)
        self.prompt = torch.randint(config.vocab, (prompt,), generator=torch.Generator().manual_seed(0)).tolist()
        self.scheduler = Scheduler(Runner(self.model, context))

    def reach(self, experts: int) -> None:
        self.routing.hit = experts
        del self.scheduler  # its graphs hold the old routes, and its cache the memory
        self.scheduler = Scheduler(Runner(self.model, self.context))

    def step(self, steps: int) -> float:
        """Seconds a step, over one canvas."""
        timings = self._generate(steps)
        return (timings.total - timings.prefill) / steps

    def prefill(self) -> float:
        self.prompt[0] = (self.prompt[0] + 1) % self.model.config.vocab  # so that nothing is cached
        return self._generate(1).prefill

    def commit(self) -> float:
        runner, sequence = self.scheduler.runner, self.scheduler.idle[-1]
        start = time.perf_counter()
        runner.encode(sequence, [0] * self.model.config.canvas)
        runner.wait()
        seconds = time.perf_counter() - start
        runner.cache.rewind(sequence, len(self.prompt))
        return seconds

    def causal_token(self) -> Callable[[], float]:
        """A timer for one token after the prompt, with the same kernels and its own CUDA graph."""
        model, runner = self.model, self.scheduler.runner
        placement, half = runner.place(self.scheduler.idle[-1], 1), torch.full((1,), 0.5, device=runner.device)
        token = torch.tensor([self.prompt[:1]], device=runner.device)

        def one(ids: Tensor, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
            hidden = model.encode(ids, lengths, runner.cache.past(Placement(tables, lengths), causal=True))
            return (model.ops.predict(hidden, model.embedding, model.config.soft_cap, half, half).sample,)

        run: Pass = Graphed(one) if model.ops.capturable else one

        def timed() -> float:
            start = time.perf_counter()
            with runner.on_device():
                run(token, *placement)[0].item()
            return time.perf_counter() - start

        return timed

    def _generate(self, steps: int) -> Timings:
        sampler = SamplerConfig(steps=steps, confidence_threshold=0)
        request = Request(self.prompt, self.model.config.canvas, 0, sampler, frozenset(), parser=None, drafts=False)
        *_, last = self.scheduler.run(request)
        assert isinstance(last, Finished)
        return last.reply.timings


def measure(bench: Bench, rounds: int, steps: int) -> Speeds:
    def median(timer: Callable[[], float]) -> float:
        timer()  # compiles, captures and warms up
        return 1000 * statistics.median(timer() for _ in range(rounds))

    device, gain = bench.model.ops.device, bench.model.final_gain
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)  # drawing random weights takes more than loading real ones
    prefill, step = median(bench.prefill), median(lambda: bench.step(steps))
    commit = median(bench.commit)
    peak = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else None
    token = median(bench.causal_token())

    gain.div_(64)  # logits all near zero: every row takes the dense self-conditioning product
    flat = median(lambda: bench.step(steps))
    gain.mul_(64)
    bench.reach(bench.model.config.experts)
    all_experts = median(lambda: bench.step(steps))
    bench.reach(REAL_EXPERTS_HIT)
    return Speeds(step, flat, all_experts, commit, prefill, token, peak)
