"""Run one case on a back end and on the reference ops, which compute in float32 from the same rounded inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.ops.reference import Ops
from sfumato.ops.types import Operand
from sfumato.quant import unpack

EXACT, ROUNDED, FP8_ROUNDED = 2e-4, 2.5e-2, 0.12  # tolerances: float32; 16 bits or int8 activations; FP8 activations
HALF_CACHE = 3e-3  # float32 arithmetic on keys and values that are held in float16


class Case(NamedTuple):
    op: str
    label: str
    call: Callable[[Ops], Sequence[Operand]]
    tolerance: float
    bind: Callable[[Ops], Callable[[], object]] | None = None  # lays the inputs out and gives the op alone, to be timed


class Result(NamedTuple):
    error: float  # of the worst row, relative to that row's length
    problem: str | None


def run_case(case: Case, ops: Ops) -> Result:
    expected = case.call(Ops(ops.device, torch.float32, ops.eps))
    try:
        errors = [_error(ours, theirs) for ours, theirs in zip(case.call(ops), expected, strict=True)]
        ops.evaluated()
    except Exception as failure:  # a compiler may fail in any way
        lines = str(failure).strip().splitlines() or [""]
        return Result(math.nan, f"failed ({type(failure).__name__}: {lines[-1][:200]})")
    error, output = (value.item() for value in torch.stack(errors).max(0))
    narrow_cache = case.op in ("store", "attend") and ops.cache_dtype != ops.dtype
    tolerance = max(case.tolerance, HALF_CACHE * narrow_cache)
    return Result(error, None if error <= tolerance else f"is off by {error:.2g} ({case.label}, output {output})")


def _error(ours: Operand, theirs: Operand) -> Tensor:
    a, b = (unpack(x, torch.float32).flatten(1) for x in (ours, theirs))
    return ((a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-20)).max()
