"""The reference ops, rearranged for training a small model: fixed shapes, no host reads, and mixed precision.

Weights and the residual stream are float32; products run in `compute`. The casts are written out instead of left to
autocast, so they are the same on every device.

It is the ops that are compiled, not the layers. With the row count left open, one compilation of each serves every
layer, both passes and every batch shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.ops import Heads, Operand, Ops, Reader, Routes
from sfumato.ops.reference import gated, split_heads
from sfumato.quant import Role, Weight, unpack

Result = TypeVar("Result")


class TrainingOps(Ops):
    name = "training"

    def __init__(self, device: torch.device, eps: float, compute: torch.dtype, compiled: bool = False) -> None:
        super().__init__(device, torch.float32, eps)
        self.compute, self.compiled = compute, compiled
        self.imbalances: list[Tensor] = []  # one for each call of `route`; the objective empties it
        self._reference = Ops(device, torch.float32, eps)
        self._kernels: dict[Callable[..., Any], Callable[..., Any]] = {}

    def prepare(self, weight: Weight, role: Role) -> Weight:
        return unpack(weight, torch.float32)

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        return _linear(self._narrow(x), weight)

    def mlp(self, x: Operand, gate_up: Weight, down: Weight) -> Tensor:
        return self._run(_mlp, [self._narrow(x)], gate_up, down)

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        """Every row goes to every expert, with a weight of zero for those that it did not choose."""
        weights, imbalance = self._run(_route, [x], router, expert_scale, top_k)
        self.imbalances.append(imbalance)
        return Routes(torch.arange(len(router), device=x.device).expand_as(weights), weights)

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight) -> Tensor:
        if self.device.type == "cpu":
            return self._chosen_experts(self._narrow(x), routes.weights, gate_up, down)
        return self._run(_experts, [self._narrow(x), routes.weights], gate_up, down)

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor, readers: Sequence[Reader]
    ) -> tuple[Tensor, list[Operand]]:
        return self._run(_add_and_norm, [x, branch], self._reference, gain, [reader.gain for reader in readers])

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        return self._run(_merge_and_norm, [x, dense, sparse], self._reference, gains, scalar, reader.gain)

    def split_heads(self, projected: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        return self._run(_split_heads, [projected, heads.cos, heads.sin], heads[:4], self.eps)

    def surprise(self, hidden: Tensor, targets: Tensor, embedding: Weight, cap: float) -> Tensor:
        """[R, H] -> [R]: the cross-entropy of each row."""
        return self._run(_surprise, [self._narrow(hidden), targets.flatten().clone()], embedding, cap)

    def _chosen_experts(self, x: Tensor, weights: Tensor, gate_up: Weight, down: Weight) -> Tensor:
        """A CPU pays for every product and nothing for a host read, so there each expert gets only its own rows."""
        assert isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        experts, rows = weights.T.nonzero(as_tuple=True)
        counts = experts.bincount(minlength=len(gate_up)).tolist()
        wide = torch.cat(list(map(_linear, x.index_select(0, rows).split(counts), gate_up.unbind())))
        inner = self._run(_weighted, [wide, weights[rows, experts]]).split(counts)
        return torch.zeros_like(x).index_add(0, rows, torch.cat(list(map(_linear, inner, down.unbind()))))[:, None]

    def _narrow(self, x: Operand) -> Tensor:
        return self._plain(x).to(self.compute)

    def _run(self, op: Callable[..., Result], by_row: Sequence[Tensor], *rest: object) -> Result:
        if not self.compiled:
            return op(*by_row, *rest)
        if op not in self._kernels:
            self._kernels[op] = torch.compile(op, dynamic=False, fullgraph=True, options=_compiler_options())
        for tensor in by_row:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._kernels[op](*by_row, *rest)


def _compiler_options() -> dict[str, Any]:
    """Mixed-order reductions are chosen by the number of rows, which would mean compiling again for each shape."""
    from torch._inductor import list_options

    return {name: False for name in list_options() if name == "triton.mix_order_reduction"}


def _linear(x: Tensor, weight: Weight) -> Tensor:
    assert isinstance(weight, Tensor)  # packed weights are not trained
    return F.linear(x, weight.to(x.dtype))


def _mlp(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    return _linear(gated(_linear(x, gate_up)), down)


def _route(x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Weights [R, E], and an imbalance that is 1 when the experts are used evenly."""
    scores = F.linear(x, router) * x.shape[1] ** -0.5
    chosen = (scores[:, None, :] > scores[:, :, None]).sum(-1) < top_k  # unlike topk, this fuses
    weights = scores.masked_fill(~chosen, -torch.inf).softmax(-1) * expert_scale
    return weights, (chosen.float().mean(0) * scores.softmax(-1).mean(0)).sum() * (len(router) / top_k)


def _experts(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """All the experts as one wide MLP, which beats sorting rows while they are few and small."""
    inner = gated(_linear(x, gate_up.flatten(0, 1)).unflatten(1, (len(gate_up), -1))) * weights[:, :, None]
    return _linear(inner.to(x.dtype).flatten(1), down.transpose(0, 1).flatten(1))[:, None]


def _weighted(gate_up: Tensor, weights: Tensor) -> Tensor:
    return (gated(gate_up) * weights[:, None]).to(gate_up.dtype)


def _add_and_norm(
    x: Tensor, branch: Tensor, ops: Ops, gain: Tensor, gains: Sequence[Tensor]
) -> tuple[Tensor, list[Operand]]:
    x, (for_mlp, for_experts, for_router) = ops.add_and_norm(x, branch, gain, [Reader(one, one) for one in gains])
    assert isinstance(for_mlp, Tensor) and isinstance(for_experts, Tensor)
    return x, [for_mlp.to(branch.dtype), for_experts.to(branch.dtype), for_router]


def _merge_and_norm(
    x: Tensor, dense: Tensor, sparse: Tensor, ops: Ops, gains: Sequence[Tensor], scalar: Tensor, gain: Tensor
) -> tuple[Tensor, Operand]:
    x, normed = ops.merge_and_norm(x, dense, sparse, gains, scalar, Reader(gain, gain))
    assert isinstance(normed, Tensor)
    return x, normed.to(dense.dtype)


def _split_heads(
    projected: Tensor, cos: Tensor, sin: Tensor, fixed: tuple[int, int, Tensor, Tensor], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return split_heads(projected, Heads(*fixed, cos, sin), eps)


def _surprise(hidden: Tensor, targets: Tensor, embedding: Tensor, cap: float) -> Tensor:
    return F.cross_entropy(torch.tanh(_linear(hidden, embedding).float() / cap) * cap, targets, reduction="none")
