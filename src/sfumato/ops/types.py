"""The values that ops take and return.

Letters in shapes, here and everywhere: B requests, T tokens of each, R = B * T rows, C canvas length, H hidden size,
V vocabulary, E experts, K experts a token, D head size.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.config import AttentionConfig
from sfumato.quant import Scaled, Weight

# The input of a matmul. A back end may round it to FP8 as it is made, if FP8 weights will read it.
Operand = Tensor | Scaled
Pass = Callable[..., tuple[Tensor, ...]]  # a pass of the model, as a function of tensors alone


class Reader(NamedTuple):
    """A norm's gain, and the matrix that reads the norm's output and so decides its number format."""

    gain: Tensor
    weight: Weight


class Heads(NamedTuple):
    """What turns a layer's projection into queries, keys and values."""

    query_heads: int  # either may be 0, for a projection that has only the other kind
    kv_heads: int
    cos: Tensor  # float32 [R, D / 2]
    sin: Tensor
    query_gain: Tensor | None = None  # [D]. Without a gain there is no norm
    key_gain: Tensor | None = None
    bias: Tensor | None = None  # [all heads * D], added to the projection
    value_norm: bool = False
    scale: float = 1.0  # of the attention scores; it is folded into the queries
    kind: AttentionConfig | None = None  # for a back end that needs no tables

    @classmethod
    def of(
        cls,
        config: AttentionConfig,
        cos: Tensor,
        sin: Tensor,
        query_gain: Tensor | None = None,
        key_gain: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> "Heads":
        scale = config.head_size**-0.5 if config.scaled else 1.0
        kv_heads = 0 if config.shares_kv else config.kv_heads
        return cls(config.heads, kv_heads, cos, sin, query_gain, key_gain, bias, config.value_norm, scale, config)


class Pages(NamedTuple):
    """One layer's cache, as a batch of requests sees it."""

    keys: Tensor  # [pages, tokens a page, kv heads, D]
    values: Tensor  # finite even where nothing was written, since kernels read whole tiles
    table: Tensor  # int32 [B, most pages]: where each request's n-th page lies
    lengths: Tensor  # int32 [B]: tokens held before this pass
    window: int | None
    block: int = 1  # a causal row sees to the end of its block, of so many positions


class Routes(NamedTuple):
    experts: Tensor  # integer [R, K]
    weights: Tensor  # float32 [R, K]
    # The same choices by expert, from a back end that gets them for free:
    counts: Tensor | None = None  # int32 [E]
    members: Tensor | None = None  # int32 [E, R]: row * K + choice, for the first counts[e] entries

    def by_expert(self, experts: int) -> "Routes":
        """With `counts` and `members` filled in. It makes no host read."""
        if self.members is not None:
            return self
        chosen = self.experts.flatten().long()
        taken = (chosen == torch.arange(experts, device=chosen.device)[:, None]).cumsum(1, dtype=torch.int32)
        order = torch.arange(len(chosen), device=chosen.device)
        members = taken.new_zeros(experts, len(self.experts))
        members[chosen, taken[chosen, order] - 1] = order.int()
        return self._replace(counts=taken[:, -1].contiguous(), members=members)


class Prediction(NamedTuple):
    """All that the sampler needs from a canvas of logits, at a thousandth of the size."""

    best: Tensor  # int64 [R]: the likeliest token
    sample: Tensor  # int64 [R]
    entropy: Tensor  # float32 [R], in nats
    expected: Tensor  # [R, H]: the mean embedding under the distribution, for self-conditioning


class Verdict(NamedTuple):
    ids: Tensor  # int64 [B, C]: the next step's input
    accepted: Tensor  # bool [B, C]
    streak: Tensor  # int64 [B]: for how many steps the likeliest tokens have not changed
    status: Tensor  # int64 [B]: one of the three below


UNSETTLED, SETTLED, NOT_FINITE = 0, 1, 2
