"""`sfumato bench`: how fast a model runs here, or how fast the real one would."""

import dataclasses
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli import options
from sfumato.errors import OptionError

if TYPE_CHECKING:
    from sfumato.bench.speed import Bench
    from sfumato.llm import LLM
    from sfumato.models import Model
    from sfumato.outputs import Reply

_QUESTION = "Explain how a hash table works, with an example in Python."
_QUESTION_FOR_MINI = "Count from 20 to 60"
_LABELS = {
    "step": "denoising step",
    "step_flat": "step with flat predictions",
    "step_all_experts": "step with every expert reached",
    "commit": "committing a canvas",
    "prefill": "prefill",
    "first_token": "first token",
    "causal_token": "one token, token by token",
}


def bench(
    model: Annotated[str | None, typer.Option(metavar="NAME", help="Default: random weights, the real shape.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, max=30, help="Default: 30 on a GPU, 6 on a CPU.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=260_000, help="Default: 4,096; 256 on a CPU.")] = None,
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="With --model: what to count passes on.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, max=48, help="The most steps for that reply's canvas.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Timings to take the median of.")] = 3,
    quantize: Annotated[
        str | None, typer.Option(metavar="NAME", help="As for run; without --model also none, q4_k_m, q5_k_m or q6_k.")
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time a model, or the real model's shape with random weights."""
    if (layers if model else prompt) is not None:
        raise OptionError("--layers cannot go with --model" if model else "--prompt needs --model")
    chosen = options.ModelOptions(model, device, dtype, backend, None, threads, quantize)
    if not model:
        report = _with_canvas(_random(chosen, layers, prompt_tokens), None, rounds, steps)
    elif (llm := chosen.load()).engine.runner.model.config.canvas:
        subject, length = llm.engine.runner.model, _prompt_length(llm, prompt_tokens)
        reply = _real_reply(llm, _QUESTION_FOR_MINI if model == "mini" else _QUESTION, prompt, steps)
        del llm  # and its cache
        report = _with_canvas(_given(subject, length), reply, rounds, steps)
    else:
        if llm.processor.config.masking:
            raise OptionError("bench cannot time a masked model, whose steps depend on its text; `sfumato compare` can")
        if prompt is not None or steps is not None:
            llm.processor.require_canvas("--steps" if steps else "--prompt")
        report = _without_canvas(llm, prompt_tokens, rounds)
    report = {"model": model, "quantize": quantize or (None if model else "q4_0")} | report
    print(json.dumps(report) if as_json else _table(report))


def _with_canvas(subject: "Bench", reply: "Reply | None", rounds: int, steps: int | None) -> dict[str, Any]:
    from sfumato.bench import speed

    timed_steps = 2 if subject.model.ops.device.type == "cpu" else 16
    speeds, forced = speed.measure(subject, rounds, timed_steps), reply is None
    subject.prompt.reverse()  # so that none of it is cached
    reply = reply or subject.reply(steps or timed_steps)
    report = _report(
        subject.model, len(subject.prompt), vars(speeds) | {"first_token": 1000 * reply.timings.first_token}
    )
    report["tokens_per_forward"] = reply.usage.completion_tokens / reply.forward_passes
    return report | {"reply_steps": reply.steps, "forced_steps": forced}


def _without_canvas(llm: "LLM", prompt_tokens: int | None, rounds: int) -> dict[str, Any]:
    from sfumato.bench import causal

    length = _prompt_length(llm, prompt_tokens, causal.TOKENS)
    report = _report(llm.engine.runner.model, length, vars(causal.measure(llm.engine, length, rounds)))
    return report | {"tokens_per_forward": 1.0, "reply_steps": 0, "forced_steps": False}


def _report(model: "Model", prompt_tokens: int, speeds: dict[str, Any]) -> dict[str, Any]:
    import torch

    ops = model.ops
    return {
        "device": torch.cuda.get_device_name(ops.device)
        if ops.device.type == "cuda"
        else "mlx"
        if ops.is_lazy
        else str(ops.device),
        "threads": torch.get_num_threads(),
        "backend": ops.name,
        "instructions": getattr(ops, "instructions", None),
        "fallbacks": ops.fallbacks,
        "layers": len(model.layers),
        "prompt_tokens": prompt_tokens,
        **{f"{name}_ms": speeds.get(name) for name in (*_LABELS, "parts")},
        "peak_gib": speeds["peak_gib"],
    }


def _random(chosen: options.ModelOptions, layers: int | None, prompt_tokens: int | None) -> "Bench":
    from sfumato.bench import pools, speed, synthetic
    from sfumato.loading.loader import Loader
    from sfumato.loading.memory import check_fit
    from sfumato.ops import choose_ops
    from sfumato.quant import MIXES, RECIPES

    name = (chosen.quantize or "q4_0").lower()
    if name not in (names := (*RECIPES, *MIXES, "none")):
        raise OptionError(f"quantize must be one of {', '.join(names)}, not {chosen.quantize!r:.40}")
    recipe = None if name in ("none", *MIXES) else name
    loader = Loader(**dataclasses.asdict(dataclasses.replace(chosen, quantize=recipe)))
    gpu = loader.device.type != "cpu"  # not MLX: a Mac may have no room for all 30 layers
    packing = name if name in (MIXES if gpu else pools.GGUF_MIXES) else loader.recipe
    config, length = synthetic.real_shape(layers or (30 if gpu else 6)), prompt_tokens or (4096 if gpu else 256)
    footprint = synthetic.synthetic_footprint(config, loader.dtype, packing, loader.backend or "")
    check_fit(config, footprint, loader.device, loader.dtype, length + config.canvas)
    ops = choose_ops(loader.backend, loader.device, loader.dtype, config, footprint.formats)
    return speed.Bench(synthetic.synthetic_model(config, ops, packing), length, length + config.canvas)


def _given(model: "Model", length: int) -> "Bench":
    from sfumato.bench import speed

    return speed.Bench(model, length, length + model.config.canvas, fix_routing=False)


def _prompt_length(llm: "LLM", asked: int | None, reply_tokens: int | None = None) -> int:
    model = llm.engine.runner.model
    most = llm.context - (reply_tokens or model.config.canvas)
    length = asked or max(1, min(256 if model.ops.device.type == "cpu" else 4096, most))
    if length > max(most, 1):
        raise OptionError(f"--prompt-tokens may be at most {most:,} with this model here")
    return length


def _real_reply(llm: "LLM", usual: str, prompt: str | None, steps: int | None) -> "Reply | None":
    """How many steps a canvas takes is up to the weights, so one is written, if there is a tokenizer."""
    model = llm.engine.runner.model
    if prompt is None and not llm.processor.has_tokenizer:
        return None
    if model.ops.device.type != "cpu":
        llm.generate([0], max_tokens=1, steps=1)  # compiles and captures
    prompt_or_usual = usual if prompt is None else prompt
    return llm.generate(prompt_or_usual, max_tokens=model.config.canvas, seed=0, steps=steps, mode="diffusion")


def _table(report: dict[str, Any]) -> str:
    def row(label: str, value: float, unit: str = "ms") -> str:
        return f"{label:32}{value:10,.2f} {unit}"

    where = f"{report['threads']} threads" if report["device"] == "cpu" else report["device"]
    setup = [where, f"{report['backend']} back end", report["instructions"], report["quantize"]]
    setup += [f"{report['layers']} layers", f"{report['prompt_tokens']:,} prompt tokens"]
    lines = ["; ".join(filter(None, setup))]
    has_canvas = report["step_ms"] is not None
    for name, label in _LABELS.items():
        lines += [row(label, report[f"{name}_ms"])] if report[f"{name}_ms"] is not None else []
        if name == ("step" if has_canvas else "causal_token"):
            lines += [row(f"  {part}", ms) for part, ms in report["parts_ms"].items()]
    steps = f"in {report['reply_steps']} {'forced ' * report['forced_steps']}steps"
    lines += [row("tokens a forward pass", report["tokens_per_forward"], steps)] if has_canvas else []
    lines += [row("peak memory", report["peak_gib"], "GiB")] if report["peak_gib"] else []
    return "\n".join(lines)
