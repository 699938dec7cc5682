"""Small Gemma 4 models and drafters from the programs that define them, and GGUF files of them by gguf-py."""

import copy
import functools
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from ggufs import finish, set_keys
from tiny import VOCAB

import sfumato

S, F = "sliding_attention", "full_attention"
TEXT = {
    "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "layer_types": [S, F, S, F],
    "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "global_head_dim": 32,
    "num_global_key_value_heads": 1, "sliding_window": 8, "final_logit_softcapping": 30.0,
    "max_position_embeddings": 1024,
}  # fmt: skip
DENSE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
STACKS = {
    "dense": DENSE,
    "moe": DENSE | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "e2b": {
        "layer_types": [S, S, F, S, F], "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCAB,
    },
}  # fmt: skip
VISION = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "patch_size": 2}
VISION |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 8)


def randomised(model):
    """Fresh gains and scalars are ones and the clusters' order is zeros, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.eval().requires_grad_(False).state_dict().items():
        if not tensor.is_floating_point():
            tensor.copy_(torch.randperm(len(tensor), generator=generator))
        elif tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5 * (8 if "router" in name else 1), generator=generator)
        else:  # scores are not scaled, so gains near 1 on queries and keys would make attention a hard maximum
            tensor.uniform_(*(0.3, 0.7) if re.search("[qk]_norm", name) else (0.5, 1.5), generator=generator)
    return model


@functools.cache
def gemma(name):
    """A stack of `STACKS` with its towers, or "unified" as 12B is, or "text" alone. Copy it before changing it."""
    if name == "text":
        return randomised(transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**TEXT | STACKS["e2b"])))
    if name == "unified":
        vision = {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 8, "patch_size": 2}
        config = transformers.Gemma4UnifiedConfig(text_config=TEXT | {"attention_k_eq_v": True}, vision_config=vision)
        return randomised(transformers.Gemma4UnifiedForConditionalGeneration(config))
    config = transformers.Gemma4Config(text_config=TEXT | STACKS[name], vision_config=VISION)
    return randomised(transformers.Gemma4ForConditionalGeneration(config))


def assistant(target, centroids=False, **text):
    shape = {"hidden_size": 32, "layer_types": [S, S, F], "num_hidden_layers": 3, "final_logit_softcapping": None}
    shape |= {"attention_k_eq_v": target != "e2b", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(
        text_config=TEXT | shape | {"model_type": "gemma4_text", "num_attention_heads": 2} | text,
        backbone_hidden_size=64,
        use_ordered_embeddings=centroids,
        num_centroids=16,
        centroid_intermediate_top_k=4,
    )
    return randomised(transformers.Gemma4AssistantForCausalLM(config))


def dflash(depth, taps, hidden=64, vocab=VOCAB, **settings):
    package = pytest.importorskip("dflash.model", reason="DFlash's oracle is `pip install --no-deps dflash`")
    shape = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 96, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-4}
    shape |= {"layer_types": [S, F], "use_sliding_window": True, "sliding_window": 11, "block_size": 5}
    own = {"mask_token_id": 4, "target_layer_ids": taps}
    config = transformers.Qwen3Config(**shape | settings, num_target_layers=depth, dflash_config=own)
    return randomised(package.DFlashDraftModel(config))


def load(path, backend="reference", **options):
    """The interpreter skips the check of every kernel that `load` makes, which would take it minutes."""
    with pytest.MonkeyPatch.context() as patch:
        if backend == "triton" and not torch.cuda.is_available():
            patch.setattr("sfumato.ops.triton.check", lambda *_: None)
        device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
        llm = sfumato.load(path, device=device, dtype="float32", backend=backend, **options)
    assert (llm.backend, llm.fallbacks) == (backend, [])
    return llm


def relative(ours, theirs):
    """The largest difference, over the largest value."""
    return ((ours.cpu() - theirs).abs().max() / theirs.abs().max()).item()


def write_gemma_gguf(path, model, format="f32", keys=None, split_experts=False):
    """A model or an assistant, as llama.cpp's converter writes it. Returns a copy with the weights as they decode."""
    is_assistant = hasattr(model, "pre_projection")
    text, stack = model.config.get_text_config(), getattr(model.model, "language_model", model.model)
    writer = gguf.GGUFWriter(path, "gemma4-assistant" if is_assistant else "gemma4")
    attention, widths = [one.self_attn for one in stack.layers], [one.mlp.up_proj.out_features for one in stack.layers]
    heads = attention[0].q_proj.out_features // attention[0].head_dim
    writer.add_block_count(len(widths))
    writer.add_context_length(text.max_position_embeddings)
    writer.add_embedding_length(text.hidden_size)
    writer.add_feed_forward_length(widths if len(set(widths)) > 1 else widths[0])
    writer.add_head_count(heads)
    kv_heads = [heads // one.num_key_value_groups for one in attention]
    writer.add_head_count_kv(kv_heads if len(set(kv_heads)) > 1 else kv_heads[0])
    writer.add_sliding_window(text.sliding_window)
    writer.add_sliding_window_pattern([kind == S for kind in text.layer_types])
    for add in ("key_length", "value_length", "rope_dimension_count"):
        getattr(writer, f"add_{add}")(attention[-1].head_dim)
        getattr(writer, f"add_{add}_swa")(attention[0].head_dim)
    writer.add_layer_norm_rms_eps(text.rms_norm_eps)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_shared_kv_layers(text.num_kv_shared_layers)
    writer.add_embedding_length_per_layer_input(text.hidden_size_per_layer_input)
    if text.enable_moe_block:
        writer.add_expert_count(text.num_experts)
        writer.add_expert_used_count(text.top_k_experts)
        writer.add_expert_feed_forward_length(text.moe_intermediate_size)
    if is_assistant:
        writer.add_embedding_length_out(model.config.backbone_hidden_size)
    tensors, decoded = _tensors(model, gguf.MODEL_ARCH.GEMMA4, format)
    pairs = attention[-1].head_dim // 2
    tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32), Type.F32
    for name in [name for name in tensors if "gate_up_exps" in name and split_experts]:
        data, kind = tensors.pop(name)
        for part, half in zip(("gate", "up"), np.split(data, 2, axis=1), strict=True):
            tensors[name.replace("gate_up", part)] = half.copy(), kind
    finish(set_keys(writer, keys or {}), tensors)
    return decoded


