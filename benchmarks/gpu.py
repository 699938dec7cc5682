"""Check and time the GPU back end, and print one table: `python benchmarks/gpu.py`.

It needs torch, triton and transformers, no network, and no install of sfumato. Each stage is a process of its own,
so a kernel that crashes spoils one line and not the run. `--rehearse` runs every kind of stage on the CPU, tiny.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import torch

from sfumato.bench.speed import Bench, measure
from sfumato.bench.synthetic import real_shape, synthetic_footprint, synthetic_model
from sfumato.config import SamplerConfig
from sfumato.errors import OptionError
from sfumato.loading.memory import check_fit
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig, gemma_attention
from sfumato.ops import Ops, choose_ops
from sfumato.ops.cases import cases_for, run_case
from sfumato.quant import MIXES, recipe_named
from sfumato.quant import RECIPES as PACKING
from sfumato.runners.model_runner import ModelRunner
from sfumato.sampling import Noise, blank_canvas

RECIPES = ("fp8", "q4_0-fp8", "q4_0", "q4_k_m", "q8_0", "bfloat16")
REHEARSED = ("bfloat16", "q4_0-fp8")  # between them they run every kind of check, and the interpreter is slow
# What the other releases add. On request, each runs the op table alone.
OTHER_FORMATS = ("q5_1", "q5_k", "nvfp4", "affine4", "affine8")
TINY = DiffusionGemmaConfig(
    vocab=512, hidden=256, mlp_width=64, experts=4, top_k=2, expert_width=64, canvas=8, is_sliding=(True, False),
    sliding=gemma_attention(2, 1, 32, 1e4, window=16), full=gemma_attention(2, 1, 64, 1e6, 0.25),
)  # fmt: skip
# A recipe's logits against float32 on the same decoded weights. FP8 also rounds activations, to three bits.
LIMITS = {"fp8": 0.15, "q4_0-fp8": 0.15}
LIMIT = 0.06

Row = tuple[str, bool | None, object]  # what, whether it passed (None for a measurement), detail


class Stage:
    def __init__(self, name: str, rehearse: bool) -> None:
        self.name, self.recipe = name, name if name in MIXES else recipe_named(name if name in PACKING else None)
        self.device, self.dtype = torch.device("cpu" if rehearse else "cuda:0"), torch.bfloat16
        self.config, self.short = (TINY, TINY) if rehearse else (real_shape(), real_shape(2))
        self.prompt, self.context, self.rounds, self.steps = (20, 64, 1, 1) if rehearse else (4096, 8192, 7, 16)
        self.rows = (self.config.canvas,) if rehearse else (1, *self.config.short_canvases, self.config.canvas, 1033)
        self.footprint = synthetic_footprint(self.config, self.dtype, self.recipe)
        self.formats = dict.fromkeys(PACKING["q8_0"], name) if name in OTHER_FORMATS else self.footprint.formats

    def check(self) -> Iterator[Row]:
        from sfumato.ops.triton.backend import TritonOps
        from sfumato.ops.triton.card import Card

        ops = TritonOps(Card.of(self.device), self.dtype, self.config.eps)
        ops.card.poison = True
        results = [
            (case.op, run_case(case, ops))
            for case in cases_for(self.config, self.formats, self.device, self.dtype, self.rows)
        ]
        yield from ((f"op {op}", False, result.problem) for op, result in results if result.problem)
        passed = [result.error for _, result in results if not result.problem]
        yield "op table", len(passed) == len(results), f"{len(passed)} of {len(results)}, worst row {max(passed):.1e}"
        if self.name not in OTHER_FORMATS:
            yield from self._parity(ops)

    def _parity(self, ops: Ops) -> Iterator[Row]:
        """Two layers at the real width, one of each kind, past the window, with self-conditioning."""
        config, generator = self.short, torch.Generator().manual_seed(0)
        prompt, canvas = (
            torch.randint(config.vocab, (n,), generator=generator) for n in (self.prompt // 3, config.canvas)
        )
        previous = 8 * torch.randn(config.canvas, config.vocab, generator=generator).to(self.device)

        def ours(ops: Ops) -> tuple[ModelRunner, torch.Tensor]:
            runner = ModelRunner(synthetic_model(config, ops, self.recipe), self.context)
            runner.prefill(runner.cache.open(), prompt.tolist())
            return runner, runner.canvas_logits(runner.cache.tables[0], canvas.tolist(), previous)

        def theirs(dtype: torch.dtype) -> torch.Tensor:
            from peer import transformers_model

            inputs = {"input_ids": prompt, "decoder_input_ids": canvas, "self_conditioning_logits": previous}
            model = transformers_model(config, self.device, dtype)
            return model(**{name: tensor[None].to(self.device) for name, tensor in inputs.items()}).logits[0]

        def distance(a: torch.Tensor, b: torch.Tensor) -> float:
            return ((a - b).norm() / b.norm()).item()

        exact = ours(Ops(self.device, torch.float32, config.eps))[1]
        if not self.recipe:
            oracle = theirs(torch.float32)
            yield (
                "reference against transformers, float32",
                distance(exact, oracle) < 1e-4,
                f"{distance(exact, oracle):.1e}",
            )
            yield "transformers' own bfloat16 error", None, f"{distance(theirs(self.dtype), oracle):.1e}"
        runner, logits = ours(ops)
        error = distance(logits, exact)
        yield "logits against float32", error < LIMITS.get(self.name, LIMIT), f"{error:.1e}"
        yield "graph replay equals eager", self._replays(runner), "each size, before and after a commit"
        error = self._merged_error(runner)
        yield "a commit in its next step's pass", error < LIMITS.get(self.name, LIMIT), f"{error:.1e} from two passes"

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

    def time(self) -> Iterator[Row]:
        try:
            check_fit(self.config, self.footprint, self.device, self.dtype, self.context)
        except OptionError:
            yield "speed", None, "does not fit this card"
            return
        ops = choose_ops("triton", self.device, self.dtype, self.config, self.formats)
        yield "check at load", not ops.fallbacks, ", ".join(ops.fallbacks) or "no op fell back"
        bench = Bench(synthetic_model(self.config, ops, self.recipe), self.prompt, self.context)
        for name, value in asdict(measure(bench, self.rounds, self.steps)).items():
            if name != "parts":  # profile_gpu.py splits a step better, since it leaves out the launches
                yield name if name.endswith("gib") else f"{name}, ms", None, value and round(value, 2)
        for rows in self.config.short_canvases:
            *_, last = (bench.reply(self.steps, rows - 1).timings for _ in range(2))  # the first captures its graph
            yield f"step of {rows} rows, ms", None, round(1000 * (last.total - last.prefill) / self.steps, 2)
        if self.name == "q4_0-fp8":  # the smallest, so that transformers fits beside it
            yield from self._against_transformers(bench)

    def _against_transformers(self, bench: Bench) -> Iterator[Row]:
        import transformers
        from peer import fix_routing, transformers_model, transformers_step

        bench.context = self.prompt + self.config.canvas
        bench.reach(bench.routing.hit)
        try:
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


def run_stage(action: str, name: str, rehearse: bool) -> list[tuple[str, str, bool | None, object]]:
    command = [sys.executable, __file__, "--stage", action, "--recipes", name, *["--rehearse"] * rehearse]
    environment = os.environ | {"TRITON_INTERPRET": str(int(rehearse))}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    rows = [(name, *json.loads(line)) for line in done.stdout.splitlines() if line.startswith('["')]
    if done.returncode:
        print(done.stderr[-3000:], file=sys.stderr)
        rows.append((name, action, False, (done.stderr.strip().splitlines() or ["crashed"])[-1][:200]))
    print(f"done: {action} {name}", file=sys.stderr, flush=True)
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES + OTHER_FORMATS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--stage", choices=("check", "time"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.stage:
        for row in getattr(Stage(options.recipes[0], options.rehearse), options.stage)():
            print(json.dumps(row), flush=True)
        return 0
    recipes = options.recipes or (REHEARSED if options.rehearse else RECIPES)
    timed = [name for name in recipes if name in RECIPES][-1 if options.rehearse else 0 :]
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here; --rehearse runs on the CPU")

    start, card = time.perf_counter(), None if options.rehearse else torch.cuda.get_device_properties(0)
    # Checks mostly wait for the compiler, so they run side by side as far as memory allows. Timings run alone.
    with ThreadPoolExecutor(max(1, card.total_memory // (15 << 30)) if card else 1) as pool:
        checks = list(pool.map(lambda name: run_stage("check", name, options.rehearse), recipes))
    rows = [
        row
        for name, own in zip(recipes, checks, strict=True)
        for row in own + (run_stage("time", name, options.rehearse) if name in timed else [])
    ]

    print(f"{card.name if card else 'Rehearsal on the CPU: the times mean nothing'}; torch {torch.__version__}")
    for name, what, passed, detail in rows:
        print(f"{name:9} {what:42} {'' if passed is None else 'ok' if passed else 'FAILED':6} {detail}")
    print(f"{time.perf_counter() - start:.0f} s")
    return int(any(passed is False for _, _, passed, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
