"""Gathers what `sfumato doctor` reports, as JSON data."""

import math
import platform
import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch

import sfumato
from sfumato.bench.synthetic import synthetic_footprint
from sfumato.checkpoint import is_mini
from sfumato.config import ModelConfig
from sfumato.errors import FallbackWarning, OptionError, SfumatoError
from sfumato.loading.loader import Loader
from sfumato.loading.memory import Footprint
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import Gemma4Config, gemma_attention
from sfumato.ops import Formats, Ops, choose_ops, mlx
from sfumato.ops.cases import cases_for, run_case

# Rows of 256 take every block format.
SMALL = DiffusionGemmaConfig(
    vocab=2048, hidden=256, mlp_width=256, experts=8, top_k=2, expert_width=256, canvas=64, is_sliding=(True, False),
    sliding=gemma_attention(4, 2, 64, 1e4, window=128), full=gemma_attention(4, 1, 128, 1e6, 0.25),
)  # fmt: skip
ESTIMATED = ", estimated from its size"
_SIZES = (
    "context", "host_layers", "host_experts", "weights", "cache", "workspace", "program", "host_weights", "host_table",
    "on_device", "on_host", "vision", "fits_images",
)  # fmt: skip


class _NotDownloaded(SfumatoError):
    """Stops a download before it starts. Its arguments are what is known of the model."""


def examine(options: dict[str, Any]) -> dict[str, Any]:
    """`options` are those of `load`."""
    failures: list[str] = []
    errors: list[float] = []

    def checked(loader: Loader, config: ModelConfig, formats: Formats) -> Ops:
        small = (
            SMALL
            if config.experts
            else replace(config, vocab=SMALL.vocab, hidden=SMALL.hidden, mlp_width=SMALL.mlp_width)
        )
        small = replace(small, shared_mlp_width=0) if isinstance(small, Gemma4Config) else small
        try:
            ops = choose_ops(loader.backend, loader.device, loader.dtype, small, formats)
        except mlx.Disagreement as error:
            failures.append(f"{error}, so the cpu back end runs instead")
            loader.backend = None
            ops = choose_ops(None, loader.device, torch.float32, small, formats)
        failures.extend(f"{op} failed the check at load, and runs in plain PyTorch" for op in ops.fallbacks)
        with torch.cuda.device(ops.device if ops.device.type == "cuda" else -1):
            results = [(case.op, run_case(case, ops)) for case in cases_for(small, formats, ops.device, ops.dtype)]
        errors.extend(result.error for _, result in results)
        failures.extend(f"{op} {result.problem}" for op, result in results if result.problem)
        return ops

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        loader = Loader(**options)
        name, config, footprint = identify(loader)
        # A user who has only mini is about to get the real model, so the context and the device are meant for that.
        only_mini, real = name == "mini" and options["model"] is None, []
        loader.context = None if only_mini else loader.context
        ops = checked(loader, config, footprint.formats)
        model = _planned(loader, ops, name, config, footprint)
        if only_mini:
            loader = Loader(**options)
            releases = _real_releases(loader.dtype, loader.backend or "")
            ops = checked(loader, SMALL, releases["Q4_K_M"].formats)
            real = [
                _planned(loader, ops, label, DiffusionGemmaConfig(), weights) for label, weights in releases.items()
            ]
    notes = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    return {
        "ok": model["plan"] is not None and not failures,
        "versions": _versions(),
        "platform": platform.platform(),
        "device": str(ops.device),
        "device_name": _device_name(ops.device),
        "dtype": str(ops.dtype).removeprefix("torch."),
        "backend": ops.name,
        "instructions": getattr(ops, "instructions", None),
        "notes": [*dict.fromkeys(notes), *_limits(ops)],
        "model": model,
        "real_model": real,
        "self_check": {
            "cases": len(errors),
            "error": max(filter(math.isfinite, errors), default=0),
            "failures": failures,
        },
    }


def identify(loader: Loader) -> tuple[str, ModelConfig, Footprint]:
    def stop(config: ModelConfig, packed_bytes: int | None) -> None:
        raise _NotDownloaded(config, packed_bytes)

    try:
        checkpoint = loader.open(stop)
    except _NotDownloaded as known:
        return f"{loader.model}{ESTIMATED}", known.args[0], loader.estimate(*known.args)
    name = "mini" if is_mini(checkpoint.path) else str(checkpoint.path)
    return name, checkpoint.config, loader.footprint(checkpoint)


def _real_releases(dtype: torch.dtype, backend: str) -> dict[str, Footprint]:
    mixes = {"Q4_K_M": "q4_k_m", "Q8_0": "q8_0", "from `sfumato quantize`": "q4_0"}
    return {label: synthetic_footprint(DiffusionGemmaConfig(), dtype, mix, backend) for label, mix in mixes.items()}


def _planned(loader: Loader, ops: Ops, name: str, config: ModelConfig, footprint: Footprint) -> dict[str, Any]:
    formats = sorted({format for formats in footprint.formats.values() for format in formats})
    about = {"name": name, "formats": [] if name.endswith(ESTIMATED) else formats}
    try:
        plan = loader.plan(config, footprint, ops)
    except OptionError as error:
        return about | {"plan": None, "refusal": str(error)}
    return about | {"plan": {size: getattr(plan, size) for size in _SIZES} | {"lines": plan.lines()}, "refusal": None}


def _limits(ops: Ops) -> list[str]:
    notes = []
    if ops.name == "reference" and ops.dtype == torch.float32:
        notes.append("this back end is plain PyTorch in float32, so the self-check shows only that it runs")
    if not (torch.cuda.is_available() or ops.is_lazy):
        cause = "PyTorch finds no NVIDIA GPU or driver" if torch.version.cuda else "this PyTorch is built without CUDA"
        notes.append(f"triton is not available: {cause}")
    return notes


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"sfumato": sfumato.__version__, "python": platform.python_version()}
    versions |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    for package in ("triton", "mlx", "numpy", "tokenizers"):
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()}, threads: {torch.get_num_threads()}"
