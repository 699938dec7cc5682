"""What identifies a model's weights, wherever they are kept and however they are packed.

A hash would change with the format, so this is a sample of the values, which is compared within the formats' rounding.
"""

import base64
import json
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.checkpoint.base import Checkpoint
from sfumato.quant import Weight, bytes_a_value, format_of, unpack

_ROWS, _COLUMNS = 128, 8  # of each matrix
_MAX_MATRICES = 64
_GROUP = 64  # the most values that share a scale
_PLAIN, _FP8 = 0.002, 0.03  # relative errors of bfloat16 and of FP8
_LAST_BITS = 2**-6  # of bfloat16
_TINY = 1e-4  # below this, float16 has fewer bits
_MARGIN = 3  # calibration rounds a value further than to the nearest
_UNRELATED = 1.0  # unrelated weights are about 1.4 apart


class Sample(NamedTuple):
    values: Tensor  # float32, rounded to bfloat16
    rounding: float  # the relative error to expect from the format that they were in


Fingerprint = dict[str, Sample]  # by the name of the checkpoint's tensor


def fingerprint_of(checkpoint: Checkpoint, names: Iterable[str]) -> Fingerprint:
    return {name: sample_of(checkpoint.read(name)) for name in names}


def sample_of(matrix: Weight) -> Sample:
    rows, format = unpack(matrix, torch.float32, slice(_ROWS)), format_of(matrix)
    values, bits = _columns(rows).bfloat16().float(), int(8 * bytes_a_value(format))
    if bits >= 16 or format.endswith("fp8"):
        return Sample(values, _PLAIN if bits >= 16 else _FP8)
    # A group's largest value sets the step for all of it, so a matrix with outliers is rounded more coarsely.
    largest = F.max_pool1d(rows.abs(), _GROUP, ceil_mode=True).repeat_interleave(_GROUP, 1)[:, : rows.shape[1]]
    errors = _columns(largest) * 2 / 2**bits / math.sqrt(12)
    return Sample(values, min(_UNRELATED, max(1.5 * _PLAIN, _relative(errors, values))))


def sampled_product(up: Tensor, down: Tensor) -> Tensor:
    """At the places that a sample is taken from."""
    return up[:_ROWS] @ _columns(down)


def distances(one: Fingerprint, other: Fingerprint) -> list[tuple[float, float]]:
    """For each matrix, how far apart the two are relative to their size, and how far rounding could have put them."""
    packed = any(sample.rounding > _PLAIN for sample in (*one.values(), *other.values()))
    found = []
    for name in one:
        ours, theirs = one[name].values, other[name].values
        if packed:  # AWQ scales each column before it rounds, and the layer before makes up for that
            ours, theirs = F.normalize(ours, dim=0), F.normalize(theirs, dim=0)
            allowed = min(_UNRELATED, _MARGIN * math.hypot(one[name].rounding, other[name].rounding))
            found.append((_relative(ours - theirs, ours), allowed))
        else:  # value by value, since the small ones show the lightest tuning
            found.append((((ours - theirs).abs() / ours.abs().clamp(min=_TINY)).max().item(), _LAST_BITS))
    return found


def to_text(fingerprint: Fingerprint) -> str:
    def encoded(values: Tensor) -> str:
        return base64.b64encode(values.bfloat16().contiguous().view(torch.uint8).numpy().tobytes()).decode()

    return json.dumps({name: [error, values.shape, encoded(values)] for name, (values, error) in fingerprint.items()})


def from_text(text: str) -> Fingerprint:
    """Raises ValueError."""

    def decoded(data: str) -> Tensor:
        return torch.frombuffer(bytearray(base64.b64decode(data)), dtype=torch.bfloat16).float()

    try:
        stored = json.loads(text).items()
        samples = {name: Sample(decoded(data).view(shape), float(error)) for name, (error, shape, data) in stored}
    except (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError):
        samples = {}
    whole = all(values.ndim == 2 and values.isfinite().all() and 0 < error <= 1 for values, error in samples.values())
    if not whole or not 0 < len(samples) <= _MAX_MATRICES:
        raise ValueError("its record of the base model cannot be read")
    return samples


def _columns(matrix: Tensor) -> Tensor:
    return matrix[:, :: max(1, matrix.shape[1] // _COLUMNS)][:, :_COLUMNS]


def _relative(errors: Tensor, values: Tensor) -> float:
    """Of the median column, since one of small values may have been rounded to nothing."""
    return (errors.norm(dim=0) / values.norm(dim=0).clamp(min=1e-30)).median().item()
