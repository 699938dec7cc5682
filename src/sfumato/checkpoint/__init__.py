"""Find, read and write models. The format is a Hugging Face folder; nothing in one is ever run or unpickled."""

from sfumato.checkpoint.find import MINI, REAL_MODEL, find
from sfumato.checkpoint.read import Checkpoint
from sfumato.checkpoint.settings import config_from_json, config_to_json
from sfumato.checkpoint.write import write_checkpoint, write_whole

__all__ = [
    "MINI",
    "REAL_MODEL",
    "Checkpoint",
    "config_from_json",
    "config_to_json",
    "find",
    "write_checkpoint",
    "write_whole",
]
