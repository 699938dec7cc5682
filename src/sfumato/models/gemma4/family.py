"""Gemma 4's entries in the registry."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from sfumato.checkpoint import Checkpoint, sampling
from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.settings import OwnKeys, with_prefix
from sfumato.checkpoint.settings import Json, section
from sfumato.config import ModelConfig
from sfumato.models.family import HEAD, Family, Slot, is_tied
from sfumato.models.gemma4 import gguf
from sfumato.models.gemma4.config import Gemma4Config
from sfumato.models.gemma4.folder import stack_from_json
from sfumato.models.gemma4.network import Gemma4
from sfumato.models.gemma4.slots import layer_slots, outer_slots
from sfumato.ops import Ops
from sfumato.params import SamplingParams
from sfumato.text.formats.gemma4 import Dialect

STOP_IDS = (1, 106, 50)  # <eos>, <turn|>, <|tool_response>
_SAMPLING: Json = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}  # the releases', for a file that has none
_TOWER = re.compile(r"(model\.)?(vision_tower|embed_vision|vision_embedder|audio_tower|embed_audio)\.")
_KEY_OR_VALUE = re.compile(r"\.layers\.([0-9]{1,4})\.self_attn\.(k_proj|v_proj|k_norm)\.weight")
_MLX_EXPERTS = re.compile(r"\.experts\.switch_glu\.(\w+)\.weight")


def text_settings(root: Json) -> Json:
    """12B's kind of model has neither experts nor per-layer embeddings, and so no keys that turn them off."""
    text = root if str(root["model_type"]).endswith("_text") else section(root, "text_config")
    unified = "_unified" in root["model_type"]
    return text | {"enable_moe_block": False, "hidden_size_per_layer_input": 0} if unified else text


class Gemma4Family(Family[Gemma4Config]):
    config_type: type[Gemma4Config] = Gemma4Config
    model_type, aliases = "gemma4", ("gemma4_unified",)
    architectures: tuple[str, ...] = ("Gemma4ForConditionalGeneration", "Gemma4UnifiedForConditionalGeneration")
    gguf_architecture: str | None = "gemma4"
    root, stop_ids = "model.language_model", frozenset(STOP_IDS)
    may_see = True

    with_rope_divisors = staticmethod(gguf.with_rope_divisors)
    rope_divisors = staticmethod(gguf.rope_divisors)

    def __init__(self) -> None:
        self.gguf_names = gguf.tensor_names(self.root) | {"output.weight": HEAD}

    def model(self, config: Gemma4Config, ops: Ops) -> Gemma4:
        return Gemma4(config, ops)

    def slots(self, config: Gemma4Config) -> Iterator[Slot]:
        yield from outer_slots(config, self.root)
        for n in range(len(config.is_sliding)):
            yield from layer_slots(config, self.root, n)

    def is_unused(self, config: Gemma4Config, name: str) -> bool:
        """The main releases have key and value projections in the layers that share a cache."""
        found = _KEY_OR_VALUE.fullmatch(name.removeprefix(self.root))
        return found is not None and config.own_layers <= int(found[1]) < len(config.is_sliding)

    def chat_dialect(self, config: Gemma4Config) -> Dialect:
        return Dialect.SMALL if config.per_layer_width else Dialect.LARGE

    # Folders

    def config_from_json(self, root: Json) -> Gemma4Config:
        (config := self.config_type(**stack_from_json(root, text_settings(root)))).check()
        return config

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return sampling.from_json(generation or _SAMPLING | {"do_sample": True})

    def ignores(self, name: str) -> bool:
        return bool(_TOWER.match(name))

    def usual_name(self, name: str) -> str:
        """MLX has its own prefix, and keeps the experts' gate and up projections apart."""
        name = re.sub(r"^language_model\.model\b", self.root, name).removeprefix("language_model.")
        return _MLX_EXPERTS.sub(r".experts.\1", name)

    def with_tensors(self, config: Gemma4Config, names: Collection[str]) -> Gemma4Config:
        config = replace(config, split_experts=f"{self.root}.layers.0.experts.gate_proj" in names)
        return replace(config, tied_head=False, head_may_be_tied=config.tied_head) if HEAD in names else config

    def config_to_load(self, checkpoint: Checkpoint) -> ModelConfig:
        config = checkpoint.config
        if not isinstance(config, Gemma4Config) or not config.head_may_be_tied:
            return config
        return replace(config, tied_head=is_tied(checkpoint, f"{self.root}.embed_tokens.weight"))

    # GGUF

    def config_from_keys(self, keys: Json, shapes: Shapes) -> Gemma4Config:
        own = OwnKeys(keys, "gemma4")
        own.check_off({"attention.causal": (True,)})
        (config := Gemma4Config(**gguf.stack_from_keys(own, shapes))).check()
        return replace(config, two_way_images=not config.per_layer_width)

    def defaults_from_keys(self, keys: Json) -> SamplingParams:
        return sampling.from_keys(keys, _SAMPLING)

    def to_keys(self, config: Gemma4Config, defaults: SamplingParams) -> Json:
        return with_prefix(gguf.stack_to_keys(config), "gemma4") | sampling.to_keys(defaults)


class Gemma4TextConfig(Gemma4Config):
    pass


class Gemma4TextFamily(Gemma4Family):
    """The stack saved without its towers, as many fine-tunes are."""

    config_type, root, gguf_architecture = Gemma4TextConfig, "model", None
    model_type, aliases = "gemma4_text", ("gemma4_unified_text",)
    architectures = ("Gemma4ForCausalLM", "Gemma4UnifiedForCausalLM")
