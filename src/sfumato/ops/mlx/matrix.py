"""A matrix, or a stack of them, in MLX's memory, and its products."""

from dataclasses import dataclass
from typing import Any, Self

import mlx.core as mx
import torch
from torch import Tensor

from sfumato.ops.mlx.formats import REPACKED
from sfumato.ops.mlx.lazy import array, tensor
from sfumato.ops.reference import MAX_SLICE
from sfumato.quant import Blocks, Index, Packed, Scaled, Weight, format_of, unpack
from sfumato.quant.encode import to_stream

_SLICE = 1 << 20  # values repacked at a time


@dataclass(frozen=True, eq=False)
class Matrix(Packed):
    format: str
    size: torch.Size
    arrays: tuple[Any, ...]  # the values; or codes, scales and any biases
    coding: dict[str, Any]  # as MLX's functions take it; empty for plain values
    factors: mx.array | None = None  # float32 [..., out]

    @classmethod
    def of(cls, weight: Weight, dtype: torch.dtype) -> Self:
        format, shape = format_of(weight), weight.shape
        if isinstance(weight, Blocks) and format in ("bf16", "f16"):
            values = weight.data.flatten(-2).view(torch.bfloat16 if format == "bf16" else torch.float16)
            made = cls(format, shape, (array(values if dtype == torch.float32 else values.to(dtype)),), {})
        elif isinstance(weight, Blocks):
            made = cls._repacked(format, shape, weight.data, weight.factors, dtype)
        elif isinstance(weight, Scaled) and shape[-1] % 32 == 0:
            blocks = weight.values.view(torch.uint8).unflatten(-1, (-1, 32))
            made = cls._repacked(format, shape, blocks, weight.scales, dtype)
        else:
            made = cls(format, shape, (array(unpack(weight, dtype)),), {})
        mx.eval(made.arrays)
        return made

    @classmethod
    def _repacked(
        cls, format: str, shape: torch.Size, data: Tensor, factors: Tensor | None, dtype: torch.dtype
    ) -> Self:
        (mode, bits, group, fields), rows = REPACKED[format], data.flatten(0, -3)
        stream = torch.empty(len(rows), shape[-1] * bits // 8, dtype=torch.uint8)
        kinds = (dtype, dtype) if mode == "affine" else (torch.uint8,)
        scales = [torch.empty(len(rows), shape[-1] // group, dtype=kind) for kind in kinds]
        for start in range(0, len(rows), step := max(1, _SLICE // shape[-1])):
            codes, *own = (field.flatten(1) for field in fields(rows[start : start + step]))
            for whole, part in zip((stream, *scales), (to_stream(codes, bits), *own), strict=True):
                whole[start : start + step] = part
        arrays = tuple(array(one.view(*shape[:-1], -1)) for one in (stream.view(torch.uint32), *scales))
        coding = {"mode": mode, "bits": bits, "group_size": group}
        return cls(format, shape, arrays, coding, None if factors is None else array(factors[..., 0]))

    @property
    def shape(self) -> torch.Size:
        return self.size

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in self.arrays) + (0 if self.factors is None else self.factors.nbytes)

    def unpack(self, index: Index) -> Tensor:
        chosen = torch.arange(len(self.arrays[0]))[index]
        return tensor(self.rows(array(chosen.view(-1)), mx.float32)).view(*chosen.shape, *self.size[1:])

    def rows(self, index: mx.array, dtype: mx.Dtype) -> mx.array:
        codes, *scales = (one[index] for one in self.arrays)
        if self.coding:
            scales = [one if one.dtype == mx.uint8 else one.astype(dtype) for one in scales]
            codes = mx.dequantize(codes, *scales, **self.coding, dtype=dtype)
        return (codes if self.factors is None else codes * self.factors[index][..., None]).astype(dtype)

    def project(self, x: mx.array) -> mx.array:
        """x @ self.T"""
        if not self.coding:
            values = self.arrays[0]
            if values.dtype == x.dtype:
                return x @ values.T
            step = max(1, MAX_SLICE // values.shape[1])  # MLX widens all that it is given, and a head has gigabytes
            return mx.concatenate([x @ values[at : at + step].T for at in range(0, len(values), step)], -1)
        out = mx.quantized_matmul(x, *self.arrays, **self.coding)
        return out if self.factors is None else (out * self.factors).astype(x.dtype)

    def mix(self, x: mx.array) -> mx.array:
        """x @ self"""
        x = x if self.factors is None else (x * self.factors).astype(x.dtype)
        return (
            mx.quantized_matmul(x, *self.arrays, transpose=False, **self.coding) if self.coding else x @ self.arrays[0]
        )

    def route(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        """[N, 1, in] -> [N, 1, out], each row by its own expert."""
        routing: dict[str, Any] = {"rhs_indices": experts, "sorted_indices": is_sorted}
        if not self.coding:
            own = x if mx.metal.is_available() else x.astype(mx.float32)  # on a CPU it takes no other type
            return mx.gather_mm(own, self.arrays[0].swapaxes(-1, -2), **routing).astype(x.dtype)
        out = mx.gather_qmm(x, *self.arrays, **routing, **self.coding)
        return out if self.factors is None else (out * self.factors[experts][:, None]).astype(x.dtype)
