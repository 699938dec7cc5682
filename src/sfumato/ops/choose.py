"""Pick the number type and the fastest back end that works, and say so when it is a slow one."""

import warnings

import torch

from sfumato.config import ModelConfig
from sfumato.errors import FallbackWarning, OptionError
from sfumato.ops import mlx
from sfumato.ops.devices import check_formats
from sfumato.ops.formats import Formats, any_quantised, named
from sfumato.ops.reference import Ops

BACKENDS = ("reference", "cpu", "triton", "mlx")
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}


def choose_dtype(name: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if name is None:
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            return torch.float16
        return torch.float32 if device.type == "cpu" else torch.bfloat16  # most CPUs emulate bfloat16, slowly
    dtype = DTYPES.get(str(name).removeprefix("torch."))
    if dtype is None:
        raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {name!r:.40}")
    if device.type == "mps" and dtype == torch.float64:
        raise OptionError("mps has no float64; use device cpu, or float32")
    return dtype


def default_backend(device: torch.device, dtype: torch.dtype) -> str:
    """What `choose_ops` will come to unasked, without compiling anything."""
    if device.type == "cpu":
        from sfumato.ops.cpu import extension

        return "cpu" if dtype == torch.float32 and not extension.PROBLEM else "reference"
    from sfumato.ops.triton import require_triton

    try:
        require_triton(device, dtype)
    except OptionError:
        return "reference"
    return "triton"


def choose_ops(
    name: str | None, device: torch.device, dtype: torch.dtype, config: ModelConfig, formats: Formats
) -> Ops:
    if name is not None and name not in BACKENDS:
        raise OptionError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r:.40}")
    check_formats(device, (format for role in formats for format in named(formats, role)))
    wanted = name or ("cpu" if device.type == "cpu" else "triton")
    try:
        return _start(wanted, device, dtype, config, formats)
    except OptionError as error:
        if name is not None:
            raise
        warnings.warn(f"running the slow path (plain PyTorch on {device}): {error}", FallbackWarning, stacklevel=3)
        return Ops(device, dtype, config.eps)


def check_offloading(ops: Ops, config: ModelConfig, formats: Formats, cpu_copy: bool) -> None:
    """The rest of the check at load, once the plan has left experts in host memory."""
    if ops.name == "triton":
        from sfumato.ops.cases import offloading_cases
        from sfumato.ops.triton import check

        check(ops, offloading_cases(config, formats, ops.device, ops.dtype, cpu_copy))


def has_half_cache(config: ModelConfig, quantised: bool) -> bool:
    """Whether `cpu` holds keys and values in float16. Beside Qwen2's huge key biases too few bits would be left."""
    return quantised and not any(layer.qkv_bias for layer in config.layers)


def _start(name: str, device: torch.device, dtype: torch.dtype, config: ModelConfig, formats: Formats) -> Ops:
    """Back ends are imported only here, so that a missing one costs nothing. Each refuses with an OptionError."""
    if name == "cpu":
        from sfumato.ops.cpu import CpuOps

        return CpuOps(device, dtype, config.eps, half_cache=has_half_cache(config, any_quantised(formats)))
    if name == "mlx":
        return mlx.start(dtype, config, formats)
    if name == "triton":
        from sfumato.ops.triton import start

        return start(device, dtype, config, formats)
    return Ops(device, dtype, config.eps)
