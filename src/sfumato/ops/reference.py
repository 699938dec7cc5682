"""Every op in plain PyTorch: the specification, the fallback and the training path.

A back end subclasses `Ops` and overrides what it can do faster. Each op is as large as one fused kernel can be,
so that the model is written once for all of them. Nothing here takes a shortcut.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.config import Activation, AttentionConfig
from sfumato.ops.types import NOT_FINITE, Heads, Operand, Pages, Pass, Prediction, Reader, Routes, Verdict
from sfumato.quant import Adapted, Mixed, Role, Weight, unpack

First = TypeVar("First")
Second = TypeVar("Second")
MAX_SLICE = 1 << 24  # values unpacked at a time: the whole embedding would be 3 GB


class Ops:
    name = "reference"
    capturable = False  # whether a pass makes no host read, and so can become a CUDA graph
    heads_first = False  # whether a page of the cache should hold each head's tokens together
    shortens_canvases = False  # whether a reply that is known to be short gets a canvas of fewer rows
    merges_commits = False  # whether a commit and the next step are quicker as one pass, which reads the weights once
    is_lazy = False  # whether ops only build a graph, for `evaluated` to run
    untuned: str | None = None  # why the kernels could be quicker here, for the user

    def __init__(self, device: torch.device, dtype: torch.dtype, eps: float) -> None:
        self.device, self.dtype, self.eps = device, dtype, eps
        self.cache_dtype = dtype
        self.fallbacks: list[str] = []  # ops whose kernel was replaced by the reference op

    @property
    def fetches_on_device(self) -> bool:
        """Whether offloaded experts are copied without a host read."""
        return False

    @property
    def uses_cpu_experts(self) -> bool:
        """Whether some offloaded experts are quicker on the CPU, given a copy in its layout."""
        return False

    def prepare(self, weight: Weight, role: Role) -> Weight:
        """Lets a back end lay a matrix out for its kernels, once."""
        return weight

    def adopt(self, weight: Weight, role: Role) -> Weight:
        """`prepare`, for a weight that the caller is done with."""
        return self.prepare(weight, role)

    def both(self, first: Callable[[], First], second: Callable[[], Second]) -> tuple[First, Second]:
        """Run two independent pieces of work. A GPU runs them side by side."""
        return first(), second()

    def replayed(self, function: Pass) -> Pass:
        """For a pass of a few rows that makes no host read. The CPU records its calls, and repeats them from C++."""
        return function

    def on_device(self) -> AbstractContextManager[object]:
        """Around a pass. Triton launches on the thread's current GPU, wherever the tensors are."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def evaluated(self, *results: Tensor) -> tuple[Tensor, ...]:
        """The end of a pass. A lazy back end runs it now, with its writes to the cache."""
        return results

    def synchronize(self, *results: object) -> None:
        """For honest timings: a GPU returns before its work is done, and a lazy back end before it is begun."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def pool(self, pages: Tensor) -> Tensor:
        """A layer's keys or its values, as `store` can write to them."""
        return pages

    # Matmuls

    def embed(self, ids: Tensor, embedding: Weight) -> Tensor:
        """[R] -> [R, H]"""
        return F.embedding(ids, embedding) if isinstance(embedding, Tensor) else unpack(embedding, self.dtype, ids)

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        """[R, in] -> [R, out]"""
        if isinstance(weight, Mixed):
            return torch.cat([self.linear(x, part) for part in weight.parts], dim=-1)
        x = self._plain(x)
        if isinstance(weight, Adapted):
            return self.linear(x, weight.base).addmm_(F.linear(x, weight.down), weight.up.T)
        if isinstance(weight, Tensor):
            return F.linear(x, weight)
        return torch.cat([F.linear(x, unpack(weight, x.dtype, rows)) for rows in _slices(weight)], dim=-1)

    def mlp(self, x: Operand, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        """[R, H] -> [R, H]. The gate's rows come first in `gate_up`."""
        return self.linear(self.gate(self.linear(x, gate_up), activation), down)

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[R, 2 * width] -> [R, width]: the middle of an MLP that cannot be fused."""
        return gated(gate_up, activation)

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        """Choose K experts a row. The scores are float32, since rounding them changes the choice."""
        scores, experts = (F.linear(_wide(x), _wide(router)) * x.shape[1] ** -0.5).topk(top_k)
        return Routes(experts, scores.softmax(-1) * expert_scale[experts])

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        """[R, H] -> [R, parts, H]. The result is the sum of the parts, which the next op takes as it reads them."""
        x = self._plain(x)
        out = torch.zeros_like(x)
        for expert in routes.experts.unique().tolist():
            rows, choices = torch.where(routes.experts == expert)
            inner = gated(F.linear(x[rows], unpack(gate_up, x.dtype, expert)), activation)
            result = F.linear(inner, unpack(down, x.dtype, expert)) * routes.weights[rows, choices, None]
            out.index_add_(0, rows, result.to(x.dtype))
        return out[:, None]

    # Norms and residuals

    def norm(self, x: Tensor, reader: Reader) -> Operand:
        return rms_norm(x, self.eps, reader.gain)

    def unit_norm(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.eps)

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor | None, readers: Sequence[Reader], scalar: Tensor | None = None
    ) -> tuple[Tensor, list[Operand]]:
        """Add a branch, normed if it has a gain, to the stream, and scale that. Then norm it for 0 to 3 readers."""
        x = x + (branch if gain is None else rms_norm(branch, self.eps, gain))
        x = x if scalar is None else x * scalar
        unit = rms_norm(_wide(x), self.eps)
        return x, [(unit * reader.gain).to(x.dtype) for reader in readers]

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        """End a layer: merge the MLP's and the experts' results into the stream, and norm it for what comes next."""
        dense_gain, sparse_gain, gain = gains
        branch = rms_norm(dense, self.eps, dense_gain) + rms_norm(sparse.sum(1), self.eps, sparse_gain)
        x = (x + rms_norm(branch, self.eps, gain)) * scalar
        return x, rms_norm(x, self.eps, reader.gain)

    # Attention

    def store(self, projected: Tensor, heads: Heads, pages: Pages) -> Tensor:
        """Write this pass's keys and values after each request's cached ones. Returns the queries, [R, heads, D].

        The lengths do not change, so what a denoising step writes is scratch that the next pass overwrites.
        """
        queries, keys, values = split_heads(projected, heads, self.eps)
        if not heads.kv_heads:
            return queries
        size = pages.keys.shape[1]
        positions = pages.lengths[:, None] + torch.arange(len(keys) // len(pages.lengths), device=keys.device)
        where = pages.table.gather(1, positions // size).flatten(), positions.flatten() % size
        pages.keys[where], pages.values[where] = keys.to(pages.keys.dtype), values.to(pages.values.dtype)
        return queries

    def attend(self, queries: Tensor, pages: Pages, causal: bool, reader: Weight, value_norm: bool = False) -> Operand:
        """[R, heads, D] -> [R, heads * D], over the cached tokens and those just stored. `store` scaled the queries.

        In a sliding layer a causal row sees itself and `window - 1` tokens before it. A canvas row sees the whole
        canvas and the `window - 1` tokens before the canvas: the window does not move from row to row.

        `reader` and `value_norm` (as in `Heads`) only tell a back end how it may round the result.
        """
        (_, size, kv_heads, width), results = pages.keys.shape, []
        requests = _wide(queries).unflatten(0, (len(pages.lengths), -1))
        for own, table, length in zip(requests, pages.table, pages.lengths.tolist(), strict=True):
            first = max(0, length - pages.window + 1) if pages.window else 0
            positions = torch.arange(first, length + len(own), device=own.device)
            grouped, lowest = own.unflatten(1, (kv_heads, -1)), torch.finfo(own.dtype).min
            mixed, top = torch.zeros_like(grouped), torch.full_like(grouped[..., :1], lowest)
            total = torch.zeros_like(top)
            # A span of keys at a time, under a running softmax, so that memory does not grow with the context.
            for seen in positions.split(max(1, MAX_SLICE // (own.shape[1] * max(len(own), width)))):
                keys, values = (pool[table[seen // size], seen % size].to(own.dtype) for pool in pages[:2])
                scores = torch.einsum("tkgd,skd->tkgs", grouped, keys)
                if causal:
                    at = positions[-len(own) :, None, None, None]
                    later = seen // pages.block > at // pages.block
                    scores.masked_fill_(later | (at - seen >= (pages.window or len(positions))), lowest)
                before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
                weights, shrink = (scores - top).exp(), (before - top).exp()
                total = total * shrink + weights.sum(-1, keepdim=True)
                mixed = mixed * shrink + torch.einsum("tkgs,skd->tkgd", weights, values)
            results.append((mixed / total).flatten(1))
        return torch.cat(results).to(queries.dtype)

    # The head and the sampler

    def logits(self, hidden: Tensor, head: Weight, cap: float | None) -> Tensor:
        """[R, H] -> float32 [R, V]. The head, tied to the embedding or not, was prepared in the role "embedding"."""
        return soft_cap(_wide(self.linear(hidden, head)), cap)

    def expect(self, probabilities: Tensor, embedding: Weight) -> Tensor:
        """[R, V] -> [R, H]: the mean embedding."""
        weights = probabilities.to(self.dtype)
        parts = (_wide(weights[:, rows] @ unpack(embedding, self.dtype, rows)) for rows in _slices(embedding))
        return sum(parts, torch.zeros((), device=weights.device)).to(self.dtype)

    def predict(
        self, hidden: Tensor, head: Weight, cap: float | None, temperature: Tensor, uniform: Tensor
    ) -> Prediction:
        """The head, the sampler's statistics and self-conditioning. `temperature` and `uniform` are float32 [R].

        The sample is the first token at which the running sum of probabilities passes `uniform`. `expected` is
        the mean row of `head`, which is the mean embedding in a model with self-conditioning.
        """
        logits = self.logits(hidden, head, cap) / temperature[:, None]
        log_p = logits.log_softmax(-1)
        p = log_p.exp()
        running = p.cumsum(-1)
        sample = torch.searchsorted(running, uniform[:, None] * running[:, -1:], right=True)[:, 0]
        entropy = -(p * log_p).sum(-1).float()
        return Prediction(logits.argmax(-1), sample.clamp(max=p.shape[1] - 1), entropy, self.expect(p, head))

    def accept(self, prediction: Prediction, noise: Tensor, previous: Tensor, streak: Tensor, rule: Tensor) -> Verdict:
        """Keep the surest samples, renoise the rest, and apply the stop rule.

        `noise` and `previous` (the last step's likeliest tokens) are [B, C]. `rule` is float32 [B, 3]: the entropy
        bound, the confidence threshold and the stability threshold.
        """
        best, sample, entropy = (t.view_as(noise) for t in prediction[:3])
        bound, confidence, stability = rule.unbind(1)
        ranked, order = entropy.sort(stable=True)
        within = ranked.cumsum(1) - ranked <= bound[:, None]  # counts only the surer ones, so one always passes
        accepted = torch.zeros_like(within).scatter(1, order, within)
        streak = (streak + 1) * (best == previous).all(1)
        mean = entropy.mean(1)
        status = torch.where(mean.isfinite(), ((streak >= stability) & (mean < confidence)).long(), NOT_FINITE)
        return Verdict(torch.where(accepted, sample, noise), accepted, streak, status)

    def _plain(self, x: Operand) -> Tensor:
        return x if isinstance(x, Tensor) else unpack(x, self.dtype)


def frequencies(kind: AttentionConfig) -> Tensor:
    """Radians a position, for each pair in a head. Those past `rope_fraction` stand still."""
    exponents = torch.arange(0, kind.head_size, 2, dtype=torch.float32, device="cpu") / kind.head_size
    each = 1.0 / kind.rope_base**exponents
    each[int(kind.rope_fraction * kind.head_size // 2) :] = 0
    return each / torch.tensor(kind.rope_divisors, device="cpu") if kind.rope_divisors else each


def rms_norm(x: Tensor, eps: float, gain: Tensor | None = None) -> Tensor:
    """The gain is `w`, not `1 + w` as in earlier Gemmas."""
    wide = _wide(x)
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit if gain is None else unit * gain).to(x.dtype)


def gated(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def split_heads(projected: Tensor, heads: Heads, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """[R, all heads * D] -> queries [R, heads, D], keys and values [R, kv heads, D], ready for attention."""
    if heads.bias is not None:
        projected = projected + heads.bias
    raw = projected.unflatten(1, (-1, 2 * heads.cos.shape[1]))
    queries, keys = raw[:, : heads.query_heads], raw[:, heads.query_heads : heads.query_heads + heads.kv_heads]
    values = raw[:, raw.shape[1] - heads.kv_heads :]  # without a value projection, these are the raw keys again
    if heads.query_gain is not None:
        queries = rms_norm(queries, eps, heads.query_gain)
    if heads.key_gain is not None:
        keys = rms_norm(keys, eps, heads.key_gain)
    if heads.value_norm:
        values = rms_norm(values, eps)
    queries = _rope(queries, heads)
    if heads.scale != 1:
        queries = queries * heads.scale
    return queries.to(raw.dtype), _rope(keys, heads).to(raw.dtype), values


def _rope(x: Tensor, heads: Heads) -> Tensor:
    """Rotates the pairs (i, i + D / 2), in at least float32."""
    low, high = x.chunk(2, dim=-1)
    cos, sin = heads.cos[:, None], heads.sin[:, None]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _wide(x: Tensor) -> Tensor:
    """At least float32."""
    return x if x.dtype == torch.float64 else x.float()


def _slices(weight: Weight) -> Iterator[slice]:
    rows, width = weight.shape
    step = max(1, MAX_SLICE // width)
    return (slice(start, start + step) for start in range(0, rows, step))
