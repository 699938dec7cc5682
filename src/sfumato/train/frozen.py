"""Products with frozen weights, as they are stored. Autograd would keep each unpacked until the backward pass."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sfumato.quant import Index, Weight, unpack

_SLICE = 1 << 24  # values unpacked at a time


def frozen_linear(x: Tensor, weight: Weight, expert: int | None = None) -> Tensor:
    """[R, in] -> [R, out], with a matrix or with one expert of a stack. Only `x` gets a gradient."""
    return _Product.apply(x, weight, expert)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Weight, expert: int | None) -> Tensor:
        context.weight, context.expert = weight, expert
        return torch.cat([x @ part.T for _, part in _parts(weight, expert, x.dtype)], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = gradient.new_zeros(len(gradient), context.weight.shape[-1], dtype=torch.float32)
        for rows, part in _parts(context.weight, context.expert, gradient.dtype):
            total += gradient[:, rows] @ part
        return total.to(gradient.dtype), None, None


def _parts(weight: Weight, expert: int | None, dtype: torch.dtype) -> Iterator[tuple[Index, Tensor]]:
    if expert is not None:
        yield slice(None), unpack(weight, dtype, expert)
        return
    rows, width = weight.shape
    for start in range(0, rows, step := max(1, _SLICE // width)):
        yield slice(start, start + step), unpack(weight, dtype, slice(start, start + step))
