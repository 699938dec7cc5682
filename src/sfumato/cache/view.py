"""How a layer attends through the cache."""

from collections.abc import Sequence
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


@dataclass(frozen=True)
class RaggedView:
    """For requests of different lengths. Their rows see each other, so none can be padded."""

    each: Sequence[PagedKVView]
    rows: list[int]
    # int32 [B]: the tokens that each sees besides its rows. Under Fast-dLLM's dual cache, some lie after them.
    others: Tensor

    def attend(self, ops: Ops, projected: Tensor, heads: Heads, reader: Weight) -> Operand:
        parts, results = (tensor.split(self.rows) for tensor in (projected, heads.cos, heads.sin)), []
        for kv, others, own, cos, sin in zip(self.each, self.others.split(1), *parts, strict=True):
            queries = ops.store(own, heads._replace(cos=cos, sin=sin), kv.pages)
            results.append(ops.attend(queries, kv.pages._replace(lengths=others), kv.causal, reader, heads.value_norm))
        mixed = concatenate(results)
        assert isinstance(mixed, Operand)
        return mixed
