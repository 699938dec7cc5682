"""DiffusionGemma in GGUF, in both directions: Gemma 4's keys and tensors, and those for the canvas."""

from collections.abc import Collection
from dataclasses import replace

from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.header import Keys
from sfumato.checkpoint.gguf.settings import OwnKeys, with_prefix
from sfumato.config import SamplerConfig, check_integer
from sfumato.errors import OptionError
from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.gemma4.gguf import PER_LAYER, SHARED, stack_from_keys, stack_to_keys, tensor_names

ARCHITECTURE = "diffusion-gemma"

_CONDITIONING = {"pre_norm": "pre_norm", "gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NAMES = {
    **tensor_names("model.decoder"),
    **{f"self_cond_{a}.weight": f"model.decoder.self_conditioning.{b}.weight" for a, b in _CONDITIONING.items()},
    "blk.{}.enc_layer_output_scale.weight": "model.encoder.language_model.layers.{}.layer_scalar",
}

_CANVAS, _SHIFT = "diffusion.canvas_length", "diffusion.shift_logits"
_SAMPLER = {"steps": "diffusion.eb_max_steps"} | {
    name: f"diffusion.eb_{name}"
    for name in ("t_min", "t_max", "entropy_bound", "stability_threshold", "confidence_threshold")
}


def stand_ins(names: Collection[str]) -> dict[str, str]:
    """llama.cpp's PR 24427 renames a norm, and keeps one scalar a layer. The release's two are equal."""
    if "self_cond_norm.weight" not in names or "self_cond_pre_norm.weight" in names:
        return {}
    scalars = {name.replace(".layer_", ".enc_layer_"): name for name in names if ".layer_output_scale." in name}
    return {"self_cond_pre_norm.weight": "self_cond_norm.weight"} | ({} if scalars.keys() & names else scalars)


def config_from_keys(keys: Keys, shapes: Shapes) -> DiffusionGemmaConfig:
    own = OwnKeys(keys, ARCHITECTURE)
    own.check_off({SHARED: (0,), PER_LAYER: (0,)})
    if keys.get(_SHIFT):
        raise OptionError(f"{_SHIFT} = {keys[_SHIFT]!r:.40} is not supported")
    own.integer("expert_count")
    config = DiffusionGemmaConfig(**stack_from_keys(own, shapes))
    return replace(
        config,
        full=replace(config.full, keys_as_values=True),
        tied_head=True,
        soft_cap=own.number("final_logit_softcapping", 1e-3, 1e9, default=30.0),
        canvas=check_integer(_CANVAS, keys.get(_CANVAS, 256), 1, 4096),
    )


def sampler_from_keys(keys: Keys) -> SamplerConfig:
    """The first conversions have none of these keys, and mean the released settings."""
    try:
        return SamplerConfig(**{ours: keys[theirs] for ours, theirs in _SAMPLER.items() if theirs in keys})
    except OptionError as error:
        raise OptionError(f"in the diffusion.eb_* keys, {error}") from None


def settings_to_keys(config: DiffusionGemmaConfig, sampler: SamplerConfig) -> Keys:
    keys = with_prefix(stack_to_keys(config) | {"attention.causal": False}, ARCHITECTURE) | {_CANVAS: config.canvas}
    for ours, theirs in _SAMPLER.items():  # a key's type follows its value's, and `t_min=0` is a whole number
        keys[theirs] = type(getattr(SamplerConfig, ours))(getattr(sampler, ours))
    return keys
