"""Find a drafter, and check it against its target before either has a weight in memory."""

import os
from dataclasses import replace

import torch

from sfumato.checkpoint import Checkpoint
from sfumato.checkpoint.files import blamed
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, OptionError
from sfumato.loading.find import find
from sfumato.loading.memory import Footprint
from sfumato.models import DraftConfig, DraftModel, Model, check_tensors, load_model, open_checkpoint, slots
from sfumato.ops import choose_ops
from sfumato.quant import FORMATS, RECIPES, Recipe

LOOKUP = "lookup"


def check_name(drafter: object) -> None:
    if drafter is not None and not (isinstance(drafter, str | os.PathLike) and os.fspath(drafter)):
        raise OptionError(f"drafter must be a folder, a GGUF file, owner/name or {LOOKUP!r}, not {drafter!r:.40}")


def check_is_model(name: object, config: ModelConfig) -> None:
    if isinstance(config, DraftConfig):
        raise CheckpointError(f"{name} is a drafter, which cannot write alone; give it as the drafter of its model")


class DrafterFile:
    def __init__(self, name: str | os.PathLike[str], may_download: bool = True) -> None:
        def approve(config: ModelConfig, _: int | None) -> None:
            _as_drafter(name, config)
            if not may_download:
                raise CheckpointError(f"the drafter {name} is not downloaded; `sfumato pull` it first")

        path = find(name, approve, drafter=True)
        self.checkpoint: Checkpoint = open_checkpoint(path)
        self.config = _as_drafter(path, self.checkpoint.config)
        check_tensors(self.checkpoint)

    def check(self, target: ModelConfig) -> None:
        if problems := list(dict.fromkeys(self.config.mismatches(target))):
            raise CheckpointError(f"the drafter {self.checkpoint.path} does not fit: it {'; it '.join(problems)}")

    def added_to(self, target: Footprint, device: torch.device, dtype: torch.dtype) -> Footprint:
        own = self._footprint(target, dtype).total + self.config.cpu_bytes * (device.type == "cpu")
        return replace(target, rest=target.rest + own, drafter=self.config)

    def load(self, target: Model, footprint: Footprint) -> DraftModel:
        """With ops of its own, since its norms and its kernels' shapes are its own."""
        theirs = target.ops
        formats = self._footprint(footprint, theirs.dtype).formats
        ops = choose_ops(theirs.name, theirs.device, theirs.dtype, self.config, formats)
        ops.cache_dtype = theirs.cache_dtype
        model = load_model(self.checkpoint, ops, self._recipe(footprint))
        assert isinstance(model, DraftModel)
        with blamed(self.checkpoint.path):
            model.bind(target)
        return model

    def _footprint(self, target: Footprint, dtype: torch.dtype) -> Footprint:
        return Footprint.of(self.config, dtype, self._recipe(target), self.checkpoint.tensors)

    def _recipe(self, target: Footprint) -> Recipe:
        """Beside a quantised target, 16-bit weights would cost more than they save. Rounding them changes no text."""
        divides = all(slot.shape[-1] % FORMATS["q8_0"].values == 0 for slot in slots(self.config) if slot.role)
        return RECIPES["q8_0"] if target.quantised and divides else {}


def _as_drafter(name: object, config: ModelConfig) -> DraftConfig:
    if not isinstance(config, DraftConfig):
        raise CheckpointError(f"{name} is a model, not a drafter; sfumato drafts with Gemma 4's assistants and DFlash")
    return config
