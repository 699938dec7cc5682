"""Random weights and routes that behave like the real model's, for checking kernels and for timing them."""

import torch
from torch import Tensor

from sfumato.ops.formats import UNPACKED
from sfumato.ops.types import Routes
from sfumato.quant import Weight, pack, take

SIBLINGS = 16
_DISTINCT_EXPERTS = 7


def random_matrix(shape: tuple[int, ...], format: str | None, dtype: torch.dtype, generator: torch.Generator) -> Weight:
    """Keeps its input's size. In a stack, a few experts are drawn and the rest are copies, each in its own memory."""
    drawn = (min(shape[0], _DISTINCT_EXPERTS), *shape[1:]) if len(shape) == 3 else shape
    values = torch.randn(drawn, generator=generator, device=generator.device).mul_(shape[-1] ** -0.5)
    weight = _stored(values, format, dtype)
    return take(weight, torch.arange(shape[0], device=values.device) % drawn[0]) if len(shape) == 3 else weight


def random_embedding(
    vocab: int, hidden: int, format: str | None, dtype: torch.dtype, generator: torch.Generator
) -> Weight:
    """Rows of length about 1, in families of 16 look-alikes that lie far apart in the vocabulary.

    A sharp prediction then has several live candidates in different tiles, as a real one has, and not just one.
    """
    device = generator.device
    families = torch.randn(-(-vocab // SIBLINGS), hidden, generator=generator, device=device) * (0.9 / hidden) ** 0.5
    values = torch.empty(vocab, hidden, dtype=dtype, device=device)
    for members in values.split(len(families)):
        members.normal_(0, (0.1 / hidden) ** 0.5, generator=generator).add_(families[: len(members)])
    return _stored(values, format, dtype)


def _stored(values: Tensor, format: str | None, dtype: torch.dtype) -> Weight:
    """As loading leaves it: 16-bit values are converted to `dtype`, unless that would widen them."""
    if format is None or format in ("f32", "f64") or (format in UNPACKED and dtype.itemsize == 2):
        return values.to(dtype)
    return pack(values, format)


def skewed_routes(rows: int, experts: int, top_k: int, hit: int, generator: torch.Generator) -> Routes:
    """Routes that reach exactly `hit` experts, if there are rows enough, with a heavy head as in the real model.

    For a canvas and 84 experts the busiest takes about 240 rows and the median one about 10.
    """
    device = generator.device
    hit = max(top_k, min(hit, experts))
    popularity = -1.2 * torch.arange(1, hit + 1, device=device).log()
    scores = popularity - torch.empty(rows, hit, device=device).exponential_(generator=generator).log()
    each = torch.arange(min(hit, rows * top_k), device=device)
    scores[each % rows, each] = torch.inf  # one sure row for each expert
    names: Tensor = torch.randperm(experts, generator=generator, device=device)
    weights = torch.rand(rows, top_k, generator=generator, device=device).softmax(-1)
    return Routes(names[scores.topk(top_k).indices], weights)
