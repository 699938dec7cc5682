"""LLaDA 2.0 and 2.1: block-causal attention, experts in groups, and RoPE on half of each head."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sfumato.checkpoint.settings import Json, flag, size
from sfumato.config import AttentionConfig, Masking, check_integer, check_number
from sfumato.errors import OptionError
from sfumato.models.family import Slot
from sfumato.models.layers import Model
from sfumato.models.llama import LlamaConfig
from sfumato.models.llama_moe import MoeConfig, MoeFamily, MoeLayer, Router, with_experts
from sfumato.models.masked.base import MaskedFamily
from sfumato.models.rope import RopeTables
from sfumato.ops import Heads, Operand, Ops
from sfumato.params import SamplingParams

_FIXED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("use_bias", "use_qkv_bias", "norm_head", "norm_softmax"), (False, None)),
    **dict.fromkeys(("use_rmsnorm", "use_qk_norm", "moe_router_enable_expert_bias"), (True,)),
    "using_split_qkv_in_self_attention": (False, None),
    "score_function": ("sigmoid",),
    "rope_scaling": (None,),
}
_NAMES = {
    r"^model\.word_embeddings\.": "model.embed_tokens.",
    r"\.attention\.query_key_value\.": ".self_attn.qkv_proj.",
    r"\.attention\.dense\.": ".self_attn.o_proj.",
    r"\.attention\.([qk])(?:uery|ey)_layernorm\.": r".self_attn.\1_norm.",
}


class LLaDA2Config(MoeConfig):
    pass


class _Layer(MoeLayer):
    """Its RoPE turns the pairs (i, i + D / 4). The ops turn (i, i + D / 2), so the middle quarters change places."""

    def __init__(self, config: MoeConfig, attention: AttentionConfig, n: int, device: torch.device) -> None:
        super().__init__(config, attention, n)
        columns, turned = torch.arange(sum(attention.widths), device=device), sum(attention.widths[:2])
        swapped = columns[:turned].view(-1, 2, 2, attention.head_size // 4).transpose(1, 2).flatten()
        self._order = torch.cat([swapped, columns[turned:]])

    def project(self, ops: Ops, normed: Operand, rope: RopeTables) -> Tensor:
        return super().project(ops, normed, rope).index_select(1, self._order)

    def heads(self, rope: RopeTables) -> Heads:
        assert self.query_gain is not None and self.key_gain is not None
        order = self._order[: self.attention.head_size]
        gains = (gain.index_select(0, order) for gain in (self.query_gain, self.key_gain))
        return Heads.of(self.attention, *rope[self.attention], *gains)


class LLaDA2Family(MaskedFamily, MoeFamily):
    config_type = LLaDA2Config
    model_type, aliases, architectures = "llada2_moe", ("llada2_moe_veomni",), ("LLaDA2MoeModelLM",)
    stop_ids = frozenset({156_892})
    masking = Masking(156_895, "block", 32)
    sampler = SamplingParams(temperature=0.0, reveal="quota", remasking="maskgit_plus", threshold=0.95)
    fixed, names = _FIXED, _NAMES
    qk_norm = True

    def model(self, config: LlamaConfig, ops: Ops) -> Model:
        assert isinstance(config, MoeConfig)
        layers = (_Layer(config, attention, n, ops.device) for n, attention in enumerate(config.layers))
        return Model(config, ops, layers, config.tied_head)

    def slots(self, config: LlamaConfig) -> Iterator[Slot]:
        for slot in super().slots(config):
            fused = next(iter(slot.parts)).replace(".q_proj.", ".qkv_proj.")
            yield replace(slot, parts={fused: slot.shape}) if slot.name.endswith(".qkv") else slot

    def config_from_json(self, root: Json) -> LlamaConfig:
        if root.get("partial_rotary_factor", 0.5) != 0.5 or root.get("rope_parameters"):
            raise OptionError("only a rope_theta with partial_rotary_factor = 0.5 is supported")
        config = super().config_from_json({key: root[key] for key in root.keys() - {"partial_rotary_factor"}})
        attention, layers = config.attention, len(config.windows)
        if attention.head_size % 4 or size(root, "rotary_dim", attention.head_size // 2) != attention.head_size // 2:
            raise OptionError(f"rotary_dim must be half of head_dim, {attention.head_size}, and even")
        # The exponents of a head that is half as wide.
        config = replace(config, attention=replace(attention, rope_base=attention.rope_base**2, rope_fraction=0.5))
        dense = check_integer("first_k_dense_replace", root.get("first_k_dense_replace", 0), 0, layers)
        scale = check_number("routed_scaling_factor", root.get("routed_scaling_factor", 1), 0, 1e3)
        groups = size(root, "n_group", 1), size(root, "topk_group", 1)
        router = Router("sigmoid", flag(root, "norm_topk_prob", True), scale, True, *groups)
        sizes = size(root, "num_experts"), size(root, "num_experts_per_tok"), size(root, "moe_intermediate_size")
        shared = check_integer("num_shared_experts", root.get("num_shared_experts") or 0, 0, 64) * sizes[2]
        return with_experts(config, *sizes, [n >= dense for n in range(layers)], router, shared)

    def defaults_for(self, name: str, defaults: SamplingParams) -> SamplingParams:
        """Their settings and tensors are alike."""
        version = int(found[1]) if (found := re.search(r"llada[-_ ]?2[._](\d)(?!\d)", name, re.IGNORECASE)) else 0
        if version > 1:
            raise OptionError(f"LLaDA 2.{version} is not supported: it also writes tokens that delete and split others")
        return defaults.updated({"threshold": 0.7, "edit_threshold": 0.5}) if version else defaults
