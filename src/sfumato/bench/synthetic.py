"""A model of any shape with random weights, made on the device, that does the work the real one does.

Two things about random weights would mislead a benchmark. Their routers spread rows evenly over all the experts,
where the real model reaches about 84 of 128, very unevenly. And their predictions are flat, where the real model's
are mostly sharp, which decides what self-conditioning costs. Both are set here.
"""

import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from sfumato.bench.pools import random_blocks, tensor_table
from sfumato.checkpoint import Stored
from sfumato.config import ModelConfig
from sfumato.loading.memory import Footprint
from sfumato.models import Model, Slot, build
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import MoeLayer
from sfumato.ops import ExpertCache, Ops, Routes
from sfumato.ops.random import random_embedding, random_matrix, skewed_routes
from sfumato.quant import Recipe, Weight, concatenate, format_of

REAL_EXPERTS_HIT, _REAL_CANVAS = 84, DiffusionGemmaConfig.canvas


def real_shape(layers: int = 30) -> ModelConfig:
    """The released model's last `layers` layers; every sixth is global."""
    return replace(DiffusionGemmaConfig(), is_sliding=DiffusionGemmaConfig().is_sliding[-layers:])


def synthetic_model(config: ModelConfig, ops: Ops, packing: Recipe | str, cache: ExpertCache | None = None) -> Model:
    """With peaked predictions, and its routers' own choices until `FixedRouting` is applied.

    A name stands for a GGUF mix: the model is then the one that `benchmarks/random_gguf.py` writes.
    """
    if not isinstance(packing, str):
        source = partial(synthetic_weight, config, recipe=packing, device=ops.device, dtype=ops.dtype)
        return build(config, ops, source, packing, cache)
    table = tensor_table(config, packing)

    def drawn(slot: Slot) -> Weight:
        if slot.role is None:
            return synthetic_weight(config, slot, {}, torch.device("cpu"), torch.float32)
        return concatenate([random_blocks(name, *table[name]) for name in slot.parts])

    return build(config, ops, drawn, {}, cache)


def synthetic_footprint(config: ModelConfig, dtype: torch.dtype, packing: Recipe | str, backend: str = "") -> Footprint:
    if isinstance(packing, str):
        return Footprint.of(config, dtype, {}, tensor_table(config, packing), backend)
    unpacked = Stored((), format_of(torch.empty(0, dtype=dtype)))
    return Footprint.of(config, dtype, packing, defaultdict(lambda: unpacked), backend)


def synthetic_weight(
    config: ModelConfig, slot: Slot, recipe: Recipe, device: torch.device, dtype: torch.dtype
) -> Weight:
    generator = torch.Generator(device).manual_seed(zlib.crc32(slot.name.encode()))
    if slot.role == "embedding":
        return random_embedding(config.vocab, slot.shape[1], recipe.get(slot.role), dtype, generator)
    if len(slot.shape) > 1:
        return random_matrix(slot.shape, recipe.get(slot.packed_as or slot.role), dtype, generator)
    # The layers together add about as much to the stream as the input token put there, so the model predicts that
    # token and its look-alikes, with a logit of about 25.
    branch = (2 * len(config.layers)) ** -0.5
    sizes = {"attention_out": branch, "merged_out": branch, "query_gain": 0.3, "key_gain": 0.3, "conditioning_in": 0.5}
    sizes |= {} if config.experts else {"mlp_out": branch, "per_layer_out": branch}
    size = (sizes | {"final_gain": 36 / config.hidden**0.5}).get(slot.name.rpartition(".")[2], 1.0)
    spread = 0.0 if slot.name.endswith("scalar") else 0.2
    return (size * (1 + spread * (torch.rand(slot.shape, generator=generator, device=device) - 0.5))).to(dtype)


def fixed_routes(config: ModelConfig, layer: int, rows: int, hit: int, device: torch.device) -> Routes:
    """A pass longer than a canvas reaches every expert. A short canvas is routed as the start of a whole one.

    Without a canvas, a draft's rows share experts as the rows of one do, or with all experts `hit` as few as can be.
    """
    if not config.canvas and rows <= config.lookahead and hit < config.experts:
        whole = fixed_routes(replace(config, canvas=_REAL_CANVAS), layer, _REAL_CANVAS, hit, device)
        return Routes(whole.experts[-rows:], whole.weights[-rows:])
    if rows in config.short_canvases:
        whole = fixed_routes(config, layer, config.canvas, hit, device)
        return Routes(whole.experts[:rows], whole.weights[:rows])
    hit = hit if rows <= config.canvas else config.experts
    return skewed_routes(rows, config.experts, config.top_k, hit, torch.Generator(device).manual_seed(layer))


class FixedRouting:
    """Stands in for a model's `route` op. The real op still runs and is paid for, but its choice is replaced."""

    def __init__(self, model: Model, hit: int = REAL_EXPERTS_HIT) -> None:
        self.config, self.hit, self.real = model.config, hit, model.ops.route
        self.layers = {id(layer.router): n for n, layer in enumerate(model.layers) if isinstance(layer, MoeLayer)}
        self.routes: dict[tuple[int, int, int], Routes] = {}
        model.ops.route = self  # type: ignore[method-assign]

    def __call__(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        self.real(x, router, expert_scale, top_k)
        key = self.layers[id(router)], len(x), self.hit
        if key not in self.routes:
            self.routes[key] = fixed_routes(self.config, *key, x.device).by_expert(self.config.experts)
        return self.routes[key]
