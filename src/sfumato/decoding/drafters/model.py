"""A drafter that is a network of its own: a Gemma 4 assistant, or DFlash."""

from sfumato.decoding.autoregressive import forced
from sfumato.decoding.cost import PassCost
from sfumato.decoding.decoder import DecodeState
from sfumato.decoding.drafters import Drafter
from sfumato.decoding.drafters.acceptance import Acceptance
from sfumato.decoding.passes import Propose, Task
from sfumato.outputs import Draft

# About what is published for 26B's assistant. One rate serves all places in a draft: with a rate for each, a short
# draft would never learn that a longer one has come to pay.
_PRIOR = (0.78,)
_PRIOR_WEIGHT, _MEMORY = 5, 0.96
_MIN_GAIN = 1.05  # in tokens a second, since costs are estimates
_FIRST_SHARE, _LAST_SHARE = 0.05, 0.004  # of the time, that guesses take as the pauses between them grow


class ModelDrafter(Drafter):
    """While drafts would lose, it makes none. Now and then it guesses one token, to be compared and not verified."""

    def __init__(self, state: DecodeState) -> None:
        super().__init__(state)
        assert state.runner.drafter
        self._kinds = [0] * state.runner.drafter.config.max_draft
        self._acceptance = Acceptance(_PRIOR, _PRIOR_WEIGHT, _MEMORY)
        self._verifying, self._drafting = PassCost(state.runner.model), PassCost(state.runner.drafter.model)
        self._guess, self._at = list[int](), 0
        self._pause = 0.0  # tokens from the last guess to the next

    def propose(self) -> Task[Draft, list[int]]:
        state, length = self.state, len(self.state.context)
        if self._guess:
            came = state.context[self._at :]
            self._acceptance.learn(self._kinds, self._guess, came)
            cost = self._drafting.draft_seconds(1) / self._verifying.seconds(1)  # in tokens
            # Even a guess that was right is followed by a pause: a costly drafter may be right, and still not pay.
            longer = 0 if came[0] == self._guess[0] else 2 * self._pause
            self._guess, self._pause = [], min(cost / _LAST_SHARE, max(cost / _FIRST_SHARE, longer))
        most = min(state.runner.config.lookahead, state.completion.remaining) - 1
        if (sure := forced(state)) or state.hidden is None or not most:
            return sure
        count = self._acceptance.worthwhile(self._kinds[:most], self._seconds, _MIN_GAIN)
        if count or length >= self._at + self._pause:
            self._guess, self._at = (yield from Propose(state.context, length - 1, state.hidden, count or 1)), length
        return self._guess[:count]

    def _seconds(self, count: int) -> float:
        return self._verifying.seconds(count + 1) + self._drafting.draft_seconds(count)
