"""The memory plan: what goes where, and the context that fits."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from sfumato.cache import cache_bytes
from sfumato.config import ModelConfig, check_integer
from sfumato.errors import OptionError
from sfumato.images import BUDGETS
from sfumato.loading.memory.footprint import Footprint
from sfumato.loading.memory.free import FreeMemory, free_memory
from sfumato.loading.memory.workspace import program_bytes, workspace_bytes
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.ops import ExpertCache, Ops, default_backend, has_half_cache
from sfumato.ops.expert_cache import BUS_BYTES_A_SECOND, CANVAS_REACH
from sfumato.quant import RECIPES, recipe_for
from sfumato.runners.model_runner import chunk_for

GIB = 1 << 30
AGENT_CONTEXT = 65_536  # what coding agents ask for. Experts leave the card before the context falls below it
# Without sliding layers a token takes many times as much cache, so a default asks for less: see `_defaults`.
_FULL_ATTENTION_CONTEXTS = 8192, 32_768
_TWO_WAY_CONTEXT = 4096  # every step runs all of it
_LEAST_CONTEXT = 2048  # a default shorter than this is of no use
_ROUND = 1024


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. The cache counts as full, although on a CPU its pages are taken only as they are written."""

    config: ModelConfig
    device: torch.device
    free: FreeMemory
    context: int
    host_experts: int  # how many of each layer's experts stay in host memory
    weights: int  # on the device, with the buffer that offloaded experts are copied to
    cache: int
    workspace: int
    program: int  # on the host, as are the rest
    host_weights: int
    reading: int  # tensors on their way to a card
    cpu_weights: int = 0  # every expert again, where the tuner gives some to the CPU's kernels
    lacks_cpu_room: bool = False
    host_table: int = 0  # the per-layer embeddings, where the device has memory of its own
    packing: int = 0  # what the host needs while it packs those, before all else is read
    vision: int = 0  # what the first image adds

    @property
    def host_layers(self) -> int:
        return len(self.config.layers) if self.host_experts else 0

    def expert_cache(self, ops: Ops) -> ExpertCache | None:
        return ExpertCache(self.config, ops, self.host_experts, bool(self.cpu_weights)) if self.host_experts else None

    @property
    def wanted_context(self) -> int:
        """A default that falls short of this is worth a warning."""
        return _defaults(self.config)[0]

    @property
    def on_device(self) -> int:
        return self.weights + self.cache + self.workspace + (self.program if self.free.card is None else 0)

    @property
    def on_host(self) -> int:
        pinned = self.host_weights + self.host_weights // 50  # a chunk's end is too short for an expert
        beside = self.program + pinned + self.cpu_weights + self.reading + self.host_table
        return max(self.on_device if self.free.card is None else beside, self.program + self.packing)

    @property
    def fits(self) -> bool:
        return self.on_device <= self._device_free and self.on_host <= self.free.host

    @property
    def fits_images(self) -> bool:
        return self.on_device + self.vision <= self._device_free

    def lines(self) -> list[str]:
        """The plan for a reader: the device's memory; then the host's and the cost of using it, where there is one."""
        of = f" of {_gib(self._device_free)} free" if self._device_free < math.inf else ""
        lines = [f"context {self.context:,} on {self.device}: {self._parts} = {_gib(self.on_device)}{of}"]
        if self.host_experts:
            lines.append(f"{self.cost}; the host needs {_gib(self.on_host)} in all")
        elif self.host_table:
            lines.append(f"the per-layer embeddings stay in host memory: {_gib(self.host_table)}")
        if self.vision:
            otherwise = "once that is full" if self.free.card is None else "so the CPU would run the tower"
            fit = "which fits" if self.fits_images else f"which does not fit beside this context, {otherwise}"
            lines.append(f"the first image takes {_gib(self.vision)} more, {fit}")
        return lines

    @property
    def cost(self) -> str:
        rate, copied = BUS_BYTES_A_SECOND, CANVAS_REACH * self.host_weights
        return (
            f"{self.host_experts} of each layer's {self.config.experts} experts stay in host memory: until the card "
            f"holds the most used, a step copies about {_gib(copied)} to it, which adds an estimated "
            f"{1000 * copied / rate:,.0f} ms at {rate / 1e9:.0f} GB/s (PCIe 4.0 x16)"
        ) + "; the host has no room for the copy that the CPU's kernels were tuned to use" * self.lacks_cpu_room

    @property
    def shortfall(self) -> str:
        """Why it does not fit."""
        if self.on_device > self._device_free:
            even = " even with all experts in host memory" if self.host_experts else ""
            return (
                f"needs {_gib(self.on_device)} ({self._parts}){even}, "
                f"but {self.device} has {_gib(self._device_free)} free"
            )
        if self.on_host == self.program + self.packing:
            free = _gib(self.free.host)
            return f"needs {_gib(self.on_host)} to pack its per-layer embeddings, but the host has {free} free"
        experts = f", {_gib(self.host_weights)} of it for experts" if self.host_experts else ""
        return (
            f"needs {_gib(self.on_host)} of host memory{experts}, beside the {_gib(self._device_free)} free on "
            f"{self.device}, but the host has {_gib(self.free.host)} free"
        )

    @property
    def _device_free(self) -> float:
        return self.free.host if self.free.card is None else self.free.card

    @property
    def _parts(self) -> str:
        parts = {"weights": self.weights, "cache": self.cache, "workspace": self.workspace}
        parts |= {"program": self.program} if self.free.card is None else {}
        return " + ".join(f"{name} {size / GIB:.2f}" for name, size in parts.items())


