"""The networks, one family for each, and how their weights correspond to a checkpoint's."""

from sfumato.checkpoint import check_tensors
from sfumato.models.adapt import adapt, adapted, adapter_values, apply_changes, check_adapter
from sfumato.models.base_check import check_base, fingerprint
from sfumato.models.diffusion_gemma import DiffusionGemma
from sfumato.models.drafters import DraftConfig, DraftModel
from sfumato.models.family import Family, Slot
from sfumato.models.layers import KVView, Layer, Model, Taps
from sfumato.models.registry import FAMILIES, family_of, open_checkpoint, slots
from sfumato.models.weights import build, export, held_format, load_model

__all__ = [
    "FAMILIES",
    "DiffusionGemma",
    "DraftConfig",
    "DraftModel",
    "Family",
    "KVView",
    "Layer",
    "Model",
    "Slot",
    "Taps",
    "adapt",
    "adapted",
    "adapter_values",
    "apply_changes",
    "build",
    "check_adapter",
    "check_base",
    "check_tensors",
    "export",
    "family_of",
    "fingerprint",
    "held_format",
    "load_model",
    "open_checkpoint",
    "slots",
]
