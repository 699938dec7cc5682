"""A Gemma 4 stack in GGUF, in both directions. The values are a folder's: nothing is shifted or permuted."""

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.header import Keys
from sfumato.checkpoint.gguf.names import ROPE_DIVISORS
from sfumato.checkpoint.gguf.settings import OwnKeys
from sfumato.checkpoint.settings import check_heads
from sfumato.config import AttentionConfig, check_integer
from sfumato.errors import OptionError
from sfumato.models.gemma4.config import Gemma4Config, gemma_attention

Config = TypeVar("Config", bound=Gemma4Config)

_MODEL = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "per_layer_token_embd.weight": "embed_tokens_per_layer.weight",
    "per_layer_model_proj.weight": "per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "per_layer_projection_norm.weight",
}
_LAYER = {
    "attn_q.weight": "self_attn.q_proj.weight",
    "attn_k.weight": "self_attn.k_proj.weight",
    "attn_v.weight": "self_attn.v_proj.weight",
    "attn_output.weight": "self_attn.o_proj.weight",
    "attn_q_norm.weight": "self_attn.q_norm.weight",
    "attn_k_norm.weight": "self_attn.k_norm.weight",
    "attn_norm.weight": "input_layernorm.weight",
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    "post_ffw_norm.weight": "post_feedforward_layernorm.weight",
    "post_ffw_norm_1.weight": "post_feedforward_layernorm_1.weight",
    "post_ffw_norm_2.weight": "post_feedforward_layernorm_2.weight",
    "ffn_gate.weight": "mlp.gate_proj.weight",
    "ffn_up.weight": "mlp.up_proj.weight",
    "ffn_down.weight": "mlp.down_proj.weight",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_gate_exps.weight": "experts.gate_proj",
    "ffn_up_exps.weight": "experts.up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",  # despite its name, no part of the quantisation
    "inp_gate.weight": "per_layer_input_gate.weight",
    "proj.weight": "per_layer_projection.weight",
    "post_norm.weight": "post_per_layer_input_norm.weight",
    "layer_output_scale.weight": "layer_scalar",
}
_EXPERT_SIZES = {"experts": "expert_count", "top_k": "expert_used_count", "expert_width": "expert_feed_forward_length"}
SHARED, PER_LAYER = "attention.shared_kv_layers", "embedding_length_per_layer_input"
# What other architectures switch on with these keys, and the values that leave it off.
_OFF: dict[str, tuple[object, ...]] = {
    "attention.scale": (0, 1),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "expert_weights_scale": (0, 1),
    "expert_weights_norm": (True,),
    "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
}
_STILL = 1e30  # a frequency divided by this does not turn at any position


def tensor_names(root: str) -> dict[str, str]:
    names = {theirs: f"{root}.{ours}" for theirs, ours in _MODEL.items()}
    return names | {f"blk.{{}}.{theirs}": f"{root}.layers.{{}}.{ours}" for theirs, ours in _LAYER.items()}


def stack_from_keys(own: OwnKeys, shapes: Shapes) -> Keys:
    """A `Gemma4Config`'s fields, all but the share of a global head that turns: see `with_rope_divisors`."""
    own.check_off(_OFF)
    vocab, count = own.vocab(shapes), own.integer("block_count", most=1024)
    is_sliding, every = own.flags("attention.sliding_window_pattern", count), [True] * count
    if not all(is_sliding) and ROPE_DIVISORS not in shapes:
        raise OptionError(f"it lacks tensor {ROPE_DIVISORS}")
    experts = dict.fromkeys(_EXPERT_SIZES, 0)
    if own.values.get("expert_count") or "blk.0.ffn_gate_inp.weight" in shapes:
        experts = {ours: own.shared(theirs, every) for ours, theirs in _EXPERT_SIZES.items()}
        check_integer(f"{own.prefix}expert_used_count", experts["top_k"], 1, experts["experts"])
    first_shared = count - own.count(SHARED, count)
    width = own.shared("feed_forward_length", [n < first_shared for n in range(count)])
    shared_width = own.shared("feed_forward_length", [n >= first_shared for n in range(count)])
    # No key says whether global layers have a value projection.
    has_values = any(f"blk.{n}.attn_v.weight" in shapes for n, sliding in enumerate(is_sliding) if not sliding)
    return experts | {
        "vocab": vocab,
        "hidden": own.shared("embedding_length", every),
        "mlp_width": width,
        "max_context": own.shared("context_length", every),
        "sliding": _attention(own, "_swa", list(is_sliding), own.integer("attention.sliding_window")),
        "full": replace(_attention(own, "", [not one for one in is_sliding]), keys_as_values=not has_values),
        "is_sliding": is_sliding,
        "shared_layers": count - first_shared,
        "shared_mlp_width": 0 if shared_width == width else shared_width,
        "per_layer_width": own.count(PER_LAYER, 1 << 16),
        "tied_head": "output.weight" not in shapes,
        "split_experts": "blk.0.ffn_gate_exps.weight" in shapes,
        "soft_cap": own.number("final_logit_softcapping", 0, 1e9, default=30.0) or None,
        "eps": own.number("attention.layer_norm_rms_epsilon", 0, 1),
    }


