"""What every network has: an embedding, a stack of layers that attend through a cache, and a head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from sfumato.cache import PagedKVView
from sfumato.config import AttentionConfig, ModelConfig
from sfumato.models.rope import RopeTables, rope_tables
from sfumato.ops import ExpertCache, Heads, Operand, Ops, Reader
from sfumato.ops.reference import frequencies
from sfumato.quant import Weight


class KVView(Protocol):
    """What one layer's rows may attend to: the paged cache when generating, plain tensors when training."""

    def attend(self, ops: Ops, projected: Tensor, heads: Heads, reader: Weight) -> Operand: ...


@dataclass
class Taps:
    """The outputs of chosen layers, which a pass leaves here for a drafter."""

    layers: Sequence[int]
    outputs: dict[int, Tensor] = field(default_factory=dict)


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class Layer(nn.Module):
    """The weights of attention. A family adds the rest, and `forward`."""

    def __init__(self, hidden: int, attention: AttentionConfig) -> None:
        super().__init__()
        self.attention, self.attention_in = attention, parameter(hidden)
        self.qkv: Weight = parameter(sum(attention.widths), hidden)
        self.qkv_bias = parameter(sum(attention.widths)) if attention.qkv_bias else None
        self.query_gain = parameter(attention.head_size) if attention.qk_norm else None
        self.key_gain = parameter(attention.head_size) if attention.qk_norm and not attention.shares_kv else None
        self.output: Weight = parameter(hidden, attention.widths[0])

    def project(self, ops: Ops, normed: Operand, rope: RopeTables) -> Tensor:
        """Queries, keys and values, before their norms and RoPE."""
        return ops.linear(normed, self.qkv)

    def heads(self, rope: RopeTables) -> Heads:
        return Heads.of(self.attention, *rope[self.attention], self.query_gain, self.key_gain, self.qkv_bias)

    def forward(
        self, ops: Ops, x: Tensor, normed: Operand, rope: RopeTables, kv: KVView, causal: bool, after: Reader
    ) -> tuple[Tensor, Operand]:
        """The stream `x` [R, H] travels with its norm, because the op that ends a layer also norms it for `after`."""
        raise NotImplementedError


class Model(nn.Module):
    """A causal language model. Weights are left unset: `models.weights` fills them."""

    has_adapter = False
    embedding_scale = 1.0
    expert_cache: ExpertCache | None = None  # where some experts stay in host memory

    def __init__(self, config: ModelConfig, ops: Ops, layers: Iterable[Layer], tied_head: bool = True) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.embedding: Weight = parameter(config.vocab, config.hidden)
        self.layers = nn.ModuleList(layers)
        self.final_gain = parameter(config.hidden)
        self.untied_head: Weight | None = None if tied_head else parameter(config.vocab, config.hidden)
        self.frequencies = {kind: frequencies(kind).to(ops.device) for kind in set(config.layers)}
        self._last_cached = max((n for n, kind in enumerate(config.layers) if not kind.shares_kv), default=0)

    @property
    def head(self) -> Weight:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def scanned_head(self) -> Weight | None:
        """The one that is read whole to choose a token, if any is."""
        return self.head

    def get_weight(self, name: str) -> Weight:
        path, _, name = name.rpartition(".")
        return getattr(self.get_submodule(path), name)

    def set_weight(self, name: str, weight: Weight) -> None:
        """Frozen. A packed weight is not a parameter, so the old one has to go first."""
        path, _, name = name.rpartition(".")
        owner = self.get_submodule(path)
        delattr(owner, name)
        setattr(owner, name, nn.Parameter(weight, requires_grad=False) if isinstance(weight, Tensor) else weight)

    def look_up(self, ids: Tensor) -> tuple[Tensor, ...]:
        """What a causal pass needs from a table that stays on the host, as `ids` do. It goes last among its inputs."""
        return ()

    def embed(self, ids: Tensor) -> Tensor:
        rows = self.ops.embed(ids.flatten(), self.embedding)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def encode(
        self,
        ids: Tensor,
        starts: Tensor,
        kv: Sequence[KVView],
        *looked_up: Tensor,
        taps: Taps | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        """Tokens [B, T] that begin at positions `starts` [B] -> final hidden states [R, H].

        An image's `features` [R, H] take the place of their embeddings.
        """
        x = self.embed(ids) if features is None else features
        return plain(
            self._stack(x, self._rope_tables(ids, starts), kv, True, self._per_layer(x, looked_up, len(kv)), taps)
        )

    def prefill(
        self,
        ids: Tensor,
        starts: Tensor,
        kv: Sequence[PagedKVView],
        *looked_up: Tensor,
        taps: Taps | None = None,
        features: Tensor | None = None,
    ) -> None:
        """As `encode`, for the keys and values and the taps alone. So it ends once the last of those is made."""
        x = self.embed(ids) if features is None else features
        rope, n = self._rope_tables(ids, starts), self._last_cached
        whole = max(n, max(taps.layers) + 1) if taps else n
        normed = self._stack(x, rope, kv[:whole], True, self._per_layer(x, looked_up, whole), taps)
        if whole == n:
            last = self.stack(causal=True)[n]
            self.ops.store(last.project(self.ops, normed, rope), last.heads(rope), kv[n].pages)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ops.logits(hidden, self.head, self.config.soft_cap)

    def stack(self, causal: bool) -> list[Layer]:
        return [layer for layer in self.layers if isinstance(layer, Layer)]

    def _per_layer(self, embedded: Tensor, looked_up: Sequence[Tensor], layers: int) -> Sequence[Tensor]:
        """One more input for each of the first `layers`, in a model that has those."""
        return ()

    def _rope_tables(self, ids: Tensor, starts: Tensor) -> RopeTables:
        if self.ops.is_lazy:  # MLX makes its own, from the positions
            return dict.fromkeys(self.frequencies, (starts, starts))
        positions = (starts[:, None] + torch.arange(ids.shape[1], device=ids.device)).view(-1, 1).float()
        angles = {kind: positions * each for kind, each in self.frequencies.items()}
        return {kind: rope_tables(angle, kind.rope_magnitude) for kind, angle in angles.items()}

    def _stack(
        self,
        x: Tensor,
        rope: RopeTables,
        kv: Sequence[KVView],
        causal: bool,
        per_layer: Sequence[Tensor] = (),
        taps: Taps | None = None,
    ) -> Operand:
        """Runs as many layers as have a `kv`, and gives the stream normed for whatever reads it next."""
        layers = self.stack(causal)
        first, *readers = (Reader(layer.attention_in, layer.qkv) for layer in layers)
        readers.append(Reader(self.final_gain, self.head))
        normed = self.ops.norm(x, first)
        for n, (layer, layer_kv, after) in enumerate(zip(layers, kv, readers, strict=False)):
            x, normed = layer(self.ops, x, normed, rope, layer_kv, causal, after, *per_layer[n : n + 1])
            if taps and n in taps.layers:
                taps.outputs[n] = x
        return normed


def plain(hidden: Operand) -> Tensor:
    assert isinstance(hidden, Tensor)  # the head, which reads it, is never FP8
    return hidden
