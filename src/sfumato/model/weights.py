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
from sfumato.quant import Recipe, Role, Weight, pack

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
        weight = source(slot)
        if isinstance(weight, Tensor):
            weight = weight.to(ops.device)
            weight = pack(weight, recipe[slot.role]) if slot.role in recipe else weight.to(ops.dtype)
        if slot.role:
            weight = ops.prepare(weight, slot.role)
        path, _, name = slot.name.rpartition(".")
        owner = model.get_submodule(path)
        delattr(owner, name)
        setattr(owner, name, nn.Parameter(weight, requires_grad=False) if isinstance(weight, Tensor) else weight)
    return model


def load_model(checkpoint: Checkpoint, ops: Ops, recipe: Recipe) -> Model:
    check_tensors(checkpoint.config, checkpoint.shapes, str(checkpoint.folder))

    def read(slot: Slot) -> Tensor:
        parts = [checkpoint.read(name, ops.device) for name in slot.parts]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    return build(checkpoint.config, ops, read, recipe)


def check_tensors(config: ModelConfig, found: dict[str, tuple[int, ...]], where: str) -> None:
    """A tensor left unread would mean a model other than the one we compute, so it is as wrong as a missing one."""
    wanted = {name: shape for slot in slots(config) for name, shape in slot.parts.items()}
    for problem, names in (("lacks", wanted.keys() - found), ("has an unexpected", found.keys() - wanted)):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise CheckpointError(f"{where} {problem} tensor {min(names)}{more}")
    for name, shape in wanted.items():
        if found[name] != shape:
            raise CheckpointError(f"{where}: {name} has shape {list(found[name])}; config.json implies {list(shape)}")


def export(model: Model) -> dict[str, Tensor]:
    """An unpacked model's weights under the checkpoint's names. They share the model's memory."""
    tensors: dict[str, Tensor] = {}
    for slot in slots(model.config):
        pieces = model.get_parameter(slot.name).detach().split([shape[0] for shape in slot.parts.values()])
        tensors.update(zip(slot.parts, pieces, strict=True))
    return tensors
