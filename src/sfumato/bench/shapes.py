"""The shapes of the released Gemma 4 models and drafters, for timing them without their weights."""

from dataclasses import replace

from sfumato.config import AttentionConfig
from sfumato.models.drafters import AssistantConfig, DFlashConfig
from sfumato.models.gemma4 import Gemma4Config, gemma_attention


def _dense(
    hidden: int, mlp_width: int, layers: int, heads: int, kv_heads: tuple[int, int], every: int = 6
) -> Gemma4Config:
    return Gemma4Config(
        hidden=hidden, mlp_width=mlp_width, experts=0, top_k=0, expert_width=0,
        sliding=gemma_attention(heads, kv_heads[0], 256, 1e4, window=1024),
        full=gemma_attention(heads, kv_heads[1], 512, 1e6, 0.25),
        is_sliding=tuple(n % every != every - 1 for n in range(layers)),
    )  # fmt: skip


def _small(config: Gemma4Config, shared_layers: int, shared_mlp_width: int = 0) -> Gemma4Config:
    return replace(
        config, sliding=replace(config.sliding, window=512), full=replace(config.full, keys_as_values=False),
        max_context=131_072, per_layer_width=256, shared_layers=shared_layers, shared_mlp_width=shared_mlp_width,
    )  # fmt: skip


GEMMA4 = {
    "E2B": _small(_dense(1536, 6144, 35, 8, (1, 1), every=5), 20, 12_288),
    "E4B": _small(_dense(2560, 10_240, 42, 8, (2, 2)), 18),
    "12B": _dense(3840, 15_360, 48, 16, (8, 1)),
    "26B-A4B": Gemma4Config(),
    "31B": _dense(5376, 21_504, 60, 32, (16, 4)),
}


def assistant_for(target: Gemma4Config, hidden: int = 1024, mlp_width: int = 8192) -> AssistantConfig:
    """By default 26B-A4B's."""
    return AssistantConfig(
        target.vocab, hidden, mlp_width, 0, 0, 0, max_context=target.max_context, soft_cap=None, sliding=target.sliding,
        full=target.full, is_sliding=(True, True, True, False), shared_layers=4, target_hidden=target.hidden,
    )  # fmt: skip


def dflash_for(target: Gemma4Config, mlp_width: int = 5632, heads: int = 32, block: int = 16) -> DFlashConfig:
    """By default 26B-A4B's. Its taps keep their places in a shorter stack."""
    depth = len(target.layers)
    return DFlashConfig(
        target.vocab, target.hidden, mlp_width, max_context=target.max_context,
        attention=AttentionConfig(heads, heads // 4, 128, 1e6, qk_norm=True), windows=(2048,) * 4 + (None,),
        is_causal=(True,) * 4 + (False,), block_size=block, mask_id=4, target_depth=depth,
        target_layers=tuple(layer * depth // 30 for layer in (1, 6, 11, 17, 22, 27)),
    )  # fmt: skip
