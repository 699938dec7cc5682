"""One block while it is unmasked: its tokens, and what was known of each when it was revealed."""

from collections.abc import Mapping
from itertools import takewhile

from sfumato.runners.outputs import HiddenStates


class Block:
    def __init__(self, size: int, pins: Mapping[int, int], mask_id: int) -> None:
        """Masks are tracked by position, since a pin may be the mask's id."""
        self.size, self._pins, self._mask_id = size, pins, mask_id
        self.tokens = [pins.get(at, mask_id) for at in range(size)]  # under a mask, the latest guess
        self.revealed, self.entropy = [at in pins for at in range(size)], [0.0] * size
        self.sources: dict[int, HiddenStates] = {}  # the row that predicted each, for log-probabilities and repairs
        self.final = 0  # so many at its start have passed the rules

    @property
    def input_ids(self) -> list[int]:
        return [token if shown else self._mask_id for token, shown in zip(self.tokens, self.revealed, strict=True)]

    @property
    def masks(self) -> list[int]:
        return [at for at, shown in enumerate(self.revealed) if not shown]

    @property
    def editable(self) -> list[int]:
        return [at for at in range(self.final, self.size) if self.revealed[at] and at not in self._pins]

    @property
    def prefix(self) -> list[int]:
        """The tokens that have no mask before them."""
        return self.tokens[: sum(takewhile(bool, self.revealed))]

    def reveal(self, at: int, token: int, source: HiddenStates) -> None:
        self.tokens[at], self.revealed[at], self.sources[at] = token, True, source

    def fix(self, start: int, tokens: list[int]) -> None:
        """Makes these final, and masks again what was written after them."""
        self.final = start + len(tokens)
        self.tokens[start : self.final] = tokens
        self.revealed[start:] = [at < self.final or at in self._pins for at in range(start, self.size)]
