"""Nemotron's diffusion model: Ministral 3, trained both causally and to fill a block of masks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sfumato.checkpoint.settings import Json, size
from sfumato.config import Masking, check_number
from sfumato.models.layers import Model
from sfumato.models.llama import LlamaConfig, LlamaLayer
from sfumato.models.masked.base import MaskedFamily
from sfumato.models.rope import RopeTables
from sfumato.ops import Operand, Ops
from sfumato.params import SamplingParams
from sfumato.text import ChatFormat, Tokenizer, chat_format_for
from sfumato.text.formats.nemotron import NO_THOUGHT, Nemotron

_FIXED = {"dlm_paradigm": ("bidirectional",), "sliding_window": (None,), "attention_bias": (False, None)}
_NAMES = {r"^encoder\.": "model.", r"^diffusion_head\.": "lm_head."}


@dataclass(frozen=True, kw_only=True)
class NemotronConfig(LlamaConfig):
    # As in Llama 4, queries are multiplied by 1 + beta * ln(1 + position // span).
    query_beta: float = 0.0
    query_span: int = 1


class _Tables(RopeTables):
    query_scale: Tensor  # [R, 1]


class _Layer(LlamaLayer):
    def project(self, ops: Ops, normed: Operand, rope: RopeTables) -> Tensor:
        assert isinstance(rope, _Tables)
        projected, queries = super().project(ops, normed, rope), self.attention.widths[0]
        return torch.cat([projected[:, :queries] * rope.query_scale, projected[:, queries:]], 1)


class _Nemotron(Model):
    config: NemotronConfig

    def _rope_tables(self, ids: Tensor, starts: Tensor) -> RopeTables:
        tables = _Tables(super()._rope_tables(ids, starts))
        spans = (starts[:, None] + torch.arange(ids.shape[1], device=ids.device)).view(-1, 1) // self.config.query_span
        tables.query_scale = (1 + self.config.query_beta * spans.float().log1p()).to(self.ops.dtype)
        return tables


class NemotronFamily(MaskedFamily):
    config_type = NemotronConfig
    model_type, architectures = "nemotron_labs_diffusion", ("NemotronLabsDiffusionModel",)
    masking = Masking(100, "causal")
    sampler = SamplingParams(block_length=32, temperature=0.0, reveal="quota", threshold=0.9)
    fixed, names = _FIXED, _NAMES

    def model(self, config: LlamaConfig, ops: Ops) -> Model:
        return _Nemotron(config, ops, (_Layer(config, attention) for attention in config.layers), config.tied_head)

    def chat_format(self, config: LlamaConfig, tokenizer: Tokenizer, template: str | None) -> ChatFormat:
        return chat_format_for(tokenizer, template, first=[Nemotron] * (NO_THOUGHT in (template or "")))

    def config_from_json(self, root: Json) -> LlamaConfig:
        config, rope = super().config_from_json(root), root.get("rope_scaling") or root.get("rope_parameters") or {}
        assert isinstance(config, NemotronConfig)
        beta = check_number("llama_4_scaling_beta", rope.get("llama_4_scaling_beta") or 0, 0, 100)
        return replace(config, query_beta=beta, query_span=size(rope, "original_max_position_embeddings", 16_384))
