"""Replay a pass as a CUDA graph. A step is some 400 short kernels, which Python launches slower than they run."""

import threading
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

_CAPTURING = threading.Lock()  # PyTorch allows a process one capture at a time, whatever the card


class Graphed:
    """Wraps a function of tensors that makes no host read. It is captured once for each set of shapes."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.captures: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}
        self._family = [self]

    def sibling(self, function: Callable[..., tuple[Tensor, ...]]) -> "Graphed":
        """For a function that never runs at the same time as this one, and so can work in the same memory."""
        other = Graphed(function)
        other._family = self._family
        self._family.append(other)
        return other

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self.captures:
            own = [tensor.clone() for tensor in inputs]
            self.function(*own)  # compiles the kernels, which a capture may not do
            graph = torch.cuda.CUDAGraph()
            # One replay is read before the next begins, so all shapes can work in the same memory.
            pool = next((earlier.pool() for one in self._family for earlier, _, _ in one.captures.values()), None)
            with _CAPTURING, torch.cuda.graph(graph, pool, _stream(own[0].device), capture_error_mode="thread_local"):
                outputs = self.function(*own)
            self.captures[shapes] = graph, own, outputs
        graph, own, outputs = self.captures[shapes]
        for target, source in zip(own, inputs, strict=True):
            target.copy_(source)
        graph.replay()
        return tuple(tensor.clone() for tensor in outputs)  # the next replay may be another request's


@cache
def _stream(card: torch.device) -> torch.cuda.Stream:
    """PyTorch's own capture stream belongs to the first card that used it, and would switch the thread to that card."""
    return torch.cuda.Stream(card)
