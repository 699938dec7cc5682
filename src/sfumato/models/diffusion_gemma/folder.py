"""DiffusionGemma in transformers' JSON files, in both directions."""

from pathlib import Path

import torch
from torch import Tensor

from sfumato.checkpoint.settings import Json, section
from sfumato.checkpoint.write import Tensors, write_folder
from sfumato.config import AttentionConfig, SamplerConfig, check_integer, check_number
from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.gemma4.family import STOP_IDS
from sfumato.models.gemma4.folder import EXPERT_SIZES, FIXED, FULL, SIZES, SLIDING, stack_from_json

VISION = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")

_FIXED = FIXED | {"tie_word_embeddings": True}
# What Gemma 4 has keys for, and this model always is.
_IMPLIED = {
    "enable_moe_block": True,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}
_SAMPLER = {name: name for name in ("t_min", "t_max", "stability_threshold", "confidence_threshold")}
_SAMPLER["steps"] = "max_denoising_steps"


def config_from_json(root: Json) -> DiffusionGemmaConfig:
    text = section(root, "text_config")
    cap = check_number("final_logit_softcapping", text.get("final_logit_softcapping", 30.0), 1e-3, 1e9)
    return DiffusionGemmaConfig(
        **stack_from_json(root, text | _IMPLIED | {"final_logit_softcapping": cap}, _FIXED),
        canvas=check_integer("canvas_length", root.get("canvas_length", 256), 1, 4096),
    )


def sampler_from_json(root: Json) -> SamplerConfig:
    """`max_new_tokens` is passed over: it is one canvas, not a limit."""
    given = {ours: root.get(theirs) for ours, theirs in _SAMPLER.items()}
    if root.get("sampler_config") is not None:
        given["entropy_bound"] = section(root, "sampler_config").get("entropy_bound")
    return SamplerConfig(**{name: value for name, value in given.items() if value is not None})


def config_to_json(config: DiffusionGemmaConfig, dtype: str = "float32") -> Json:
    sliding, full = config.sliding, config.full
    text = {theirs: getattr(config, ours) for ours, theirs in (SIZES | EXPERT_SIZES).items()} | _FIXED
    text |= {
        "model_type": "diffusion_gemma_text",
        "num_hidden_layers": len(config.layers),
        "layer_types": [SLIDING if is_sliding else FULL for is_sliding in config.is_sliding],
        "num_attention_heads": sliding.heads,
        "num_key_value_heads": sliding.kv_heads,
        "head_dim": sliding.head_size,
        "num_global_key_value_heads": full.kv_heads,
        "global_head_dim": full.head_size,
        "sliding_window": sliding.window,
        "rope_parameters": {SLIDING: _rope(sliding), FULL: _rope(full)},
        "final_logit_softcapping": config.soft_cap,
        "rms_norm_eps": config.eps,
    }
    # transformers always builds a vision tower. Without these sizes it would draw a full-size random one.
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 0, "num_attention_heads": 1, "num_key_value_heads": 1}
    vision |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 4)
    return {
        "architectures": ["DiffusionGemmaForBlockDiffusion"],
        "model_type": "diffusion_gemma",
        "dtype": dtype,
        "canvas_length": config.canvas,
        "text_config": text,
        "vision_config": vision | {"patch_size": 1},
    }


def sampler_to_json(sampler: SamplerConfig) -> Json:
    bound = {"_cls_name": "EntropyBoundSamplerConfig", "entropy_bound": float(sampler.entropy_bound)}
    named = {theirs: getattr(sampler, ours) for ours, theirs in _SAMPLER.items()}
    return named | {"sampler_config": bound, "eos_token_id": list(STOP_IDS), "pad_token_id": 0}


def _rope(kind: AttentionConfig) -> Json:
    if kind.rope_fraction == 1:
        return {"rope_type": "default", "rope_theta": kind.rope_base}
    return {"rope_type": "proportional", "rope_theta": kind.rope_base, "partial_rotary_factor": kind.rope_fraction}


def write_checkpoint(
    folder: Path, config: DiffusionGemmaConfig, sampler: SamplerConfig, tensors: Tensors, dtype: torch.dtype
) -> None:
    """A folder that both sfumato and transformers load. The tokenizer is the caller's to add."""
    settings = config_to_json(config, str(dtype).removeprefix("torch."))
    tower = _blind_vision_tower(config.hidden, settings["vision_config"]["hidden_size"])
    write_folder(folder, settings, sampler_to_json(sampler), {**tensors, **tower}, dtype)


def _blind_vision_tower(hidden: int, width: int) -> dict[str, Tensor]:
    """Zeros for the tower that `config_to_json` describes, so that transformers finds nothing missing."""
    return {
        "model.encoder.embed_vision.embedding_projection.weight": torch.zeros(hidden, width),
        "model.encoder.vision_tower.patch_embedder.input_proj.weight": torch.zeros(width, 3),
        "model.encoder.vision_tower.patch_embedder.position_embedding_table": torch.zeros(2, width, width),
    }
