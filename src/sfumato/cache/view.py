"""How a layer attends through the cache."""

from dataclasses import dataclass

from torch import Tensor

from sfumato.ops import Heads, Operand, Ops, Pages
from sfumato.quant import Weight, concatenate


@dataclass(frozen=True)
class PagedKVView:
    pages: Pages
    causal: bool

    def attend(self, ops: Ops, projected: Tensor, heads: Heads, reader: Weight) -> Operand:
        return ops.attend(ops.store(projected, heads, self.pages), self.pages, self.causal, reader, heads.value_norm)


@dataclass(frozen=True)
class CommitView:
    """For one request's pass over `rows` tokens that it has committed, and over the canvas that follows them."""

    commit: PagedKVView
    canvas: PagedKVView  # its length includes the commit
    rows: int

    def attend(self, ops: Ops, projected: Tensor, heads: Heads, reader: Weight) -> Operand:
        queries = ops.store(projected, heads, self.commit.pages)
        parts = (queries[: self.rows], self.commit), (queries[self.rows :], self.canvas)
        mixed = concatenate([ops.attend(own, kv.pages, kv.causal, reader, heads.value_norm) for own, kv in parts])
        assert isinstance(mixed, Operand)
        return mixed
