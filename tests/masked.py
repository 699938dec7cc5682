"""Small random masked models, each saved under its family's names, with a stock transformers class as its twin."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from chat_formats import CHATML_MARKERS, TEMPLATES, byte_level
from llamas import random_model
from safetensors.torch import save_file

VOCAB, MASK, END = 301, 300, 262  # END is the tokenizer's <|endoftext|>
SHAPE = {"vocab_size": VOCAB, "hidden_size": 64, "head_dim": 32, "max_position_embeddings": 512}
EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 5e4}
COMMON = SHAPE | {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
COMMON |= {"rms_norm_eps": 1e-5, "rope_theta": 5e4, "mask_token_id": MASK}
LLADA = {
    "d_model": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "mlp_hidden_size": 96, "embedding_size": VOCAB,
    "max_sequence_length": 512, "rms_norm_eps": 1e-5, "rope_theta": 5e4, "mask_token_id": MASK, "weight_tying": False,
}  # fmt: skip
LLADA_NAMES = {
    "model.embed_tokens": "model.transformer.wte", "model.layers": "model.transformer.blocks",
    "model.norm": "model.transformer.ln_f", "lm_head": "model.transformer.ff_out", "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ff_norm", "self_attn.o_proj": "attn_out", "self_attn.": "", "mlp.gate_proj": "ff_proj",
    "mlp.up_proj": "up_proj", "mlp.down_proj": "ff_out",
}  # fmt: skip
LLADA2_NAMES = {
    "embed_tokens": "word_embeddings", "self_attn.o_proj": "attention.dense",
    "self_attn.qkv": "attention.query_key_value", "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm", "e_score_correction_bias": "expert_bias",
}  # fmt: skip
GROUPED = EXPERTS | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}


class Twin(NamedTuple):
    config: dict
    tensors: dict
    logits: Callable  # (ids, the number that come before the block, time) -> a row for each token, predicting it
    model: object = None


def visible(pattern, count, start):
    """`pattern` is "full", "causal", or the size of a block."""
    rows, seen = torch.arange(count)[:, None], torch.arange(count)
    if isinstance(pattern, int):
        return seen // pattern <= rows // pattern
    return (seen <= rows) | (rows >= start) | (pattern == "full")


def _run(model, ids, pattern="full", start=0):
    """A mask of two dimensions would leave it causal."""
    mask = torch.where(visible(pattern, len(ids), start), 0.0, -torch.inf)[None, None]
    return model(torch.tensor([ids]), attention_mask=mask).logits[0]


def _on_llama(model_type, settings, config, names=None, pattern="full", shift=False):
    model = random_model(model_type, **SHAPE | settings)
    tensors = dict(model.state_dict())
    for name, weight in list(tensors.items()):
        if "correction_bias" in name:
            weight.normal_(0, 0.3, generator=torch.Generator().manual_seed(1))
        if ".experts." in name:
            stack = tensors.pop(name).normal_(0, weight.shape[2] ** -0.5, generator=torch.Generator().manual_seed(2))
            parts = dict(zip(("gate", "up"), stack.chunk(2, 1), strict=True)) if "gate_up" in name else {"down": stack}
            for part, each in parts.items():
                tensors |= {f"{name.rpartition('.')[0]}.{n}.{part}_proj.weight": one for n, one in enumerate(each)}
        if model_type == "glm4_moe" and ".q_proj" in name:
            fused = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            tensors[name.replace("q_proj", "qkv")] = torch.cat(fused)
    for theirs, own in (names or {}).items():
        tensors = {name.replace(theirs, own): weight for name, weight in tensors.items()}

    def logits(ids, start=0, time=None):
        rows = _run(model, ids, pattern, start)
        return torch.cat([rows[:1], rows[:-1]]) if shift else rows

    return Twin(config, tensors, logits, model)


def _dit(config, prefix="", timed=False):
    """At one level of noise, it is GPT-NeoX with the modulation folded into its weights."""
    generator, hidden, heads = torch.Generator().manual_seed(0), 64, 2
    shapes = {"vocab_embed.embedding": (VOCAB, hidden), "output_layer.norm_final.weight": (hidden,)}
    affine = {"sigma_map.mlp.0": (32, 256), "sigma_map.mlp.2": (32, 32), "output_layer.linear": (VOCAB, hidden)}
    affine |= {"output_layer.adaLN_modulation": (2 * hidden, 32)}
    for block in ("blocks.0", "blocks.1"):
        shapes |= {f"{block}.norm{n}.weight": (hidden,) for n in (1, 2)}
        shapes |= {f"{block}.attn_qkv.weight": (3 * hidden, hidden), f"{block}.attn_out.weight": (hidden, hidden)}
        affine |= {f"{block}.mlp.0": (4 * hidden, hidden), f"{block}.mlp.2": (hidden, 4 * hidden)}
        affine |= {f"{block}.adaLN_modulation": (6 * hidden, 32)}
    for name, shape in affine.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    w = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    w = {name: one * (one.shape[1] ** -0.5 if one.ndim == 2 else 0.3) + ("norm" in name) for name, one in w.items()}
    w["output_layer.linear.bias"] -= 1.5  # or SEDD's scores would reveal every mask at once
    settings = {"use_parallel_residual": False, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-5}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0}
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": heads, "vocab_size": VOCAB}
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(num_hidden_layers=2, **sizes, **settings))
    model.eval().requires_grad_(False)

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def fold(norm, gain, shift, scale):
        norm.weight.copy_(gain * (1 + scale))
        norm.bias.copy_(shift)

    def logits(ids, start=0, time=None):
        time = ids[start:].count(MASK) / len(ids) if time is None else time
        angles = -math.log(1 - 0.999 * time) * timed * 10_000 ** (-torch.arange(128) / 128)
        c = F.silu(
            linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", torch.cat([angles.cos(), angles.sin()]))))
        )
        for n, layer in enumerate(model.gpt_neox.layers):
            b1, a1, g1, b2, a2, g2 = linear(f"blocks.{n}.adaLN_modulation", c).chunk(6)
            own = {name.removeprefix(f"blocks.{n}."): one for name, one in w.items()}
            fold(layer.input_layernorm, own["norm1.weight"], b1, a1)
            fold(layer.post_attention_layernorm, own["norm2.weight"], b2, a2)
            qkv = own["attn_qkv.weight"].view(3, heads, -1, hidden).transpose(0, 1).flatten(0, 2)
            for part, weight, bias in (
                (layer.attention.query_key_value, qkv, torch.zeros(())),
                (layer.attention.dense, own["attn_out.weight"] * g1[:, None], torch.zeros(())),
                (layer.mlp.dense_h_to_4h, own["mlp.0.weight"], own["mlp.0.bias"]),
                (layer.mlp.dense_4h_to_h, own["mlp.2.weight"] * g2[:, None], own["mlp.2.bias"] * g2),
            ):
                part.weight.copy_(weight)
                part.bias.copy_(bias)
        final = linear("output_layer.adaLN_modulation", c).chunk(2)
        fold(model.gpt_neox.final_layer_norm, w["output_layer.norm_final.weight"], *final)
        model.get_input_embeddings().weight.copy_(w["vocab_embed.embedding"])
        model.get_output_embeddings().weight.copy_(w["output_layer.linear.weight"])
        return _run(model, ids) + w["output_layer.linear.bias"]

    tensors = {prefix + name: one for name, one in (w | {"rotary_emb.inv_freq": torch.ones(16)}).items()}
    return Twin(config, tensors, logits)


def _named(model_type, architecture, **settings):
    return COMMON | {"model_type": model_type, "architectures": [architecture]} | settings


_DIT = {"n_blocks": 2, "n_heads": 2, "cond_dim": 32}
_SEDD = {"tokens": MASK, "graph": {"type": "absorb"}, "noise": {"type": "loglinear"}}
_MAKERS = {
    "llada": lambda: _on_llama(
        "llama", {"head_dim": 16}, LLADA | {"model_type": "llada", "architectures": ["LLaDAModelLM"]}, LLADA_NAMES
    ),
    "llada-moe": lambda: _on_llama(
        "qwen3_moe",
        EXPERTS | {"num_experts": 8, "norm_topk_prob": False},
        _named("llada", "LLaDAMoEModel", num_experts=8, num_experts_per_tok=3, expert_intermediate_size=32),
    ),
    "llada2": lambda: _on_llama(
        "glm4_moe",
        GROUPED | {"n_routed_experts": 16, "use_qk_norm": True, "rope_parameters": {"partial_rotary_factor": 0.5}},
        _named("llada2_moe", "LLaDA2MoeModelLM", num_experts=16, num_shared_experts=1, block_size=8, **GROUPED),
        LLADA2_NAMES,
        pattern=8,
    ),
    "dream": lambda: _on_llama("qwen2", {}, _named("Dream", "DreamModel"), shift=True),
    "sdar": lambda: _on_llama("qwen3", {}, _named("sdar", "SDARForCausalLM"), pattern=4),
    "sdar-moe": lambda: _on_llama(
        "qwen3_moe",
        EXPERTS | {"num_experts": 8, "norm_topk_prob": True},
        _named("sdar_moe", "SDARMoeForCausalLM", num_experts=8, norm_topk_prob=True, **EXPERTS),
        pattern=4,
    ),
    "nemotron": lambda: _on_llama(
        "ministral3",
        {"rope_parameters": YARN},
        _named("nemotron_labs_diffusion", "NemotronLabsDiffusionModel", rope_parameters=YARN),
        {"model.": "encoder.", "lm_head": "diffusion_head"},
        pattern="causal",
    ),
    "mdlm": lambda: _dit(
        _DIT | {"model_type": "mdlm", "vocab_size": VOCAB, "hidden_dim": 64, "model_length": 512}, "backbone."
    ),
    "sedd": lambda: _dit(_SEDD | {"model": _DIT | {"hidden_size": 64, "length": 512}}, timed=True),
}  # fmt: skip
FAMILIES = list(_MAKERS)


@functools.cache
def twin(name):
    return _MAKERS[name]()


def saved(name, folder, chat=False, **changes):
    """With `chat` it has a tokenizer and ChatML, and stops at END; otherwise nothing ends a reply."""
    folder.mkdir(parents=True)
    save_file({key: one.contiguous().clone() for key, one in twin(name).tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(twin(name).config | changes))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END] * chat}))
    if chat:
        tokenizer = byte_level(CHATML_MARKERS)
        assert tokenizer.token_to_id("<|endoftext|>") == END
        tokenizer.add_tokens([f"word{n}" for n in range(tokenizer.get_vocab_size(), MASK)])
        tokenizer.add_special_tokens(["<|mask|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "chat_template.jinja").write_text(TEMPLATES["chatml"])
    return folder


def expanded(pattern):
    """The names that `layers.{0..2}.x` stands for."""
    if not (found := re.search(r"\{(\d+)\.\.(\d+)\}", pattern)):
        return [pattern]
    each = (pattern.replace(found[0], str(n), 1) for n in range(int(found[1]), int(found[2]) + 1))
    return [name for one in each for name in expanded(one)]
