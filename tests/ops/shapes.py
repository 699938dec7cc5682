"""Shapes for the op table. The dense ones have real groups of heads and real widths, with little vocabulary."""

from dataclasses import replace

from sfumato.bench.shapes import dflash_for
from sfumato.config import AttentionConfig
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import Gemma4Config, gemma_attention
from sfumato.models.llama import LlamaConfig

TINY = DiffusionGemmaConfig(
    vocab=1280, hidden=128, mlp_width=192, experts=6, top_k=2, expert_width=64, canvas=18, is_sliding=(True, False),
    sliding=gemma_attention(4, 2, 32, 1e4, window=40), full=gemma_attention(4, 1, 64, 1e6, 0.25),
)  # fmt: skip
# No size here is a power of two or fills a tile.
AWKWARD = DiffusionGemmaConfig(
    vocab=1111, hidden=96, mlp_width=160, experts=5, top_k=3, expert_width=32, canvas=7, is_sliding=(True, False),
    sliding=gemma_attention(4, 2, 24, 1e4, window=5), full=gemma_attention(12, 3, 8, 1e6, 0.25),
)  # fmt: skip

# Shared layers store no keys, and DFlash's context has no queries.
E2B = Gemma4Config(
    300, 64, 64, 0, 0, 0, is_sliding=(True, True), shared_layers=1, shared_mlp_width=96, per_layer_width=32,
    sliding=gemma_attention(4, 1, 32, 1e4, window=40),
)  # fmt: skip
DFLASH = replace(dflash_for(E2B, 64, 4, block=5), windows=(30,))


def llama(hidden, mlp_width, heads, kv_heads, head_size, windows=(None,), vocab=300, canvas=0, **flags):
    attention = AttentionConfig(heads, kv_heads, head_size, 1e4, **flags)
    return LlamaConfig(vocab, hidden, mlp_width, canvas=canvas, attention=attention, windows=windows)


DENSE = {
    "smollm2-135m": llama(576, 96, 9, 3, 64),
    "smollm2-360m": llama(960, 64, 15, 5, 64),
    "qwen2-0.5b": llama(896, 64, 14, 2, 64, windows=(None, 100), qkv_bias=True),
    "qwen2-7b": llama(96, 64, 28, 4, 128, qkv_bias=True),
    "qwen3": llama(96, 64, 16, 8, 128, qk_norm=True),
    "llama2": llama(96, 64, 32, 32, 128),
}
