"""An MLX array that passes for a tensor, so that models are written once.

Between two ops a model only reshapes, joins, adds and scales. Those extend MLX's graph. Anything else evaluates it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

TYPES = {torch.float32: mx.float32, torch.bfloat16: mx.bfloat16, torch.float16: mx.float16, torch.bool: mx.bool_}
_TORCH_TYPES = {theirs: ours for ours, theirs in TYPES.items()}


class Lazy(Tensor):
    """Its integers claim to be int64, and have 32 bits: Metal lacks several kernels for more."""

    array: mx.array

    def __new__(cls, array: mx.array) -> Self:
        made = Tensor._make_wrapper_subclass(cls, array.shape, dtype=_TORCH_TYPES.get(array.dtype, torch.int64))
        made.array = array
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in _OF_SHAPE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name == "__setitem__":  # pages are copied between passes
            args[0].array[args[1]] = array(args[2])
            return mx.eval(args[0].array)
        if name in _GLUE:
            made = _GLUE[name](*args, **kwargs)
            return tuple(map(cls, made)) if isinstance(made, list) else cls(made)
        args, kwargs = tree_map_only(cls, lambda one: tensor(one.array), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("a lazy tensor has no memory that PyTorch could read")


def array(value: Any) -> Any:
    """A tensor as an array, and anything else as it is."""
    if isinstance(value, Lazy):
        return value.array
    if not isinstance(value, Tensor):
        return value
    value = value.detach().contiguous()
    if value.dtype == torch.bfloat16:
        return mx.array(value.view(torch.int16).numpy()).view(mx.bfloat16)
    return mx.array((value.int() if value.dtype == torch.int64 else value).numpy())


def readable(value: mx.array) -> mx.array:
    """Evaluated, it can become a tensor with no further work for MLX. NumPy has no bfloat16."""
    return value.view(mx.int16) if value.dtype == mx.bfloat16 else value


def tensor(value: mx.array, ready: mx.array | None = None) -> Tensor:
    if ready is None:
        mx.eval(ready := readable(value))
    own = torch.from_numpy(np.array(ready))
    return (
        own.view(torch.bfloat16) if value.dtype == mx.bfloat16 else own.to(_TORCH_TYPES.get(value.dtype, torch.int64))
    )


def _elementwise(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda *args: function(*map(array, args))


def _view(x: Lazy, *shape: Any) -> mx.array:
    return x.array.reshape(*(shape[0] if isinstance(shape[0], Sequence) else shape))


def _cat(parts: Sequence[Tensor], dim: int = 0) -> mx.array:
    return mx.concatenate([*map(array, parts)], dim)


_OF_SHAPE = {"__get__", "__len__", "__hash__", "size", "dim", "numel", "is_floating_point"}
_GLUE: dict[str, Callable[..., Any]] = {
    "add": _elementwise(operator.add),
    "mul": _elementwise(operator.mul),
    "where": _elementwise(mx.where),
    "view": _view,
    "__getitem__": lambda x, index: x.array[tuple(map(array, index)) if isinstance(index, tuple) else array(index)],
    "cat": _cat,
    "chunk": lambda x, count: mx.split(x.array, count),
    "unbind": lambda x, dim: [part.squeeze(dim) for part in mx.split(x.array, x.array.shape[dim], dim)],
}
