"""The stages of `gpu.py`. Each yields its results as they come."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from sfumato.bench.speed import Bench, measure
from sfumato.bench.synthetic import real_shape, synthetic_footprint, synthetic_model
from sfumato.config import SamplerConfig
from sfumato.errors import OptionError
from sfumato.loading.memory import GIB, FreeMemory, check_fit, plan
from sfumato.loading.memory.free import free_memory
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import ExpertCache, Ops, choose_ops
from sfumato.ops.cases import Case, cases_for, offloading_cases, run_case
from sfumato.quant import MIXES, recipe_named
from sfumato.quant import RECIPES as PACKING
from sfumato.runners.model_runner import ModelRunner
from sfumato.sampling import Noise, blank_canvas

RECIPES = ("fp8", "q4_0-fp8", "q4_0", "q4_k_m", "q8_0", "bfloat16")
KINDS = ("check", "roads", "time", "tune", "small", "peer", "gemma4")
# What the other releases add. On request, each runs the op table alone.
OTHER_FORMATS = ("q5_1", "q5_k", "iq4_nl", "iq4_xs", "odd4", "mxfp4", "nvfp4", "affine4", "affine8")
TINY = DiffusionGemmaConfig(
    vocab=128, hidden=64, mlp_width=32, experts=3, top_k=2, expert_width=32, canvas=4, is_sliding=(True, False),
    sliding=gemma_attention(2, 1, 32, 1e4, window=2), full=gemma_attention(2, 1, 64, 1e6, 0.25),
)  # fmt: skip
# A recipe's logits against float32 on the same decoded weights. FP8 also rounds activations, to three bits.
LIMITS = {"fp8": 0.15, "q4_0-fp8": 0.15}
LIMIT = 0.06
TUNING_SECONDS = 90

Row = tuple[str, bool | None, object]  # what, whether it passed (None for a measurement), detail


class Stage:
    def __init__(self, name: str, rehearse: bool) -> None:
        self.name, self.recipe = name, name if name in MIXES else recipe_named(name if name in PACKING else None)
        self.device, self.dtype = torch.device("cpu" if rehearse else "cuda:0"), torch.bfloat16
        wide = name in (*MIXES, *OTHER_FORMATS)  # for their longer blocks
        tiny = replace(TINY, hidden=256, mlp_width=64, expert_width=64) if wide else TINY
        self.config, self.short = (tiny, tiny) if rehearse else (real_shape(), real_shape(2))
        self.prompt, self.context, self.rounds, self.steps = (9, 64, 1, 1) if rehearse else (4096, 8192, 7, 16)
        self.rows = (self.config.canvas,) if rehearse else (1, *self.config.short_canvases, self.config.canvas, 1033)
        self.footprint = synthetic_footprint(self.config, self.dtype, self.recipe)
        self.formats = dict.fromkeys(PACKING["q8_0"], name) if name in OTHER_FORMATS else self.footprint.formats

    def check(self) -> Iterator[Row]:
        ops = self.unchecked()
        yield from self.table(ops, cases_for(self.config, self.formats, self.device, self.dtype, self.rows))
        if self.name not in OTHER_FORMATS:
            yield from self._parity(ops)

    def roads(self) -> Iterator[Row]:
        from sfumato.ops.cpu import extension
        from sfumato.ops.triton.candidates import new_roads

        ops, given = self.unchecked(), (self.config, self.formats, self.device, self.dtype)
        ops.card.tuned = new_roads(ops.card, self.formats)
        yield from self.table(ops, cases_for(*given, (5, self.config.canvas)))
        if self.name not in OTHER_FORMATS:
            error = distance(self._logits(ops)[1], self._logits(Ops(self.device, torch.float32, self.config.eps))[1])
            yield "logits against float32", error < LIMITS.get(self.name, LIMIT), f"{error:.1e}"
        if extension.PROBLEM:
            yield "experts on the CPU", None, f"not checked: {extension.PROBLEM}"
        yield from self.table(ops, offloading_cases(*given, not extension.PROBLEM), "offloaded experts")

    def unchecked(self, poison: bool = True) -> Ops:
        from sfumato.ops.triton.backend import TritonOps
        from sfumato.ops.triton.card import Card

        return TritonOps(replace(Card.of(self.device), poison=poison), self.dtype, self.config.eps)

    def table(self, ops: Ops, cases: Iterable[Case], label: str = "op table") -> Iterator[Row]:
        errors, count = [], 0
        for case in cases:
            result, count = run_case(case, ops), count + 1
            if result.problem:
                yield f"op {case.op}", False, f"{case.label}: {result.problem}"
            else:
                errors.append(result.error)
        yield label, len(errors) == count, f"{len(errors)} of {count}, worst row {max(errors, default=0):.1e}"

    def _inputs(self) -> tuple[torch.Tensor, ...]:
        """A prompt past the window, a canvas, and the logits of a step before."""
        config, generator = self.short, torch.Generator().manual_seed(0)
        ids = [torch.randint(config.vocab, (n,), generator=generator) for n in (self.prompt // 3, config.canvas)]
        return *ids, 8 * torch.randn(config.canvas, config.vocab, generator=generator).to(self.device)

    def _logits(self, ops: Ops) -> tuple[ModelRunner, torch.Tensor]:
        """Of two layers at the real width, one of each kind."""
        prompt, canvas, previous = self._inputs()
        runner = ModelRunner(synthetic_model(self.short, ops, self.recipe), self.context)
        runner.prefill(runner.cache.open(), prompt.tolist())
        return runner, runner.canvas_logits(runner.cache.tables[0], canvas.tolist(), previous)

    def _parity(self, ops: Ops) -> Iterator[Row]:
        def theirs(dtype: torch.dtype) -> torch.Tensor:
            from peer import transformers_model

            inputs = zip(("input_ids", "decoder_input_ids", "self_conditioning_logits"), self._inputs(), strict=True)
            model = transformers_model(self.short, self.device, dtype)
            return model(**{name: tensor[None].to(self.device) for name, tensor in inputs}).logits[0]

        exact = self._logits(Ops(self.device, torch.float32, self.config.eps))[1]
        if not self.recipe:
            oracle = theirs(torch.float32)
            yield (
                "reference against transformers, float32",
                distance(exact, oracle) < 1e-4,
                f"{distance(exact, oracle):.1e}",
            )
            yield "transformers' own bfloat16 error", None, f"{distance(theirs(self.dtype), oracle):.1e}"
        runner, logits = self._logits(ops)
        error = distance(logits, exact)
        yield "logits against float32", error < LIMITS.get(self.name, LIMIT), f"{error:.1e}"
        yield "graph replay equals eager", self._replays(runner), "each size, before and after a commit"
        error = self._merged_error(runner)
        yield "a commit in its next step's pass", error < LIMITS.get(self.name, LIMIT), f"{error:.1e} from two passes"
        error = self._few_rows_error(runner)
        yield "passes of a few rows", error < LIMITS.get(self.name, LIMIT), f"{error:.1e} from a long one"

    def _replays(self, runner: ModelRunner) -> bool:
        table, results = runner.cache.tables[0], []
        for rows in (*self.short.short_canvases, self.short.canvas) * 2:
            noise = Noise(0, 0, self.short, SamplerConfig(), self.device, rows)
            metadata, canvas = runner.prepare([table], rows), blank_canvas(runner.model, noise.start)
            for step in range(min(3, self.steps)):
                eager = runner.step_pass(*metadata, *canvas, *noise.at(step))
                canvas, outcome = runner.step(metadata, canvas, noise.at(step))
                results += map(torch.equal, eager, (*canvas, *outcome))
            runner.prefill(table, canvas.best[0].tolist())
        return all(results)

    def _merged_error(self, runner: ModelRunner) -> float:
        """The merged pass goes first, on new tokens, so that it has no stale keys to lean on."""
        table, errors = runner.cache.tables[0], []
        length = len(table.ids)
        for seed, rows in enumerate((*self.short.short_canvases, self.short.canvas)):
            noise = Noise(seed, 0, self.short, SamplerConfig(), self.device, rows)
            step = blank_canvas(runner.model, noise.start), noise.at(0)
            ids = list(range(seed, seed + self.short.canvas))
            merged = runner.commit_and_denoise(table, ids, *step).hidden.rows.float()
            runner.cache.rewind(table, length)
            runner.prefill(table, ids)
            apart = runner.denoise([table], [step])[0].hidden.rows.float()
            runner.cache.rewind(table, length)
            errors.append((merged - apart).norm() / apart.norm())
        return torch.stack(errors).max().item()

    def _few_rows_error(self, runner: ModelRunner) -> float:
        """Each short graph, with its padding and its head, against the same rows of one long pass."""
        table, ids, errors = runner.cache.tables[0], list(range(self.short.canvas)), []
        length = len(table.ids)
        whole = runner.forward([table], [ids])[0]
        for rows in (count for count in (1, 2, 3, 7, 16, 20) if count < len(ids)):
            runner.cache.rewind(table, length)
            errors.append(distance(runner.forward([table], [ids[:rows]])[0].logits(0, rows), whole.logits(0, rows)))
        return max(errors)

    def time(self) -> Iterator[Row]:
        if not self.fits():
            yield "speed", None, "does not fit this card"
            return
        ops = choose_ops("triton", self.device, self.dtype, self.config, self.formats)
        detail = f"no op fell back; {len(ops.card.tuned)} tuned kernels"
        yield "check at load", not ops.fallbacks, ", ".join(ops.fallbacks) or detail
        bench = Bench(synthetic_model(self.config, ops, self.recipe), self.prompt, self.context)
        yield from self._headline(bench)
        for name, value in asdict(measure(bench, self.rounds, self.steps)).items():
            if name not in ("parts", "step", "causal_token"):  # profile_gpu.py splits a step better
                yield name if name.endswith("gib") else f"{name}, ms", None, value and round(value, 2)
        for rows in self.config.short_canvases:
            *_, last = (bench.reply(self.steps, rows - 1).timings for _ in range(2))  # the first captures its graph
            yield f"step of {rows} rows, ms", None, round(1000 * (last.total - last.prefill) / self.steps, 2)
        for rows in (4, 16):
            yield (
                f"verifying {rows} rows, ms",
                None,
                self._median(partial(bench.verification, min(rows, self.config.canvas))),
            )

    def tune(self) -> Iterator[Row]:
        ops = self.unchecked()
        yield from self._tuned(ops, TUNING_SECONDS)
        if self.fits():
            yield from self._headline(Bench(synthetic_model(self.config, ops, self.recipe), self.prompt, self.context))

    def small(self) -> Iterator[Row]:
        from sfumato.ops.cpu import extension

        ops, host_experts = self.unchecked(), 2
        if self.device.type == "cuda":
            free = FreeMemory(math.inf, min(15.4 * GIB, free_memory(self.device).card))  # less the driver's share
            host_experts = plan(self.config, self.footprint, self.device, self.dtype, free=free).host_experts
        if not host_experts:
            yield "speed", None, "nothing would be offloaded"
            return
        cpu_copy = not extension.PROBLEM and free_memory(self.device).host > 2 * self.footprint.total
        yield from self._tuned(ops, 0, cpu_copy=cpu_copy)
        cache = ExpertCache(self.config, ops, host_experts, ops.uses_cpu_experts)
        bench = Bench(synthetic_model(self.config, ops, self.recipe, cache), self.prompt, self.context)
        yield "experts of a layer in host memory", None, host_experts
        with mock.patch.object(cache, "before_pass"):
            yield from self._headline(bench, ", placed by number")
        yield from self._headline(bench, ", most used kept")  # each timing repeats its routes, which is the best case
        if ops.card.tuned:
            ops.card.tuned, ops.capturable = {}, False
            bench.reach(bench.routing.hit)
            yield from self._headline(bench, ", most used kept, untuned")

    def _tuned(self, ops: Ops, seconds: float, cpu_copy: bool | None = None) -> Iterator[Row]:
        """With `cpu_copy` either way, only the choices for offloaded experts."""
        from sfumato.bench.tuner import Tuner

        ops.card.poison = False
        tuner = Tuner(ops, self.config, self.formats, cpu_copy is not None, bool(cpu_copy))
        with tempfile.TemporaryDirectory() as folder:
            tuner.tuning.clear()
            tuner.tuning.path = Path(folder) / "tuning.json"
            if cpu_copy is not None:
                results = tuner.run(math.inf, offloading_only=True)
            else:
                results = tuner.run(seconds if self.device.type == "cuda" else 0)
            for key, default, best, choice, wrong in results:
                yield from ((" ".join(key), False, f"{one} disagrees") for one in wrong)
                yield (
                    f"{' '.join(key)}, us",
                    None,
                    f"{1e6 * default:.1f}" + f" -> {1e6 * best:.1f}: {choice}" * bool(choice),
                )

    def fits(self) -> bool:
        try:
            check_fit(self.config, self.footprint, self.device, self.dtype, self.context)
        except OptionError:
            return False
        return True

    def _headline(self, bench: Bench, suffix: str = "") -> Iterator[Row]:
        yield f"step{suffix}, ms", None, self._median(partial(bench.step, self.steps))
        yield f"one token{suffix}, ms", None, self._median(partial(bench.causal_token, 2 * self.steps))

    def _median(self, timer: Callable[[], float]) -> float:
        if self.device.type == "cuda":
            timer()  # compiles and captures
        return round(1000 * statistics.median(timer() for _ in range(self.rounds)), 2)

    def gemma4(self) -> Iterator[Row]:
        from gpu_gemma4 import gemma4

        return gemma4(self)

    def peer(self) -> Iterator[Row]:
        import transformers
        from peer import fix_routing, transformers_model, transformers_step

        ops = choose_ops("triton", self.device, self.dtype, self.config, self.formats)
        try:
            bench = Bench(synthetic_model(self.config, ops, self.recipe), self.prompt, self.prompt + self.config.canvas)
            model = transformers_model(self.config, self.device, self.dtype, share_experts=True)
            fix_routing(model, self.config)
            pairs = [
                (transformers_step(model, bench.prompt, self.steps), bench.step(self.steps))
                for _ in range(1 + min(3, self.rounds))
            ]
        except torch.OutOfMemoryError:
            yield "transformers", None, "does not fit beside it on this card"
            return
        theirs, ours = (1000 * statistics.median(side) for side in zip(*pairs[1:], strict=True))
        yield (
            f"transformers {transformers.__version__} bfloat16 step, ms",
            None,
            f"{theirs:.1f} against {ours:.2f}, alternating",
        )


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return ((a - b).norm() / b.norm()).item()
