"""Dream, which is Qwen2 under full attention, and SDAR, which is Qwen3 under block-causal attention."""

import warnings

from sfumato.checkpoint.settings import Json, flag, size
from sfumato.config import Masking
from sfumato.errors import FallbackWarning
from sfumato.models.llama import LlamaConfig, Qwen2Family, Qwen3Family
from sfumato.models.llama_moe import MoeConfig, MoeFamily, Router, with_experts
from sfumato.models.masked.base import MaskedFamily
from sfumato.params import SamplingParams

_DREAM_FIXED = {"use_mrope": (False, None)}
_MOE_FIXED: dict[str, tuple[object, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)}


class DreamConfig(LlamaConfig):
    pass


class SdarConfig(LlamaConfig):
    pass


class SdarMoeConfig(MoeConfig):
    pass


class DreamFamily(MaskedFamily, Qwen2Family):
    config_type = DreamConfig
    model_type, architectures, gguf_architecture = "Dream", ("DreamModel",), "dream"
    masking, sampler = Masking(151_666, shift=True), SamplingParams(gen_length=512, steps=512, reveal="origin")
    fixed = _DREAM_FIXED

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        """Dream's generation_config.json does describe its sampler."""
        if generation.get("alg_temp") or generation.get("eps") not in (None, 1e-3):
            warnings.warn("the model's default alg_temp or eps is not applied", FallbackWarning, stacklevel=2)
        own = {name: generation.get(name) for name in ("steps", "temperature", "top_k", "top_p")}
        if (score := generation.get("alg")) not in (None, "origin"):
            own |= {"reveal": "linear", "remasking": score}
        return self.sampler.updated(own)


class SdarFamily(MaskedFamily, Qwen3Family):
    config_type: type[LlamaConfig] = SdarConfig
    model_type, architectures, gguf_architecture = "sdar", ("SDARForCausalLM",), ""
    masking = Masking(151_669, "block", 4)
    sampler = SamplingParams(temperature=1.0, reveal="quota", remasking="maskgit_plus", threshold=0.85)


class SdarMoeFamily(SdarFamily, MoeFamily):
    config_type = SdarMoeConfig
    model_type, aliases, architectures = "sdar_moe", ("sdar",), ("SDARMoeForCausalLM",)
    fixed = _MOE_FIXED

    def config_from_json(self, root: Json) -> LlamaConfig:
        config, router = super().config_from_json(root), Router(normalised=flag(root, "norm_topk_prob"))
        sizes = size(root, "num_experts"), size(root, "num_experts_per_tok"), size(root, "moe_intermediate_size")
        return with_experts(config, *sizes, [True] * len(config.windows), router)
