"""The back end for Apple silicon. MLX itself is imported only by `start`, which checks it before it is trusted."""

import platform
import sys
from dataclasses import replace
from importlib.util import find_spec

import torch

from sfumato.config import ModelConfig
from sfumato.errors import OptionError
from sfumato.ops.cases import cases_for, run_case
from sfumato.ops.formats import Formats, summary
from sfumato.ops.reference import Ops

_passed = set[tuple[object, ...]]()


class Disagreement(OptionError):
    pass


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_installed() -> bool:
    return find_spec("mlx") is not None


def start(dtype: torch.dtype, config: ModelConfig, formats: Formats) -> Ops:
    try:
        from sfumato.ops.mlx.ops import MlxOps
    except ImportError as error:
        raise Disagreement(f"MLX cannot be imported: {error}") from None
    ops = MlxOps(dtype, config.eps)
    # The reference runs on the CPU, so few rows, experts and words. Metal's kernels differ by the widths, which stay.
    small = replace(config, vocab=min(config.vocab, 1024), experts=min(config.experts, config.top_k + 2))
    if (key := (small, dtype, summary(formats))) not in _passed:
        for case in cases_for(small, formats, ops.device, dtype, rows=(1, 40)):
            if problem := run_case(case, ops).problem:
                raise Disagreement(f"MLX's {case.op} {problem}")
        _passed.add(key)
    return ops