def with_rope_divisors(config: Config, divisors: Tensor) -> Config:
    """GGUF says which pairs of a global head stand still by dividing their frequencies by a huge number."""
    if all(config.is_sliding):
        return config
    size, turning = config.full.head_size, int((divisors == 1).sum())
    if divisors.shape != (size // 2,):
        raise OptionError(f"{ROPE_DIVISORS} must hold {size // 2} divisors, one for each pair of a global head")
    if not (divisors[turning:] >= _STILL**0.5).all():
        raise OptionError(f"{ROPE_DIVISORS} must be a run of 1 and then of 1e30; other scaling is not supported")
    fraction = 2 * turning / size
    if fraction * size < 2 * turning:  # the network rounds this product down
        fraction = math.nextafter(fraction, 1)
    return replace(config, full=replace(config.full, rope_fraction=fraction))


def stack_to_keys(config: Gemma4Config) -> Keys:
    """Without the architecture's prefix."""
    if config.sliding.rope_fraction != 1:
        raise OptionError("GGUF cannot describe a model whose sliding layers rotate only part of each head")
    own: Keys = {"embedding_length": config.hidden, "feed_forward_length": _once_or_each(list(config.mlp_widths))}
    own |= {theirs: getattr(config, ours) for ours, theirs in _EXPERT_SIZES.items() if config.experts}
    own |= {
        "context_length": config.max_context,
        "block_count": len(config.layers),
        "vocab_size": config.vocab,
        "final_logit_softcapping": float(config.soft_cap or 0),
        PER_LAYER: config.per_layer_width,
        "attention.head_count": _once_or_each([layer.heads for layer in config.layers]),
        "attention.head_count_kv": [layer.kv_heads for layer in config.layers],
        "attention.sliding_window": config.sliding.window,
        "attention.sliding_window_pattern": list(config.is_sliding),
        "attention.layer_norm_rms_epsilon": float(config.eps),
        SHARED: config.shared_layers,
    }
    for suffix, kind in (("", config.full), ("_swa", config.sliding)):
        lengths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        own |= {key + suffix: kind.head_size for key in lengths} | {f"rope.freq_base{suffix}": float(kind.rope_base)}
    return own


def rope_divisors(config: Gemma4Config) -> Tensor:
    size = config.full.head_size
    return torch.where(torch.arange(size // 2) < int(config.full.rope_fraction * size // 2), 1.0, _STILL)


def _once_or_each(sizes: list[int]) -> int | list[int]:
    return sizes if len(set(sizes)) > 1 else sizes[0]


def _attention(own: OwnKeys, suffix: str, layers: list[bool], window: int | None = None) -> AttentionConfig:
    heads, kv_heads = (own.shared(f"attention.{key}", layers) for key in ("head_count", "head_count_kv"))
    check_heads(heads, kv_heads, size := own.head_size(suffix))
    base = own.number(f"rope.freq_base{suffix}", 1, 1e30, default=1e4 if suffix else None)
    return gemma_attention(heads, kv_heads, size, base, window=window)
