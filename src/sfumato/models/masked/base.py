"""What turns a family on the Llama block into a masked one: a `Masking`, a sampler, and tables of keys and names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sfumato.cache import PAGE
from sfumato.checkpoint.adapter import Adapter, Changes
from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.settings import Json, check_off, flag, size
from sfumato.config import Masking, check_integer
from sfumato.errors import OptionError
from sfumato.models.llama import LlamaConfig, LlamaFamily
from sfumato.params import SamplingParams

_MASK_ID, _SHIFT = "tokenizer.ggml.mask_token_id", "diffusion.shift_logits"


class MaskedFamily(LlamaFamily):
    gguf_architecture = ""  # llama.cpp has only some

    masking: Masking  # the release's, where a file does not say
    sampler: SamplingParams  # its authors'. A generation_config.json is mostly left over from a causal parent
    keys: Mapping[str, str] = {}  # Llama's keys in config.json, and its own for them
    fixed: Mapping[str, Sequence[object]] = {}  # its own switches, and the values that are implemented
    names: Mapping[str, str] = {}  # patterns in its tensors' names, and Llama's for them

    def usual_name(self, name: str) -> str:
        for pattern, usual in self.names.items():
            name = re.sub(pattern, usual, name)
        return name

    def adapter_changes(self, adapter: Adapter) -> tuple[Changes, ...]:
        return ({self.usual_name(name): change for name, change in adapter.changes.items()},)

    def config_from_json(self, root: Json) -> LlamaConfig:
        check_off(root, {"use_sliding_window": (False, None), **self.fixed})
        own = {usual: root.get(key) for usual, key in self.keys.items()}
        try:
            config = super().config_from_json(root | own | {"is_causal": None})
        except OptionError as error:
            key, _, rest = str(error).partition(" ")
            raise OptionError(f"{self.keys.get(key, key)} {rest}") from None
        masking = self._masking(config, "mask_token_id", root)
        if masking.attention == "block" and PAGE % (block := size(root, "block_size", masking.block)):
            raise OptionError(f"block_size = {block} is not supported: it must divide {PAGE}")
        return replace(config, masking=replace(masking, block=block) if masking.attention == "block" else masking)

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return self.sampler

    def config_from_keys(self, keys: Json, shapes: Shapes) -> LlamaConfig:
        config = super().config_from_keys(keys | {f"{self.gguf_architecture}.attention.causal": True}, shapes)
        masking = self._masking(config, _MASK_ID, keys)
        return replace(config, masking=replace(masking, shift=flag(keys, _SHIFT, masking.shift)))

    def defaults_from_keys(self, keys: Json) -> SamplingParams:
        return self.sampler

    def to_keys(self, config: LlamaConfig, defaults: SamplingParams) -> Json:
        assert config.masking
        if not self.gguf_architecture or config.experts:
            raise OptionError(f"{self.architectures[0]} cannot be written as GGUF; `--quantize` packs it as it loads")
        own = {_MASK_ID: config.masking.mask_id, _SHIFT: config.masking.shift}
        return super().to_keys(config, SamplingParams()) | own | {f"{self.gguf_architecture}.attention.causal": False}

    def _masking(self, config: LlamaConfig, key: str, settings: Json) -> Masking:
        mask_id = self.masking.mask_id if settings.get(key) is None else settings[key]
        return replace(self.masking, mask_id=check_integer(key, mask_id, 0, config.vocab - 1))
