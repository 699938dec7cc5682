"""One step of a masked model: propose a token for each mask, score the proposals, and choose which to reveal."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sfumato.params import Reveal, SamplingParams
from sfumato.sampling.tokens import drawn, is_greedy, truncated

_MAX_MASKED = 0.999  # the share of tokens that are masks at time 1, under MDLM's and SEDD's log-linear noise
_DREAMS: tuple[Reveal, ...] = ("linear", "origin")
BY_SCORES: tuple[Reveal, ...] = ("analytic", "euler")


class Proposals(NamedTuple):
    """Each is [R]."""

    tokens: Tensor
    scores: Tensor  # the highest are revealed first
    probability: Tensor  # of the token, which thresholds are compared with
    entropy: Tensor  # at temperature 1
    log_mass: Tensor  # the log of the sum of e to the logits


def propose(logits: Tensor, params: SamplingParams, noise: Tensor) -> Proposals:
    """`logits` [R, V] rule out the mask. `noise` is [R, 3]."""
    top, best = logits.max(-1)
    weights = (centred := logits - top[:, None]).exp()
    total = weights.sum(-1)
    entropy = total.log() - (weights * centred.clamp(min=-1e4)).sum(-1) / total
    filtered = truncated(weights if is_greedy(params) else (centred / (params.temperature or 1)).exp_(), params)
    tokens = best if is_greedy(params) else drawn(filtered, noise[:, 0], best)
    # LLaDA ranks by the model's own probability; Dream and SDAR by what is left after the temperature and filters.
    ranked, mass = (weights, total) if params.remasking in (None, "low_confidence") else (filtered, filtered.sum(-1))
    scores = probability = ranked.gather(1, tokens[:, None])[:, 0] / mass
    if params.remasking == "topk_margin":
        scores = -ranked.topk(2).values.diff()[:, 0] / mass
    elif params.remasking == "entropy":
        scores = -torch.special.entr(ranked / mass[:, None]).sum(-1)
    elif params.remasking == "random":
        scores = noise[:, 1].to(probability)
    return Proposals(tokens, scores, probability, entropy, top + total.log())


def sigma(time: float) -> float:
    """The total noise at a time from 0, the text, to 1, all masks."""
    return -math.log1p(-_MAX_MASKED * time)


class Schedule(NamedTuple):
    """How a block's `masks` are revealed over its `steps`. Any that are left get one step more."""

    rule: Reveal
    steps: int
    masks: int

    def time(self, step: int) -> float | None:
        """It falls evenly from 1 to nearly 0. A quota has none."""
        end = 1e-3 if self.rule in _DREAMS else 1e-5
        return None if self.rule == "quota" else 1 - (1 - end) * min(step, self.steps) / self.steps

    def is_idle(self, step: int, coins: Tensor) -> bool:
        """Whether it is known to reveal nothing, so that it needs no pass. `coins` has one for each mask left."""
        return self.rule not in BY_SCORES and not self.revealed(step, coins, coins, coins, 1).any()

    def revealed(self, step: int, coins: Tensor, scores: Tensor, log_mass: Tensor, vocab: int) -> Tensor:
        """bool, for each mask that is left."""
        now, then = self.time(step) or 1.0, self.time(step + 1) or 0.0
        if step >= self.steps - (self.rule in _DREAMS):
            return torch.ones_like(coins, dtype=torch.bool)
        if self.rule in ("origin", "ddpm"):
            return coins < 1 - then / now
        if self.rule in BY_SCORES:
            odds = log_mass.exp() / (math.expm1(sigma(now)) * (vocab - 1))  # of any token against the mask
            euler = (now - then) * _MAX_MASKED / (1 - _MAX_MASKED * now)
            return coins < odds * (euler if self.rule == "euler" else math.expm1(sigma(now) - sigma(then)))
        quota = self.masks // self.steps + (step < self.masks % self.steps)
        count = quota if self.rule == "quota" else int(len(coins) * (1 - then / now))
        return scores.argsort(descending=True, stable=True).argsort() < count
