"""DiffusionGemma's shape."""

from dataclasses import dataclass

from sfumato.models.gemma4 import Gemma4Config


@dataclass(frozen=True)
class DiffusionGemmaConfig(Gemma4Config):
    """The defaults are those of the released model: Gemma 4 26B-A4B's, and a canvas."""

    canvas: int = 256
