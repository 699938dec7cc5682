"""The reference ops, rearranged for training: mixed precision, and for a small model fixed shapes and no host reads.

Trained weights and the residual stream are float32; matmuls run in `compute`. The casts are written out instead of
left to autocast, so they are the same on every device.

It is the ops that are compiled, not the layers. With the row count left open, one compilation of each serves every
layer, both passes and every batch shape.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sfumato.config import Activation
from sfumato.ops import Heads, Operand, Ops, Reader, Routes
from sfumato.ops.cpu import Interleaved, extension
from sfumato.ops.reference import gated, soft_cap, split_heads
from sfumato.quant import Adapted, Blocks, Mixed, Role, Weight, unpack
from sfumato.train.frozen import frozen_linear

Result = TypeVar("Result")
_FEW_EXPERTS = 16
_UNSET = torch.empty(0, device="cpu")
_LOGITS = 1 << 26  # held at a time: one canvas of the released model's


class TrainingOps(Ops):
    name = "training"

    def __init__(
        self, device: torch.device, eps: float, compute: torch.dtype, compiled: bool = False, frozen: bool = False
    ) -> None:
        """With `frozen`, matrices stay as they are stored, and only an adapter can learn."""
        super().__init__(device, torch.float32, eps)
        self.compute, self.compiled, self.frozen = compute, compiled, frozen
        self._imbalances: list[Tensor] | None = None
        self._reference = Ops(device, torch.float32, eps)
        self._kernels: dict[Callable[..., Any], Callable[..., Any]] = {}

    def adopt(self, weight: Weight, role: Role) -> Weight:
        if not self.frozen:
            return unpack(weight, torch.float32)
        if not isinstance(weight, Blocks):
            return weight
        if weight.format in ("bf16", "f16"):
            return weight.data.flatten(-2).view(torch.bfloat16 if weight.format == "bf16" else torch.float16)
        native = self.device.type == "cpu" and not extension.PROBLEM  # its decoder is many times faster
        return Interleaved.from_blocks(weight, in_place=role != "dense") if native else weight

    def embed(self, ids: Tensor, embedding: Weight) -> Tensor:
        return super().embed(ids, embedding).float()

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        return _linear(self._narrow(x), weight)

    def mlp(self, x: Operand, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        return self._run(_mlp, [self._narrow(x)], gate_up, down, activation)

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        """Every row goes to every expert, with a weight of zero for those that it did not choose."""
        weights, imbalance = self._run(_route, [x], router, expert_scale, top_k)
        if self._imbalances is not None:
            self._imbalances.append(imbalance)
        return Routes(torch.arange(len(router), device=x.device).expand_as(weights), weights)

    @contextmanager
    def imbalances(self) -> Iterator[list[Tensor]]:
        """Collects one from each call of `route`."""
        self._imbalances = []
        try:
            yield self._imbalances
        finally:
            self._imbalances = None

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        plain = isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        if plain and self.device.type != "cpu" and gate_up.shape[0] <= _FEW_EXPERTS:
            return self._run(_experts, [self._narrow(x), routes.weights], gate_up, down, activation)
        return self._chosen_experts(self._narrow(x), routes.weights, gate_up, down, activation)

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor | None, readers: Sequence[Reader], scalar: Tensor | None = None
    ) -> tuple[Tensor, list[Operand]]:
        assert scalar is None  # only a layer without experts has one, and none of those is trained
        return self._run(_add_and_norm, [x, branch], self._reference, gain, [reader.gain for reader in readers])

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        return self._run(_merge_and_norm, [x, dense, sparse], self._reference, gains, scalar, reader.gain)

    def split_heads(self, projected: Tensor, heads: Heads) -> tuple[Tensor, Tensor, Tensor]:
        return self._run(
            _split_heads, [projected, heads.cos, heads.sin], heads._replace(cos=_UNSET, sin=_UNSET), self.eps
        )

    def surprise(self, hidden: Tensor, targets: Tensor, head: Weight, cap: float | None) -> Tensor:
        """[R, H] -> [R]: the cross-entropy of each row. Large logits are not kept, but made again for the gradient."""
        hidden, targets, rows = self._narrow(hidden), targets.flatten().clone(), self.head_rows(head.shape[0])
        if len(hidden) <= rows // 2:
            return self._run(_surprise, [hidden, targets], head, cap)
        parts = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([checkpoint(_surprise, *part, head, cap, use_reentrant=False) for part in parts])

    def head_rows(self, vocab: int) -> int:
        return max(2, _LOGITS // vocab)

    def _chosen_experts(
        self, x: Tensor, weights: Tensor, gate_up: Weight, down: Weight, activation: Activation
    ) -> Tensor:
        """Each expert gets only its own rows, at the price of a host read."""
        idle = weights.T == 0
        # oneDNN builds a kernel for each new shape, so the counts are rounded up with rows whose weight is zero.
        spare = -(~idle).sum(1, keepdim=True) % (64 if len(idle) <= _FEW_EXPERTS else 8)
        experts, rows = (~idle | (idle.cumsum(1) <= spare)).nonzero(as_tuple=True)
        counts = experts.bincount(minlength=len(idle)).tolist()
        wide = _each(x.index_select(0, rows), gate_up, counts)
        inner = self._run(_weighted, [wide, weights[rows, experts]], activation)
        return torch.zeros_like(x).index_add(0, rows, _each(inner, down, counts))[:, None]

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


def training(ops: Ops) -> TrainingOps:
    assert isinstance(ops, TrainingOps)
    return ops


def _compiler_options() -> dict[str, Any]:
    """Mixed-order reductions are chosen by the number of rows, which would mean compiling again for each shape."""
    from torch._inductor import list_options

    return {name: False for name in list_options() if name == "triton.mix_order_reduction"}


def _linear(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor) and (weight.requires_grad or weight.dtype == x.dtype):
        return F.linear(x, weight.to(x.dtype))
    if isinstance(weight, Adapted):
        return torch.addmm(_linear(x, weight.base), _linear(x, weight.down), weight.up.to(x.dtype).T)
    if isinstance(weight, Mixed):
        return torch.cat([_linear(x, part) for part in weight.parts], dim=1)
    return frozen_linear(x, weight)


def _each(x: Tensor, stack: Weight, counts: list[int]) -> Tensor:
    """Each expert's rows times its matrix."""
    if isinstance(stack, Tensor) and stack.requires_grad:
        return torch.cat(list(map(_linear, x.split(counts), stack.unbind())))
    return frozen_linear(x, stack, counts)


