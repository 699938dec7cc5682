"""DiffusionGemma's entry in the registry."""

from collections.abc import Iterator
from dataclasses import asdict

from sfumato.checkpoint.settings import Json
from sfumato.models.diffusion_gemma import adapter, folder, gguf
from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.diffusion_gemma.network import DiffusionGemma
from sfumato.models.family import Family, Slot
from sfumato.models.gemma4.family import STOP_IDS
from sfumato.models.gemma4.gguf import rope_divisors, with_rope_divisors
from sfumato.models.gemma4.slots import layer_slots, mlp_slots, outer_slots
from sfumato.ops import Ops
from sfumato.params import SamplingParams

_ROOT = "model.decoder"


class DiffusionGemmaFamily(Family[DiffusionGemmaConfig]):
    config_type, stop_ids = DiffusionGemmaConfig, frozenset(STOP_IDS)
    model_type, gguf_architecture, gguf_names = "diffusion_gemma", gguf.ARCHITECTURE, gguf.NAMES
    may_see = True

    config_from_json = staticmethod(folder.config_from_json)
    config_from_keys = staticmethod(gguf.config_from_keys)
    gguf_stand_ins = staticmethod(gguf.stand_ins)
    with_rope_divisors = staticmethod(with_rope_divisors)
    rope_divisors = staticmethod(rope_divisors)
    adapter_changes = staticmethod(adapter.by_pass)

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return SamplingParams(**asdict(folder.sampler_from_json(generation)))

    def defaults_from_keys(self, keys: Json) -> SamplingParams:
        return SamplingParams(**asdict(gguf.sampler_from_keys(keys)))

    def to_keys(self, config: DiffusionGemmaConfig, defaults: SamplingParams) -> Json:
        return gguf.settings_to_keys(config, defaults.sampler)

    def ignores(self, name: str) -> bool:
        return name.startswith(folder.VISION)

    def tied_to(self, name: str) -> str | None:
        encoder = "model.encoder.language_model"
        return _ROOT + name.removeprefix(encoder) if name.startswith(encoder) else None

    def model(self, config: DiffusionGemmaConfig, ops: Ops) -> DiffusionGemma:
        return DiffusionGemma(config, ops)

    def slots(self, config: DiffusionGemmaConfig) -> Iterator[Slot]:
        yield from outer_slots(config, _ROOT)
        yield Slot("conditioning_in", {f"{_ROOT}.self_conditioning.pre_norm.weight": (config.hidden,)})
        yield from mlp_slots("conditioning", f"{_ROOT}.self_conditioning", config.hidden, config.mlp_width)
        for n in range(len(config.is_sliding)):
            yield from layer_slots(config, _ROOT, n, scalar="decoder_scalar")
            yield Slot(f"layers.{n}.encoder_scalar", {f"model.encoder.language_model.layers.{n}.layer_scalar": (1,)})
