"""From a model's name to a runner, in stages, so that the memory plan can be seen before any weight is read."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from sfumato.checkpoint import Checkpoint, is_mini
from sfumato.checkpoint.adapter import read_adapter
from sfumato.config import MAX_BATCH, ModelConfig, check_integer
from sfumato.errors import FallbackWarning, OptionError
from sfumato.loading.drafter import LOOKUP, DrafterFile, check_is_model, check_name
from sfumato.loading.find import find
from sfumato.loading.memory import Footprint, Plan, plan
from sfumato.loading.vision import VisionFile
from sfumato.models import adapter_values, check_adapter, check_base, check_tensors, open_checkpoint
from sfumato.ops import BACKENDS, Ops, check_offloading, choose_device, choose_dtype, choose_ops, mlx
from sfumato.ops.threads import use_threads
from sfumato.quant import recipe_for, recipe_named


class Loader:
    """The options of `load`. They are checked at once, so that none is found wrong after a download."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        dtype: str | None = None,
        backend: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        quantize: str | None = None,
        adapter: str | os.PathLike[str] | None = None,
        slots: int = 1,
        allow_other_base: bool = False,
        drafter: str | os.PathLike[str] | None = None,
        loras: Mapping[str, str] | None = None,
    ) -> None:
        """`loras` are folders of adapters, by name, that are served beside the base."""
        if backend is not None and backend not in BACKENDS:
            raise OptionError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r:.40}")
        self.model, self.backend, self.context, self.recipe = model, backend, context, recipe_named(quantize)
        self.slots = check_integer("parallel", slots, 1, MAX_BATCH)
        self.device, self._dtype = choose_device(None if backend == "mlx" else device, backend), dtype
        self._device_is_free = device is None and backend != "triton"
        unasked = backend is None and device is None and mlx.is_apple_silicon() and mlx.is_installed()
        if backend == "mlx" and not mlx.is_installed():
            raise OptionError("MLX is not installed: pip install mlx, or on Linux 'mlx[cpu]'")
        if backend == "mlx" and device not in (None, "mps", "cpu"):
            raise OptionError(f"the mlx back end does not run on {device}")
        if choose_dtype(dtype, torch.device("cpu")) != torch.float64 and unasked:
            self.backend = "mlx"
        self._backend_is_free = backend is None
        if not isinstance(allow_other_base, bool):
            raise OptionError(f"allow_other_base must be True or False, not {allow_other_base!r:.40}")
        self._allow_other_base = allow_other_base
        self.adapter = None if adapter is None else read_adapter(adapter)
        self.loras = {name: read_adapter(folder) for name, folder in (loras or {}).items()}
        if self.adapter and self.loras:
            raise OptionError("--adapter changes the base itself; beside --lora, give it a name too: --lora NAME=DIR")
        self._adapters = [self.adapter] if self.adapter else list(self.loras.values())
        check_name(drafter)
        self.looks_up, self._drafter_name = drafter == LOOKUP, drafter
        self.drafter: DrafterFile | None = None
        self.vision: VisionFile | None = None
        use_threads(threads)

    @property
    def dtype(self) -> torch.dtype:
        on_metal = self.backend == "mlx" and mlx.is_apple_silicon()
        return choose_dtype(self._dtype or ("bfloat16" if on_metal else None), self.device)

    def open(self, approve: Callable[[ModelConfig, int | None], None] | None = None) -> Checkpoint:
        """Downloads the model if it has to, and if it will fit. Reads headers, and a few matrices for an adapter."""
        if self._drafter_name is not None and not self.looks_up:  # first, since it is small and may not fit the model
            self.drafter = DrafterFile(self._drafter_name, may_download=approve is None)
        checkpoint = open_checkpoint(find(self.model, approve or self._approve))
        self._check(checkpoint.path, checkpoint.config)
        if is_mini(checkpoint.path) and self._device_is_free:
            self.device = torch.device("cpu")  # it answers there before a GPU has woken up
            self.backend = None if self._backend_is_free else self.backend
        check_tensors(checkpoint)
        self.recipe = recipe_for(self.recipe, checkpoint.config)
        for adapter in () if self._allow_other_base else self._adapters:
            check_base(adapter, checkpoint)
        if checkpoint.architecture.may_see:
            changed = any(adapter.changes_vision for adapter in self._adapters)
            self.vision = VisionFile(
                checkpoint, "its adapter changes the tower, which cannot be applied" if changed else None
            )
        return checkpoint

    def footprint(self, checkpoint: Checkpoint) -> Footprint:
        base = Footprint.of(checkpoint.config, self.dtype, self.recipe, checkpoint.tensors, self._expected_backend)
        values = sum(adapter_values(adapter, checkpoint.config) for adapter in self._adapters)
        if self.vision:
            self.vision.packed = base.quantised
            base = replace(base, vision=self.vision.size(self.dtype))
        # Twice, for the zeros between the changes to stacked matrices.
        return self._with_drafter(replace(base, rest=base.rest + 2 * values * self.dtype.itemsize))

    def estimate(self, config: ModelConfig, packed_bytes: int | None) -> Footprint:
        """For a model that has not been downloaded."""
        if packed_bytes is None:
            return self._with_drafter(
                Footprint.of(config, self.dtype, recipe_for(self.recipe, config), None, self._expected_backend)
            )
        return self._with_drafter(Footprint.estimate(config, packed_bytes))

    def plan(self, config: ModelConfig, footprint: Footprint, ops: Ops | None = None) -> Plan:
        if ops is None and self.backend in ("reference", "mlx"):
            ops = Ops(self.device, self.dtype, config.eps)
            ops.name = self.backend
        return plan(config, footprint, self.device, self.dtype, self.context, ops=ops, slots=self.slots)

    def start(self, checkpoint: Checkpoint) -> tuple[Ops, Plan]:
        config, footprint = checkpoint.config, self.footprint(checkpoint)
        self.plan(config, footprint)  # a refusal should not wait for kernels to compile
        try:
            ops = choose_ops(self.backend, self.device, self.dtype, config, footprint.formats)
        except mlx.Disagreement as error:
            self._leave_mlx(str(error))
            return self.start(checkpoint)
        planned = self.plan(config, footprint, ops)
        if planned.host_experts:
            check_offloading(ops, config, footprint.formats, bool(planned.cpu_weights))
            planned = self.plan(config, footprint, ops)  # an op may have fallen back
        if self.vision:
            self.vision.fits_on_card = planned.fits_images
        return ops, planned

    @property
    def _expected_backend(self) -> str:
        return self.backend or ("triton" if self.device.type == "cuda" else "cpu")

    def _leave_mlx(self, reason: str) -> None:
        warnings.warn(f"running on the cpu back end: {reason}", FallbackWarning, stacklevel=4)
        self.backend = self._dtype = None

    def _approve(self, config: ModelConfig, packed_bytes: int | None) -> None:
        self._check(self.model, config)
        self.plan(config, self.estimate(config, packed_bytes))

    def _check(self, name: object, config: ModelConfig) -> None:
        check_is_model(name, config)
        if self.backend == "mlx" and (config.masking or self.drafter):
            self._leave_mlx(f"{'masked models' if config.masking else 'drafters'} do not run on mlx")
        for adapter in self._adapters:
            check_adapter(adapter, config)
        if self._drafter_name is not None and not config.has_causal_pass:
            raise OptionError(f"a drafter needs a causal model, and {name} writes only by unmasking")
        if self.drafter:
            self.drafter.check(config)

    def _with_drafter(self, footprint: Footprint) -> Footprint:
        return self.drafter.added_to(footprint, self.device, self.dtype) if self.drafter else footprint