def _mlp(x: Tensor, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
    return _linear(gated(_linear(x, gate_up), activation), down)


def _route(x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Weights [R, E], and an imbalance that is 1 when the experts are used evenly."""
    scores = F.linear(x, router) * x.shape[1] ** -0.5
    chosen = (scores[:, None, :] > scores[:, :, None]).sum(-1) < top_k  # unlike topk, this fuses
    weights = scores.masked_fill(~chosen, -torch.inf).softmax(-1) * expert_scale
    return weights, (chosen.float().mean(0) * scores.softmax(-1).mean(0)).sum() * (len(router) / top_k)


def _experts(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation) -> Tensor:
    """All the experts as one wide MLP, which beats sorting rows while they are few and small."""
    wide = _linear(x, gate_up.flatten(0, 1)).unflatten(1, (len(gate_up), -1))
    inner = gated(wide, activation) * weights[:, :, None]
    return _linear(inner.to(x.dtype).flatten(1), down.transpose(0, 1).flatten(1))[:, None]


def _weighted(gate_up: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    return (gated(gate_up, activation) * weights[:, None]).to(gate_up.dtype)


def _add_and_norm(
    x: Tensor, branch: Tensor, ops: Ops, gain: Tensor | None, gains: Sequence[Tensor]
) -> tuple[Tensor, list[Operand]]:
    """A third reader is a router, whose input stays float32."""
    x, normed = ops.add_and_norm(x, branch, gain, [Reader(one, one) for one in gains])
    return x, [*(unpack(one, branch.dtype) for one in normed[:2]), *normed[2:]]


def _merge_and_norm(
    x: Tensor, dense: Tensor, sparse: Tensor, ops: Ops, gains: Sequence[Tensor], scalar: Tensor, gain: Tensor
) -> tuple[Tensor, Operand]:
    x, normed = ops.merge_and_norm(x, dense, sparse, gains, scalar, Reader(gain, gain))
    assert isinstance(normed, Tensor)
    return x, normed.to(dense.dtype)


def _split_heads(
    projected: Tensor, cos: Tensor, sin: Tensor, heads: Heads, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    return split_heads(projected, heads._replace(cos=cos, sin=sin), eps)


def _surprise(hidden: Tensor, targets: Tensor, head: Weight, cap: float | None) -> Tensor:
    return F.cross_entropy(soft_cap(_linear(hidden, head).float(), cap), targets, reduction="none")
