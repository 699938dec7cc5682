"""What a pass gives each of its requests. Tensors stay on the device until they are asked for."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfumato.sampling import Canvas

LOGIT_ROWS = 32  # made at a time


class HiddenStates(NamedTuple):
    """One request's final hidden states. Logits are made only for the rows that are looked at."""

    head: Callable[[Tensor], Tensor]
    rows: Tensor
    ready: Tensor | None = None  # the logits of all of them, where the batch made those together

    def logits(self, first: int, count: int) -> Tensor:
        rows = slice(first, first + count)
        return self.head(self.rows[rows]) if self.ready is None else self.ready[rows]

    def blocks(self, count: int | None = None) -> Iterator[tuple[int, Tensor]]:
        """Each block's first row and logits. A whole canvas of them would be 256 MiB."""
        end = len(self.rows) if count is None else count
        return ((first, self.logits(first, min(LOGIT_ROWS, end - first))) for first in range(0, end, LOGIT_ROWS))

    def select(self, rows: list[int]) -> "HiddenStates":
        return HiddenStates(self.head, self.rows[rows])


class StepOutput(NamedTuple):
    canvas: Canvas
    hidden: HiddenStates
    read: Callable[[], list[Any]]  # waits for what went in, the likeliest tokens, entropy, acceptance and status


class HostCopy:
    """A step's results on their way to the host. Reading them waits for no later step."""

    def __init__(self, *results: Tensor) -> None:
        device = results[0].device
        self._results = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in results]
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def read(self, row: int) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [tensor[row].tolist() for tensor in self._results]
