"""Time a model that has no canvas, on the wall clock and through the engine that serves real requests."""

import statistics
import time
from dataclasses import dataclass

import torch

from sfumato.bench.parts import timed_by_part
from sfumato.bench.speed import peak_gib
from sfumato.decoding import DECODERS, Request
from sfumato.engine import Engine, EngineLoop
from sfumato.outputs import Finished, Timings
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner

TOKENS = 32  # written after each prompt


@dataclass(frozen=True)
class CausalSpeeds:
    """Medians, in milliseconds."""

    prefill: float
    first_token: float
    causal_token: float  # each further one, head and sampling included
    parts: dict[str, float]  # of one token's pass, run op by op
    peak_gib: float | None


def measure(engine: Engine, length: int, rounds: int) -> CausalSpeeds:
    """Each round has a new prompt of `length` random tokens. No stop token ends a reply."""
    vocab, generator = engine.runner.model.config.vocab, torch.Generator().manual_seed(0)
    prompts = torch.randint(vocab, (rounds + 1, length), generator=generator).tolist()
    _, *runs = (_reply(engine, prompt) for prompt in prompts)  # the first warms up, compiles and captures
    parts = [_parts(engine.runner, prompts[0]) for _ in range(rounds)]
    return CausalSpeeds(
        1000 * statistics.median(run.prefill for run in runs),
        1000 * statistics.median(run.first_token for run in runs),
        1000 * statistics.median(run.total - run.first_token for run in runs) / (TOKENS - 1),
        {part: 1000 * statistics.median(run[part] for run in parts) for part in parts[0] if parts[0][part]},
        peak_gib(engine.runner.device),
    )


def _reply(engine: Engine, prompt: list[int]) -> Timings:
    _empty_cache(engine.runner)
    request = Request(prompt, SamplingParams(temperature=0), TOKENS)
    *_, last = EngineLoop(engine).stream(DECODERS["causal"].generate(engine.runner, request))
    assert isinstance(last, Finished)
    return last.reply.timings


@torch.no_grad()
def _parts(runner: ModelRunner, prompt: list[int]) -> dict[str, float]:
    _empty_cache(runner)
    model, table = runner.model, runner.cache.open()
    for first in range(0, len(prompt), runner.chunk):
        runner.prefill(table, prompt[first : first + runner.chunk])
    metadata, token = runner.prepare([table], 1), torch.tensor([prompt[:1]], device=runner.device)
    kv = runner.storage.views(metadata, causal=True)
    runner.synchronize()
    with runner.on_device(), timed_by_part(model.ops, model.ops.synchronize) as seconds:
        start = time.perf_counter()
        model.logits(model.encode(token, metadata.lengths, kv, *model.look_up(token.cpu())))
        runner.synchronize()
        return seconds | {"the rest": time.perf_counter() - start - sum(seconds.values())}


def _empty_cache(runner: ModelRunner) -> None:
    for table in list(runner.cache.tables):
        runner.cache.close(table)
