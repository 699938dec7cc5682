"""Replay a short pass without Python, as a CUDA graph does. Python is a quarter of a small model's one-token pass."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from sfumato.ops.cpu.extension import TAPE, machine, native
from sfumato.ops.types import Pass
from sfumato.quant import CACHE_LINE, allocate

_EAGER_RUNS = 2  # a capture takes as long as several passes, so shapes that are rare never get one
_CHUNK = 4 << 20


class _Graph(NamedTuple):
    inputs: list[Tensor]
    steps: list[Callable[[], object]]
    outputs: tuple[Tensor, ...]


class CpuGraphs:
    """Wraps a function of tensors whose calls depend only on their shapes. It is captured once for each set of them."""

    def __init__(self, function: Pass, instructions: str) -> None:
        self.function, self.instructions = function, instructions
        self.graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._runs: dict[tuple[torch.Size, ...], int] = {}
        self._pool: list[Tensor] = []  # one replay is read before the next begins, so all shapes share their memory

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if graph := self.graphs.get(shapes):
            for target, source in zip(graph.inputs, inputs, strict=True):
                target.copy_(source)
            for step in graph.steps:
                step()
        else:
            self._runs[shapes] = self._runs.get(shapes, 0) + 1
            if self._runs[shapes] <= _EAGER_RUNS:
                return self.function(*inputs)
            own = [tensor.clone() for tensor in inputs]
            with _Capture(self.instructions, self._pool) as capture:
                outputs = self.function(*own)
            graph = self.graphs[shapes] = _Graph(own, capture.steps, outputs)
        return tuple(tensor.clone() for tensor in graph.outputs)


class _Capture(TorchDispatchMode):
    """The extension writes its calls to tapes. This records the few PyTorch ops that come between them."""

    def __init__(self, instructions: str, pool: list[Tensor]) -> None:
        super().__init__()
        self.instructions, self.pool, self.unused = instructions, pool, list(pool)
        self.steps: list[Callable[[], object]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def __enter__(self) -> "_Capture":
        TAPE.set(native.Tape())
        super().__enter__()
        return self

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._end_tape()
        TAPE.set(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.empty.memory_format:
            return self._empty(torch.Size(args[0]), kwargs.get("dtype") or torch.get_default_dtype())
        call = partial(op, *args, **kwargs or {})
        result = call()
        if op.is_view:
            return result
        if not isinstance(result, Tensor | tuple):
            raise RuntimeError(f"{op} cannot be captured: its result is not a tensor")
        self._end_tape()
        if isinstance(result, Tensor):
            self.steps.append(lambda: result.copy_(call()))
        else:
            self.steps.append(lambda: [target.copy_(source) for target, source in zip(result, call(), strict=True)])
        return result

    def _end_tape(self) -> None:
        if tape := TAPE.get():
            instructions = self.instructions
            self.steps.append(lambda: machine(instructions).replay(tape))
            TAPE.set(native.Tape())

    def _empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size = shape.numel() * dtype.itemsize
        while self.unused and len(self.unused[0]) < size:
            del self.unused[0]
        if not self.unused:
            self.pool.append(allocate((max(size, _CHUNK),)))
            self.unused.append(self.pool[-1])
        memory, self.unused[0] = self.unused[0][:size], self.unused[0][size + -size % CACHE_LINE :]
        return memory.view(dtype).view(shape)
