"""Run experts on the CPU's kernels in the middle of a GPU's pass.

The driver calls the C++ when the stream gets there. Python takes no part, so a CUDA graph can hold the call.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from sfumato.config import Activation
from sfumato.ops.offloaded import Offloaded
from sfumato.ops.triton.tiles import MAX_CANVAS_ROWS
from sfumato.ops.types import Routes

if TYPE_CHECKING:
    from sfumato.ops.cpu.extension import native


class CpuExperts:
    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, list[Tensor]()  # one call ends before the next begins, so all share them
        self._calls = WeakKeyDictionary[Offloaded, dict[int, "native.HostCall"]]()

    def run(
        self, inputs: tuple[Tensor, ...], gate_up: Offloaded, down: Offloaded, activation: Activation, out: Tensor
    ) -> None:
        """Queues it on the current stream. The inputs are x, the experts (-1 for none) and their weights."""
        rows, on_gpu = len(out), self._device.type == "cuda"
        self._buffers = self._buffers or [
            torch.zeros(MAX_CANVAS_ROWS, like.shape[1], dtype=like.dtype, device="cpu", pin_memory=on_gpu)
            for like in (*inputs, out)
        ]
        *given, result = buffers = [buffer[:rows] for buffer in self._buffers]
        calls = self._calls.setdefault(down, {})
        if rows not in calls:  # never in a capture, which an eager pass precedes
            torch.get_device_module(self._device).synchronize(self._device)  # recording runs it, in the same buffers
            calls[rows] = _recorded(buffers, gate_up, down, activation)
        for target, source in zip(given, inputs, strict=True):
            target.copy_(source, non_blocking=True)
        function, argument = calls[rows].pointers()
        if not on_gpu:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)
        elif error := _launch_host_function()(torch.cuda.current_stream().cuda_stream, function, argument):
            raise RuntimeError(f"cuLaunchHostFunc failed with CUDA error {error}")
        out.copy_(result, non_blocking=True)


def _recorded(buffers: list[Tensor], gate_up: Offloaded, down: Offloaded, activation: Activation) -> "native.HostCall":
    from sfumato.ops.cpu.ops import recorded_experts

    x, experts, weights, out = buffers
    assert gate_up.on_cpu is not None and down.on_cpu is not None
    return recorded_experts(x, Routes(experts.fill_(-1), weights), gate_up.on_cpu, down.on_cpu, activation, out)


@cache
def _launch_host_function() -> Callable[[int, int, int], int]:
    function = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
    function.argtypes = [ctypes.c_void_p] * 3
    return function
