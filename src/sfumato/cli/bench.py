"""`sfumato bench`: how fast this machine would run the real model."""

import json
from typing import Annotated

import typer

from sfumato.cli import options

_LABELS = {
    "step": "denoising step",
    "step_flat": "  with flat predictions",
    "step_all_experts": "  with every expert reached",
    "commit": "committing a canvas",
    "prefill": "prefill",
    "causal_token": "one token, token by token",
}


def bench(
    layers: Annotated[int | None, typer.Option(min=1, max=30, help="Default: 30 on a GPU, 6 on a CPU.")] = None,
    prompt_tokens: Annotated[int | None, typer.Option(min=1, max=260_000, help="Default: 4,096; 256 on a CPU.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, help="Timings to take the median of.")] = 3,
    quantize: Annotated[str, typer.Option(metavar="NAME", help="q4_0, q8_0, fp8, q4_0-fp8 or none.")] = "q4_0",
    device: options.Device = None,
    dtype: options.Dtype = None,
    backend: options.Backend = None,
    threads: options.Threads = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Time the real model's shape, with random weights made on the device."""
    import torch

    from sfumato.config import check_integer
    from sfumato.engine.memory import check_fit
    from sfumato.evals import speed, synthetic
    from sfumato.ops import choose_device, choose_dtype, choose_ops
    from sfumato.quant import recipe_named

    where, recipe = choose_device(device, backend), recipe_named(None if quantize == "none" else quantize)
    number_type, gpu = choose_dtype(dtype, where), where.type != "cpu"
    if threads is not None:
        torch.set_num_threads(check_integer("threads", threads, 1, 1024))
    config, prompt = synthetic.real_shape(layers or (30 if gpu else 6)), prompt_tokens or (4096 if gpu else 256)
    context = prompt + config.canvas
    check_fit(config, context, where, number_type, recipe)
    ops = choose_ops(backend, where, number_type, config, recipe)
    speeds = speed.measure(speed.Bench(config, ops, recipe, prompt, context), rounds, steps=16 if gpu else 2)

    name = torch.cuda.get_device_name(where) if where.type == "cuda" else f"{where}, {torch.get_num_threads()} threads"
    setup: dict[str, object] = {"device": name, "backend": ops.name, "fallbacks": ops.fallbacks, "quantize": quantize}
    setup |= {"layers": len(config.layers), "prompt_tokens": prompt}
    if as_json:
        times = {f"{field}_ms": getattr(speeds, field) for field in _LABELS}
        print(json.dumps(setup | times | {"peak_gib": speeds.peak_gib}))
        return
    print(f"{name}; {ops.name} back end; {quantize}; {len(config.layers)} of 30 layers; {prompt:,} prompt tokens")
    for field, label in _LABELS.items():
        print(f"{label:28}{getattr(speeds, field):10,.2f} ms")
    if speeds.peak_gib:
        print(f"{'peak memory':28}{speeds.peak_gib:10.2f} GiB")
