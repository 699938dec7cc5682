"""Gemma 4's assistants, also called MTP drafters: four small layers that attend to the target's own cache.

Each pass turns a token and a hidden state into the next of each. Nothing is stored, so every pass of a draft attends
from the same position to the same keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sfumato.cache import AttentionMetadata, KVStorage
from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.settings import OwnKeys
from sfumato.checkpoint.settings import Json, flag, section, size
from sfumato.config import AttentionConfig, ModelConfig, check_integer
from sfumato.errors import OptionError
from sfumato.models.drafters.base import DraftConfig, DraftModel
from sfumato.models.family import Family, Slot
from sfumato.models.gemma4 import DenseLayer, Gemma4Config, gguf
from sfumato.models.gemma4.folder import FIXED, stack_from_json
from sfumato.models.gemma4.layers import layers_of
from sfumato.models.gemma4.slots import layer_slots, outer_slots
from sfumato.models.layers import Model, parameter, plain
from sfumato.ops import Ops
from sfumato.ops.ranking import highest
from sfumato.quant import FORMATS, Weight, bytes_a_value, concatenate, pack, unpack

_ORDERING = "masked_embedding.token_ordering"
_COARSE, _RESCORED, _SLICE = "q4_0", 16, 4096  # see `Assistant.coarse_head`; rows packed at a time


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(Gemma4Config, DraftConfig):
    target_hidden: int
    centroids: int = 0  # clusters of the vocabulary. With any, only the tokens of the best few are scored
    top_centroids: int = 0

    @property
    def max_draft(self) -> int:
        return 15

    @property
    def cpu_bytes(self) -> int:
        return 0 if self.centroids else int(self.vocab * self.hidden * bytes_a_value(_COARSE))

    def check(self) -> None:
        if self.own_layers or self.experts or self.per_layer_width:
            raise OptionError(
                "an assistant's layers must all share a cache, and have no experts or per-layer embeddings"
            )

    def mismatches(self, target: ModelConfig) -> Iterator[str]:
        if not isinstance(target, Gemma4Config):
            yield "is a Gemma 4 assistant, and the model is neither Gemma 4 nor DiffusionGemma"
            return
        yield from self._size_mismatches(target, self.target_hidden)
        for own in self.attention_kinds:
            theirs = [_cache_of(kind) for kind in target.attention_kinds if bool(kind.window) == bool(own.window)]
            if _cache_of(own) not in theirs:
                yield f"reads a cache of {_cache_of(own)}, and the model has {theirs[0] if theirs else 'none such'}"


def _cache_of(kind: AttentionConfig) -> str:
    reach = f"a window of {kind.window:,}" if kind.window else "no window"
    return f"{kind.kv_heads} heads of {kind.head_size} with {reach} and RoPE base {kind.rope_base:g}"


class Assistant(DraftModel):
    config: AssistantConfig
    # The head is two thirds of what a CPU reads for a token. So a 4-bit copy picks a few ids, which the head scores.
    coarse_head: Weight | None = None

    def __init__(self, config: AssistantConfig, ops: Ops) -> None:
        super().__init__(config, ops, layers_of(config, DenseLayer))  # its embedding serves only as a head
        self.pre_projection: Weight = parameter(config.hidden, 2 * config.target_hidden)
        self.post_projection: Weight = parameter(config.target_hidden, config.hidden)
        if config.centroids:
            self.centroids: Weight = parameter(config.centroids, config.hidden)
            self.ordering = parameter(config.vocab)  # the ids of each cluster in turn

    def bind(self, target: Model) -> None:
        super().bind(target)
        last = {kind.window: n for n, kind in enumerate(target.config.layers)}
        self._sources = [last[kind.window] for kind in self.config.layers]
        if self.config.centroids and not torch.equal(
            self.ordering.sort().values.cpu(), torch.arange(self.config.vocab)
        ):
            raise OptionError(f"{_ORDERING} must hold each token id once")
        config, is_fine = self.config, self.embedding.nbytes >= self.embedding.shape.numel()
        if self.ops.name == "cpu" and is_fine and not config.centroids and not config.hidden % FORMATS[_COARSE].values:
            rows = (slice(first, first + _SLICE) for first in range(0, config.vocab, _SLICE))
            parts = [pack(unpack(self.embedding, torch.float32, some), _COARSE) for some in rows]
            self.coarse_head = self.ops.adopt(concatenate(parts), "embedding")

    @property
    def scanned_head(self) -> Weight | None:
        return self.coarse_head or (None if self.config.centroids else self.head)

    def states(
        self, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata, storage: KVStorage
    ) -> tuple[Tensor, Tensor]:
        x = self.ops.linear(torch.cat([self.target.embed(tokens), hidden], 1), self.pre_projection)
        # Its query is turned for the token's own position, and sees what the position before it saw.
        rope = self._rope_tables(tokens[:, None], metadata.lengths)
        kv = storage.views(metadata._replace(lengths=metadata.lengths - 1), causal=True)
        states = plain(self._stack(x, rope, [kv[n] for n in self._sources], causal=True))
        return states[:, None], self.ops.linear(states, self.post_projection)

    def choose(self, states: Tensor) -> Tensor:
        if not self.config.centroids and self.coarse_head is None:
            return super().choose(states)
        ids, logits = self.shortlist(states)
        return ids.gather(1, logits.argmax(1, keepdim=True))[:, 0]

    def shortlist(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The ids that the centroids or the coarse head favour, and their logits."""
        if self.coarse_head is None:
            clusters = self.ops.linear(states, self.centroids).topk(self.config.top_centroids).indices
            ids = self.ordering.view(self.config.centroids, -1)[clusters].flatten(1)
        else:
            ids = highest(self.ops.logits(states, self.coarse_head, None), _RESCORED)
        rows = self.ops.embed(ids.flatten(), self.embedding).view(*ids.shape, -1)
        return ids, (rows @ states[:, :, None])[:, :, 0]


