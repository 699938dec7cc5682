"""Gemma 4 as a causal language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfumato.models.gemma4.config import Gemma4Config
from sfumato.models.gemma4.layers import DenseLayer, MoeLayer, layers_of
from sfumato.models.layers import Model, parameter, plain
from sfumato.ops import Ops, Reader
from sfumato.quant import Blocks, Weight, take, unpack


class Gemma4(Model):
    config: Gemma4Config

    def __init__(self, config: Gemma4Config, ops: Ops, layer: type[MoeLayer] = MoeLayer) -> None:
        super().__init__(config, ops, layers_of(config, layer if config.experts else DenseLayer), config.tied_head)
        self.embedding_scale = self._root(config.hidden)
        if width := config.per_layer_width:
            self.per_layer_table: Weight = parameter(config.vocab, len(self.layers) * width)
            self.per_layer_projection: Weight = parameter(len(self.layers) * width, config.hidden)
            self.per_layer_gain, self._table_scale = parameter(width), self._root(width)

    def look_up(self, ids: Tensor) -> tuple[Tensor, ...]:
        """The per-layer table has gigabytes, of which a token needs one row."""
        if not self.config.per_layer_width:
            return ()
        return (unpack(self.per_layer_table, self.ops.dtype, ids.flatten()).to(self.ops.device),)

    def _per_layer(self, embedded: Tensor, looked_up: Sequence[Tensor], layers: int) -> Sequence[Tensor]:
        if not (width := self.config.per_layer_width) or not layers:
            return ()
        weight, rows = self.per_layer_projection, looked_up[0]
        if layers < len(self.layers) and isinstance(
            weight, Tensor | Blocks
        ):  # GGUF leaves it in 16 bits, which is slow
            weight, rows = take(weight, slice(layers * width)), rows[:, : layers * width]
        projected = self.ops.linear(embedded, weight) * self.config.hidden**-0.5
        normed = plain(self.ops.norm(projected.view(-1, width), Reader(self.per_layer_gain, self.per_layer_gain)))
        mixed = (normed + rows.reshape(-1, width) * self._table_scale) * 2**-0.5
        return mixed.view(len(embedded), -1, width).unbind(1)

    def _root(self, size: int) -> float:
        """Rounded to the weights' type, as in training: that of 2,816 is 53.0 in bfloat16, not 53.066."""
        return torch.tensor(size**0.5, device="cpu").to(self.ops.dtype).item()
