"""The families that run. A new one is a file in this folder and a line here."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sfumato.checkpoint import Checkpoint
from sfumato.checkpoint.adapter import Adapter, Changes
from sfumato.checkpoint.folder import Folder
from sfumato.checkpoint.gguf import GgufFile
from sfumato.config import ModelConfig
from sfumato.models import diffusion_gemma, drafters, gemma4, llama, masked
from sfumato.models.family import Family, Slot

FAMILIES: list[Family[Any]] = [
    diffusion_gemma.DiffusionGemmaFamily(),
    gemma4.Gemma4Family(),
    gemma4.Gemma4TextFamily(),
    llama.LlamaFamily(),
    llama.Qwen2Family(),
    llama.Qwen3Family(),
    *masked.FAMILIES,
    drafters.AssistantFamily(),
    drafters.DFlashFamily(),
]


def open_checkpoint(path: Path) -> Checkpoint:
    return Folder(path, FAMILIES) if path.is_dir() else GgufFile(path, FAMILIES)


def family_of(config: ModelConfig) -> Family[Any]:
    return next(family for family in FAMILIES if family.config_type is type(config))


def slots(config: ModelConfig) -> Iterator[Slot]:
    return family_of(config).slots(config)


def adapter_changes(adapter: Adapter, config: ModelConfig) -> list[Changes]:
    """As `Family.adapter_changes`, less those to tensors that are never read."""
    family = family_of(config)
    each = family.adapter_changes(adapter)
    return [{name: one for name, one in changes.items() if not family.is_unused(config, name)} for changes in each]
