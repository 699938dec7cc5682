"""Find a model's vision tower without reading it, so that those who send only text pay nothing for it."""

import math
import re
import warnings
from functools import cached_property
from pathlib import Path

import torch

from sfumato.checkpoint import Checkpoint, check_tensors
from sfumato.checkpoint.folder import Folder, read_config
from sfumato.checkpoint.gguf import GgufFile
from sfumato.checkpoint.hub.names import mmproj_files
from sfumato.errors import CheckpointError, FallbackWarning, OptionError, PromptError
from sfumato.images import BUDGETS
from sfumato.loading.memory import GIB
from sfumato.loading.memory.free import free_on_host
from sfumato.models.vision import VISION_FILES, Tower, VisionConfig
from sfumato.models.vision.config import POOL
from sfumato.ops import Ops, choose_ops
from sfumato.quant import bytes_a_value

_COPIES = 16  # of the stream that a layer holds at once, with its keys, its values and the MLP's rows


class VisionFile:
    def __init__(self, model: Checkpoint, refusal: str | None = None) -> None:
        """With a `refusal`, the tower must not be used."""
        self.packed, self.fits_on_card = False, True
        self.config: VisionConfig | None = None
        try:
            self.path, config = _found(model)
            self.config, self._refusal = None if refusal else config, refusal
        except CheckpointError as error:
            self._refusal = str(error)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        opened = Folder(self.path, [VISION_FILES]) if self.path.is_dir() else GgufFile(self.path, [VISION_FILES])
        check_tensors(opened)
        return opened

    def open(self) -> VisionConfig:
        if self.config is None:
            raise PromptError(self._refusal)
        try:
            _ = self.checkpoint
        except CheckpointError as error:
            raise PromptError(str(error)) from None
        return self.config

    def size(self, dtype: torch.dtype) -> int:
        """Bytes, of its weights and of what the largest image takes. The releases' matrices have 16 bits."""
        if (config := self.config) is None:
            return 0
        each = ((name, math.prod(shape)) for name, shape in VISION_FILES.tensor_shapes(config).items())
        weights = sum(count * (bytes_a_value("q8_0") if self.packed and ".blk." in name else 2) for name, count in each)
        rows = max(BUDGETS) * (POOL**2 if config.depth else 1)
        return int(weights) + _COPIES * rows * config.hidden * dtype.itemsize

    def load(self, theirs: Ops) -> Tower:
        """With ops of its own, since its norms and its kernels' shapes are its own."""
        config, (name, device, dtype) = self.open(), (theirs.name, theirs.device, theirs.dtype)
        if theirs.is_lazy:  # it runs once for an image, so it has no second version
            name, dtype = "", torch.float32
        if device.type == "cuda" and not self.fits_on_card:
            message = "the card has no room left for the vision tower, so the CPU runs it; a smaller context makes room"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            name, device, dtype = "", torch.device("cpu"), torch.float32
        if device.type == "cpu" and (need := self.size(dtype)) > (free := free_on_host()):
            raise OptionError(
                f"the vision tower needs {need / GIB:.1f} GiB, but the host has {free / GIB:.1f} GiB free"
            )
        if not config.depth and device == theirs.device and not theirs.is_lazy:
            return Tower(self.checkpoint, theirs, self.packed)
        ops = choose_ops(name or None, device, dtype, config, {"dense": "q8_0"} if self.packed else {})
        return Tower(self.checkpoint, ops, self.packed)


def _found(model: Checkpoint) -> tuple[Path, VisionConfig]:
    if model.path.is_dir():
        config = read_config(model.path, [VISION_FILES])[1]
        assert isinstance(config, VisionConfig)
        return model.path, config
    problems = []
    # On the Hub, a split model lies in a folder of its own, below its mmproj.
    folders = model.path.absolute().parents[: 1 + bool(re.search(r"-of-\d+\.gguf$", model.path.name))]
    for path in (
        one / name for one in folders for name in mmproj_files((p.name for p in one.glob("*")), model.path.name)
    ):
        try:
            config = GgufFile(path, [VISION_FILES]).config
            assert isinstance(config, VisionConfig)
            if config.output == model.config.hidden:
                return path, config
            problems.append(f"{path} is for a model of width {config.output}, not {model.config.hidden}")
        except CheckpointError as error:
            problems.append(str(error))
    advice = f"`sfumato pull` fetches one, and `sfumato quantize` writes one; or name yours mmproj-{model.path.name}"
    raise CheckpointError(problems[0] if problems else f"no mmproj file of its own lies beside {model.path}; {advice}")
