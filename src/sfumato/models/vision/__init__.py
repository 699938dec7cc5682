"""Gemma 4's vision tower, which DiffusionGemma has too, and 12B's embedder, which stands in for one."""

from sfumato.models.vision.config import VisionConfig
from sfumato.models.vision.files import VISION_FILES, write_mmproj
from sfumato.models.vision.tower import Tower

__all__ = ["VISION_FILES", "Tower", "VisionConfig", "write_mmproj"]
