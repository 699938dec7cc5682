"""Gemma 4: its shapes, its network, and how folders and GGUF files spell them. DiffusionGemma builds on all of it."""

from sfumato.models.gemma4.config import Gemma4Config, gemma_attention
from sfumato.models.gemma4.family import Gemma4Family, Gemma4TextFamily
from sfumato.models.gemma4.layers import DenseLayer, MoeLayer
from sfumato.models.gemma4.network import Gemma4

__all__ = ["DenseLayer", "Gemma4", "Gemma4Config", "Gemma4Family", "Gemma4TextFamily", "MoeLayer", "gemma_attention"]
