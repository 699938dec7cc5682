"""The correspondence between the network's weights and a checkpoint's tensors, in both directions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sfumato.checkpoint import Checkpoint, check_tensors
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError
from sfumato.models.family import Slot
from sfumato.models.layers import Model
from sfumato.models.registry import family_of, slots
from sfumato.ops import ExpertCache, Ops, check_formats
from sfumato.ops.formats import UNPACKED
from sfumato.ops.mlx.formats import REPACKED
from sfumato.params import Progress
from sfumato.quant import (
    FORMATS,
    NARROW,
    Blocks,
    Mixed,
    Recipe,
    Weight,
    aligned,
    concatenate,
    format_of,
    moved,
    pack,
    unpack,
    widened,
)


def build(
    config: ModelConfig,
    ops: Ops,
    source: Callable[[Slot], Weight],
    recipe: Recipe,
    cache: ExpertCache | None = None,
    progress: Progress | None = None,
) -> Model:
    """A frozen model that takes over the weights that `source` gives. They are packed one by one, never all at once.

    With a `cache`, some experts stay in host memory. `progress` counts values.
    """
    with torch.device("meta"):
        model = family_of(config).model(config, ops)
    model.expert_cache = cache
    done, total = 0, sum(math.prod(slot.shape) for slot in slots(config))
    with torch.cuda.device(ops.device if ops.device.type == "cuda" else -1):  # or pinning would wake the first card
        for slot in slots(config):
            model.set_weight(slot.name, _placed(_held(source(slot), slot, ops, recipe), slot, ops, cache))
            if progress:
                progress(done := done + math.prod(slot.shape), total)
    return model


def held_format(stored: str, slot: Slot, dtype: torch.dtype, recipe: Recipe, backend: str = "") -> str | None:
    """The packed format that a stored matrix has in memory, or None for plain values of `dtype`.

    `recipe` packs what the file left unpacked. Nothing is ever rounded twice.
    """
    if slot.holds_ids:
        return "i64"
    role, width = slot.packed_as or slot.role, slot.shape[-1]
    if role is None or (slot.role == "embedding" and stored == "fp8"):  # an FP8 head would round the final states too
        return None
    if stored in NARROW and not (backend == "mlx" and stored in REPACKED):
        return NARROW[stored].wider
    if stored not in UNPACKED:
        return stored
    if role in recipe:
        return recipe[role]
    narrow = stored in FORMATS and dtype.itemsize > 2 and width % FORMATS[stored].values == 0
    return stored if narrow else None  # widening it would double the model


def _held(weight: Weight, slot: Slot, ops: Ops, recipe: Recipe) -> Weight:
    if isinstance(weight, Mixed):
        if slot.role == "experts":
            formats = " and ".join(map(format_of, weight.parts))
            raise CheckpointError(f"{' and '.join(slot.parts)} must have one format, not {formats}")
        return Mixed(tuple(_held(part, slot, ops, recipe) for part in weight.parts))
    if slot.holds_ids or slot.keeps_float32:
        return unpack(weight, torch.int64 if slot.holds_ids else torch.float32).to(ops.device)
    weight = weight if slot.on_host else moved(weight, ops.device)
    format = held_format(format_of(weight), slot, ops.dtype, recipe, ops.name)
    if isinstance(weight, Blocks) and weight.format in NARROW and format == NARROW[weight.format].wider:
        weight = widened(weight)
    if slot.on_host and format in (None, format_of(weight)):  # no kernel reads it, so it is not copied to be aligned
        return weight if format else unpack(weight, ops.dtype)
    if format is None:
        weight = aligned(unpack(weight, ops.dtype))
    elif isinstance(weight, Tensor):
        weight = Blocks.viewing(aligned(weight)) if format == format_of(weight) else pack(weight, format)
    return weight


def _placed(weight: Weight, slot: Slot, ops: Ops, cache: ExpertCache | None) -> Weight:
    if cache and slot.experts_of is not None:
        return cache.add(slot.experts_of, weight)
    if isinstance(weight, Mixed):
        return Mixed(tuple(_placed(part, slot, ops, None) for part in weight.parts))
    return weight if slot.role is None or slot.on_host else ops.adopt(weight, slot.role)


def load_model(
    checkpoint: Checkpoint, ops: Ops, recipe: Recipe, cache: ExpertCache | None = None, progress: Progress | None = None
) -> Model:
    def read(slot: Slot) -> Weight:
        return concatenate([*map(checkpoint.read, slot.parts)])

    check_tensors(checkpoint)
    check_formats(ops.device, [*recipe.values(), *(stored.format for stored in checkpoint.tensors.values())])
    return build(family_of(checkpoint.config).config_to_load(checkpoint), ops, read, recipe, cache, progress)


def export(model: Model) -> dict[str, Tensor]:
    """An unpacked model's weights under the checkpoint's names. They share the model's memory."""
    tensors: dict[str, Tensor] = {}
    for slot in slots(model.config):
        pieces = model.get_parameter(slot.name).detach().split([shape[0] for shape in slot.parts.values()])
        tensors.update(zip(slot.parts, pieces, strict=True))
    return tensors
