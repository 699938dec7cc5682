"""LLaDA 8B and 1.5, which are Llama under full attention, and LLaDA-MoE."""

from dataclasses import replace

from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.settings import OwnKeys
from sfumato.checkpoint.settings import Json, size
from sfumato.config import Masking
from sfumato.errors import OptionError
from sfumato.models.llama import LlamaConfig, LlamaFamily
from sfumato.models.llama_moe import MoeConfig, MoeFamily, Router, with_experts
from sfumato.models.masked.base import MaskedFamily
from sfumato.params import SamplingParams

_SAMPLER = SamplingParams(gen_length=128, block_length=32, temperature=0.0, reveal="quota", remasking="low_confidence")
_KEYS = {
    "hidden_size": "d_model", "num_hidden_layers": "n_layers", "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads", "intermediate_size": "mlp_hidden_size", "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length", "tie_word_embeddings": "weight_tying",
}  # fmt: skip
_OFF = (
    "alibi", "attention_layer_norm", "bias_for_layer_norm", "clip_qkv", "include_bias", "include_qkv_bias",
    "input_emb_norm", "multi_query_attention", "scale_logits",
)  # fmt: skip
_FIXED: dict[str, tuple[object, ...]] = dict.fromkeys(_OFF, (False, None)) | {
    "activation_type": ("silu",), "block_type": ("llama",), "block_group_size": (1,), "layer_norm_type": ("rms",),
    "layer_norm_with_affine": (True,), "rope": (True,),
}  # fmt: skip
_NAMES = {
    r"^model\.transformer\.wte\.": "model.embed_tokens.",
    r"^model\.transformer\.ln_f\.": "model.norm.",
    r"^model\.transformer\.ff_out\.": "lm_head.",
    r"^model\.transformer\.blocks\.": "model.layers.",
    r"(?<=\d\.)attn_norm\.": "input_layernorm.",
    r"(?<=\d\.)ff_norm\.": "post_attention_layernorm.",
    r"(?<=\d\.)(?=[qkv]_proj\.)": "self_attn.",
    r"(?<=\d\.)attn_out\.": "self_attn.o_proj.",
    r"(?<=\d\.)ff_proj\.": "mlp.gate_proj.",
    r"(?<=\d\.)up_proj\.": "mlp.up_proj.",
    r"(?<=\d\.)ff_out\.": "mlp.down_proj.",
}
_MOE_KEYS = {"intermediate_size": "dense_intermediate_size"}
_MOE_FIXED: dict[str, tuple[object, ...]] = {
    "qk_layernorm": (True,), "clip_qkv": (None,), "norm_topk_prob": (False, None), "routed_scaling_factor": (1, None),
    "moe_router_score_function": ("softmax",), "moe_router_enable_expert_bias": (False, None),
    "shared_expert_intermediate_size": (None, 0),
}  # fmt: skip
_MOE_GGUF_NAMES = {
    "blk.{}.ffn_gate_inp.weight": "model.layers.{}.mlp.gate.weight",
    **{f"blk.{{}}.ffn_{x}_exps.weight": f"model.layers.{{}}.mlp.experts.{x}_proj" for x in ("gate", "up", "down")},
}


class LLaDAConfig(LlamaConfig):
    pass


class LLaDAMoeConfig(MoeConfig):
    pass


class LLaDAFamily(MaskedFamily):
    config_type = LLaDAConfig
    model_type, architectures, gguf_architecture = "llada", ("LLaDAModelLM",), "llada"
    masking, sampler = Masking(126_336), _SAMPLER
    keys, fixed, names = _KEYS, _FIXED, _NAMES


class LLaDAMoeFamily(MaskedFamily, MoeFamily):
    config_type = LLaDAMoeConfig
    model_type, architectures, gguf_architecture = "llada", ("LLaDAMoEModel", "LLaDAMoEModelLM"), "llada-moe"
    gguf_names = {**LlamaFamily.gguf_names, **_MOE_GGUF_NAMES}  # noqa: RUF012
    masking, sampler = Masking(156_895), _SAMPLER
    keys, fixed = _MOE_KEYS, _MOE_FIXED
    qk_norm, interleaved_in_gguf = True, False

    def config_from_json(self, root: Json) -> LlamaConfig:
        width = size(root, "expert_intermediate_size")
        config = super().config_from_json(root | {"dense_intermediate_size": root.get("dense_intermediate_size") or 1})
        layers = len(config.windows)
        sparse = root.get("moe_layer_freq", [1] * layers)
        if not isinstance(sparse, list) or len(sparse) != layers or any(one not in (0, 1) for one in sparse):
            raise OptionError(f"moe_layer_freq must list 0 or 1 for each of the {layers} layers")
        sizes = size(root, "num_experts"), size(root, "num_experts_per_tok"), width
        return with_experts(config, *sizes, [*map(bool, sparse)], Router())

    def config_from_keys(self, keys: Json, shapes: Shapes) -> LlamaConfig:
        own = OwnKeys(keys, self.gguf_architecture)
        sizes = own.integer("expert_count"), own.integer("expert_used_count"), own.integer("expert_feed_forward_length")
        dense = {f"{own.prefix}expert_count": 0, f"{own.prefix}feed_forward_length": 1}  # no layer has an MLP
        config = super().config_from_keys(keys | dense, shapes)
        return replace(with_experts(config, *sizes, [True] * len(config.windows), Router()), split_experts=True)
