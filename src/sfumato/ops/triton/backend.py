"""The ops, on Triton's kernels. No op reads anything back to the host."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from sfumato.config import Activation
from sfumato.ops.offloaded import Offloaded
from sfumato.ops.reference import First, Ops, Second, soft_cap
from sfumato.ops.triton import attention, matmul, sampler, triton_version
from sfumato.ops.triton.card import Card
from sfumato.ops.triton.kernels import norms
from sfumato.ops.triton.layout import Panels
from sfumato.ops.triton.matmul import new_operand, parts
from sfumato.ops.triton.offload import CPU_EXPERTS, FETCH, OffloadedExperts
from sfumato.ops.types import Heads, Operand, Pages, Prediction, Reader, Routes, Verdict
from sfumato.quant import Adapted, Blocks, Mixed, Role, Weight


class TritonOps(Ops):
    name = "triton"
    shortens_canvases = True
    merges_commits = True  # a step is bound by reading the experts

    def __init__(self, card: Card, dtype: torch.dtype, eps: float) -> None:
        super().__init__(card.device, dtype, eps)
        self.card, self.capturable = card, card.device.type == "cuda"
        self._side = torch.cuda.Stream(card.device) if self.capturable else None
        self._offloaded = OffloadedExperts(card, dtype)

    @property
    def fetches_on_device(self) -> bool:
        return bool(self.card.tuned.get(FETCH))

    @property
    def uses_cpu_experts(self) -> bool:
        return any(job == CPU_EXPERTS and rows for (job, _, _), rows in self.card.tuned.items())

    def fall_back(self, op: str) -> None:
        setattr(self, op, getattr(Ops, op).__get__(self))
        self.fallbacks.append(op)
        self.capturable = False  # several reference ops read from the device

    def prepare(self, weight: Weight, role: Role) -> Weight:
        if not isinstance(weight, Blocks):
            return weight
        if weight.format not in matmul.SIXTEEN_BITS:
            return Panels.of(weight, span=16 if self.card.hopper or triton_version() >= (3, 8) else 2)
        # Under float32 the kernels widen a tile at a time.
        return weight if self.dtype == torch.float32 else matmul.as_tensor(weight).to(self.dtype)

    def both(self, first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
        if self._side is None or not torch.cuda.is_current_stream_capturing():
            return first(), second()
        main = torch.cuda.current_stream()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):
            aside = first()
        results = aside, second()
        main.wait_stream(self._side)
        return results

    def embed(self, ids: Tensor, embedding: Weight) -> Tensor:
        if isinstance(embedding, Tensor):
            return super().embed(ids, embedding)
        return matmul.embed(self.card, self.dtype, ids, embedding)

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        if isinstance(weight, Adapted):
            return super().linear(x, weight)  # which comes back here with the base
        out = self.card.empty(self.dtype, x.shape[0], weight.shape[0])

        def multiply(pieces: Iterable[tuple[Weight, Tensor]]) -> None:
            for part, columns in pieces:
                matmul.multiply(self.card, "widen" if part.shape[0] > part.shape[1] else "narrow", x, part, columns)

        if isinstance(weight, Mixed):  # side by side, since a part alone does not fill a card
            first, *rest = zip(weight.parts, matmul.columns_of(out, weight), strict=True)
            self.both(lambda: multiply(rest), lambda: multiply([first]))
        else:
            multiply([(weight, out)])
        return out

    def mlp(self, x: Operand, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        if isinstance(gate_up, Adapted) or isinstance(down, Adapted):
            return super().mlp(x, gate_up, down, activation)
        return matmul.mlp(self.card, self.dtype, x, gate_up, down, activation, None)

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        return matmul.route(self.card, x, router, expert_scale, top_k)

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        routes = routes.by_expert(down.shape[0])
        if isinstance(gate_up, Offloaded) and isinstance(down, Offloaded):
            return self._offloaded(x, routes, gate_up, down, activation)
        return matmul.mlp(self.card, self.dtype, x, gate_up, down, activation, routes).unflatten(
            0, routes.experts.shape
        )

    def norm(self, x: Tensor, reader: Reader) -> Operand:
        out = self._operand(x, reader)
        self._by_row(norms.norm, x, reader.gain, *parts(out), self.eps, x.shape[1])
        return out

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor | None, readers: Sequence[Reader], scalar: Tensor | None = None
    ) -> tuple[Tensor, list[Operand]]:
        stream, outs = self.card.empty(x.dtype, *x.shape), [self._operand(x, reader) for reader in readers]
        each = [tensor for reader, out in zip(readers, outs, strict=True) for tensor in (reader.gain, *parts(out))]
        absent = [None] * (9 - len(each))
        self._by_row(norms.add_and_norm, x, branch, gain, scalar, stream, *each, *absent, self.eps, x.shape[1])
        return stream, outs

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        stream, out = self.card.empty(x.dtype, *x.shape), self._operand(x, reader)
        tensors = dense, sparse, *gains, scalar, stream, reader.gain, *parts(out)
        self._by_row(norms.merge_and_norm, x, *tensors, self.eps, x.shape[1], sparse.shape[1])
        return stream, out

    def store(self, projected: Tensor, heads: Heads, pages: Pages) -> Tensor:
        return attention.store(self.card, projected, heads, pages, self.eps)

    def attend(self, queries: Tensor, pages: Pages, causal: bool, reader: Weight, value_norm: bool = False) -> Operand:
        return attention.attend(self.card, queries, pages, causal, reader, value_norm)

    def logits(self, hidden: Tensor, head: Weight, cap: float | None) -> Tensor:
        return soft_cap(matmul.project(self.card, self.dtype, "logits", hidden, head).float(), cap)

    def predict(
        self, hidden: Tensor, head: Weight, cap: float | None, temperature: Tensor, uniform: Tensor
    ) -> Prediction:
        return sampler.predict(self.card, hidden, head, cap, temperature, uniform)

    def accept(self, prediction: Prediction, noise: Tensor, previous: Tensor, streak: Tensor, rule: Tensor) -> Verdict:
        return sampler.accept(self.card, prediction, noise, previous, streak, rule)

    def _operand(self, x: Tensor, reader: Reader) -> Operand:
        return new_operand(self.card, self.dtype, reader.weight, len(x), x.shape[1])

    def _by_row(self, kernel: object, x: Tensor, *args: object) -> None:
        self.card.launch(kernel, (len(x),), x, *args, num_warps=8)
