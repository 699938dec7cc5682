"""Runs the vision tower, which is loaded at the first image."""

from collections import OrderedDict
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sfumato.errors import NumericalError, PromptError
from sfumato.images import ImageToken
from sfumato.models.vision import Tower, VisionConfig
from sfumato.ops import Ops

REMEMBERED_TOKENS = 2240  # of features, for an image whose prompt has changed before it, or has been preempted


class TowerSource(Protocol):
    config: VisionConfig | None

    def open(self) -> VisionConfig:
        """Checks its files, in any thread. Raises PromptError with the reason, if there is no tower to be had."""

    def load(self, ops: Ops) -> Tower: ...


class ImageEncoder:
    def __init__(self, source: TowerSource | None, ops: Ops) -> None:
        self._source, self._ops = source, ops
        self.tower: Tower | None = None
        self.encoded = 0  # images
        self._recent = OrderedDict[tuple[str | None, bytes], Tensor]()

    @property
    def is_available(self) -> bool:
        return self._source is not None and self._source.config is not None

    def open(self) -> VisionConfig:
        if self._source is None:
            raise PromptError("it has no vision tower")
        return self._source.open()

    def features(self, token: ImageToken, salt: str | None) -> Tensor:
        """[tokens, H]"""
        if (features := self._recent.pop((salt, token.digest), None)) is None:
            self.open()
            assert self._source and token.picture
            self.tower = self.tower or self._source.load(self._ops)
            features = self.tower(torch.from_numpy(np.array(token.picture.resized())))
            features, self.encoded = features.to(self._ops.device, self._ops.dtype), self.encoded + 1
            if not features.isfinite().all():  # before it can reach the cache
                raise NumericalError(f"the vision tower produced NaN or infinity ({self.tower.ops.dtype})")
        self._recent[salt, token.digest] = features
        while sum(map(len, self._recent.values())) > REMEMBERED_TOKENS:
            self._recent.popitem(last=False)
        return features
