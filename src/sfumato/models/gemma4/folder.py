"""A Gemma 4 stack in transformers' config.json."""

from dataclasses import replace

from sfumato.checkpoint.settings import Json, check_heads, flag, section, size
from sfumato.config import AttentionConfig, check_integer, check_number
from sfumato.errors import OptionError
from sfumato.models.gemma4.config import gemma_attention

SLIDING, FULL = "sliding_attention", "full_attention"
SIZES = {
    "vocab": "vocab_size",
    "hidden": "hidden_size",
    "mlp_width": "intermediate_size",
    "max_context": "max_position_embeddings",
}
EXPERT_SIZES = {"experts": "num_experts", "top_k": "top_k_experts", "expert_width": "moe_intermediate_size"}
FIXED: Json = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}


def stack_from_json(root: Json, text: Json, fixed: Json = FIXED) -> Json:
    """The fields of a `Gemma4Config`. A key that `text` lacks has transformers' default."""
    for key, value in fixed.items():
        if text.get(key, value) != value or root.get(key, value) != value:
            raise OptionError(f"only {key} = {value!r} is supported")
    if text.get("use_bidirectional_attention") == "all":
        raise OptionError("use_bidirectional_attention = 'all' is not supported")

    kinds = text.get("layer_types")
    if not isinstance(kinds, list) or any(kind not in (SLIDING, FULL) for kind in kinds):
        raise OptionError(f"layer_types must be a list of {SLIDING!r} and {FULL!r}")
    if len(kinds) != check_integer("num_hidden_layers", text.get("num_hidden_layers"), 1, 1024):
        raise OptionError(f"layer_types has {len(kinds)} entries for {text['num_hidden_layers']} layers")
    fields: Json = {ours: size(text, theirs) for ours, theirs in SIZES.items()} | dict.fromkeys(EXPERT_SIZES, 0)
    if flag(text, "enable_moe_block"):
        fields |= {ours: size(text, theirs) for ours, theirs in EXPERT_SIZES.items()}
        check_integer("top_k_experts", fields["top_k"], 1, fields["experts"])
    keys_as_values, cap = flag(text, "attention_k_eq_v"), text.get("final_logit_softcapping")
    full = _attention(text, FULL, text | _global_sizes(text, kinds, keys_as_values))
    shared = check_integer("num_kv_shared_layers", text.get("num_kv_shared_layers") or 0, 0, len(kinds))
    return fields | {
        "sliding": _attention(text, SLIDING, text),
        "full": replace(full, keys_as_values=keys_as_values),
        "is_sliding": tuple(kind == SLIDING for kind in kinds),
        "shared_layers": shared,
        "shared_mlp_width": 2 * fields["mlp_width"] if shared and flag(text, "use_double_wide_mlp") else 0,
        "per_layer_width": _per_layer_width(text, fields["vocab"]),
        "two_way_images": text.get("use_bidirectional_attention") == "vision",
        "tied_head": flag(root, "tie_word_embeddings", flag(text, "tie_word_embeddings", True)),
        "soft_cap": None if cap is None else check_number("final_logit_softcapping", cap, 1e-3, 1e9),
        "eps": check_number("rms_norm_eps", text.get("rms_norm_eps", 1e-6), 0, 1),
    }


def _per_layer_width(text: Json, vocab: int) -> int:
    width = check_integer("hidden_size_per_layer_input", text.get("hidden_size_per_layer_input", 256) or 0, 0, 1 << 16)
    if width and size(text, "vocab_size_per_layer_input", 262_144) != vocab:
        raise OptionError("a vocab_size_per_layer_input other than vocab_size is not supported")
    return width


def _global_sizes(text: Json, kinds: list[str], keys_as_values: bool) -> Json:
    """The releases state these once; newer transformers writes them for each global layer."""
    if "per_layer_config" not in text:
        kv_heads = (keys_as_values and text.get("num_global_key_value_heads")) or text.get("num_key_value_heads")
        return {"head_dim": text.get("global_head_dim", 512), "num_key_value_heads": kv_heads}
    layers = section(text, "per_layer_config")
    by_number = {key.lstrip("0") or "0": section(layers, key) for key in layers}
    shared = by_number.get(str(len(kinds) - 1), {})
    uniform = all(by_number.get(str(n), {}) == (shared if kind == FULL else {}) for n, kind in enumerate(kinds))
    if not uniform or shared.keys() - {"head_dim", "num_key_value_heads"}:
        raise OptionError("per_layer_config may only give every global layer one head_dim and num_key_value_heads")
    return shared


def _attention(text: Json, kind: str, sizes: Json) -> AttentionConfig:
    rope = section(section(text, "rope_parameters"), kind)
    fraction = check_number("partial_rotary_factor", rope.get("partial_rotary_factor", 1.0), 0, 1)
    plain = rope.get("rope_type") == "proportional" or (rope.get("rope_type") == "default" and fraction == 1)
    if not plain or rope.get("factor", 1) != 1:
        raise OptionError(f"these rope_parameters are not supported: {rope!r:.120}")
    heads, kv_heads, width = (size(sizes, key) for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    check_heads(heads, kv_heads, width)
    base = check_number("rope_theta", rope.get("rope_theta"), 1, 1e30)
    window = size(text, "sliding_window") if kind == SLIDING else None
    return gemma_attention(heads, kv_heads, width, base, fraction, window)
