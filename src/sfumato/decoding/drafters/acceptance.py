"""How often a reply's drafts have held, and so how long the next one should be."""

from collections.abc import Callable, Iterable, Sequence


class Acceptance:
    """The chance that a drafted token holds if those before it did, for each of a few kinds of token."""

    def __init__(self, prior: Sequence[float], weight: float, memory: float) -> None:
        """The prior counts as `weight` tokens. What was seen fades by `memory` with each one, since text changes."""
        self._prior, self._weight, self._memory = prior, weight, memory
        self._held, self._seen = [0.0] * len(prior), [0.0] * len(prior)

    def learn(self, kinds: Iterable[int], guess: list[int], tokens: list[int]) -> None:
        """`tokens` are those that came where `guess` was made. It need not have been verified."""
        for kind, guessed, token in zip(kinds, guess, tokens, strict=False):
            self._held[kind] = self._memory * self._held[kind] + (guessed == token)
            self._seen[kind] = self._memory * self._seen[kind] + 1
            if guessed != token:
                break

    def worthwhile(self, kinds: Iterable[int], seconds: Callable[[int], float], min_gain: float) -> int:
        """The length of draft that should give the most tokens a second. `seconds` gives each length's cost."""
        best, speed, chance, tokens = 0, min_gain / seconds(0), 1.0, 1.0
        for count, kind in enumerate(kinds, 1):
            chance *= (self._held[kind] + self._weight * self._prior[kind]) / (self._seen[kind] + self._weight)
            tokens += chance
            if (own := tokens / seconds(count)) > speed:
                best, speed = count, own
        return best
