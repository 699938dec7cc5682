"""One table of cases that compares any back end's ops with the reference ops, at any model's shape.

The tests run it, and so does loading on a GPU.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import torch

from sfumato.config import ModelConfig
from sfumato.ops.cases import attention, head, matmuls, norms
from sfumato.ops.cases.compare import Case, Result, run_case
from sfumato.ops.cases.inputs import Inputs
from sfumato.ops.formats import Formats

__all__ = ["Case", "Result", "cases_for", "offloading_cases", "run_case"]


def cases_for(
    config: ModelConfig,
    formats: Formats,
    device: torch.device,
    dtype: torch.dtype,
    rows: Sequence[int] = (),
    requests: int = 1,
) -> Iterator[Case]:
    """Only the ops that the model uses. Each case is made as it is asked for, since inputs can run to gigabytes.

    `rows` are the sizes of pass to try. By default: a canvas, or else one token and a draft; and on a GPU a few rows
    and two prompts, which get other kernels. In attention, each of `requests` has that many rows.
    """
    make = Inputs(config, formats, device, dtype)
    usual = [config.canvas] if config.canvas else [1, config.lookahead]
    for count in rows or (usual + [5, 500, 1001] * (device.type == "cuda")):
        yield from norms.cases(make, count)
        yield from matmuls.cases(make, count)
        for kind in config.attention_kinds:
            yield from attention.cases(make, kind, count, requests)
    # On a short canvas the matmuls run the kernels of a whole one. Attention and the head split their work anew.
    for count, kind in product(() if rows else config.short_canvases, config.attention_kinds):
        yield from attention.cases(make, kind, count, requests)
    yield from head.cases(make)


def offloading_cases(
    config: ModelConfig, formats: Formats, device: torch.device, dtype: torch.dtype, cpu_copy: bool
) -> Iterator[Case]:
    make = Inputs(config, formats, device, dtype)
    for rows in [config.lookahead, 5] + [1001] * (device.type == "cuda"):
        yield from matmuls.offloaded(make, rows, cpu_copy)
