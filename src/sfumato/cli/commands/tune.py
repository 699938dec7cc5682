"""`sfumato tune`: let the card find its own quickest kernels."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from sfumato.cli import options
from sfumato.cli.render.terminal import complain, sanitize
from sfumato.errors import OptionError

if TYPE_CHECKING:
    from sfumato.bench.tuner import Tuner

_SECONDS = 280
_INTERPRETED_BYTES = 100 << 20


def tune(
    model: options.Model = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    context: options.Context = None,
    quantize: options.Quantize = None,
    again: Annotated[bool, typer.Option("--again", help="Time everything anew.")] = False,
) -> None:
    """Time each hot GPU kernel's candidates on this card, and keep the quickest. It takes under five minutes."""
    began = time.monotonic()
    tuner = _tuner(options.ModelOptions(model, device, dtype, "triton", context, None, quantize))
    if again:
        tuner.tuning.clear()
    for result in tuner.run(_SECONDS - (time.monotonic() - began)):
        name = " ".join(filter(None, result.key))
        for choice in result.wrong:
            complain(f"{name}: {choice} disagrees with plain PyTorch, and is not used")
        outcome = "stays" if result.choice is None else f"-> {1e6 * result.best:,.1f} us with {result.choice}"
        print(f"{time.monotonic() - began:4.0f} s  {name:32}{1e6 * result.default:12,.1f} us {outcome}", flush=True)
    tuning = tuner.tuning
    where = sanitize(str(tuning.path))
    print(f"{len(tuning.winners)} of {len(tuning.choices)} kernels have a quicker choice, kept in {where}")
    if not tuner.finished:
        print("The time is up. What matters most came first; run it again for the rest.")


def _tuner(chosen: options.ModelOptions) -> "Tuner":
    """Without a model of the user's own, it is for the release that most people get."""
    import dataclasses

    import torch

    from sfumato.bench.synthetic import real_shape, synthetic_footprint
    from sfumato.cli.checkup import ESTIMATED, identify
    from sfumato.loading.loader import Loader
    from sfumato.ops.cpu import extension
    from sfumato.ops.triton import require_triton

    if chosen.device is None and not torch.cuda.is_available():
        raise OptionError("there is no NVIDIA GPU here to tune; a CPU's kernels need no tuning")
    loader = Loader(**dataclasses.asdict(chosen))
    require_triton(loader.device, loader.dtype)
    name, config, footprint = identify(loader)
    if name.endswith(ESTIMATED):
        raise OptionError(f"{chosen.model} is not downloaded, so its formats are unknown: `sfumato pull` it first")
    if chosen.model is None and name == "mini":
        name, config = "DiffusionGemma, " + (chosen.quantize or "Q4_K_M"), real_shape()
        footprint = synthetic_footprint(config, loader.dtype, loader.recipe or "q4_k_m")
    if loader.device.type == "cpu" and footprint.total > _INTERPRETED_BYTES:
        raise OptionError(f"on a CPU, tune only rehearses in Triton's interpreter, and {name} is too large for that")

    from sfumato.bench.tuner import Tuner
    from sfumato.ops.triton.backend import TritonOps
    from sfumato.ops.triton.card import Card

    ops = TritonOps(Card.of(loader.device), loader.dtype, config.eps)
    plan = loader.plan(config, footprint, ops)
    has_room = dataclasses.replace(plan, cpu_weights=sum(footprint.experts)).fits
    print(f"Tuning {sanitize(name)} on {loader.device}. Ctrl-C keeps what is done.", flush=True)
    return Tuner(ops, config, footprint.formats, bool(plan.host_experts), has_room and not extension.PROBLEM)