def write_dflash_gguf(path, model, keys=None):
    config, writer = model.config, gguf.GGUFWriter(path, "dflash")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_sliding_window(config.sliding_window)
    writer.add_sliding_window_pattern([kind == S for kind in config.layer_types])
    writer.add_token_list([f"w{n}" for n in range(config.vocab_size)])
    writer.add_mask_token_id(model.mask_token_id)
    writer.add_uint32("dflash.block_size", model.block_size)
    writer.add_array("dflash.target_layers", [layer + 1 for layer in model.target_layer_ids])
    finish(set_keys(writer, keys or {}), _tensors(model, gguf.MODEL_ARCH.QWEN3, "f32")[0])


_NAMES = {
    "router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_projection.weight": "nextn.pre_projection.weight", "post_projection.weight": "nextn.post_projection.weight",
    "fc.weight": "fc.weight", "hidden_norm.weight": "enc.output_norm.weight",
}  # fmt: skip


def _tensors(model, architecture, format):
    """By gguf-py's table of names, but for those that the converter makes itself or that an older table lacks."""
    table = gguf.get_tensor_name_map(architecture, 8)
    tensors, decoded = {}, copy.deepcopy(model)
    for name, weight in decoded.state_dict().items():
        if re.search("vision|lm_head|masked_embedding", name):
            continue
        name = name.replace("language_model.", "")
        layer, own = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)", name).groups()
        usual = f"model.{name.removeprefix('model.').removesuffix('.weight')}"
        theirs = (
            (f"blk.{layer}." if layer else "") + _NAMES[own] if own in _NAMES else table.get_name(usual) + ".weight"
        )
        kind = Type[format.upper()] if weight.ndim > 1 and "router" not in name else Type.F32
        tensors[theirs] = gguf.quantize(weight.numpy().copy(), kind), kind
        weight.copy_(torch.tensor(gguf.dequantize(*tensors[theirs])))
    return tensors, decoded
