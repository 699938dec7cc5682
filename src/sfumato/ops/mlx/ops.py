"""Every op in MLX's own functions. None evaluates anything: `evaluated` does, once, at the end of a pass."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from sfumato.config import Activation
from sfumato.errors import OptionError
from sfumato.ops.mlx import attention
from sfumato.ops.mlx.lazy import TYPES, Lazy, array, readable, tensor
from sfumato.ops.mlx.matrix import Matrix
from sfumato.ops.reference import Ops
from sfumato.ops.types import NOT_FINITE, Heads, Operand, Pages, Prediction, Reader, Routes, Verdict
from sfumato.quant import Adapted, Mixed, Role, Weight

_SORTED = 64  # routes, from which on it pays to sort them by expert


class MlxOps(Ops):
    name = "mlx"
    shortens_canvases = True
    is_lazy = True

    def __init__(self, dtype: torch.dtype, eps: float) -> None:
        if dtype not in TYPES:
            raise OptionError("the mlx back end does not take float64")
        super().__init__(torch.device("cpu"), dtype, eps)
        self._type, self._written = TYPES[dtype], list[Tensor]()
        self._constants = WeakTensorKeyDictionary()
        # MLX's usual streams each belong to a thread, and whichever thread waits steps the engine.
        self._stream = mx.new_thread_unsafe_stream(mx.default_device())
        if mx.metal.is_available():  # or macOS may page the weights out between passes
            mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))

    def on_device(self) -> AbstractContextManager[object]:
        return mx.stream(self._stream)

    def evaluated(self, *results: Tensor) -> tuple[Tensor, ...]:
        ready = {n: readable(one.array) for n, one in enumerate(results) if isinstance(one, Lazy)}
        mx.eval(*ready.values(), *map(array, self._written))
        self._written.clear()
        return tuple(tensor(array(one), ready[n]) if n in ready else one for n, one in enumerate(results))

    def synchronize(self, *results: object) -> None:
        mx.eval(*(one.array for one in tree_leaves((results, self._written)) if isinstance(one, Lazy)))

    def pool(self, pages: Tensor) -> Tensor:
        mx.eval(made := array(pages))
        return Lazy(made)

    def prepare(self, weight: Weight, role: Role) -> Weight:
        return Matrix.of(weight, self.dtype)

    # Matmuls

    def embed(self, ids: Tensor, embedding: Weight) -> Tensor:
        return Lazy(_matrix(embedding).rows(array(ids), self._type))

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        return Lazy(self._linear(array(x), weight))

    def mlp(self, x: Operand, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        return Lazy(self._linear(_gated(self._linear(array(x), gate_up), activation), down))

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return Lazy(_gated(array(gate_up), activation))

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        scores = _wide(array(x)) @ _wide(self._constant(router)).T * router.shape[1] ** -0.5
        experts = mx.argpartition(-scores, top_k - 1, axis=-1)[:, :top_k]
        weights = mx.softmax(mx.take_along_axis(scores, experts, -1), -1) * self._constant(expert_scale)[experts]
        return Routes(Lazy(experts), Lazy(weights))

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        chosen, weights = array(routes.experts), array(routes.weights)
        is_sorted, (rows, top_k) = chosen.size >= _SORTED, chosen.shape
        order = mx.argsort(chosen.flatten()) if is_sorted else mx.arange(chosen.size)
        experts = chosen.flatten()[order]
        inner = _gated(_matrix(gate_up).route(array(x)[order // top_k][:, None], experts, is_sorted), activation)
        out = _matrix(down).route(inner, experts, is_sorted)
        out = (out[mx.argsort(order)] if is_sorted else out).reshape(rows, top_k, -1)
        return Lazy((out * weights[..., None]).sum(1, keepdims=True).astype(self._type))

    # Norms and residuals

    def norm(self, x: Tensor, reader: Reader) -> Operand:
        return Lazy(self._norm(array(x), reader.gain))

    def unit_norm(self, x: Tensor) -> Tensor:
        return Lazy(self._norm(array(x), None))

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor | None, readers: Sequence[Reader], scalar: Tensor | None = None
    ) -> tuple[Tensor, list[Operand]]:
        stream = array(x) + (array(branch) if gain is None else self._norm(array(branch), gain))
        stream = stream if scalar is None else stream * self._constant(scalar)
        return Lazy(stream), [Lazy(self._norm(stream, reader.gain)) for reader in readers]

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        branch = self._norm(array(dense), gains[0]) + self._norm(array(sparse).sum(1), gains[1])
        stream = (array(x) + self._norm(branch, gains[2])) * self._constant(scalar)
        return Lazy(stream), Lazy(self._norm(stream, reader.gain))

    # Attention

    def store(self, projected: Tensor, heads: Heads, pages: Pages) -> Tensor:
        assert heads.kind
        raw = array(projected) if heads.bias is None else array(projected) + self._constant(heads.bias)
        raw, split = raw.reshape(len(raw), -1, heads.kind.head_size), heads.query_heads

        def turned(x: mx.array, gain: Tensor | None) -> mx.array:
            assert heads.kind
            return attention.rotated(x if gain is None else self._norm(x, gain), heads.kind, pages)

        if heads.kv_heads:
            keys, values = turned(raw[:, split : split + heads.kv_heads], heads.key_gain), raw[:, -heads.kv_heads :]
            attention.write(pages, keys, self._norm(values, None) if heads.value_norm else values)
            self._written += pages[:2]
        queries = turned(raw[:, :split], heads.query_gain)
        return Lazy(queries if heads.scale == 1 else queries * heads.scale)

    def attend(self, queries: Tensor, pages: Pages, causal: bool, reader: Weight, value_norm: bool = False) -> Operand:
        return Lazy(attention.attend(array(queries), pages, causal))

    # The head and the sampler

    def logits(self, hidden: Tensor, head: Weight, cap: float | None) -> Tensor:
        logits = _wide(self._linear(array(hidden), head))
        return Lazy(logits if cap is None else mx.tanh(logits / cap) * cap)

    def expect(self, probabilities: Tensor, embedding: Weight) -> Tensor:
        return Lazy(_matrix(embedding).mix(array(probabilities).astype(self._type)))

    def predict(
        self, hidden: Tensor, head: Weight, cap: float | None, temperature: Tensor, uniform: Tensor
    ) -> Prediction:
        """Self-conditioning is the whole product: to skip it for sure rows, the host would have to look at them."""
        hidden = Lazy(_wide(array(hidden)))  # in bfloat16 a logit of 30 is off by up to 0.06
        logits = array(self.logits(hidden, head, cap)) / array(temperature)[:, None]
        log_p = logits - mx.logsumexp(logits, -1, keepdims=True)
        running = mx.cumsum(p := mx.exp(log_p), -1)
        sample = mx.minimum((running <= array(uniform)[:, None] * running[:, -1:]).sum(-1), p.shape[1] - 1)
        each = mx.argmax(logits, -1).astype(mx.int32), sample, -(p * log_p).sum(-1)
        best, sampled, entropy = map(Lazy, each)
        return Prediction(best, sampled, entropy, self.expect(Lazy(p), head))

    def accept(self, prediction: Prediction, noise: Tensor, previous: Tensor, streak: Tensor, rule: Tensor) -> Verdict:
        best, sample, entropy = (array(one).reshape(noise.shape) for one in prediction[:3])
        bound, confidence, stability = map(array, rule.unbind(1))
        ranked = mx.take_along_axis(entropy, order := mx.argsort(entropy, 1), 1)
        within = mx.cumsum(ranked, 1) - ranked <= bound[:, None]
        accepted = mx.take_along_axis(within, mx.argsort(order, 1), 1)
        steady, mean = (array(streak) + 1) * mx.all(mx.equal(best, array(previous)), 1), entropy.mean(1)
        settled = ((steady >= stability) & (mean < confidence)).astype(mx.int32)
        status = mx.where(mx.isfinite(mean), settled, NOT_FINITE)
        return Verdict(*map(Lazy, (mx.where(accepted, sample, array(noise)), accepted, steady, status)))

    def _linear(self, x: mx.array, weight: Weight) -> mx.array:
        if isinstance(weight, Mixed):
            return mx.concatenate([self._linear(x, part) for part in weight.parts], -1)
        if isinstance(weight, Adapted):
            return self._linear(x, weight.base) + x @ self._constant(weight.down).T @ self._constant(weight.up).T
        return _matrix(weight).project(x)

    def _norm(self, x: mx.array, gain: Tensor | None) -> mx.array:
        return mx.fast.rms_norm(x, None if gain is None else self._constant(gain), self.eps)

    def _constant(self, small: Tensor) -> mx.array:
        """A gain, a router or an adapter's matrix, which stays a tensor in the model. It is copied once."""
        known = self._constants.get(small)
        if known is None or known[0] != small._version:
            known = self._constants[small] = small._version, array(small)
        return known[1]


def _matrix(weight: Any) -> Matrix:
    assert isinstance(weight, Matrix), "the weight was not prepared"
    return weight


def _wide(x: mx.array) -> mx.array:
    return x.astype(mx.float32)


def _gated(gate_up: mx.array, activation: Activation) -> mx.array:
    """GELU's tanh form is x * sigmoid(2 * its argument)."""
    gate, up = mx.split(gate_up, 2, -1)
    return gate * mx.sigmoid(gate if activation == "silu" else gate * (1.5957691216 + 0.0713548163 * gate * gate)) * up
