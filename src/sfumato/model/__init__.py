"""The network, and how its weights correspond to a checkpoint's."""

from sfumato.model.network import Layer, Model, Past
from sfumato.model.weights import Slot, build, export, load_model, slots

__all__ = ["Layer", "Model", "Past", "Slot", "build", "export", "load_model", "slots"]
