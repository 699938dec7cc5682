"""How each release spreads one matrix over tensors, and how those are gathered into a packed weight.

All of them put the even column in a byte's low nibble, and list scales row by row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sfumato.checkpoint.shards import FLOATS, Entry
from sfumato.errors import CheckpointError
from sfumato.quant import FP8, STORED, Blocks, Scaled, Weight, allocate, is_finite

_RUN = 1 << 17  # bytes reordered at a time, so that the temporaries stay in the cache


class Layout(NamedTuple):
    title: str
    format: str
    codes: str  # the last part of that tensor's name
    dtype: str  # of the codes
    bits: int  # of a code
    scales: tuple[str, ...]  # in the order in which a block holds them
    group: int | None  # columns that share a scale; None for a whole row
    scale_types: tuple[str, ...] = tuple(FLOATS)
    factor: str | None = None  # one more scale, for the whole matrix
    divides: bool = False
    zero_bias: int | None = None  # in a transposed layout: how much less than the zero point its `qzeros` hold


NVIDIA_FP4 = Layout("NVFP4", "nvfp4", "weight", "U8", 4, ("weight_scale",), 16, ("F8_E4M3",), "weight_scale_2")
REDHAT_FP4 = NVIDIA_FP4._replace(codes="weight_packed", factor="weight_global_scale", divides=True)
ROW_FP8 = Layout("FP8", "fp8", "weight", "F8_E4M3", 8, ("weight_scale",), None)
INT4 = Layout("int4", "q4_0", "weight_packed", "I32", 4, ("weight_scale",), 32)
MLX = {
    ("affine", n, 64): Layout(f"MLX {n}-bit", f"affine{n}", "weight", "U32", n, ("scales", "biases"), 64)
    for n in (4, 5, 6, 8)
}
MLX |= {
    (mode, bits, group): Layout(f"MLX's {mode}", mode, "weight", "U32", bits, ("scales",), group, ("U8",))
    for mode, bits, group in (("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16))
}
# Its tensors are transposed, and each module has its own bits and group: they are told from the shapes.
AUTOROUND = Layout("AutoRound", "q4_0", "qweight", "I32", 4, ("scales", "qzeros"), 32, zero_bias=1)


class Piece(NamedTuple):
    """A tensor as the file has it, with its scales if it is packed. A stack of experts may take many."""

    codes: Entry
    layout: Layout | None = None
    scales: tuple[Entry, ...] = ()
    factor: Entry | None = None

    @property
    def format(self) -> str:
        return self.layout.format if self.layout else self.codes.dtype.lower()

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.layout:
            return self.codes.shape
        *outer, elements = self.codes.shape if self.layout.zero_bias is None else self.codes.shape[::-1]
        return (*outer, elements * (32 if "32" in self.layout.dtype else 8) // self.layout.bits)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


def gather(pieces: Sequence[Piece], shape: tuple[int, ...]) -> Weight:
    """Pieces of one layout and shape, one above the other."""
    first, layout = pieces[0], pieces[0].layout
    if layout is None and len(pieces) == 1:
        return _finite(first.codes, first.codes.read()).view(shape)
    if layout is None or layout is ROW_FP8:
        values = allocate(shape, FP8 if layout else FLOATS[first.codes.dtype])
        for piece, place in zip(pieces, values.view(len(pieces), -1), strict=True):
            _bytes(place)[:] = _bytes(_finite(piece.codes, piece.codes.read()))
        if layout is None:
            return values
        scales = [_finite(piece.scales[0], piece.scales[0].read().float()) for piece in pieces]
        return Scaled(values, torch.cat(scales).view(*shape[:-1], 1))

    block = STORED[layout.format]
    data = allocate((*shape[:-1], shape[-1] // block.values, block.bytes), torch.uint8)
    for piece, place in zip(pieces, data.view(len(pieces), first.rows, -1), strict=True):
        fill = _fill_blocks if layout.zero_bias is None else _fill_transposed
        fill(place.numpy().reshape(-1, block.bytes), piece)
    if layout.scale_types == ("U8",) and not is_finite(Blocks(layout.format, data)):
        raise CheckpointError(f"{first.codes.path} is damaged: {first.codes.name} holds NaN or infinity")
    if layout.factor is None:
        return Blocks(layout.format, data, torch.ones(*shape[:-1], 1) if layout.format == "nvfp4" else None)
    factors = torch.cat([_factor(piece.factor, layout) for piece in pieces if piece.factor])
    return Blocks(layout.format, data, factors.repeat_interleave(first.rows).view(*shape[:-1], 1))


def _fill_blocks(blocks: NDArray[np.uint8], piece: Piece) -> None:
    """Every block begins with its share of each tensor of scales, and ends with its codes."""
    for entry in piece.scales:
        scales = _finite(entry, entry.read())
        content = _bytes(scales if scales.itemsize == 1 else _half(entry, scales))
        own, blocks = np.hsplit(blocks, [len(content) // len(blocks)])
        _copy(own, content)
    _fill_codes(blocks, _bytes(piece.codes.read()), piece)


def _fill_transposed(blocks: NDArray[np.uint8], piece: Piece) -> None:
    """GPTQ's tensors. With every zero point in the middle, a group is one or more blocks of Q4_0 or Q8_0."""
    (scales, zeros), layout = piece.scales, piece.layout
    assert layout and layout.zero_bias is not None and layout.group
    middle = (1 << layout.bits - 1) - layout.zero_bias
    if (_bytes(zeros.read()) != (0x11 * middle if layout.bits == 4 else middle)).any():
        raise CheckpointError(f"{zeros.path}: {zeros.name} is not symmetric, as sfumato needs AutoRound's to be")
    each = _half(scales, _finite(scales, scales.read())).T.repeat_interleave(layout.group // 32, 1)
    _copy(blocks[:, :2], _bytes(each[:, : piece.shape[1] // 32].contiguous()))
    codes = _bytes(piece.codes.read().T.contiguous())
    _fill_codes(blocks[:, 2:], codes if layout.bits == 4 else codes ^ np.uint8(0x80), piece)


def _fill_codes(place: NDArray[np.uint8], codes: NDArray[np.uint8], piece: Piece) -> None:
    width, paired = place.shape[1], piece.layout is not None and piece.layout.bits == 4
    for at in range(0, len(place), step := _RUN // width):
        run = codes[at * width : (at + step) * width]
        _copy(place[at : at + step], _halves_paired(run, width) if paired else run)


def _halves_paired(codes: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    """From neighbours sharing a byte, to a block's first half in the low nibbles and its second in the high."""
    halves = codes.view(f"V{width // 2}")
    first, second = (halves[n::2].copy().view(np.uint8) for n in (0, 1))
    even, odd = first & 0x0F | second * 16, first >> 4 | second & 0xF0
    return (odd.astype(np.uint16) << 8 | even).view(np.uint8)  # a strided store would be slower


def _copy(place: NDArray[np.uint8], content: NDArray[np.uint8]) -> None:
    """A block's field moves as one opaque item. Byte by byte is many times slower."""
    item = f"V{place.shape[1]}"
    place.view(item)[:, 0] = content.view(item)


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.view(-1).view(torch.uint8).numpy()


def _half(entry: Entry, scales: Tensor) -> Tensor:
    narrow = scales.half()
    if narrow is not scales and not is_finite(narrow):
        raise CheckpointError(
            f"{entry.path}: {entry.name} holds a value beyond 65,504, the largest that a scale can be"
        )
    return narrow


def _factor(entry: Entry, layout: Layout) -> Tensor:
    stored = _finite(entry, entry.read().float().view(1))
    factor = 1 / stored if layout.divides else stored
    if not factor.isfinite():
        raise CheckpointError(f"{entry.path} is damaged: {entry.name}, a divisor, is {stored.item():g}")
    return factor


def _finite(entry: Entry, values: Tensor) -> Tensor:
    if values.dtype == FP8:  # it has no infinity, and its NaN has every bit set but the sign
        finite = _bytes(values).max() < 0xFF and _bytes(values).view(np.int8).max() < 0x7F
    else:
        finite = is_finite(values)
    if not finite:
        raise CheckpointError(f"{entry.path} is damaged: {entry.name} holds NaN or infinity")
    return values
