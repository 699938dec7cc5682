"""DiffusionGemma: one Gemma 4 stack, run two ways.

`encode` reads tokens causally, as any language model does, and its keys and values are what the cache keeps.
`denoise` reads a noisy canvas in both directions, over those keys and values, and row i predicts the clean token i.
The two share every weight but one scalar a layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sfumato.cache import CommitView
from sfumato.config import AttentionConfig
from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.layers import KVView, Layer, Model, parameter, plain
from sfumato.models.rope import RopeTables
from sfumato.ops import Operand, Ops, Reader
from sfumato.ops.reference import rms_norm
from sfumato.quant import Weight, concatenate

Stream = tuple[Tensor, Operand]  # the residual stream, and its norm


class GemmaLayer(Layer):
    """Attention, then a dense MLP and routed experts side by side. Each branch has a norm before and after it."""

    def __init__(self, config: DiffusionGemmaConfig, attention: AttentionConfig) -> None:
        super().__init__(config.hidden, attention)
        self.top_k, self.activation, hidden = config.top_k, config.activation, config.hidden
        self.attention_out = parameter(hidden)

        self.mlp_in, self.mlp_out = parameter(hidden), parameter(hidden)
        self.mlp_gate_up: Weight = parameter(2 * config.mlp_width, hidden)
        self.mlp_down: Weight = parameter(hidden, config.mlp_width)

        self.router_in, self.router = parameter(hidden), parameter(config.experts, hidden)
        self.expert_scale = parameter(config.experts)
        self.experts_in, self.experts_out = parameter(hidden), parameter(hidden)
        self.experts_gate_up: Weight = parameter(config.experts, 2 * config.expert_width, hidden)
        self.experts_down: Weight = parameter(config.experts, hidden, config.expert_width)

        self.merged_out = parameter(hidden)
        self.encoder_scalar, self.decoder_scalar = parameter(1), parameter(1)

    def forward(
        self, ops: Ops, x: Tensor, normed: Operand, rope: RopeTables, kv: KVView, causal: bool, after: Reader
    ) -> tuple[Tensor, Operand]:
        mixed = kv.attend(ops, ops.linear(normed, self.qkv), self.heads(rope), self.output)
        return self._end(ops, *self._branches(ops, x, mixed), causal, after)

    def forward_both(
        self, ops: Ops, commit: Stream, canvas: Stream, rope: RopeTables, kv: CommitView, after: Reader
    ) -> tuple[Stream, Stream]:
        """As `forward` on a commit and then on the canvas that follows it, with each matrix read once."""
        x, normed = torch.cat([commit[0], canvas[0]]), concatenate([commit[1], canvas[1]])
        assert isinstance(normed, Operand)
        mixed = kv.attend(ops, ops.linear(normed, self.qkv), self.heads(rope), self.output)
        x, dense, sparse = self._branches(ops, x, mixed)
        rows = len(commit[0])
        return (
            self._end(ops, x[:rows], dense[:rows], sparse[:rows], True, after),
            self._end(ops, x[rows:], dense[rows:], sparse[rows:], False, after),
        )

    def _branches(self, ops: Ops, x: Tensor, mixed: Operand) -> tuple[Tensor, Tensor, Tensor]:
        """The stream with attention's result added, and what the MLP and the experts make of that."""
        readers = (
            Reader(self.mlp_in, self.mlp_gate_up),
            Reader(self.experts_in, self.experts_gate_up),
            Reader(self.router_in, self.router),
        )
        x, (for_mlp, for_experts, for_router) = ops.add_and_norm(
            x, ops.linear(mixed, self.output), self.attention_out, readers
        )

        def routed() -> Tensor:
            assert isinstance(for_router, Tensor)  # the router is never packed
            routes = ops.route(for_router, self.router, self.expert_scale, self.top_k)
            return ops.experts(for_experts, routes, self.experts_gate_up, self.experts_down, self.activation)

        dense, sparse = ops.both(lambda: ops.mlp(for_mlp, self.mlp_gate_up, self.mlp_down, self.activation), routed)
        return x, dense, sparse

    def _end(self, ops: Ops, x: Tensor, dense: Tensor, sparse: Tensor, causal: bool, after: Reader) -> Stream:
        gains = self.mlp_out, self.experts_out, self.merged_out
        scalar = self.encoder_scalar if causal else self.decoder_scalar
        return ops.merge_and_norm(x, dense, sparse, gains, scalar, after)


class DiffusionGemma(Model):
    config: DiffusionGemmaConfig

    def __init__(self, config: DiffusionGemmaConfig, ops: Ops) -> None:
        super().__init__(config, ops, (GemmaLayer(config, attention) for attention in config.layers))
        self.conditioning_in = parameter(config.hidden)
        self.conditioning_gate_up: Weight = parameter(2 * config.mlp_width, config.hidden)
        self.conditioning_down: Weight = parameter(config.hidden, config.mlp_width)
        self.encoder_layers: nn.ModuleList | None = None  # an adapter may change the two passes differently
        # Rounded to the weights' type, as in training: 53.0 in bfloat16, not 53.066.
        self.embedding_scale = torch.tensor(config.hidden**0.5, device="cpu").to(ops.dtype).item()

    def denoise(self, ids: Tensor, expected: Tensor, starts: Tensor, kv: Sequence[KVView]) -> Tensor:
        """A canvas [B, C] -> final hidden states [R, H].

        `expected` [R, H] is self-conditioning: the mean embedding under the last step's prediction, or zeros.
        """
        return plain(self._stack(self._conditioned(ids, expected), self._rope_tables(ids, starts), kv, causal=False))

    def commit_and_denoise(
        self, committed: Tensor, ids: Tensor, expected: Tensor, starts: Tensor, kv: Sequence[CommitView]
    ) -> Tensor:
        """`prefill` of one request's tokens [1, T], then `denoise` of its next canvas, as one pass over the weights."""
        assert self.encoder_layers is None
        ops, layers = self.ops, [layer for layer in self.layers if isinstance(layer, GemmaLayer)]
        first, *readers = (Reader(layer.attention_in, layer.qkv) for layer in layers)
        commit, canvas = ((x, ops.norm(x, first)) for x in (self._embed(committed), self._conditioned(ids, expected)))
        rope = self._rope_tables(torch.cat([committed, ids], 1), starts)
        for layer, layer_kv, after in zip(layers, kv, readers, strict=False):
            commit, canvas = layer.forward_both(ops, commit, canvas, rope, layer_kv, after)
        # Of the last layer, a commit needs only its keys and values.
        last, before, behind = layers[-1], kv[-1].commit, kv[-1].canvas
        ops.store(ops.linear(commit[1], last.qkv), last.heads(self._rope_tables(committed, starts)), before.pages)
        rope = self._rope_tables(ids, behind.pages.lengths)
        return plain(last(ops, *canvas, rope, behind, False, Reader(self.final_gain, self.head))[1])

    def _conditioned(self, ids: Tensor, expected: Tensor) -> Tensor:
        reader = Reader(self.conditioning_in, self.conditioning_gate_up)
        normed = self.ops.norm(expected * self.embedding_scale, reader)
        x = self._embed(ids) + self.ops.mlp(
            normed, self.conditioning_gate_up, self.conditioning_down, self.config.activation
        )
        return rms_norm(x, self.config.eps)

    def stack(self, causal: bool) -> list[Layer]:
        return [layer for layer in (causal and self.encoder_layers) or self.layers if isinstance(layer, Layer)]

    def _embed(self, ids: Tensor) -> Tensor:
        return self.ops.embed(ids.flatten(), self.embedding) * self.embedding_scale
