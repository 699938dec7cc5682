"""DiffusionGemma: one Gemma 4 stack, run two ways.

`encode` reads tokens causally, as any language model does, and its keys and values are what the cache keeps.
`denoise` reads a noisy canvas in both directions, over those keys and values, and row i predicts the clean token i.
The two share every weight but one scalar a layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sfumato.cache import CommitView
from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.gemma4 import Gemma4, MoeLayer
from sfumato.models.gemma4.layers import Stream
from sfumato.models.layers import KVView, Layer, parameter, plain
from sfumato.models.rope import RopeTables
from sfumato.ops import Operand, Ops, Reader
from sfumato.quant import Weight, concatenate


class DiffusionLayer(MoeLayer):
    def forward_both(
        self, ops: Ops, commit: Stream, canvas: Stream, rope: RopeTables, kv: CommitView, after: Reader
    ) -> tuple[Stream, Stream]:
        """As `forward` on a commit and then on the canvas that follows it, with each matrix read once."""
        x, normed = torch.cat([commit[0], canvas[0]]), concatenate([commit[1], canvas[1]])
        assert isinstance(normed, Operand)
        x, dense, sparse = self._branches(ops, x, normed, rope, kv)
        rows = len(commit[0])
        return (
            self._end(ops, x[:rows], dense[:rows], sparse[:rows], True, after),
            self._end(ops, x[rows:], dense[rows:], sparse[rows:], False, after),
        )

    def _add_scalars(self) -> None:
        self.encoder_scalar, self.decoder_scalar = parameter(1), parameter(1)

    def _scalar(self, causal: bool) -> Tensor:
        return self.encoder_scalar if causal else self.decoder_scalar


class DiffusionGemma(Gemma4):
    config: DiffusionGemmaConfig

    def __init__(self, config: DiffusionGemmaConfig, ops: Ops) -> None:
        super().__init__(config, ops, DiffusionLayer)
        self.conditioning_in = parameter(config.hidden)
        self.conditioning_gate_up: Weight = parameter(2 * config.mlp_width, config.hidden)
        self.conditioning_down: Weight = parameter(config.hidden, config.mlp_width)
        self.encoder_layers: nn.ModuleList | None = None  # an adapter may change the two passes differently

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
        ops, layers = self.ops, [layer for layer in self.layers if isinstance(layer, DiffusionLayer)]
        first, *readers = (Reader(layer.attention_in, layer.qkv) for layer in layers)
        commit, canvas = ((x, ops.norm(x, first)) for x in (self.embed(committed), self._conditioned(ids, expected)))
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
        x = self.embed(ids) + self.ops.mlp(
            normed, self.conditioning_gate_up, self.conditioning_down, self.config.activation
        )
        return self.ops.unit_norm(x)

    def stack(self, causal: bool) -> list[Layer]:
        return [layer for layer in (causal and self.encoder_layers) or self.layers if isinstance(layer, Layer)]
