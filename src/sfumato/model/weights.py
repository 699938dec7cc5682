"""The correspondence between the network's weights and a checkpoint's tensors, in both directions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sfumato.checkpoint import Checkpoint
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError
from sfumato.model.network import Model
from sfumato.ops import Ops
from sfumato.quant import FORMATS, Blocks, Mixed, Recipe, Role, Weight, concatenate, moved, pack, unpack

_GAINS = {
    "attention_in": "input_layernorm.weight",
    "attention_out": "post_attention_layernorm.weight",
    "mlp_in": "pre_feedforward_layernorm.weight",
    "mlp_out": "post_feedforward_layernorm_1.weight",
    "experts_in": "pre_feedforward_layernorm_2.weight",
    "experts_out": "post_feedforward_layernorm_2.weight",
    "merged_out": "post_feedforward_layernorm.weight",
    "router_in": "router.scale",
}


@dataclass(frozen=True)
class Slot:
    """One of our weights. Matrices that read the same input are stacked, so that they cost one product."""

    name: str
    parts: dict[str, tuple[int, ...]]  # the checkpoint's names and shapes, in stacking order
    role: Role | None = None  # None for what is never packed

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def slots(config: ModelConfig) -> Iterator[Slot]:
    hidden, experts, root = config.hidden, config.experts, "model.decoder"

    def mlp(ours: str, theirs: str) -> Iterator[Slot]:
        both = {f"{theirs}.{part}_proj.weight": (config.mlp_width, hidden) for part in ("gate", "up")}
        yield Slot(f"{ours}_gate_up", dict(both), "dense")
        yield Slot(f"{ours}_down", {f"{theirs}.down_proj.weight": (hidden, config.mlp_width)}, "dense")

    yield Slot("embedding", {f"{root}.embed_tokens.weight": (config.vocab, hidden)}, "embedding")
    yield Slot("final_gain", {f"{root}.norm.weight": (hidden,)})
    yield Slot("conditioning_in", {f"{root}.self_conditioning.pre_norm.weight": (hidden,)})
    yield from mlp("conditioning", f"{root}.self_conditioning")
    for n, attention in enumerate(config.layers):
        ours, theirs, width = f"layers.{n}", f"{root}.layers.{n}", config.expert_width
        qkv = zip("qkv", attention.widths, strict=False)
        yield Slot(f"{ours}.qkv", {f"{theirs}.self_attn.{p}_proj.weight": (rows, hidden) for p, rows in qkv}, "dense")
        yield Slot(f"{ours}.output", {f"{theirs}.self_attn.o_proj.weight": (hidden, attention.widths[0])}, "dense")
        yield Slot(f"{ours}.query_gain", {f"{theirs}.self_attn.q_norm.weight": (attention.head_size,)})
        yield Slot(f"{ours}.key_gain", {f"{theirs}.self_attn.k_norm.weight": (attention.head_size,)})
        yield from mlp(f"{ours}.mlp", f"{theirs}.mlp")
        yield Slot(f"{ours}.router", {f"{theirs}.router.proj.weight": (experts, hidden)})
        yield Slot(f"{ours}.expert_scale", {f"{theirs}.router.per_expert_scale": (experts,)})
        gate_up, down = (experts, 2 * width, hidden), (experts, hidden, width)
        yield Slot(f"{ours}.experts_gate_up", {f"{theirs}.experts.gate_up_proj": gate_up}, "experts")
        yield Slot(f"{ours}.experts_down", {f"{theirs}.experts.down_proj": down}, "experts")
        yield from (Slot(f"{ours}.{gain}", {f"{theirs}.{name}": (hidden,)}) for gain, name in _GAINS.items())
        yield Slot(f"{ours}.decoder_scalar", {f"{theirs}.layer_scalar": (1,)})
        yield Slot(f"{ours}.encoder_scalar", {f"model.encoder.language_model.layers.{n}.layer_scalar": (1,)})


def build(config: ModelConfig, ops: Ops, source: Callable[[Slot], Weight], recipe: Recipe) -> Model:
    """A frozen model with the weights that `source` gives. They are packed one by one, never all held unpacked."""
    with torch.device("meta"):
        model = Model(config, ops)
    for slot in slots(config):
        weight = _ready(source(slot), slot.role, ops, recipe)
        path, _, name = slot.name.rpartition(".")
        owner = model.get_submodule(path)
        delattr(owner, name)
        setattr(owner, name, nn.Parameter(weight, requires_grad=False) if isinstance(weight, Tensor) else weight)
    return model


def _ready(weight: Weight, role: Role | None, ops: Ops, recipe: Recipe) -> Weight:
    """`recipe` packs what the file left unpacked. Nothing is ever rounded twice."""
    if isinstance(weight, Mixed):
        return Mixed(tuple(_ready(part, role, ops, recipe) for part in weight.parts))
    weight = moved(weight, ops.device)
    if role is None:
        return unpack(weight, ops.dtype)
    if isinstance(weight, Tensor):
        if role in recipe:
            weight = pack(weight, recipe[role])
        elif weight.itemsize == 2 < ops.dtype.itemsize and weight.shape[-1] % FORMATS["bf16"].values == 0:
            weight = Blocks.viewing(weight)  # widening it here would double the model
        else:
            weight = weight.to(ops.dtype)
    return ops.prepare(weight, role)


def load_model(checkpoint: Checkpoint, ops: Ops, recipe: Recipe) -> Model:
    check_tensors(checkpoint)
    return build(checkpoint.config, ops, lambda slot: concatenate([*map(checkpoint.read, slot.parts)]), recipe)


def check_tensors(checkpoint: Checkpoint) -> None:
    """A tensor left unread would mean a model other than the one we compute, so it is as wrong as a missing one."""
    found, where, own_name = checkpoint.tensors, checkpoint.path, checkpoint.stored_name
    wanted = {name: shape for slot in slots(checkpoint.config) for name, shape in slot.parts.items()}
    for problem, names in (("lacks", wanted.keys() - found), ("has an unexpected", found.keys() - wanted)):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise CheckpointError(f"{where} {problem} tensor {own_name(min(names))}{more}")
    for name, shape in wanted.items():
        if found[name].shape != shape:
            given = list(found[name].shape)
            raise CheckpointError(f"{where}: {own_name(name)} has shape {given}; the settings imply {list(shape)}")


def export(model: Model) -> dict[str, Tensor]:
    """An unpacked model's weights under the checkpoint's names. They share the model's memory."""
    tensors: dict[str, Tensor] = {}
    for slot in slots(model.config):
        pieces = model.get_parameter(slot.name).detach().split([shape[0] for shape in slot.parts.values()])
        tensors.update(zip(slot.parts, pieces, strict=True))
    return tensors
