"""DiffusionGemma: its shape, its network, and how folders and GGUF files spell them."""

from sfumato.models.diffusion_gemma.config import DiffusionGemmaConfig
from sfumato.models.diffusion_gemma.family import DiffusionGemmaFamily
from sfumato.models.diffusion_gemma.folder import config_from_json, config_to_json, write_checkpoint
from sfumato.models.diffusion_gemma.network import DiffusionGemma

__all__ = [
    "DiffusionGemma",
    "DiffusionGemmaConfig",
    "DiffusionGemmaFamily",
    "config_from_json",
    "config_to_json",
    "write_checkpoint",
]