def plan(
    config: ModelConfig,
    footprint: Footprint,
    device: torch.device,
    dtype: torch.dtype,
    context: int | None = None,
    *,
    ops: Ops | None = None,
    free: FreeMemory | None = None,
    slots: int = 1,
) -> Plan:
    """Without a `context`, the largest that fits. Without `ops`, for the default back end. `free` is this machine's."""
    if context is not None:
        check_integer("context", context, 2, config.max_context)
    free = free or free_memory(device)
    if ops is None:
        backend = default_backend(device, dtype)
        cache_dtype = torch.float16 if backend == "cpu" and has_half_cache(config, footprint.quantised) else dtype
    else:
        backend, cache_dtype = "reference" if ops.fallbacks else ops.name, ops.cache_dtype
    # Ways to place the experts, the fastest first. Each gives a plan for any context.
    placed = partial(_plan, config, footprint, device, dtype, backend, cache_dtype, free, slots)
    ways = [partial(placed, count) for count in range(1 + config.experts * (free.card is not None))]

    enough, most = _defaults(config)
    wanted = context or enough
    for way in ways:
        if way(wanted).fits:
            return _with_cpu_copy(way(context or min(most, _longest(way, config))), footprint, ops)
    best = max(ways, key=lambda way: _longest(way, config))
    longest, least = _longest(best, config), min(_LEAST_CONTEXT, wanted)
    if context is None and longest >= least:
        return _with_cpu_copy(best(longest), footprint, ops)

    tried = [way(context or least) for way in ways]
    nearest = next((one for one in tried if free.card is not None and one.on_device <= free.card), tried[-1])
    advice = f"the largest context that fits is {longest:,}" if longest else _advice(config, footprint, dtype, device)
    raise OptionError(f"with a context of {nearest.context:,} this model {nearest.shortfall}; {advice}")


def check_fit(
    config: ModelConfig, footprint: Footprint, device: torch.device, dtype: torch.dtype, context: int
) -> None:
    """For a model that is made on the device, and so must fit there whole."""
    if plan(config, footprint, device, dtype, context).host_experts:
        raise OptionError(f"this model's weights and a context of {context:,} do not fit on {device} together")


def _plan(
    config: ModelConfig,
    footprint: Footprint,
    device: torch.device,
    dtype: torch.dtype,
    backend: str,
    cache_dtype: torch.dtype,
    free: FreeMemory,
    slots: int,
    host_experts: int,
    context: int,
) -> Plan:
    draft_layers = footprint.drafter.cached_layers if footprint.drafter else ()
    away = [size * host_experts // config.experts for size in footprint.experts if size]
    cache = cache_bytes(config, context, chunk_for(device), cache_dtype, slots, draft_layers)
    # While a tensor is read and laid out it exists several times over, but the cache has not been made yet.
    reading = 2 * footprint.largest_read
    loading = 2 * reading * (device.type != "cpu") + reading * (free.card is None)  # on a GPU, and on the host
    workspace = max(workspace_bytes(config, context, backend, device, dtype, slots, footprint.drafter), loading - cache)
    weights, program = footprint.total - sum(away) + max(away, default=0), program_bytes(config, context, device)
    table, packing = (
        footprint.table * (free.card is not None),
        footprint.table_read and footprint.table_read + footprint.table,
    )
    sizes = weights - table, cache, workspace, program, sum(away), reading
    if vision := footprint.vision:  # an image's pass may be longer than a chunk, and then needs more pages
        vision += (
            cache_bytes(config, context, max(chunk_for(device), *BUDGETS), cache_dtype, slots, draft_layers) - cache
        )
    return Plan(config, device, free, context, host_experts, *sizes, host_table=table, packing=packing, vision=vision)


def _with_cpu_copy(planned: Plan, footprint: Footprint, ops: Ops | None) -> Plan:
    """It only saves time, so it gets only the memory that is left over."""
    if not (planned.host_experts and ops and ops.uses_cpu_experts):
        return planned
    larger = replace(planned, cpu_weights=sum(footprint.experts))
    return larger if larger.fits else replace(planned, lacks_cpu_room=True)


def _defaults(config: ModelConfig) -> tuple[int, int]:
    """The context that a default should reach, and the one at which it stops."""
    enough, most = (AGENT_CONTEXT, config.max_context) if config.window else _FULL_ATTENTION_CONTEXTS
    enough, most = (_TWO_WAY_CONTEXT,) * 2 if config.is_two_way else (enough, most)
    return min(enough, config.max_context), min(most, config.max_context)


def _longest(way: Callable[[int], Plan], config: ModelConfig) -> int:
    """The longest context that fits, in round figures; 0 if none does."""
    contexts = [0, *range(_ROUND, config.max_context, _ROUND), config.max_context]
    return contexts[bisect_left(contexts, True, lo=1, key=lambda context: not way(context).fits) - 1]


def _advice(config: ModelConfig, footprint: Footprint, dtype: torch.dtype, device: torch.device) -> str:
    least = Footprint.of(config, dtype, recipe_for(RECIPES["q4_0"], config)).total
    options = ["close other programs", *["try device cpu"] * (device.type != "cpu")]
    if least < 0.98 * footprint.total:
        how = "`sfumato quantize` makes one" if footprint.quantised else "quantize q4_0 packs them as they load"
        pull = "`sfumato pull` picks a release; " * isinstance(config, DiffusionGemmaConfig)
        options.append(f"use smaller weights ({pull}{how}, at {_gib(least)})")
    return ", or ".join(options)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
