"""MDLM and SEDD, which share one diffusion transformer. The level of noise shifts, scales and gates every branch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfumato.checkpoint.settings import Json, check_heads, check_off, flag, section, size
from sfumato.config import AttentionConfig, Masking, ModelConfig, check_integer
from sfumato.errors import OptionError
from sfumato.models.family import Family, Slot
from sfumato.models.layers import KVView, Layer, Model, parameter
from sfumato.ops import Ops
from sfumato.params import SamplingParams
from sfumato.quant import Role, Weight
from sfumato.text import ChatFormat, Tokenizer
from sfumato.text.formats.base import Continuation

_FREQUENCIES = 128  # in the embedding of the noise level
_GPT2_TOKENS = 50_257


@dataclass(frozen=True, kw_only=True)
class DitConfig(ModelConfig):
    attention: AttentionConfig
    depth: int
    condition_width: int

    @property
    def layers(self) -> tuple[AttentionConfig, ...]:
        return (self.attention,) * self.depth


class SeddConfig(DitConfig):
    pass


class _Affine(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.weight: Weight = parameter(rows, columns)
        self.bias = parameter(rows)

    def forward(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight) + self.bias


class _DitLayer(Layer):
    def __init__(self, config: DitConfig) -> None:
        super().__init__(hidden := config.hidden, config.attention)
        self.modulation, self.mlp_in = _Affine(6 * hidden, config.condition_width), parameter(hidden)
        self.mlp_up, self.mlp_down = _Affine(config.mlp_width, hidden), _Affine(hidden, config.mlp_width)


class Dit(Model):
    def __init__(self, config: DitConfig, ops: Ops) -> None:
        super().__init__(config, ops, (_DitLayer(config) for _ in range(config.depth)), tied_head=False)
        width = config.condition_width
        self.noise_in, self.noise_out = _Affine(width, 2 * _FREQUENCIES), _Affine(width, width)
        self.modulation, self.head_bias = _Affine(2 * config.hidden, width), parameter(config.vocab)

    def encode(self, ids: Tensor, starts: Tensor, kv: Sequence[KVView], *looked_up: Tensor, **_: object) -> Tensor:
        """A timed model also takes each request's level of noise [B], and each row's request [R]."""
        ops, x, rope = self.ops, self.embed(ids), self._rope_tables(ids, starts)
        sigmas, owners = looked_up or (torch.zeros(1, device=ids.device), None)
        exponents = torch.arange(_FREQUENCIES, device=ids.device) / _FREQUENCIES
        angles = sigmas[:, None] * (-math.log(10_000) * exponents).exp()
        features = torch.cat([angles.cos(), angles.sin()], 1).to(ops.dtype)
        condition = F.silu(self.noise_out(ops, F.silu(self.noise_in(ops, features))))

        def modulations(affine: _Affine) -> Sequence[Tensor]:
            each = affine(ops, condition)
            return (each if len(each) == 1 else each[owners]).split(self.config.hidden, 1)

        def normed(x: Tensor, gain: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, F.layer_norm(x, gain.shape, gain, eps=self.config.eps), 1 + scale)

        for layer, layer_kv in zip(self.layers, kv, strict=True):
            assert isinstance(layer, _DitLayer)
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulations(layer.modulation)
            projected = ops.linear(normed(x, layer.attention_in, shift, scale), layer.qkv)
            mixed = layer_kv.attend(ops, projected, layer.heads(rope), layer.output)
            x = torch.addcmul(x, gate, ops.linear(mixed, layer.output))
            inner = F.gelu(layer.mlp_up(ops, normed(x, layer.mlp_in, mlp_shift, mlp_scale)), approximate="tanh")
            x = torch.addcmul(x, mlp_gate, layer.mlp_down(ops, inner))
        return normed(x, self.final_gain, *modulations(self.modulation))

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) + self.head_bias


class MdlmFamily(Family[DitConfig]):
    config_type: type[DitConfig] = DitConfig
    model_type = "mdlm"
    architectures: tuple[str, ...] = ("MDLM",)
    stop_ids = frozenset({_GPT2_TOKENS - 1})
    sampler = SamplingParams(steps=128, temperature=1.0, reveal="ddpm")

    def model(self, config: DitConfig, ops: Ops) -> Model:
        return Dit(config, ops)

    def slots(self, config: DitConfig) -> Iterator[Slot]:
        hidden, width, condition = config.hidden, config.mlp_width, config.condition_width

        def affine(ours: str, theirs: str, rows: int, columns: int, role: Role | None = None) -> Iterator[Slot]:
            yield Slot(f"{ours}.weight", {f"{theirs}.weight": (rows, columns)}, role)
            yield Slot(f"{ours}.bias", {f"{theirs}.bias": (rows,)})

        yield Slot("embedding", {"vocab_embed.embedding": (config.vocab, hidden)}, "embedding")
        yield Slot("untied_head", {"output_layer.linear.weight": (config.vocab, hidden)}, "embedding")
        yield Slot("head_bias", {"output_layer.linear.bias": (config.vocab,)})
        yield Slot("final_gain", {"output_layer.norm_final.weight": (hidden,)})
        yield from affine("modulation", "output_layer.adaLN_modulation", 2 * hidden, condition)
        yield from affine("noise_in", "sigma_map.mlp.0", condition, 2 * _FREQUENCIES)
        yield from affine("noise_out", "sigma_map.mlp.2", condition, condition)
        for ours, theirs in ((f"layers.{n}", f"blocks.{n}") for n in range(config.depth)):
            yield Slot(f"{ours}.attention_in", {f"{theirs}.norm1.weight": (hidden,)})
            yield Slot(f"{ours}.qkv", {f"{theirs}.attn_qkv.weight": (3 * hidden, hidden)}, "dense")
            yield Slot(f"{ours}.output", {f"{theirs}.attn_out.weight": (hidden, hidden)}, "dense")
            yield Slot(f"{ours}.mlp_in", {f"{theirs}.norm2.weight": (hidden,)})
            yield from affine(f"{ours}.mlp_up", f"{theirs}.mlp.0", width, hidden, "dense")
            yield from affine(f"{ours}.mlp_down", f"{theirs}.mlp.2", hidden, width, "dense")
            yield from affine(f"{ours}.modulation", f"{theirs}.adaLN_modulation", 6 * hidden, condition)

    def config_from_json(self, root: Json) -> DitConfig:
        vocab = check_integer("vocab_size", root.get("vocab_size"), 2, 1 << 24)
        masking = Masking(vocab - 1, timed=flag(root, "time_conditioning"))
        return self._config(root, masking, size(root, "hidden_dim"), size(root, "model_length"))

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return self.sampler

    def ignores(self, name: str) -> bool:
        return name.endswith("rotary_emb.inv_freq")

    def usual_name(self, name: str) -> str:
        return name.removeprefix("backbone.")

    def tokenizer_repository(self, config: DitConfig) -> str | None:
        return "openai-community/gpt2" if config.vocab == _GPT2_TOKENS + 1 else None

    def chat_format(self, config: DitConfig, tokenizer: Tokenizer, template: str | None) -> ChatFormat:
        return Continuation(tokenizer)

    def _config(self, sizes: Json, masking: Masking, hidden: int, context: int) -> DitConfig:
        """The mask is the last id."""
        if hidden % (heads := size(sizes, "n_heads")):
            raise OptionError(f"a width of {hidden} cannot be divided among {heads} heads")
        check_heads(heads, heads, hidden // heads)
        return self.config_type(
            masking.mask_id + 1, hidden, 4 * hidden, max_context=context, eps=1e-5, activation="gelu_tanh",
            masking=masking, attention=AttentionConfig(heads, heads, hidden // heads, 1e4),
            depth=check_integer("n_blocks", sizes.get("n_blocks"), 1, 1024), condition_width=size(sizes, "cond_dim"),
        )  # fmt: skip


class SeddFamily(MdlmFamily):
    config_type = SeddConfig
    model_type, architectures = "sedd", ()
    sampler = SamplingParams(steps=128, temperature=1.0, reveal="euler")

    def describes(self, root: Json) -> bool:
        """Its config.json is that of its training run, and names no type."""
        return super().describes(root) or ("model_type" not in root and {"graph", "noise", "model"} <= root.keys())

    def config_from_json(self, root: Json) -> DitConfig:
        model = section(root, "model")
        check_off(section(root, "graph"), {"type": ("absorb",)}, "graph.")
        check_off(section(root, "noise"), {"type": ("loglinear",)}, "noise.")
        check_off(model, {"type": ("ddit",), "scale_by_sigma": (True,), "score_strategy": (0,)}, "model.")
        masking = Masking(size(root, "tokens"), timed=True, scores=True)
        return self._config(model, masking, size(model, "hidden_size"), size(model, "length"))
