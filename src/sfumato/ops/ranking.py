"""The highest logits of a large vocabulary. PyTorch ranks a row ten times slower than it finds the tops of blocks."""

import torch
from torch import Tensor

_BLOCK = 64
_WORTH = 8  # times fewer candidates than tokens


def candidates(logits: Tensor, count: int) -> Tensor | None:
    """[R, V] -> ids [R, some], in their order, that include each row's `count` highest. None if too many would be."""
    if logits.shape[1] % _BLOCK or _WORTH * count * _BLOCK > logits.shape[1]:
        return None
    blocks = logits.unflatten(1, (-1, _BLOCK)).amax(2).topk(count).indices.sort().values
    return (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=logits.device)).flatten(1)


def highest(logits: Tensor, count: int) -> Tensor:
    """[R, V] -> ids [R, count]"""
    if (ids := candidates(logits, count)) is None:
        return logits.topk(min(count, logits.shape[1])).indices
    return ids.gather(1, logits.gather(1, ids).topk(count).indices)
