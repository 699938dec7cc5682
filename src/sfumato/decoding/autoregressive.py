"""Token by token from the causal pass. Every mode that checks a draft does it with `verify`."""

import math
from itertools import takewhile

from torch import Tensor

from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.passes import Forward, Task
from sfumato.images import ImageToken
from sfumato.outputs import Commit, Draft, Logprob
from sfumato.sampling import token_noise
from sfumato.sampling.tokens import entropy, logprobs, sample


class AutoregressiveDecoder(Decoder):
    def decode(self, state: DecodeState) -> Task[Draft | Commit, None]:
        yield from state.prefill(len(state.context) - 1)  # the last token's row is needed for its logits
        while not state.finished:
            yield from verify(state, forced(state))


def forced(state: DecodeState) -> list[int]:
    """A draft that costs nothing: the pins that come next, or what the grammar forces."""
    start, pins = len(state.completion.ids), state.request.pins
    pinned = [pins[at] for at in takewhile(pins.__contains__, range(start, start + state.runner.config.lookahead))]
    return pinned or (state.rules.forced() if state.rules else [])


def verify(state: DecodeState, draft: list[int]) -> Task[Commit, None]:
    """One causal pass, and its commit. Each row is sampled as if alone, and counts while the draft before it held."""
    request, context, position = state.request, state.context, len(state.completion.ids)
    draft = list(takewhile(lambda token: token not in request.stop_ids and type(token) is not ImageToken, draft))
    draft = draft[: min(state.runner.config.lookahead, state.completion.remaining) - 1]
    hidden = yield from Forward(context, len(context) - 1, [context[-1], *draft])
    noise = token_noise(request.seed, position, len(draft) + 1)
    tokens, entropies, reported = list[int](), list[float](), list[Logprob]()
    for first, logits in hidden.blocks():
        scores = state.penalties.apply(logits, draft, first)
        samples = sample(scores, state.params, noise[first : first + len(logits), 0]).tolist()
        entropies += entropy(logits).tolist()
        for at, token in enumerate(samples, first):
            if not math.isfinite(entropies[at]):
                raise state.runner.not_finite()
            tokens.append(_allowed(state, request.pins.get(position + at, token), scores[at - first], noise[at, 1:]))
            if rejected := tokens[at:] != draft[at : at + 1]:
                break
        if state.params.logprobs is not None:
            reported += logprobs(logits, tokens[first:], state.params.logprobs)
        if rejected:
            break
    state.passes, state.encoded = state.passes + 1, len(context) + len(tokens) - 1
    state.drafted, state.accepted = state.drafted + len(draft), state.accepted + len(tokens) - 1
    state.hidden = hidden.rows[len(tokens) - 1]
    yield state.commit(tokens, entropies, reported)


def _allowed(state: DecodeState, token: int, scores: Tensor, uniform: Tensor) -> int:
    """Drawing again under the mask gives the masked distribution, and a token that fits needs no mask."""
    if state.rules is None or state.rules.take([token]):
        return token
    return state.rules.repair(token, scores.cpu(), lambda row: int(sample(row[None], state.params, uniform)))
