"""Runs a drafter's network, over its target's cache."""

import torch
from torch import Tensor

from sfumato.cache import AttentionMetadata, KVStorage
from sfumato.models import DraftModel
from sfumato.runners.cuda_graph import Graphed

GRAPHED_BATCHES = (1, 2)  # each graph holds its logits
HEAD_ROWS = 32  # at a time


class DraftRunner:
    def __init__(self, model: DraftModel, storage: KVStorage) -> None:
        self.model, self.config, self._storage = model, model.config, storage
        self._graph = Graphed(self._pass) if model.ops.capturable and model.target.ops.capturable else None

    def propose(self, metadata: AttentionMetadata, tokens: Tensor, hidden: Tensor, count: int) -> list[list[int]]:
        """At least `count` tokens for each request. Nothing is read back until the last pass."""
        drafts: list[Tensor] = []
        while (drafted := sum(one.shape[1] for one in drafts)) < count:
            if self._graph and len(tokens) in GRAPHED_BATCHES:
                ids, hidden = self._graph(tokens, hidden, *metadata)
            else:
                ids, hidden = self._pass(tokens, hidden, *metadata, most=count - drafted)
            drafts.append(ids)
            tokens = ids[:, -1].contiguous()
        return torch.cat(drafts, 1).tolist()

    def _pass(
        self, tokens: Tensor, hidden: Tensor, tables: Tensor, lengths: Tensor, most: int | None = None
    ) -> tuple[Tensor, ...]:
        states, hidden = self.model.states(tokens, hidden, AttentionMetadata(tables, lengths), self._storage)
        rows = states[:, :most].flatten(0, 1).contiguous()
        return torch.cat([self.model.choose(some) for some in rows.split(HEAD_ROWS)]).view(len(tokens), -1), hidden
