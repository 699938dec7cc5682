"""DFlash: a few Qwen3 layers that fill a block of masks in one pass, a diffusion model of a single step.

Its keys and values for the context are made from chosen layers of the target, whose embedding and head it borrows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfumato.cache import AttentionMetadata, KVStorage, PagedKVView
from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.names import EMBEDDING
from sfumato.checkpoint.gguf.settings import OwnKeys
from sfumato.checkpoint.settings import Json, flag, section, size
from sfumato.config import AttentionConfig, ModelConfig, check_integer, check_number
from sfumato.errors import OptionError
from sfumato.models.drafters.base import DraftConfig, DraftModel
from sfumato.models.family import Slot
from sfumato.models.layers import Model, Taps, parameter, plain
from sfumato.models.llama import LlamaConfig, LlamaLayer, Qwen3Family
from sfumato.ops import Ops, Reader
from sfumato.params import SamplingParams
from sfumato.quant import Mixed, Weight

_MASK_KEY, _MAX_LAYERS = "tokenizer.ggml.mask_token_id", 1024
_KNOWN = {"mask_token_id", "target_layer_ids", "block_size", "causal", "input_embedding_scale"}
_AFTER_THE_HEAD = {"output_multiplier", "final_logit_softcapping"}  # neither changes which token is the likeliest


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(LlamaConfig, DraftConfig):
    block_size: int = 16  # the last token, and a mask for each that is drafted
    mask_id: int = 0
    target_layers: tuple[int, ...] = ()
    target_depth: int | None = None  # the layers of the model that it was made for, where the file says
    is_causal: tuple[bool, ...] = ()  # for each layer, inside the block
    embedding_scale: float | None = None  # in place of the target's

    @property
    def max_draft(self) -> int:
        return self.block_size - 1

    @property
    def block(self) -> int:
        return self.block_size

    lookahead = two_way_rows = block

    @property
    def taps(self) -> tuple[int, ...]:
        return self.target_layers

    @property
    def cached_layers(self) -> tuple[AttentionConfig, ...]:
        return self.layers

    @property
    def attention_kinds(self) -> tuple[AttentionConfig, ...]:
        return *super().attention_kinds, replace(self.layers[0], heads=0)

    def mismatches(self, target: ModelConfig) -> Iterator[str]:
        yield from self._size_mismatches(target, self.hidden)
        depth = len(target.layers)
        if self.target_depth not in (None, depth):
            yield f"was made for {self.target_depth} layers, and the model has {depth}"
        elif max(self.target_layers) >= depth:
            yield f"reads layer {max(self.target_layers)}, and the model's are 0 to {depth - 1}"
        if self.block_size > target.lookahead:
            yield f"has blocks of {self.block_size}, and a pass of the model may have {target.lookahead} tokens"


class DFlashLayer(LlamaLayer):
    """The context needs no queries, so theirs is a matrix apart."""

    def __init__(self, config: DFlashConfig, attention: AttentionConfig) -> None:
        super().__init__(config, attention)
        self.queries: Weight = parameter(attention.widths[0], config.hidden)
        self.keys_values: Weight = parameter(sum(attention.widths[1:]), config.hidden)


class DFlash(DraftModel):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig, ops: Ops) -> None:
        self._layers = [DFlashLayer(config, attention) for attention in config.layers]
        super().__init__(config, ops, self._layers)
        self.context_projection: Weight = parameter(config.hidden, len(config.taps) * config.hidden)
        self.context_gain = parameter(config.hidden)

    def bind(self, target: Model) -> None:
        super().bind(target)
        self.set_weight("embedding", target.embedding)
        self.set_weight("untied_head", target.head)
        self.embedding_scale = self.config.embedding_scale or target.embedding_scale
        for n, layer in enumerate(self._layers):
            rest = layer.keys_values.parts if isinstance(layer.keys_values, Mixed) else (layer.keys_values,)
            self.set_weight(f"layers.{n}.qkv", Mixed((layer.queries, *rest)))

    def observe(self, taps: Taps, metadata: AttentionMetadata, storage: KVStorage) -> None:
        """Every layer takes its keys and values from the same mix of the taps, without its own norm."""
        ops, outputs = self.ops, torch.cat([taps.outputs[n] for n in self.config.taps], 1)
        reader = Reader(self.context_gain, self.context_gain)
        context = ops.norm(ops.linear(outputs, self.context_projection), reader)
        rope = self._rope_tables(outputs[:, 0].view(len(metadata.lengths), -1), metadata.lengths)
        for layer, pages in zip(self._layers, storage.draft_pages(metadata), strict=True):
            ops.store(ops.linear(context, layer.keys_values), layer.heads(rope)._replace(query_heads=0), pages)

    def states(
        self, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata, storage: KVStorage
    ) -> tuple[Tensor, Tensor]:
        """Each mask predicts its own position. The block's keys and values are scratch, as a canvas's are."""
        masks = tokens.new_full((len(tokens), self.config.max_draft), self.config.mask_id)
        ids = torch.cat([tokens[:, None], masks], 1)
        kv = [*map(PagedKVView, storage.draft_pages(metadata), self.config.is_causal)]
        states = plain(self._stack(self.embed(ids), self._rope_tables(ids, metadata.lengths), kv, causal=False))
        return states.view(*ids.shape, -1)[:, 1:], hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.target.logits(hidden)


class DFlashFamily(Qwen3Family):
    config_type, architectures, gguf_architecture = DFlashConfig, ("DFlashDraftModel",), "dflash"
    gguf_names = {  # noqa: RUF012
        **{theirs: ours.removeprefix("model.") for theirs, ours in Qwen3Family.gguf_names.items()},
        "fc.weight": "fc.weight",
        "enc.output_norm.weight": "hidden_norm.weight",
    }

    def model(self, config: LlamaConfig, ops: Ops) -> DFlash:
        assert isinstance(config, DFlashConfig)
        return DFlash(config, ops)

    def slots(self, config: LlamaConfig) -> Iterator[Slot]:
        assert isinstance(config, DFlashConfig)
        yield Slot("context_projection", {"fc.weight": (config.hidden, len(config.taps) * config.hidden)}, "dense")
        yield Slot("context_gain", {"hidden_norm.weight": (config.hidden,)})
        for slot in (slot for slot in super().slots(config) if slot.role != "embedding"):
            parts = [(name.removeprefix("model."), shape) for name, shape in slot.parts.items()]
            if slot.name.endswith(".qkv"):
                yield Slot(slot.name.replace("qkv", "queries"), dict(parts[:1]), slot.role)
                yield Slot(slot.name.replace("qkv", "keys_values"), dict(parts[1:]), slot.role)
            else:
                yield Slot(slot.name, dict(parts), slot.role)

    def config_from_json(self, root: Json) -> DFlashConfig:
        own = section(root, "dflash_config") if root.get("dflash_config") is not None else {}
        if unknown := [key for key, value in own.items() if value and key not in _KNOWN | _AFTER_THE_HEAD]:
            raise OptionError(f"dflash_config.{unknown[0]:.40} is not supported")
        given, kinds = root | own, root.get("layer_types")
        windowless = isinstance(kinds, list) and not flag(root, "use_sliding_window")
        stack = super().config_from_json(root | {"is_causal": None} | ({"layer_types": None} if windowless else {}))
        count, depth = len(stack.windows), size(root, "num_target_layers")
        sliding = [kind == "sliding_attention" for kind in kinds or ()] if windowless else map(bool, stack.windows)
        causal = next((flag(given, key) for key in ("is_causal", "causal") if given.get(key) is not None), None)
        spread = [round(1 + n * (depth - 4) / (count - 1)) for n in range(count)] if count > 1 else [depth // 2]
        return _completed(
            stack,
            block_size=("block_size", given.get("block_size", 16)),
            mask_id=("mask_token_id", given.get("mask_token_id")),
            taps=("target_layer_ids", given.get("target_layer_ids", spread), 0),
            scale=("input_embedding_scale", given.get("input_embedding_scale")),
            is_causal=tuple(one if causal is None else causal for one in sliding),
            target_depth=depth,
        )

    def config_from_keys(self, keys: Json, shapes: Shapes) -> DFlashConfig:
        own = OwnKeys(keys, "dflash")
        own.check_off({"sample_from_anchor": (False,), "attention.value_scale": (1,)})
        taken = (
            "attention.causal",
            "attention.sliding_window",
            "embedding_scale",
            "logit_scale",
            "final_logit_softcapping",
        )
        rest = {key: value for key, value in keys.items() if key.removeprefix(own.prefix) not in taken}
        tokens = keys.get("tokenizer.ggml.tokens")
        vocab = own.integer("vocab_size", len(tokens) if isinstance(tokens, list) else None)
        stack = super().config_from_keys(rest, {**shapes, EMBEDDING: (vocab,)})
        sliding = (False,) * len(stack.windows)
        if window := own.count("attention.sliding_window"):
            sliding = own.flags("attention.sliding_window_pattern", len(sliding))
        causal = own.values.get("attention.causal")
        return _completed(
            replace(stack, windows=tuple(window if one else None for one in sliding)),
            block_size=("dflash.block_size", own.values.get("block_size", 16)),
            mask_id=(_MASK_KEY, keys.get(_MASK_KEY)),
            taps=("dflash.target_layers", own.values.get("target_layers"), 1),
            scale=("dflash.embedding_scale", own.values.get("embedding_scale")),
            is_causal=tuple(one if causal is None else bool(causal) for one in sliding),
        )

    def to_keys(self, config: LlamaConfig, defaults: SamplingParams) -> Json:
        raise OptionError("a DFlash drafter cannot be written as GGUF")


def _completed(
    stack: LlamaConfig,
    block_size: tuple[str, object],
    mask_id: tuple[str, object],
    taps: tuple[str, object, int],
    scale: tuple[str, object],
    is_causal: tuple[bool, ...],
    target_depth: int | None = None,
) -> DFlashConfig:
    """Each setting comes with the file's name for it, and the taps with the number of the first layer."""
    assert isinstance(stack, DFlashConfig)
    name, layers, first = taps
    if not isinstance(layers, list) or not 0 < len(layers) <= _MAX_LAYERS:
        raise OptionError(f"{name} must be a list of layers, not {layers!r:.40}")
    if stack.attention.qkv_bias or stack.output_bias or stack.mlp_bias:
        raise OptionError("a DFlash drafter with biases is not supported")
    if len(is_causal) != len(stack.windows):
        raise OptionError(f"layer_types has {len(is_causal)} entries for {len(stack.windows)} layers")
    return replace(
        stack,
        block_size=check_integer(*block_size, 2, 256),
        mask_id=check_integer(*mask_id, 0, stack.vocab - 1),
        target_layers=tuple(check_integer(name, layer, first, _MAX_LAYERS) - first for layer in layers),
        target_depth=target_depth,
        is_causal=is_causal,
        embedding_scale=None if scale[1] is None else check_number(*scale, 1e-6, 1e6),
    )
