"""Prompt lookup: where the text's end has occurred before, what followed it then is the draft."""

from itertools import cycle, islice

from sfumato.decoding.autoregressive import forced
from sfumato.decoding.cost import PassCost
from sfumato.decoding.decoder import DecodeState
from sfumato.decoding.drafters import Drafter
from sfumato.decoding.drafters.acceptance import Acceptance
from sfumato.decoding.passes import Task
from sfumato.outputs import Draft

# How often the next token goes on a match of 1, 2, 4, 8, 16 and 32 tokens, until a reply has shown its own rates.
_PRIOR = (0.1, 0.25, 0.55, 0.8, 0.92, 0.97)
_PRIOR_WEIGHT = 4  # in tokens seen
_MEMORY = 0.98  # for each token seen, since a reply may turn from copying to composing
_LONGEST = 1 << len(_PRIOR) - 1
_MAX_DRAFT = 31
_MIN_GAIN = 1.1  # in tokens a second, below which a draft is not worth the chance that its cost was misjudged


class PromptLookup(Drafter):
    """It learns from every token whether a draft would have held, so drafts that would not pay are never made."""

    def __init__(self, state: DecodeState) -> None:
        super().__init__(state)
        self._text = ""  # a character for each token, so that the search runs in C
        self._guess, self._matched = list[int](), 0
        self._acceptance, self._cost = Acceptance(_PRIOR, _PRIOR_WEIGHT, _MEMORY), PassCost(state.runner.model)

    def propose(self) -> Task[Draft, list[int]]:
        yield from ()  # it needs no pass
        new = self.state.context[len(self._text) :]
        self._acceptance.learn(self._kinds(), self._guess, new)
        self._text += "".join(map(chr, new))
        self._matched, end = self._match()
        # A match that runs into the text's end is a repeat, which would go on.
        self._guess = [*islice(cycle(self.state.context[end : end + _MAX_DRAFT]), _MAX_DRAFT)]
        count = self._acceptance.worthwhile(self._kinds(), lambda count: self._cost.seconds(count + 1), _MIN_GAIN)
        return forced(self.state) or self._guess[:count]

    def _match(self) -> tuple[int, int]:
        """The length of the longest end of the text that has occurred before, and where it last ended."""
        text, length, end = self._text, 0, len(self._text)
        while length < _LONGEST and (start := text.rfind(text[-(wanted := length + 1) :], 0, len(text) - 1)) >= 0:
            length, end = wanted, start + wanted
            while length < min(_LONGEST, end) and text[end - length - 1] == text[-length - 1]:
                length += 1
        return length, end

    def _kinds(self) -> list[int]:
        return [_kind(self._matched + n) for n in range(len(self._guess))]


def _kind(length: int) -> int:
    return min(length, _LONGEST).bit_length() - 1
