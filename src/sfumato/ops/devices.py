"""Which devices this machine has, and what the installed PyTorch can do on them."""

import re
import warnings
from collections.abc import Iterable

import torch

from sfumato.errors import FallbackWarning, OptionError

_TARGET = re.compile(r"(sm|compute)_([0-9]+)([af]?)")
_JETSONS = {53, 62, 72, 87, 101}  # these share no binaries with other cards
_NEED_FLOAT8 = {"fp8", "nvfp4", "mxfp8"}  # NVFP4's scales are FP8


def choose_device(name: str | torch.device | None, backend: str | None = None) -> torch.device:
    """By default the first card that works, or else the CPU: on a Mac it hosts MLX, and `mps` has no kernels."""
    cards = [f"cuda:{i}" for i in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]
    if name is None:
        return torch.device("cpu" if backend in ("cpu", "mlx") else _first_working(cards))
    present = ["cpu", *cards, *["mps"] * torch.backends.mps.is_available()]
    wanted = {"cuda": "cuda:0", "cpu:0": "cpu", "mps:0": "mps"}.get(str(name), str(name))
    if wanted not in present:
        raise OptionError(f"device {name!r:.40} is not available; this machine has {', '.join(present)}")
    if wanted in cards and (problem := _lack_of_kernels(torch.device(wanted))):
        raise OptionError(problem)
    return torch.device(wanted)


def check_formats(device: torch.device, formats: Iterable[str]) -> None:
    if device.type == "mps" and (refused := _NEED_FLOAT8.intersection(formats)):
        raise OptionError(f"mps cannot decode {min(refused).upper()} weights; use device cpu, or another release")


def shares_host_memory(card: torch.device) -> bool:
    """DGX Spark and Jetson. AMD's integrated GPUs say so too, but may have a share that the host does not count."""
    return not torch.version.hip and bool(torch.cuda.get_device_properties(card).is_integrated)


def _first_working(cards: list[str]) -> str:
    problems = {card: _lack_of_kernels(torch.device(card)) for card in cards}
    chosen = next((card for card in cards if not problems[card]), "cpu")
    if cards and chosen != cards[0]:
        warnings.warn(f"running on {chosen}: {problems[cards[0]]}", FallbackWarning, stacklevel=4)
    return chosen


def _lack_of_kernels(card: torch.device) -> str | None:
    """A build that does not say what it holds is believed to work."""
    built, found = torch.cuda.get_arch_list(), torch.cuda.get_device_properties(card)
    if torch.version.hip:
        kind = found.gcnArchName.partition(":")[0]  # features follow the colon
        works = any(target.partition(":")[0] == kind or not re.fullmatch(r"gfx\w+(:.*)?", target) for target in built)
    else:
        capability = 10 * found.major + found.minor
        kind, works = f"sm_{capability}", any(_runs_on(target, capability) for target in built)
    if works or not built:
        return None
    return (
        f"this PyTorch has no kernels for {card} ({found.name}, {kind}), only for {', '.join(built)}; "
        "install a build for that card from pytorch.org"
    )


def _runs_on(target: str, capability: int) -> bool:
    """`sm_86` is a binary, for later cards of its major version. `compute_86` is PTX, which any later card compiles."""
    if not (parts := _TARGET.fullmatch(target)):
        return True
    built = int(parts[2])
    if built == capability or {built, capability} == {101, 110}:  # CUDA 13 renumbered Jetson Thor
        return True
    if built > capability or parts[3] == "a":  # "a" uses what only one card has, and "f" only one family
        return False
    if parts[1] == "compute" and not parts[3]:
        return True
    return built // 10 == capability // 10 and not _JETSONS & {built, capability}
