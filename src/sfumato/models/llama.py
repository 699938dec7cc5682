"""The Llama block, and the dense models that are made of it: Llama, Qwen2 and Qwen3.

x += attention(norm(x)), then x += down(SiLU(gate) * up) of norm(x). Qwen2 adds biases to queries, keys and values,
and Qwen3 a norm to each query and key head.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfumato.checkpoint import Checkpoint, sampling
from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.names import ROPE_DIVISORS
from sfumato.checkpoint.gguf.settings import OwnKeys, with_prefix
from sfumato.checkpoint.settings import Json, check_heads, flag, size
from sfumato.config import AttentionConfig, ModelConfig, check_integer, check_number
from sfumato.errors import OptionError
from sfumato.models.family import HEAD, Family, Slot, is_tied
from sfumato.models.layers import KVView, Layer, Model, parameter
from sfumato.models.rope import RopeScaling, RopeTables, rope_from_json, scaling_from_keys, scaling_to_keys
from sfumato.ops import Operand, Ops, Reader
from sfumato.params import SamplingParams
from sfumato.quant import Weight

_EMBEDDING = "model.embed_tokens.weight"
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GGUF_NAMES = {
    "token_embd.weight": _EMBEDDING,
    "output_norm.weight": "model.norm.weight",
    "output.weight": HEAD,
} | {
    f"blk.{{}}.{theirs}.{field}": f"model.layers.{{}}.{ours}.{field}"
    for theirs, ours in _LAYER_NAMES.items()
    for field in ("weight", "bias")
}
# What other models of these GGUF architectures switch on, and the values that leave it off.
_OFF: dict[str, tuple[object, ...]] = {
    "expert_count": (0,),
    "attention.causal": (True,),
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "pooling_type": (0,),
}


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(ModelConfig):
    attention: AttentionConfig  # with `rope_scaling` applied
    windows: tuple[int | None, ...]  # one for each layer; None where it sees the whole context
    rope_scaling: RopeScaling | None = None
    tied_head: bool = False
    head_may_be_tied: bool = False  # config.json ties it, yet one is stored, as in the small Qwen3 releases
    output_bias: bool = False
    mlp_bias: bool = False

    @property
    def layers(self) -> tuple[AttentionConfig, ...]:
        kinds = {window: replace(self.attention, window=window) for window in set(self.windows)}
        return tuple(kinds[window] for window in self.windows)


class Qwen2Config(LlamaConfig):
    pass


class Qwen3Config(LlamaConfig):
    pass


class LlamaLayer(Layer):
    def __init__(self, config: LlamaConfig, attention: AttentionConfig, mlp_width: int | None = None) -> None:
        super().__init__(config.hidden, attention)
        self.activation, hidden = config.activation, config.hidden
        width = config.mlp_width if mlp_width is None else mlp_width
        self.output_bias = parameter(hidden) if config.output_bias else None
        self.mlp_in = parameter(hidden)
        self.mlp_gate_up: Weight = parameter(2 * width, hidden)
        self.mlp_down: Weight = parameter(hidden, width)
        self.mlp_gate_up_bias = parameter(2 * width) if config.mlp_bias else None
        self.mlp_down_bias = parameter(hidden) if config.mlp_bias else None

    def forward(
        self, ops: Ops, x: Tensor, normed: Operand, rope: RopeTables, kv: KVView, causal: bool, after: Reader
    ) -> tuple[Tensor, Operand]:
        branch = ops.linear(kv.attend(ops, self.project(ops, normed, rope), self.heads(rope), self.output), self.output)
        if self.output_bias is not None:
            branch = branch + self.output_bias
        x, inputs = ops.add_and_norm(x, branch, None, self.mlp_readers())
        x, (normed,) = ops.add_and_norm(x, self.feed_forward(ops, *inputs), None, (after,))
        return x, normed

    def mlp_readers(self) -> list[Reader]:
        return [Reader(self.mlp_in, self.mlp_gate_up)]

    def feed_forward(self, ops: Ops, normed: Operand, *_: Operand) -> Tensor:
        if self.mlp_gate_up_bias is None or self.mlp_down_bias is None:
            return ops.mlp(normed, self.mlp_gate_up, self.mlp_down, self.activation)
        gate_up = ops.linear(normed, self.mlp_gate_up) + self.mlp_gate_up_bias  # too rare to fuse
        return ops.linear(ops.gate(gate_up, self.activation), self.mlp_down) + self.mlp_down_bias


class LlamaFamily(Family[LlamaConfig]):
    config_type: type[LlamaConfig] = LlamaConfig
    model_type = "llama"
    architectures: tuple[str, ...] = ("LlamaForCausalLM", "LLaMAForCausalLM")
    gguf_architecture: str = "llama"
    gguf_names = _GGUF_NAMES

    qk_norm = False
    interleaved_in_gguf = True  # llama.cpp's RoPE turns neighbours here, so its converter reorders query and key rows

    def model(self, config: LlamaConfig, ops: Ops) -> Model:
        return Model(config, ops, (LlamaLayer(config, attention) for attention in config.layers), config.tied_head)

    def slots(self, config: LlamaConfig) -> Iterator[Slot]:
        hidden, attention = config.hidden, config.attention
        yield Slot("embedding", {_EMBEDDING: (config.vocab, hidden)}, "embedding")
        if not config.tied_head:
            yield Slot("untied_head", {HEAD: (config.vocab, hidden)}, "embedding")
        yield Slot("final_gain", {"model.norm.weight": (hidden,)})
        for n in range(len(config.windows)):
            ours, theirs = f"layers.{n}", f"model.layers.{n}"
            qkv = {f"{theirs}.self_attn.{part}": rows for part, rows in zip("qkv", attention.widths, strict=True)}
            yield Slot(f"{ours}.attention_in", {f"{theirs}.input_layernorm.weight": (hidden,)})
            yield from _linear(f"{ours}.qkv", qkv, hidden, attention.qkv_bias)
            if attention.qk_norm:
                yield Slot(f"{ours}.query_gain", {f"{theirs}.self_attn.q_norm.weight": (attention.head_size,)})
                yield Slot(f"{ours}.key_gain", {f"{theirs}.self_attn.k_norm.weight": (attention.head_size,)})
            output = {f"{theirs}.self_attn.o": hidden}
            yield from _linear(f"{ours}.output", output, attention.widths[0], config.output_bias)
            yield Slot(f"{ours}.mlp_in", {f"{theirs}.post_attention_layernorm.weight": (hidden,)})
            yield from self.mlp_slots(config, n, f"{theirs}.mlp")

    def mlp_slots(self, config: LlamaConfig, n: int, theirs: str) -> Iterator[Slot]:
        hidden, width, bias = config.hidden, config.mlp_widths[n], config.mlp_bias
        yield from _linear(f"layers.{n}.mlp_gate_up", {f"{theirs}.gate": width, f"{theirs}.up": width}, hidden, bias)
        yield from _linear(f"layers.{n}.mlp_down", {f"{theirs}.down": hidden}, width, bias)

    # Folders

    def config_from_json(self, root: Json) -> LlamaConfig:
        if (activation := root.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise OptionError(f"hidden_act = {activation!r:.40} is not supported; only 'silu' is")
        if root.get("is_causal") is False or root.get("use_bidirectional_attention"):
            raise OptionError("bidirectional attention (is_causal, use_bidirectional_attention) is not supported")
        hidden, heads = size(root, "hidden_size"), size(root, "num_attention_heads")
        kv_heads, head_size = size(root, "num_key_value_heads", heads), self.head_size(root, hidden // heads)
        check_heads(heads, kv_heads, head_size)
        context = size(root, "max_position_embeddings")
        (base, scaling), (qkv_bias, output_bias, mlp_bias) = rope_from_json(root, context), self.biases(root)
        attention = AttentionConfig(heads, kv_heads, head_size, base, qkv_bias=qkv_bias, qk_norm=self.qk_norm)
        config = self.config_type(
            vocab=size(root, "vocab_size"),
            hidden=hidden,
            mlp_width=size(root, "intermediate_size"),
            max_context=context,
            eps=check_number("rms_norm_eps", root.get("rms_norm_eps", 1e-6), 0, 1),
            attention=attention,
            windows=self.windows(root, check_integer("num_hidden_layers", root.get("num_hidden_layers"), 1, 1024)),
            tied_head=flag(root, "tie_word_embeddings"),
            output_bias=output_bias,
            mlp_bias=mlp_bias,
        )
        return _scaled(config, scaling)

    def head_size(self, root: Json, usual: int) -> int:
        return size(root, "head_dim", usual)

    def biases(self, root: Json) -> tuple[bool, bool, bool]:
        """On queries, keys and values; on attention's output; in the MLP."""
        return flag(root, "attention_bias"), flag(root, "attention_bias"), flag(root, "mlp_bias")

    def windows(self, root: Json, layers: int) -> tuple[int | None, ...]:
        return (None,) * layers

    def ignores(self, name: str) -> bool:
        return name.endswith(".rotary_emb.inv_freq")  # older transformers saved it, and none reads it

    def with_tensors(self, config: LlamaConfig, names: Collection[str]) -> LlamaConfig:
        return replace(config, tied_head=False, head_may_be_tied=config.tied_head) if HEAD in names else config

    def config_to_load(self, checkpoint: Checkpoint) -> ModelConfig:
        config = checkpoint.config
        if not isinstance(config, LlamaConfig) or not config.head_may_be_tied:
            return config
        return replace(config, tied_head=is_tied(checkpoint, _EMBEDDING))

    # GGUF

    def config_from_keys(self, keys: Json, shapes: Shapes) -> LlamaConfig:
        own = OwnKeys(keys, self.gguf_architecture)
        own.check_off(_OFF)
        layers, context = [True] * own.integer("block_count", most=1024), own.integer("context_length")
        if 0 < own.number("attention.sliding_window", 0, 1 << 32, default=0) < context:
            raise OptionError(
                f"{own.prefix}attention.sliding_window is not supported: GGUF does not say in which layers"
            )
        hidden, heads = own.integer("embedding_length"), own.shared("attention.head_count", layers)
        kv_heads = own.shared("attention.head_count_kv", layers, heads)
        check_heads(heads, kv_heads, head_size := own.head_size(default=hidden // heads))
        base, biased = own.number("rope.freq_base", 2, 1e30, default=1e4), "blk.0.attn_q.bias" in shapes
        config = self.config_type(
            vocab=own.vocab(shapes),
            hidden=hidden,
            mlp_width=own.shared("feed_forward_length", layers),
            max_context=context,
            eps=own.number("attention.layer_norm_rms_epsilon", 0, 1),
            attention=AttentionConfig(heads, kv_heads, head_size, base, qkv_bias=biased, qk_norm=self.qk_norm),
            windows=(None,) * len(layers),
            tied_head="output.weight" not in shapes,
            output_bias="blk.0.attn_output.bias" in shapes,
            mlp_bias="blk.0.ffn_down.bias" in shapes,
        )
        return _scaled(config, scaling_from_keys(own, context))

    def with_rope_divisors(self, config: LlamaConfig, divisors: Tensor) -> LlamaConfig:
        if divisors.shape != (pairs := config.attention.head_size // 2,) or not (divisors > 0).all():
            raise OptionError(f"{ROPE_DIVISORS} must hold {pairs} positive divisors, one for each pair of a head")
        if config.rope_scaling:
            raise OptionError(f"{ROPE_DIVISORS} together with {config.rope_scaling.type} scaling is not supported")
        return replace(config, attention=replace(config.attention, rope_divisors=tuple(divisors.tolist())))

    def rope_divisors(self, config: LlamaConfig) -> Tensor | None:
        divisors = config.attention.rope_divisors
        return torch.tensor(divisors) if divisors and not scaling_to_keys(config.rope_scaling) else None

    def to_keys(self, config: LlamaConfig, defaults: SamplingParams) -> Json:
        if config.window:
            raise OptionError(f"a {self.model_type} model with sliding windows cannot be written as GGUF")
        attention = config.attention
        own = {
            "block_count": len(config.windows),
            "context_length": config.max_context,
            "embedding_length": config.hidden,
            "feed_forward_length": config.mlp_width,
            "vocab_size": config.vocab,
            "attention.head_count": attention.heads,
            "attention.head_count_kv": attention.kv_heads,
            "attention.layer_norm_rms_epsilon": float(config.eps),
            "rope.freq_base": float(attention.rope_base),
            **dict.fromkeys(("attention.key_length", "attention.value_length"), attention.head_size),
            "rope.dimension_count": attention.head_size,
        }
        keys = with_prefix(own | scaling_to_keys(config.rope_scaling), self.gguf_architecture)
        return keys | sampling.to_keys(defaults)

    def gguf_row_order(self, config: LlamaConfig, name: str) -> Tensor | None:
        queries, keys, _ = config.attention.widths
        rows = queries if ".q_proj." in name else keys if ".k_proj." in name else None
        if rows is None or not self.interleaved_in_gguf:
            return None
        return torch.arange(rows).view(-1, 2, config.attention.head_size // 2).mT.flatten()


class Qwen2Family(LlamaFamily):
    config_type: type[LlamaConfig] = Qwen2Config
    model_type, architectures, gguf_architecture = "qwen2", ("Qwen2ForCausalLM",), "qwen2"
    interleaved_in_gguf = False

    def biases(self, root: Json) -> tuple[bool, bool, bool]:
        return True, False, False

    def windows(self, root: Json, layers: int) -> tuple[int | None, ...]:
        """Most releases state a `sliding_window` that they do not use."""
        used = flag(root, "use_sliding_window") and root.get("sliding_window", 4096) is not None
        window = size(root, "sliding_window", 4096) if used else None
        if (kinds := root.get("layer_types")) is None:
            first = check_integer("max_window_layers", root.get("max_window_layers", 28), 0, 1 << 24) if used else 0
            return tuple(window if n >= first else None for n in range(layers))
        if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (_SLIDING, _FULL) for kind in kinds):
            raise OptionError(f"layer_types must list {_SLIDING!r} or {_FULL!r} for each of the {layers} layers")
        if _SLIDING in kinds and not used:
            raise OptionError("layer_types has sliding layers, but use_sliding_window or sliding_window is not set")
        return tuple(window if kind == _SLIDING else None for kind in kinds)

    def to_keys(self, config: LlamaConfig, defaults: SamplingParams) -> Json:
        """What llama.cpp does not read for these architectures is not written."""
        if self.rope_divisors(config) is not None or config.output_bias:
            what = "attention_bias" if config.output_bias else "llama3's RoPE scaling"
            raise OptionError(f"a {self.model_type} model with {what} cannot be written as GGUF")
        return super().to_keys(config, defaults)


class Qwen3Family(Qwen2Family):
    config_type: type[LlamaConfig] = Qwen3Config
    model_type, architectures, gguf_architecture = "qwen3", ("Qwen3ForCausalLM",), "qwen3"
    qk_norm = True

    def head_size(self, root: Json, usual: int) -> int:
        return size(root, "head_dim", 128)

    def biases(self, root: Json) -> tuple[bool, bool, bool]:
        return flag(root, "attention_bias"), flag(root, "attention_bias"), False


def _linear(ours: str, rows: dict[str, int], columns: int, bias: bool) -> Iterator[Slot]:
    yield Slot(ours, {f"{name}_proj.weight": (count, columns) for name, count in rows.items()}, "dense")
    if bias:
        yield Slot(f"{ours}_bias", {f"{name}_proj.bias": (count,) for name, count in rows.items()})


def _scaled(config: LlamaConfig, scaling: RopeScaling | None) -> LlamaConfig:
    if scaling is None:
        return config
    # Qwen's recipe for YaRN adds the scaling and leaves the stated context as it was.
    stretched = min(int(scaling.original_context * scaling.factor), 1 << 24) if scaling.type == "yarn" else 0
    attention, context = scaling.applied(config.attention), max(config.max_context, stretched)
    return replace(config, attention=attention, rope_scaling=scaling, max_context=context)
