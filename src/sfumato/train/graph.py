"""Replay a training step as a CUDA graph: a small model's step is thousands of kernels, too short to launch singly."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sfumato.errors import FallbackWarning

Step = Callable[..., Sequence[Tensor]]


class GraphedStep:
    """Each call updates the weights exactly once. For each input shape the first runs as it is, which compiles and
    tunes the kernels, and the second is captured. Results last only until the next call."""

    def __init__(self, step: Step) -> None:
        self._step, self._stream, self._failed = step, torch.cuda.Stream(), False
        self._seen: set[object] = set()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, Sequence[Tensor], Sequence[Tensor]]] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        # Autograd remembers the stream of a weight's first use, so every run is on the one that captures.
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            results = self._run(inputs)
        outer.wait_stream(self._stream)
        return results

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes in self._seen and shapes not in self._graphs and not self._failed:
            self._capture(shapes, [tensor.clone() for tensor in inputs])
        self._seen.add(shapes)
        if shapes not in self._graphs:
            return self._step(*inputs)
        graph, slots, results = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return results

    def _capture(self, shapes: object, slots: Sequence[Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                results = self._step(*slots)
        except RuntimeError as error:
            self._failed = True
            warnings.warn(f"training without a CUDA graph: {error!s:.1000}", FallbackWarning, stacklevel=2)
        else:
            self._graphs[shapes] = graph, slots, results
