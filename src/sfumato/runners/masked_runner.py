"""Runs a masked model over tokens that are not kept in the cache: a whole sequence, or a block that may yet change."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sfumato.cache import AttentionMetadata, BlockTable, RaggedView
from sfumato.runners.cuda_graph import Graphed
from sfumato.runners.outputs import HiddenStates

if TYPE_CHECKING:
    from sfumato.runners.model_runner import ModelRunner


class MaskedInput(NamedTuple):
    tokens: list[int]
    start: int  # the position of the first
    sigma: float = 0.0  # the level of noise
    stale: "MaskedInput | None" = None  # an earlier pass over the whole sequence, whose keys stand for the other tokens

    @property
    def end(self) -> int:
        """Of all that it sees."""
        return self.stale.end if self.stale else self.start + len(self.tokens)


class MaskedRunner:
    def __init__(self, runner: "ModelRunner", base: "MaskedRunner | None" = None) -> None:
        self._runner, self._config = runner, runner.config
        self._graph: Graphed = base._graph.sibling(self._pass) if base else Graphed(self._pass)

    @torch.no_grad()
    def run(self, tables: list[BlockTable], inputs: list[MaskedInput]) -> list[HiddenStates]:
        runner, rows = self._runner, [len(one.tokens) for one in inputs]
        for table, one in zip(tables, inputs, strict=True):
            if one.stale and table.scratch is not one.stale:  # it was preempted
                self.run([table], [one.stale])
            runner.cache.reserve(table, one.end - len(table.ids))
        starts, others = [one.start for one in inputs], [one.end - len(one.tokens) for one in inputs]
        given = [torch.tensor(values, dtype=torch.int32) for values in (starts, others)]
        given += [torch.tensor([float(one.sigma) for one in inputs]), *(torch.tensor(one.tokens) for one in inputs)]
        # A block's size recurs. A whole sequence's does not, and its kernels are long enough to hide their launches.
        graphed = runner.runs_ahead and len(inputs) == 1 and starts[0] and rows[0] <= self._config.lookahead
        pages, run = runner.prepare(tables, 0).tables, self._graph if graphed else self._pass
        with runner.on_device():
            (hidden,) = run(pages, *(tensor.to(runner.device) for tensor in given))
        for table, one in zip(tables, inputs, strict=True):
            table.scratch = one.stale or one
        return [HiddenStates(runner.head, own) for own in hidden.split(rows)]

    def _pass(self, pages: Tensor, starts: Tensor, others: Tensor, sigmas: Tensor, *ids: Tensor) -> tuple[Tensor, ...]:
        runner, rows, masking = self._runner, [len(own) for own in ids], self._config.masking
        assert masking
        requests = map(AttentionMetadata, pages.split(1, dim=1), starts.split(1))
        views = [runner.storage.views(metadata, causal=masking.attention == "block") for metadata in requests]
        kv = [RaggedView(layer, rows, others) for layer in zip(*views, strict=True)]
        offsets = [torch.arange(count, device=runner.device) for count in rows]
        positions = torch.cat([start + own for start, own in zip(starts, offsets, strict=True)])
        owners = torch.cat([torch.full_like(own, request) for request, own in enumerate(offsets)])
        return (runner.model.encode(torch.cat(ids)[:, None], positions, kv, *(sigmas, owners) * masking.timed),)
