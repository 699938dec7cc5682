"""The network, and how its weights correspond to a checkpoint's."""

from sfumato.model.adapt import adapt, apply_changes, check_adapter
from sfumato.model.network import Layer, Model, Past
from sfumato.model.weights import Progress, Slot, build, check_tensors, export, held_format, load_model, slots

__all__ = [
    "Layer",
    "Model",
    "Past",
    "Progress",
    "Slot",
    "adapt",
    "apply_changes",
    "build",
    "check_adapter",
    "check_tensors",
    "export",
    "held_format",
    "load_model",
    "slots",
]
