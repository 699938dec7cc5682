"""Find, read and write models: Hugging Face folders and GGUF files. Nothing in one is ever run or unpickled."""

from sfumato.checkpoint.base import Checkpoint, Stored
from sfumato.checkpoint.find import MINI, find, is_mini, open_checkpoint
from sfumato.checkpoint.hub import REAL_MODEL
from sfumato.checkpoint.settings import config_from_json, config_to_json
from sfumato.checkpoint.write import write_checkpoint, write_whole

__all__ = [
    "MINI",
    "REAL_MODEL",
    "Checkpoint",
    "Stored",
    "config_from_json",
    "config_to_json",
    "find",
    "is_mini",
    "open_checkpoint",
    "write_checkpoint",
    "write_whole",
]
