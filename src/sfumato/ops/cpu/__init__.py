"""The native back end: the C++ in `csrc/`, and the Python that hands it tensors."""

from sfumato.ops.cpu.interleaved import Interleaved
from sfumato.ops.cpu.ops import CpuOps

__all__ = ["CpuOps", "Interleaved"]
