"""Small random Llama, Qwen2 and Qwen3 models in transformers, and GGUF files of them that owe nothing to our writer."""

import copy
import functools

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from ggufs import finish, set_keys

import sfumato
from sfumato.models import load_model, open_checkpoint
from sfumato.quant import pack
from sfumato.runners.model_runner import ModelRunner

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 16}  # the tests' prompts are longer
MODELS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"head_dim": 128, "tie_word_embeddings": True, "rope_parameters": LLAMA3 | SHORT}),
    "biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 4.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "yarn", "factor": 16.0} | SHORT}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "sliding": (
        "qwen3",
        {"head_dim": 64, "attention_bias": True, "use_sliding_window": True, "sliding_window": 9}
        | {"max_window_layers": 1},
    ),
}
SHAPE = {
    "vocab_size": 160, "hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "bos_token_id": 1,
    "eos_token_id": 2,
}  # fmt: skip


def random_model(model_type, **settings):
    """Gains and biases are random too: at their initial ones and zeros, leaving one out would change nothing."""
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e4} | settings.get("rope_parameters", {})
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(0, weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3, generator=generator)
        weight += "norm" in name
    return model


@functools.cache
def named_model(name):
    """Shared between tests. Copy it before changing it."""
    model_type, settings = MODELS[name]
    return random_model(model_type, **settings)


def write_llama_gguf(path, model, choose=lambda name: "f32", keys=None):
    """Returns a copy of the model that has the weights as gguf-py decodes them."""
    config, decoded = model.config, copy.deepcopy(model)
    size, rope = model.model.layers[0].self_attn.head_dim, config.rope_parameters
    writer, tensors = gguf.GGUFWriter(path, config.model_type), {}
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if size * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(size)
        writer.add_value_length(size)
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), Type.F32
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in decoded.named_parameters():  # which leaves out a tied head
        format = "f32" if weight.ndim == 1 else choose(name)
        kind = Type[format.upper()]
        data = pack(weight, format).data.flatten(-2).numpy() if "_k" in format else gguf.quantize(weight.numpy(), kind)
        weight.copy_(torch.tensor(gguf.dequantize(data, kind)))
        if config.model_type == "llama" and (".q_proj" in name or ".k_proj" in name):
            starts = range(0, len(data), size)  # a head's halves are interleaved
            data = data[
                [start + pair + half for start in starts for pair in range(size // 2) for half in (0, size // 2)]
            ]
        tensors[names.get_name(name, (".weight", ".bias"))] = np.array(data), kind
    finish(set_keys(writer, keys or {}), tensors)
    return decoded


def interpreted(path):
    """Without the check of every kernel that `load` makes, which takes the interpreter minutes."""
    from sfumato.ops.triton.backend import TritonOps
    from sfumato.ops.triton.card import Card

    checkpoint = open_checkpoint(path)
    ops = TritonOps(Card.of(torch.device("cpu")), torch.float32, checkpoint.config.eps)
    return sfumato.LLM(
        ModelRunner(load_model(checkpoint, ops, {}), 256), None, checkpoint.defaults, checkpoint.stop_ids
    )


def refusal(path):
    with pytest.raises(sfumato.CheckpointError) as caught:
        sfumato.load(path, "cpu", backend="reference")
    assert "\n" not in str(caught.value)
    return str(caught.value)
