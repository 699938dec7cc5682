"""Random inputs for the cases, held apart from any back end until one is asked to run them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfumato.config import ModelConfig
from sfumato.ops.cases.compare import EXACT, FP8_ROUNDED, ROUNDED, Case
from sfumato.ops.formats import UNPACKED, Formats, block_of, named, occurring
from sfumato.ops.random import random_matrix
from sfumato.ops.reference import Ops
from sfumato.ops.types import Operand, Pages, Reader
from sfumato.quant import Mixed, Role, Weight


def describe(what: str, *formats: str | None) -> str:
    return ", ".join([what, *filter(None, dict.fromkeys(formats))])


class Unprepared(NamedTuple):
    weight: Weight
    role: Role


class Stacked(NamedTuple):
    parts: list[Unprepared]


class Normed(NamedTuple):
    """The input of a matmul. It goes through the back end's own norm, which decides its format."""

    x: Tensor
    reader: Reader


def on(ops: Ops, value: Any) -> Any:
    """An op's inputs, as `ops` takes them."""
    if isinstance(value, Unprepared):
        return ops.prepare(on(ops, value.weight), value.role)
    if isinstance(value, Normed):
        return ops.norm(on(ops, value.x), on(ops, value.reader))
    if isinstance(value, Stacked):
        return Mixed(tuple(on(ops, value.parts)))
    if isinstance(value, Pages):
        keys, values = (ops.pool(one.to(ops.cache_dtype)) for one in value[:2])
        return value._replace(keys=keys, values=values)
    if isinstance(value, tuple | list):
        items = [on(ops, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else items
    widen = isinstance(value, Tensor) and value.is_floating_point() and ops.dtype == torch.float32
    return value.float() if widen else value


def bound(op: str, inputs: tuple[Any, ...]) -> Callable[[Ops], Callable[[], object]]:
    return lambda ops: partial(getattr(ops, op), *on(ops, inputs))


class Inputs:
    def __init__(self, config: ModelConfig, formats: Formats, device: torch.device, dtype: torch.dtype) -> None:
        self.config, self.formats, self.device, self.dtype = config, formats, device, dtype
        self.generator = torch.Generator(device).manual_seed(0)

    def choices(self, role: Role, width: int, down: bool = False) -> Sequence[str | None]:
        return occurring(self.formats, role, width, down) or [None]

    def simple(self, op: str, label: str, inputs: tuple[Any, ...], *formats: str | None) -> Case:
        def call(ops: Ops) -> Sequence[Operand]:
            result = getattr(ops, op)(*on(ops, inputs))
            return result if isinstance(result, tuple) else [result]

        return self.case(op, label, call, *formats)._replace(bind=bound(op, inputs))

    def case(self, op: str, label: str, call: Callable[[Ops], Sequence[Operand]], *formats: str | None) -> Case:
        rounded = set(formats) - {None, *UNPACKED} or self.dtype != torch.float32
        coarse = ROUNDED * (math.sqrt(2) if op in ("mlp", "experts") else 1)  # those round their activations twice
        return Case(op, label, call, FP8_ROUNDED if "fp8" in formats else coarse if rounded else EXACT)

    def coarsest(self, role: Role) -> str | None:
        """The role's format whose input is rounded most."""
        names = named(self.formats, role)
        return "fp8" if "fp8" in names else next(iter(names), None)

    def matrix(self, role: Role, format: str | None, *shape: int) -> Any:
        return Unprepared(random_matrix(shape, format, self.dtype, self.generator), role)

    def reader(self, format: str | None) -> Any:
        return self.matrix("dense", format, 32, max(32, block_of(format)))

    def operand(self, format: str | None, rows: int, width: int) -> Normed:
        gain = self.gain(width)
        gain[width // 3] *= 4  # trained models' activations have outliers
        return Normed(self.normal(rows, width), Reader(gain, self.reader(format)))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device).to(self.dtype)

    def uniform(self, size: int) -> Tensor:
        return torch.rand(size, generator=self.generator, device=self.device)

    def gain(self, size: int) -> Tensor:
        return (0.5 + self.uniform(size)).to(self.dtype)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)
