"""Which of a checkpoint's tensors each weight of a Gemma 4 stack is read from."""

from collections.abc import Iterator

from sfumato.models.family import Slot
from sfumato.models.gemma4.config import Gemma4Config

_GAINS = {
    "attention_in": "input_layernorm.weight",
    "attention_out": "post_attention_layernorm.weight",
    "mlp_in": "pre_feedforward_layernorm.weight",
}
_DENSE_GAINS = {"mlp_out": "post_feedforward_layernorm.weight"}
_MOE_GAINS = {
    "mlp_out": "post_feedforward_layernorm_1.weight",
    "experts_in": "pre_feedforward_layernorm_2.weight",
    "experts_out": "post_feedforward_layernorm_2.weight",
    "merged_out": "post_feedforward_layernorm.weight",
    "router_in": "router.scale",
}


def outer_slots(config: Gemma4Config, root: str) -> Iterator[Slot]:
    """All that is outside the layers. The largest come first, while memory is empty."""
    hidden, table = config.hidden, len(config.is_sliding) * config.per_layer_width
    if table:
        rows = {f"{root}.embed_tokens_per_layer.weight": (config.vocab, table)}
        yield Slot("per_layer_table", dict(rows), "embedding", on_host=True)
    yield Slot("embedding", {f"{root}.embed_tokens.weight": (config.vocab, hidden)}, "embedding")
    if not config.tied_head:
        yield Slot("untied_head", {"lm_head.weight": (config.vocab, hidden)}, "embedding")
    yield Slot("final_gain", {f"{root}.norm.weight": (hidden,)})
    if table:
        yield _per_layer("per_layer_projection", f"{root}.per_layer_model_projection", table, hidden)
        yield Slot("per_layer_gain", {f"{root}.per_layer_projection_norm.weight": (config.per_layer_width,)})


def layer_slots(config: Gemma4Config, root: str, n: int, scalar: str = "scalar") -> Iterator[Slot]:
    ours, theirs, hidden, attention = f"layers.{n}", f"{root}.layers.{n}", config.hidden, config.layers[n]
    qkv = zip("qkv", attention.widths, strict=False)
    yield Slot(f"{ours}.qkv", {f"{theirs}.self_attn.{p}_proj.weight": (rows, hidden) for p, rows in qkv}, "dense")
    yield Slot(f"{ours}.output", {f"{theirs}.self_attn.o_proj.weight": (hidden, attention.widths[0])}, "dense")
    yield Slot(f"{ours}.query_gain", {f"{theirs}.self_attn.q_norm.weight": (attention.head_size,)})
    if not attention.shares_kv:
        yield Slot(f"{ours}.key_gain", {f"{theirs}.self_attn.k_norm.weight": (attention.head_size,)})
    yield from mlp_slots(f"{ours}.mlp", f"{theirs}.mlp", hidden, config.mlp_widths[n])
    if config.experts:
        yield from _expert_slots(config, ours, theirs)
    gains = _GAINS | (_MOE_GAINS if config.experts else _DENSE_GAINS)
    if width := config.per_layer_width:
        yield _per_layer(f"{ours}.per_layer_gate", f"{theirs}.per_layer_input_gate", width, hidden)
        yield _per_layer(f"{ours}.per_layer_up", f"{theirs}.per_layer_projection", hidden, width)
        gains["per_layer_out"] = "post_per_layer_input_norm.weight"
    yield from (Slot(f"{ours}.{gain}", {f"{theirs}.{name}": (hidden,)}) for gain, name in gains.items())
    yield Slot(f"{ours}.{scalar}", {f"{theirs}.layer_scalar": (1,)})


def mlp_slots(ours: str, theirs: str, hidden: int, width: int) -> Iterator[Slot]:
    yield Slot(f"{ours}_gate_up", {f"{theirs}.{part}_proj.weight": (width, hidden) for part in ("gate", "up")}, "dense")
    yield Slot(f"{ours}_down", {f"{theirs}.down_proj.weight": (hidden, width)}, "dense")


def _expert_slots(config: Gemma4Config, ours: str, theirs: str) -> Iterator[Slot]:
    experts, hidden, width = config.experts, config.hidden, config.expert_width
    yield Slot(f"{ours}.router", {f"{theirs}.router.proj.weight": (experts, hidden)})
    yield Slot(f"{ours}.expert_scale", {f"{theirs}.router.per_expert_scale": (experts,)})
    rows = {"gate": width, "up": width} if config.split_experts else {"gate_up": 2 * width}
    stacks = {f"{theirs}.experts.{part}_proj": (experts, count, hidden) for part, count in rows.items()}
    yield Slot(f"{ours}.experts_gate_up", dict(stacks), "experts")
    yield Slot(f"{ours}.experts_down", {f"{theirs}.experts.down_proj": (experts, hidden, width)}, "experts")


def _per_layer(ours: str, theirs: str, rows: int, columns: int) -> Slot:
    """These are a fiftieth of the layers' weights, so 4 bits would save little."""
    return Slot(ours, {f"{theirs}.weight": (rows, columns)}, "dense", packed_as="embedding")
