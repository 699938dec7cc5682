"""A drafter that is a network of its own: a Gemma 4 assistant, or DFlash."""

from sfumato.decoding.autoregressive import forced
from sfumato.decoding.cost import PassCost
from sfumato.decoding.decoder import DecodeState
from sfumato.decoding.drafters import Drafter
from sfumato.decoding.drafters.acceptance import Acceptance
from sfumato.decoding.passes import Propose, Task
from sfumato.outputs import Draft

_PRIOR = (0.8, 0.7)  # for a draft's first token and for each later one: about what is published for 26B's assistant
_PRIOR_WEIGHT, _MEMORY = 3, 0.96
_MAX_PAUSE = 32  # tokens


class ModelDrafter(Drafter):
    """While drafts would lose, it makes none. Now and then it guesses one token, to be compared and not verified."""

    def __init__(self, state: DecodeState) -> None:
        super().__init__(state)
        assert state.runner.drafter
        self._kinds = [0] + [1] * (state.runner.drafter.config.max_draft - 1)
        self._acceptance = Acceptance(_PRIOR, _PRIOR_WEIGHT, _MEMORY)
        self._verifying, self._drafting = PassCost(state.runner.model), PassCost(state.runner.drafter.model)
        self._guess, self._at = list[int](), 0
        self._pause = self._next_guess = 0

    def propose(self) -> Task[Draft, list[int]]:
        state, length = self.state, len(self.state.context)
        if self._guess:
            came = state.context[self._at :]
            self._acceptance.learn(self._kinds, self._guess, came)
            self._pause = 0 if came[0] == self._guess[0] else min(_MAX_PAUSE, 2 * self._pause + 1)
            self._guess, self._next_guess = [], self._at + self._pause
        most = min(state.runner.config.lookahead, state.completion.remaining) - 1
        if (sure := forced(state)) or state.hidden is None or not most:
            return sure
        count = self._acceptance.worthwhile(self._kinds[:most], self._seconds, min_gain=1)
        if count or length >= self._next_guess:
            self._guess, self._at = (yield from Propose(state.context, length - 1, state.hidden, count or 1)), length
        return self._guess[:count]

    def _seconds(self, count: int) -> float:
        return self._verifying.seconds(count + 1) + self._drafting.draft_seconds(count)
