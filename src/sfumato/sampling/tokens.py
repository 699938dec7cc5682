"""Choosing tokens from rows of logits, for the token-by-token modes and for repairs.

The order is transformers': penalties, temperature, top-k, top-p, min-p.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from sfumato.ops.ranking import candidates
from sfumato.outputs import Logprob
from sfumato.params import SamplingParams

_LIKELY = 256  # tokens that nearly always hold top-p's mass, so that the vocabulary need not be sorted
_TIES = 16  # with the last of the top k, which stay in
_GREEDY = 1e-6


class Penalties:
    """Repetition counts the prompt and the reply, as in transformers. The other two count the reply, as OpenAI's do."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int], vocab: int, device: torch.device) -> None:
        self._repetition = params.repetition_penalty or 1.0
        self._presence, self._frequency = params.presence_penalty or 0.0, params.frequency_penalty or 0.0
        self._active = self._repetition != 1 or bool(self._presence or self._frequency)
        self._device, self._suppressed = device, None
        if suppressed := [token for token in params.suppress_tokens or () if 0 <= token < vocab]:
            self._suppressed = self._ids(suppressed)
        if self._active:
            self._counts = torch.zeros(vocab, device=device)
            self._in_prompt = self._counts.index_fill(0, self._ids(prompt), 1).bool()

    def observe(self, tokens: Sequence[int]) -> None:
        """These have been committed."""
        if self._active:
            self._counts.index_add_(0, self._ids(tokens), self._counts.new_ones(len(tokens)))

    def apply(self, logits: Tensor, draft: Sequence[int] = (), first: int = 0) -> Tensor:
        """[R, V] -> [R, V]. Row i follows what has been committed, and then `draft[: first + i]`."""
        if self._suppressed is not None:
            logits = logits.index_fill(1, self._suppressed, -torch.inf)
        if not self._active:
            return logits
        rows, device = len(logits), logits.device
        before = torch.arange(len(draft), device=device) < torch.arange(first, first + rows, device=device)[:, None]
        counts = self._counts.repeat(rows, 1).scatter_add_(1, self._ids(draft).expand(rows, -1), before.float())
        used = counts > 0
        weakened = torch.where(logits > 0, logits / self._repetition, logits * self._repetition)
        return torch.where(used | self._in_prompt, weakened, logits) - self._presence * used - self._frequency * counts

    def _ids(self, tokens: Sequence[int]) -> Tensor:
        return torch.tensor(tokens, dtype=torch.int64, device=self._device)


def sample(logits: Tensor, params: SamplingParams, uniform: Tensor) -> Tensor:
    """[R, V] -> [R]: the first token at which the running sum of probabilities passes `uniform` [R]."""
    kept = 1 if is_greedy(params) else params.top_k or 0
    if kept > 0 and (ids := candidates(logits, kept + _TIES)) is not None:
        return ids.gather(1, _sample(logits.gather(1, ids), params, uniform)[:, None])[:, 0]
    return _sample(logits, params, uniform)


def _sample(logits: Tensor, params: SamplingParams, uniform: Tensor) -> Tensor:
    top, best = logits.max(-1)
    if is_greedy(params):
        return best
    return drawn(truncated(((logits - top[:, None]) / (params.temperature or 1)).exp_(), params), uniform, best)


def is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0.0) < _GREEDY


def drawn(weights: Tensor, uniform: Tensor, best: Tensor) -> Tensor:
    running = weights.cumsum(-1)
    chosen = torch.searchsorted(running, uniform[:, None].to(running) * running[:, -1:], right=True)[:, 0]
    return torch.where(chosen < weights.shape[1], chosen, best)  # the product may round up to the whole sum


def truncated(weights: Tensor, params: SamplingParams) -> Tensor:
    """`weights` [R, V] are probabilities over the largest one. Each filter sets a floor, and ties with it stay."""
    vocab, likeliest = weights.shape[1], None
    if 0 < (top_k := params.top_k or 0) < vocab:
        likeliest = weights.topk(top_k).values
        weights = weights * (weights >= likeliest[:, -1:])
    if params.top_p is not None and params.top_p < 1:
        mass = params.top_p * weights.sum(-1, keepdim=True)
        if likeliest is None:
            likeliest = weights.topk(min(_LIKELY, vocab)).values
            if (likeliest.sum(-1, keepdim=True) < mass).any():
                likeliest = weights.sort(descending=True).values
        last = (likeliest.cumsum(-1) < mass).sum(-1, keepdim=True).clamp_(max=likeliest.shape[1] - 1)
        weights = weights * (weights >= likeliest.gather(1, last))
    return weights * (weights >= params.min_p) if params.min_p else weights


def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def logprobs(logits: Tensor, tokens: list[int], alternatives: int) -> list[Logprob]:
    log_p = logits[: len(tokens)].log_softmax(-1)
    own = log_p.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in log_p.topk(alternatives))
    return [Logprob(token, own[row], list(zip(ids[row], values[row], strict=True))) for row, token in enumerate(tokens)]
