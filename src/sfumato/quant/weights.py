"""Packed weights as files hold them, and the few things that can be done to them without unpacking."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from sfumato.errors import OptionError
from sfumato.quant.decode import FP8
from sfumato.quant.encode import inverse
from sfumato.quant.formats import FORMATS, NARROW, STORED
from sfumato.quant.memory import allocate
from sfumato.quant.packed import Index, Packed, Weight, unpack

FP8_MAX = 448.0
PLAIN = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.float64: "f64"}
PLAIN |= {torch.int32: "i32", torch.int64: "i64"}  # token ids
_SLICE = 1 << 20  # values packed at a time, so that the float32 temporaries stay in the cache


@dataclass(frozen=True, eq=False)
class Blocks(Packed):
    format: str
    data: Tensor  # uint8 [..., out, blocks, bytes of a block]
    factors: Tensor | None = None  # float32 [..., out, 1]: NVFP4's global scale, which differs between stacked parts

    @classmethod
    def viewing(cls, values: Tensor) -> "Blocks":
        """16-bit values as a packed weight, without a copy."""
        format = PLAIN[values.dtype]
        return cls(format, values.contiguous().view(torch.uint8).unflatten(-1, (-1, FORMATS[format].bytes)))

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-2], self.data.shape[-2] * STORED[self.format].values))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.factors is None else self.factors.nbytes)

    def unpack(self, index: Index) -> Tensor:
        values = STORED[self.format].decode(self.data[index]).flatten(-2)
        return values if self.factors is None else values * self.factors[index]


@dataclass(frozen=True, eq=False)
class Scaled(Packed):
    """FP8 values with one scale a row. Activations take this form too, on their way into a product with FP8 weights."""

    values: Tensor  # E4M3 [..., out, in]
    scales: Tensor  # float32 [..., out, 1]
    format = "fp8"

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def unpack(self, index: Index) -> Tensor:
        values = self.values.view(torch.uint8)[index].view(FP8).float()  # not every device can index FP8
        return values * self.scales[index]


@dataclass(frozen=True, eq=False)
class Mixed(Packed):
    """Matrices of different formats, one above the other. Q4_K_M, for one, gives values more bits than keys."""

    parts: tuple[Weight, ...]
    format = "mixed"

    @property
    def shape(self) -> torch.Size:
        first = self.parts[0].shape
        return torch.Size((*first[:-2], sum(part.shape[-2] for part in self.parts), first[-1]))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def unpack(self, index: Index) -> Tensor:
        return torch.cat([unpack(part, torch.float32) for part in self.parts], dim=-2)[index]


def format_of(weight: Weight) -> str:
    return PLAIN[weight.dtype] if isinstance(weight, Tensor) else weight.format


def pack(weight: Tensor, format: str) -> Packed:
    """Round a matrix, or a stack of them, to the nearest values that `format` holds."""
    *outer, width = weight.shape
    slices = weight.reshape(-1, width).split(max(1, _SLICE * (1 if weight.is_cpu else 16) // width))
    if format == "fp8":
        values, scales = zip(*(_to_fp8(rows.float()) for rows in slices), strict=True)
        return Scaled(torch.cat(values).view(FP8).view(weight.shape), torch.cat(scales).view(*outer, 1))
    (block, size, *_), encode = STORED[format], STORED[format].encode
    assert encode
    if width % block:
        raise OptionError(f"{format} needs rows that are a multiple of {block} long; this model has rows of {width}")
    factors = None
    if format == "nvfp4":  # one for each matrix, which puts its largest value at the top of both FP4 and FP8
        top = torch.maximum(weight.amax((-1, -2), keepdim=True), -weight.amin((-1, -2), keepdim=True)).float()
        factors = (top / (6 * FP8_MAX)).expand(*outer, 1).contiguous()
    shape = weight.shape[:-1].numel(), width // block, size
    data = allocate(shape) if weight.is_cpu else weight.new_empty(shape, dtype=torch.uint8)
    start = 0
    for rows in slices:
        here, start = slice(start, start + len(rows)), start + len(rows)
        wide = rows.float() if factors is None else rows * inverse(factors.view(-1, 1)[here])
        data[here] = encode(wide.view(len(rows), -1, block))
    return Blocks(format, data.view(*outer, -1, size), factors)


def widened(weight: Blocks) -> Blocks:
    """One of a `NARROW` format, in its wider one."""
    narrow, (*outer, width) = NARROW[weight.format], weight.shape
    wide, rows = FORMATS[narrow.wider], weight.data.flatten(0, -3)
    shape = len(rows), width // wide.values, wide.bytes
    data, step = (
        allocate(shape) if rows.is_cpu else rows.new_empty(shape),
        max(1, _SLICE * (1 if rows.is_cpu else 16) // width),
    )
    for place, some in zip(data.split(step), rows.split(step), strict=True):
        place.copy_(narrow.widen(some).view_as(place))
    return Blocks(narrow.wider, data.view(*outer, -1, wide.bytes))


def take(weight: Weight, index: Index) -> Weight:
    """`weight[index]`, still packed."""
    return _rebuilt(weight, [tensor[index] for tensor in _tensors(weight)])


def moved(weight: Weight, device: torch.device) -> Weight:
    return _rebuilt(weight, [tensor.to(device) for tensor in _tensors(weight)])


def stack(matrices: Sequence[Weight]) -> Weight:
    """Matrices of one format and shape, as a stack [E, out, in]."""
    return _rebuilt(matrices[0], [torch.stack(same) for same in zip(*map(_tensors, matrices), strict=True)])


def concatenate(parts: Sequence[Weight]) -> Weight:
    """Matrices that read the same input, one above the other. Neighbours of one format become one matrix."""
    merged = []
    for _, run in groupby(parts, format_of):
        first, *rest = run
        each = zip(*map(_tensors, (first, *rest)), strict=True)
        merged.append(_rebuilt(first, [torch.cat(same, len(first.shape) - 2) for same in each]) if rest else first)
    return merged[0] if len(merged) == 1 else Mixed(tuple(merged))


def is_finite(weight: Weight) -> bool:
    """Looks only at the bytes that could say otherwise."""
    if isinstance(weight, Tensor):
        return all(extreme.isfinite() for extreme in weight.aminmax())
    data, *scales = _tensors(weight)
    floats = data if weight.format == "fp8" else data[..., STORED[weight.format].floats]
    if weight.format in ("fp8", "nvfp4"):
        own = _has_no_nan(floats)
    elif weight.format == "mxfp4":  # a larger exponent overflows
        own = bool(floats.amax() <= 252)
    elif weight.format == "mxfp8":
        own = bool(floats.amax() <= 246) and _has_no_nan(data[..., 1:])
    else:
        own = is_finite(floats.view(torch.bfloat16 if weight.format == "bf16" else torch.float16))
    return own and all(map(is_finite, scales))


def _has_no_nan(fp8: Tensor) -> bool:
    """It has no infinity, and its NaN has every bit set but the sign."""
    return bool(fp8.amax() < 0xFF and fp8.view(torch.int8).amax() < 0x7F)


def _tensors(weight: Weight) -> list[Tensor]:
    """Each begins with the weight's own dimensions, all but the last."""
    if isinstance(weight, Blocks):
        return [weight.data] if weight.factors is None else [weight.data, weight.factors]
    if isinstance(weight, Scaled):
        return [weight.values.view(torch.uint8), weight.scales]
    assert isinstance(weight, Tensor)  # a back end's own layout is made last
    return [weight]


def _rebuilt(like: Weight, tensors: list[Tensor]) -> Weight:
    if isinstance(like, Blocks):
        return Blocks(like.format, *tensors)
    return Scaled(tensors[0].view(FP8), tensors[1]) if isinstance(like, Scaled) else tensors[0]


def _to_fp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = rows.abs().amax(-1, keepdim=True) / FP8_MAX
    return (rows * inverse(scales)).clamp(-FP8_MAX, FP8_MAX).to(FP8).view(torch.uint8), scales
