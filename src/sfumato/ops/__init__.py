"""The model's arithmetic, four times over: in PyTorch (`reference`), C++ (`cpu`), Triton (`triton`) and MLX (`mlx`)."""

from sfumato.ops.choose import BACKENDS, check_offloading, choose_dtype, choose_ops, default_backend, has_half_cache
from sfumato.ops.devices import check_formats, choose_device, shares_host_memory
from sfumato.ops.expert_cache import ExpertCache
from sfumato.ops.formats import Formats
from sfumato.ops.reference import Ops
from sfumato.ops.types import Heads, Operand, Pages, Prediction, Reader, Routes, Verdict

__all__ = [
    "BACKENDS",
    "ExpertCache",
    "Formats",
    "Heads",
    "Operand",
    "Ops",
    "Pages",
    "Prediction",
    "Reader",
    "Routes",
    "Verdict",
    "check_formats",
    "check_offloading",
    "choose_device",
    "choose_dtype",
    "choose_ops",
    "default_backend",
    "has_half_cache",
    "shares_host_memory",
]
