"""The Llama block with routed experts in place of its MLP, and perhaps a shared one beside them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.config import AttentionConfig
from sfumato.errors import OptionError
from sfumato.models.family import Slot
from sfumato.models.layers import Model, parameter, plain
from sfumato.models.llama import LlamaConfig, LlamaFamily, LlamaLayer
from sfumato.ops import Operand, Ops, Reader, Routes
from sfumato.quant import Weight


@dataclass(frozen=True)
class Router:
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # over all experts
    normalised: bool = False  # the chosen weights then sum to `scale`
    scale: float = 1.0
    has_bias: bool = False  # which acts on the choice, and not on the weights
    groups: int = 1  # of experts, ranked by their best two, ...
    top_groups: int = 1  # ... of which only so many are chosen from


@dataclass(frozen=True, kw_only=True)
class MoeConfig(LlamaConfig):
    router: Router = Router()
    is_sparse: tuple[bool, ...] = ()  # for each layer
    shared_width: int = 0
    split_experts: bool = False  # the file has their gate and up projections apart, as GGUF does

    @property
    def mlp_widths(self) -> tuple[int, ...]:
        return tuple(self.shared_width if sparse else self.mlp_width for sparse in self.is_sparse)


class MoeLayer(LlamaLayer):
    def __init__(self, config: MoeConfig, attention: AttentionConfig, n: int) -> None:
        super().__init__(config, attention, config.mlp_widths[n])
        self.routing, self.top_k, self.is_sparse = config.router, config.top_k, config.is_sparse[n]
        self.has_mlp = bool(config.mlp_widths[n])
        if not self.has_mlp:
            del self.mlp_gate_up, self.mlp_down
        if self.is_sparse:
            self.router = parameter(config.experts, config.hidden)
            self.expert_bias = parameter(config.experts) if config.router.has_bias else None
            self.experts_gate_up: Weight = parameter(config.experts, 2 * config.expert_width, config.hidden)
            self.experts_down: Weight = parameter(config.experts, config.hidden, config.expert_width)

    def mlp_readers(self) -> list[Reader]:
        routed = [Reader(self.mlp_in, one) for one in (self.experts_gate_up, self.router)] if self.is_sparse else []
        return routed + (super().mlp_readers() if self.has_mlp else [])

    def feed_forward(self, ops: Ops, normed: Operand, *rest: Operand) -> Tensor:
        if not self.is_sparse:
            return super().feed_forward(ops, normed)
        routes = self._route(ops, plain(rest[0]))
        routed = ops.experts(normed, routes, self.experts_gate_up, self.experts_down, self.activation).sum(1)
        return routed + super().feed_forward(ops, rest[1]) if self.has_mlp else routed

    def _route(self, ops: Ops, x: Tensor) -> Routes:
        """In float32, since rounding changes the choice. Our matmul gives a row the same sums in any batch."""
        routing = self.routing
        logits = ops.linear(x, self.router) if x.dtype == torch.float32 else F.linear(x.float(), self.router.float())
        ranked = scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        if self.expert_bias is not None:
            ranked = scores + self.expert_bias
        if routing.top_groups < routing.groups:
            grouped = ranked.unflatten(1, (routing.groups, -1))
            dropped = grouped.topk(2).values.sum(-1).topk(routing.groups - routing.top_groups, largest=False).indices
            ranked = grouped.scatter(1, dropped[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        experts = ranked.topk(self.top_k).indices
        weights = scores.gather(1, experts)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if routing.normalised else weights
        return Routes(experts, weights * routing.scale)


class MoeFamily(LlamaFamily):
    def model(self, config: LlamaConfig, ops: Ops) -> Model:
        assert isinstance(config, MoeConfig)
        layers = (MoeLayer(config, attention, n) for n, attention in enumerate(config.layers))
        return Model(config, ops, layers, config.tied_head)

    def mlp_slots(self, config: LlamaConfig, n: int, theirs: str) -> Iterator[Slot]:
        assert isinstance(config, MoeConfig)
        if config.mlp_widths[n]:
            yield from super().mlp_slots(config, n, theirs + ".shared_experts" * config.is_sparse[n])
        if not config.is_sparse[n]:
            return
        ours, experts, hidden, width = f"layers.{n}", config.experts, config.hidden, config.expert_width
        yield Slot(f"{ours}.router", {f"{theirs}.gate.weight": (experts, hidden)})
        if config.router.has_bias:
            yield Slot(f"{ours}.expert_bias", {f"{theirs}.gate.expert_bias": (experts,)}, keeps_float32=True)
        inward = {"gate": width, "up": width} if config.split_experts else {"gate_up": 2 * width}
        parts: dict[str, tuple[int, ...]]
        parts = {f"{theirs}.experts.{name}_proj": (experts, rows, hidden) for name, rows in inward.items()}
        yield Slot(f"{ours}.experts_gate_up", parts, "experts")
        yield Slot(f"{ours}.experts_down", {f"{theirs}.experts.down_proj": (experts, hidden, width)}, "experts")


def with_experts(
    config: LlamaConfig,
    experts: int,
    top_k: int,
    width: int,
    is_sparse: list[bool],
    router: Router,
    shared_width: int = 0,
) -> MoeConfig:
    assert isinstance(config, MoeConfig)
    each, groups = experts // router.groups, f" in {router.top_groups} of {router.groups} groups" * (router.groups > 1)
    fits = experts % router.groups == 0 and router.top_groups <= router.groups and (each > 1 or router.groups == 1)
    if not fits or top_k > each * router.top_groups or not any(is_sparse):
        raise OptionError(f"{top_k} of {experts} experts{groups} cannot be chosen in {sum(is_sparse)} layers")
    return replace(
        config, experts=experts, top_k=top_k, expert_width=width, is_sparse=tuple(is_sparse), router=router,
        shared_width=shared_width,
    )  # fmt: skip
