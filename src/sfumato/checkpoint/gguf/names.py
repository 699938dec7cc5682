"""GGUF's names for the tensors of the bfloat16 release. The values are the same: nothing is shifted or permuted."""

import re

ROPE_DIVISORS = "rope_freqs.weight"  # the one tensor that is a setting
VISION = ("v.", "mm.")

_MODEL = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "self_cond_pre_norm.weight": "self_conditioning.pre_norm.weight",
    "self_cond_gate.weight": "self_conditioning.gate_proj.weight",
    "self_cond_up.weight": "self_conditioning.up_proj.weight",
    "self_cond_down.weight": "self_conditioning.down_proj.weight",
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
    "ffn_down_exps.weight": "experts.down_proj",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",  # despite its name, no part of the quantisation
    "layer_output_scale.weight": "layer_scalar",
}
_TO_RELEASE = {
    **{theirs: f"model.decoder.{ours}" for theirs, ours in _MODEL.items()},
    **{f"blk.{{}}.{theirs}": f"model.decoder.layers.{{}}.{ours}" for theirs, ours in _LAYER.items()},
    "blk.{}.enc_layer_output_scale.weight": "model.encoder.language_model.layers.{}.layer_scalar",
}
_TO_GGUF = {ours: theirs for theirs, ours in _TO_RELEASE.items()}
_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]*)(?=\.)")


def release_name(name: str) -> str | None:
    """None for a tensor that this model does not have."""
    return _translated(name, _TO_RELEASE)


def gguf_name(name: str) -> str:
    return _translated(name, _TO_GGUF) or name


def _translated(name: str, table: dict[str, str]) -> str | None:
    pattern = None if "{}" in name else table.get(_NUMBER.sub("{}", name))
    return pattern and pattern.format(*_NUMBER.findall(name))