class AssistantFamily(Family[AssistantConfig]):
    config_type = AssistantConfig
    model_type, aliases = "gemma4_assistant", ("gemma4_unified_assistant",)
    integer_tensors = frozenset({_ORDERING})
    gguf_architecture = "gemma4-assistant"
    gguf_names = gguf.tensor_names("model") | {
        f"nextn.{name}_projection.weight": f"{name}_projection.weight" for name in ("pre", "post")
    }

    with_rope_divisors = staticmethod(gguf.with_rope_divisors)

    def model(self, config: AssistantConfig, ops: Ops) -> Assistant:
        return Assistant(config, ops)

    def slots(self, config: AssistantConfig) -> Iterator[Slot]:
        yield from outer_slots(config, "model")
        yield Slot("pre_projection", {"pre_projection.weight": (config.hidden, 2 * config.target_hidden)}, "dense")
        yield Slot("post_projection", {"post_projection.weight": (config.target_hidden, config.hidden)}, "dense")
        if config.centroids:
            yield Slot("centroids", {"masked_embedding.centroids.weight": (config.centroids, config.hidden)}, "dense")
            yield Slot("ordering", {_ORDERING: (config.vocab,)}, holds_ids=True)
        for n in range(len(config.is_sliding)):
            yield from layer_slots(config, "model", n)

    def config_from_json(self, root: Json) -> AssistantConfig:
        text = {"hidden_size_per_layer_input": 0} | section(root, "text_config")
        text["num_kv_shared_layers"] = text.get("num_kv_shared_layers") or text.get("num_hidden_layers")
        fields: Json = stack_from_json(root, text, FIXED | {"tie_word_embeddings": True}) | {"soft_cap": None}
        if flag(root, "use_ordered_embeddings"):
            fields["centroids"] = count = size(root, "num_centroids", 2048)
            top = root.get("centroid_intermediate_top_k", 32)
            fields["top_centroids"] = check_integer("centroid_intermediate_top_k", top, 1, count)
            if fields["vocab"] % count:
                raise OptionError(f"num_centroids, {count:,}, must divide vocab_size, {fields['vocab']:,}")
        (config := AssistantConfig(**fields, target_hidden=size(root, "backbone_hidden_size"))).check()
        return config

    def config_from_keys(self, keys: Json, shapes: Shapes) -> AssistantConfig:
        """llama.cpp's converter drops the centroids, so these score the whole vocabulary."""
        own = OwnKeys(keys, "gemma4-assistant")
        fields: Json = gguf.stack_from_keys(own, shapes) | {"soft_cap": None}
        fields["shared_layers"] = len(fields["is_sliding"])
        (config := AssistantConfig(**fields, target_hidden=own.integer("embedding_length_out"))).check()
        return config
