"""Puts an adapter's changes beside a model's weights."""

import copy
from typing import TypeVar

import torch
from torch import Tensor

from sfumato.checkpoint.adapter import Adapter, Changes
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError
from sfumato.models.layers import Model
from sfumato.models.registry import adapter_changes, slots
from sfumato.quant import Adapted

Module = TypeVar("Module", bound=torch.nn.Module)


def check_adapter(adapter: Adapter, config: ModelConfig) -> None:
    shapes = {
        name: shape
        for slot in slots(config)
        if slot.role == "dense" or slot.name.endswith(".router")
        for name, shape in slot.parts.items()
    }
    for name, (down, up) in (item for changes in adapter_changes(adapter, config) for item in changes.items()):
        if name not in shapes:
            raise CheckpointError(f"{adapter.path} changes {name}, which this model lacks or cannot adapt")
        if (shape := (len(up), down.shape[1])) != shapes[name]:
            sizes = f"its {name} is {list(shape)}, and this model's is {list(shapes[name])}"
            raise CheckpointError(f"{adapter.path} was made for another model: {sizes}")


def adapter_values(adapter: Adapter, config: ModelConfig) -> int:
    passes = adapter_changes(adapter, config)
    return sum(matrix.numel() for changes in passes for change in changes.values() for matrix in change)


def adapted(model: Model, adapter: Adapter) -> Model:
    """A second model, which shares every base weight with the first."""
    adapt(copied := _shallow_copy(model), adapter)
    return copied


def adapt(model: Model, adapter: Adapter) -> None:
    """An encoder that is adapted separately gets layers of its own, which share every base weight."""
    changes, *separate = adapter_changes(adapter, model.config)
    for encoder in separate:
        layers, copies = model.layers, torch.nn.ModuleList(map(_shallow_copy, model.stack(causal=False)))
        model.layers = copies
        apply_changes(model, {name: change for name, change in encoder.items() if ".layers." in name})
        model.layers, model.encoder_layers = layers, copies
    apply_changes(model, changes)
    model.has_adapter = True


def apply_changes(model: Model, changes: Changes) -> None:
    """In place of any earlier ones. Training calls this before every pass, and its gradients come back through it."""
    where = model.ops.device, model.ops.dtype
    for slot in slots(model.config):
        if changes.keys().isdisjoint(slot.parts):
            continue
        # Stacked matrices read the same input, so their changes are one matmul too.
        none = torch.zeros(0, slot.shape[1], device=changes[min(changes.keys() & slot.parts)].down.device)
        pairs = [changes.get(name, (none, none.new_zeros(shape[0], 0))) for name, shape in slot.parts.items()]
        down, up = torch.cat([down for down, _ in pairs]), torch.block_diag(*(up for _, up in pairs))
        weight = model.get_weight(slot.name)
        if slot.role is None:  # a router, which is small and never packed
            assert isinstance(weight, Tensor)
            model.set_weight(slot.name, (weight.float() + (up @ down).to(weight.device)).to(weight.dtype))
        else:
            base = weight.base if isinstance(weight, Adapted) else weight
            model.set_weight(slot.name, Adapted(base, down.to(*where), up.to(*where)))


def _shallow_copy(module: Module) -> Module:
    copied = copy.copy(module)
    copied._parameters = dict(module._parameters)  # or setting a weight would reach both
    copied._modules = {name: None if one is None else _shallow_copy(one) for name, one in module._modules.items()}
    return copied
