"""Stream any checkpoint into a GGUF file, rounding its matrices on the way."""

import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from sfumato.checkpoint.base import Checkpoint, Stored
from sfumato.checkpoint.files import blamed
from sfumato.checkpoint.gguf.header import PLAIN_BYTES, size_of
from sfumato.checkpoint.gguf.names import TensorNames
from sfumato.checkpoint.gguf.settings import FILE_TYPES
from sfumato.checkpoint.gguf.vocabulary import tokenizer_to_keys
from sfumato.checkpoint.gguf.writer import write_gguf
from sfumato.errors import CheckpointError, FallbackWarning
from sfumato.params import Progress
from sfumato.quant import STORED, Weight, is_finite, pack, take, unpack

_SLICE = 1 << 20  # values rounded at a time, unless one expert has more


class Rounding(NamedTuple):
    """What became of one tensor."""

    name: str  # in the GGUF file
    shape: tuple[int, ...]
    source: str
    format: str
    bytes: int
    error: float  # the root mean square of the changes, over that of the values
    max_error: float  # the largest change to one value


def convert(
    checkpoint: Checkpoint,
    path: Path,
    formats: dict[str, str],
    progress: Progress,
    report: Callable[[Rounding], None],
) -> None:
    """`formats` has every tensor's. `progress` gets the values done and their total, and `report` each tensor."""
    tensors = {name: _fitted(checkpoint.tensors[name], format) for name, format in formats.items()}
    architecture, config, tokenizer = checkpoint.architecture, checkpoint.config, checkpoint.tokenizer()
    gguf_name = TensorNames(architecture.gguf_names).in_gguf
    with blamed(checkpoint.path):
        keys = architecture.to_keys(config, checkpoint.defaults)
        keys |= tokenizer_to_keys(tokenizer, config.vocab, checkpoint.stop_ids)
    if (template := checkpoint.chat_template()) is not None:
        keys["tokenizer.chat_template"] = template
    keys["general.file_type"] = _file_type(formats)
    for remark in _remarks(checkpoint, formats, tensors, tokenizer is None):
        warnings.warn(remark, FallbackWarning, stacklevel=2)
    done, total = 0, sum(math.prod(stored.shape) for stored in tensors.values())

    def pieces(name: str) -> Iterator[Weight]:
        nonlocal done
        weight, (shape, format), source = checkpoint.read(name), tensors[name], checkpoint.tensors[name].format
        if (order := architecture.gguf_row_order(config, name)) is not None:
            weight = take(weight, order)
        step, size, change, largest = max(1, _SLICE // math.prod(shape[1:])), 0.0, 0.0, 0.0
        for start in range(0, shape[0], step):
            piece = take(weight, slice(start, start + step))
            if format != source:
                values = unpack(piece, torch.float32)
                piece = values if format == "f32" else pack(values, format)
                if not is_finite(piece):
                    own_name = checkpoint.stored_name(name)
                    raise CheckpointError(f"{checkpoint.path}: {own_name} holds values too large for {format.upper()}")
            if format not in (source, "f32"):
                changes = unpack(piece, torch.float32).sub_(values)
                size, change = math.hypot(size, _norm(values)), math.hypot(change, _norm(changes))
                largest = max(largest, changes.abs_().max().item())
            yield piece
            progress(done := done + piece.shape.numel(), total)
        report(Rounding(gguf_name(name), shape, source, format, size_of(shape, format), change / (size or 1), largest))

    write_gguf(path, architecture, config, keys, tensors, pieces)


def _file_type(formats: dict[str, str]) -> int:
    """llama.cpp's label for the file, which goes by its coarsest format."""
    labels = {"q4_k": "q4_k_m", "q5_k": "q5_k_m"}
    used = {labels.get(format, format) for format in formats.values()}
    types = {name: FILE_TYPES[name] for name in sorted(FILE_TYPES)} | {"bf16": 32, "f16": 1}
    return next((code for name, code in types.items() if name in used), 0)


def _fitted(stored: Stored, format: str) -> Stored:
    """Rows that are not a whole number of blocks stay unpacked."""
    if format in PLAIN_BYTES or stored.shape[-1] % STORED[format].values == 0:
        return stored._replace(format=format)
    return stored if stored.format in PLAIN_BYTES else stored._replace(format="f32")


def _remarks(checkpoint: Checkpoint, wanted: dict[str, str], tensors: dict[str, Stored], mute: bool) -> Iterator[str]:
    if packed := {stored.format for stored in checkpoint.tensors.values()} - {*PLAIN_BYTES, "f64"}:
        yield (
            f"{checkpoint.path} is already quantised ({', '.join(sorted(packed)).upper()}), so the errors reported "
            "come on top of its own; the unquantised model gives a better file"
        )
    if short := [name for name, format in wanted.items() if tensors[name].format != format]:
        first = TensorNames(checkpoint.architecture.gguf_names).in_gguf(short[0])
        yield f"{len(short)} matrices stay unpacked because their rows do not divide by 32; the first is {first}"
    if mute:
        yield f"{checkpoint.path} has no tokenizer, so the new file will take token ids only"


def _norm(values: torch.Tensor) -> float:
    return values.norm(dim=-1).norm().item()  # by rows first: one long float32 sum drifts
