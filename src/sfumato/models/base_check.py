"""Whether a model is the one that an adapter was trained on."""

import torch

from sfumato.checkpoint import Checkpoint
from sfumato.checkpoint.adapter import Adapter
from sfumato.checkpoint.fingerprint import Fingerprint, distances, fingerprint_of, sampled_product
from sfumato.errors import CheckpointError
from sfumato.models.registry import adapter_changes, slots

_LAYERS = 4
_SIGMAS = 8  # by which the differences must line up with an adapter's changes, to be more than chance


def fingerprint(checkpoint: Checkpoint) -> Fingerprint:
    """Reads the query, output and down projections of a few layers. Unlike the others, AWQ leaves their rows alone."""
    last = len(checkpoint.config.layers) - 1
    layers = {last * n // (_LAYERS - 1) for n in range(_LAYERS)}
    wanted = {f"layers.{n}.{matrix}" for n in layers for matrix in ("qkv", "output", "mlp_down")}
    return fingerprint_of(checkpoint, [next(iter(one.parts)) for one in slots(checkpoint.config) if one.name in wanted])


def check_base(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """A fine-tune of the base is another model too: an adapter fits only the weights that it was trained on."""
    if adapter.base and (problem := _mismatch(adapter, adapter.base, checkpoint)):
        raise CheckpointError(f"{problem}; to apply it anyway, give --allow-other-base (allow_other_base=True)")


def _mismatch(adapter: Adapter, recorded: Fingerprint, checkpoint: Checkpoint) -> str | None:
    other = f"{adapter.path} was trained on {adapter.base_name!r:.200}, and {checkpoint.path} has other weights"
    if not all(name in checkpoint.tensors and len(checkpoint.tensors[name].shape) == 2 for name in recorded):
        return other
    found = fingerprint_of(checkpoint, recorded)
    if any(found[name].values.shape != sample.values.shape for name, sample in recorded.items()):
        return other
    if _holds_changes(adapter, recorded, found, checkpoint):
        return f"{checkpoint.path} already has {adapter.path} merged into it, so run it without the adapter"
    return other if any(apart > allowed for apart, allowed in distances(recorded, found)) else None


def _holds_changes(adapter: Adapter, recorded: Fingerprint, found: Fingerprint, checkpoint: Checkpoint) -> bool:
    """Their direction shows even where rounding is larger than they are."""
    changes = adapter_changes(adapter, checkpoint.config)[0]
    if not (names := [name for name in recorded if name in changes]):
        return False
    moved = torch.cat([(found[name].values - recorded[name].values).flatten() for name in names])
    change = torch.cat([sampled_product(changes[name].up, changes[name].down).flatten() for name in names])
    terms = moved.double() * change
    return bool(terms.sum() > 0.5 * change.square().sum() and terms.sum() > _SIGMAS * terms.norm())
