"""The `gemma4` stage of `gpu.py`: what Gemma 4 and its drafters add, and the three ways of writing side by side."""

import gc
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch
from drafting import Scripted

from sfumato.bench.shapes import GEMMA4, assistant_for, dflash_for
from sfumato.bench.speed import Bench
from sfumato.bench.synthetic import FixedRouting, synthetic_model
from sfumato.decoding.auto import CHAT
from sfumato.models.gemma4 import Gemma4Config
from sfumato.ops import Ops
from sfumato.ops.cases import cases_for
from sfumato.quant import RECIPES
from sfumato.runners.model_runner import ModelRunner

LIMIT = 0.15  # against float32 on the same decoded weights


def gemma4(stage) -> Iterator[tuple]:
    rehearse = stage.device.type == "cpu"
    moe = Gemma4Config(**vars(stage.config) | {"canvas": 0})
    dense = replace(moe, experts=0, per_layer_width=32) if rehearse else GEMMA4["E4B"]
    dense = replace(dense, is_sliding=(True, False) * 2, shared_layers=2)
    sizes = {assistant_for: (32, 32), dflash_for: (32, 4, 4)}

    def drafters(target):
        return {make.__name__.removesuffix("_for"): make(target, *small * rehearse) for make, small in sizes.items()}

    yield from _checks(stage, dense, drafters(dense))
    if not stage.fits():
        yield "speed", None, "does not fit this card"
        return
    ops = stage.unchecked(poison=False)  # `check` has the op table, and both models get the same kernels
    tokens, steps = (8, 1) if rehearse else (512, CHAT.steps)
    bench = Bench(synthetic_model(stage.config, ops, stage.recipe), stage.prompt, stage.context)
    rates = {f"DiffusionGemma, {steps} steps": _rate(stage, lambda bench=bench: bench.reply(steps, tokens))}
    del bench, ops
    gc.collect()
    torch.cuda.empty_cache()

    model = synthetic_model(moe, stage.unchecked(poison=False), stage.recipe)
    FixedRouting(model)
    for name, config in ({"token by token": None} | drafters(moe)).items():
        drafter = config and _bound(config, model, RECIPES["q8_0"] if stage.recipe else {})
        side = Scripted(model, drafter, stage.prompt, tokens)
        rates[f"Gemma 4, {name}"] = _rate(stage, lambda side=side: list(side.stream())[-1].reply)
    plain = rates["Gemma 4, token by token"][0]
    for name, (rate, a_pass) in rates.items():
        yield f"{name}, tokens/s", None, f"{rate:.0f}, {rate / plain:.2f}x; {a_pass:.1f} tokens a pass"


def _checks(stage, target, drafters) -> Iterator[tuple]:
    """On four layers at E4B's width. Passes and drafts go through their graphs."""
    for name, config in ({"E4B": target} | drafters).items():
        cases = cases_for(config, RECIPES["q8_0"], stage.device, stage.dtype, (5,))
        yield from stage.table(stage.unchecked(), (one for one in cases if one.op in ("store", "add_and_norm")), name)
    for name, config in drafters.items():
        exact = _outputs(stage, target, config, Ops(stage.device, torch.float32, target.eps))
        ours = _outputs(stage, target, config, stage.unchecked())
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(ours[:2], exact[:2], strict=True)]
        yield f"E4B's logits, then its {name}'s states", max(errors) < LIMIT, "{:.1e}, {:.1e}".format(*errors)
        yield f"{name}: graph replay equals eager", ours[2], ""


@torch.no_grad()
def _outputs(stage, target, config, ops):
    model = synthetic_model(target, ops, RECIPES["q8_0"])
    runner = ModelRunner(model, stage.context, drafter=(drafter := _bound(config, model, RECIPES["q8_0"])))
    runner.prefill(table := runner.cache.open(), list(range(stage.prompt // 3)))
    hidden = runner.forward([table], [[1, 2, 3]])[0]
    draft, last = runner.propose([table], [4], [hidden.rows[2]], 1)[0], hidden.rows[2:]
    states = drafter.states(
        torch.tensor([4], device=ops.device), last, runner.storage.metadata([table]), runner.storage
    )[0]
    return hidden.logits(0, 3), states.float(), drafter.choose(states[0].contiguous()).tolist()[0] == draft[0]


def _bound(config, model, recipe):
    drafter = synthetic_model(config, model.ops, recipe)
    drafter.bind(model)
    return drafter


def _rate(stage, reply):
    """Tokens a second, and a pass. On a card the first reply compiles and captures."""
    replies = [reply() for _ in range(1 if stage.device.type == "cpu" else 4)][-3:]
    a_pass = replies[-1].usage.completion_tokens / replies[-1].forward_passes
    return statistics.median(one.timings.tokens_per_second for one in replies), a_pass
