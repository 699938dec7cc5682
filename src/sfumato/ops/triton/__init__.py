"""The GPU back end. `start` checks each kernel on the user's card before it is trusted."""

import os
import sys
import time
import warnings
from collections.abc import Iterable

import torch

from sfumato.config import ModelConfig
from sfumato.errors import FallbackWarning, OptionError
from sfumato.ops.cases import Case, cases_for, run_case
from sfumato.ops.formats import Formats, summary
from sfumato.ops.reference import Ops

_PATIENCE_SECONDS = 10


def start(device: torch.device, dtype: torch.dtype, config: ModelConfig, formats: Formats) -> Ops:
    require_triton(device, dtype)
    from sfumato.ops.triton.backend import TritonOps
    from sfumato.ops.triton.card import Card
    from sfumato.ops.triton.tuning import Tuning

    ops = TritonOps(Card.of(device), dtype, config.eps)
    tuning = Tuning.of(ops.card, dtype, config)
    ops.card.tuned.update(tuning.winners)
    if tuning.damaged:
        ops.untuned = f"{tuning.path} is damaged, so the kernels are not tuned; `sfumato tune` writes it anew"
    elif summary(formats) not in tuning.finished and device.type == "cuda":
        state = "only partly" if tuning.choices else "not"
        ops.untuned = f"the kernels are {state} tuned for this model on this card; `sfumato tune` may speed them up"
    check(ops, cases_for(config, formats, device, dtype))
    return ops


def check(ops: Ops, cases: Iterable[Case]) -> None:
    """A tuned kernel that fails gives way to the default one, and that to the reference op."""
    from sfumato.ops.triton.backend import TritonOps

    assert isinstance(ops, TritonOps)
    card, on_gpu = ops.card, ops.device.type == "cuda"
    card.poison, started, told = True, time.monotonic(), not on_gpu
    with torch.cuda.device(ops.device if on_gpu else -1):
        for case in (case for case in cases if case.op not in ops.fallbacks):
            card.asked.clear()
            problem = run_case(case, ops).problem
            if problem and (suspects := card.asked.keys() & card.tuned.keys()):
                warnings.warn(f"{case.op} runs untuned: its tuned kernel {problem}", FallbackWarning, 5)
                for key in suspects:
                    del card.tuned[key]
                problem = run_case(case, ops).problem
            if problem:
                warnings.warn(f"{case.op} runs in plain PyTorch, slowly: its kernel {problem}", FallbackWarning, 5)
                ops.fall_back(case.op)
            if not told and (told := time.monotonic() - started > _PATIENCE_SECONDS):
                print("sfumato: compiling GPU kernels; later starts reuse them", file=sys.stderr)
    card.poison = False
    if on_gpu:
        torch.cuda.empty_cache()


def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(int(part) for part in triton.__version__.split(".")[:2])


def require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if device.type not in ("cuda", "cpu") or (device.type == "cuda" and torch.version.hip):
        raise OptionError("the triton back end needs an NVIDIA GPU")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise OptionError("the triton back end needs an RTX 30 series, an A100 or a newer GPU")
    if dtype == torch.float64:
        raise OptionError("the triton back end does not take float64")
    if device.type == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this once, as it is imported
    try:
        import triton
    except ImportError:
        raise OptionError("Triton is not installed") from None
    if triton_version() < (3, 6):
        raise OptionError(f"Triton 3.6 or later is needed, not {triton.__version__}")
    if device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise OptionError("on a CPU, Triton's kernels run only in its interpreter: set TRITON_INTERPRET=1")
    if device.type == "cuda" and triton.knobs.runtime.interpret:
        raise OptionError("Triton runs in its interpreter in this process (TRITON_INTERPRET), so it cannot use a GPU")
