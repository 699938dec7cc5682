"""Gemma 4's layers. Each branch has a norm before and after it, and a scalar ends the layer."""

import torch
from torch import Tensor

from sfumato.config import AttentionConfig
from sfumato.models.gemma4.config import Gemma4Config
from sfumato.models.layers import KVView, Layer, parameter
from sfumato.models.rope import RopeTables
from sfumato.ops import Operand, Ops, Reader
from sfumato.quant import Weight

Stream = tuple[Tensor, Operand]  # the residual stream, and its norm


class _GemmaLayer(Layer):
    def __init__(self, config: Gemma4Config, attention: AttentionConfig, mlp_width: int) -> None:
        super().__init__(config.hidden, attention)
        self.activation, hidden = config.activation, config.hidden
        self.attention_out = parameter(hidden)
        self.mlp_in, self.mlp_out = parameter(hidden), parameter(hidden)
        self.mlp_gate_up: Weight = parameter(2 * mlp_width, hidden)
        self.mlp_down: Weight = parameter(hidden, mlp_width)

    def _attended(self, ops: Ops, normed: Operand, rope: RopeTables, kv: KVView) -> Tensor:
        return ops.linear(kv.attend(ops, ops.linear(normed, self.qkv), self.heads(rope), self.output), self.output)


class DenseLayer(_GemmaLayer):
    """Attention, then an MLP. In E2B and E4B a third branch gates the layer's own embedding of the token."""

    def __init__(self, config: Gemma4Config, attention: AttentionConfig, mlp_width: int) -> None:
        super().__init__(config, attention, mlp_width)
        self.scalar = parameter(1)
        if config.per_layer_width:
            self.per_layer_gate: Weight = parameter(config.per_layer_width, config.hidden)
            self.per_layer_up: Weight = parameter(config.hidden, config.per_layer_width)
            self.per_layer_out = parameter(config.hidden)

    def forward(
        self,
        ops: Ops,
        x: Tensor,
        normed: Operand,
        rope: RopeTables,
        kv: KVView,
        causal: bool,
        after: Reader,
        per_layer: Tensor | None = None,
    ) -> Stream:
        reader = Reader(self.mlp_in, self.mlp_gate_up)
        x, (normed,) = ops.add_and_norm(x, self._attended(ops, normed, rope, kv), self.attention_out, (reader,))
        branch, gain = ops.mlp(normed, self.mlp_gate_up, self.mlp_down, self.activation), self.mlp_out
        if per_layer is not None:
            x, _ = ops.add_and_norm(x, branch, gain, ())
            gated = ops.gate(torch.cat([ops.linear(x, self.per_layer_gate), per_layer], 1), self.activation)
            branch, gain = ops.linear(gated, self.per_layer_up), self.per_layer_out
        x, (normed,) = ops.add_and_norm(x, branch, gain, (after,), self.scalar)
        return x, normed


class MoeLayer(_GemmaLayer):
    """Attention, then a dense MLP and routed experts side by side."""

    def __init__(self, config: Gemma4Config, attention: AttentionConfig, mlp_width: int) -> None:
        super().__init__(config, attention, mlp_width)
        self.top_k, hidden = config.top_k, config.hidden
        self.router_in, self.router = parameter(hidden), parameter(config.experts, hidden)
        self.expert_scale = parameter(config.experts)
        self.experts_in, self.experts_out = parameter(hidden), parameter(hidden)
        self.experts_gate_up: Weight = parameter(config.experts, 2 * config.expert_width, hidden)
        self.experts_down: Weight = parameter(config.experts, hidden, config.expert_width)
        self.merged_out = parameter(hidden)
        self._add_scalars()

    def forward(
        self, ops: Ops, x: Tensor, normed: Operand, rope: RopeTables, kv: KVView, causal: bool, after: Reader
    ) -> Stream:
        return self._end(ops, *self._branches(ops, x, normed, rope, kv), causal, after)

    def _add_scalars(self) -> None:
        self.scalar = parameter(1)

    def _scalar(self, causal: bool) -> Tensor:
        return self.scalar

    def _branches(
        self, ops: Ops, x: Tensor, normed: Operand, rope: RopeTables, kv: KVView
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The stream with attention's result added, and what the MLP and the experts make of that."""
        readers = (
            Reader(self.mlp_in, self.mlp_gate_up),
            Reader(self.experts_in, self.experts_gate_up),
            Reader(self.router_in, self.router),
        )
        x, (for_mlp, for_experts, for_router) = ops.add_and_norm(
            x, self._attended(ops, normed, rope, kv), self.attention_out, readers
        )

        def routed() -> Tensor:
            assert isinstance(for_router, Tensor)  # the router is never packed
            routes = ops.route(for_router, self.router, self.expert_scale, self.top_k)
            return ops.experts(for_experts, routes, self.experts_gate_up, self.experts_down, self.activation)

        dense, sparse = ops.both(lambda: ops.mlp(for_mlp, self.mlp_gate_up, self.mlp_down, self.activation), routed)
        return x, dense, sparse

    def _end(self, ops: Ops, x: Tensor, dense: Tensor, sparse: Tensor, causal: bool, after: Reader) -> Stream:
        gains = self.mlp_out, self.experts_out, self.merged_out
        return ops.merge_and_norm(x, dense, sparse, gains, self._scalar(causal), after)


def layers_of(config: Gemma4Config, kind: type[DenseLayer | MoeLayer]) -> list[Layer]:
    return [kind(config, *each) for each in zip(config.layers, config.mlp_widths, strict=True)]
