"""Notices a reply that has fallen into an exact loop."""

from collections.abc import Sequence

MIN_RUN = 4_096  # tokens; a table or an array of some hundred equal values is shorter
_MIN_TURNS = 4  # of the loop, within the run
_LOOKS = 16  # in the length of a run. Each reads one run, so the cost of a token is constant
_LONG = 8  # a run this many times as long shows a loop of whole pages


class Repeats:
    def __init__(self, run: int) -> None:
        self._runs, self._ids = (run, _LONG * run), list[str]()  # as characters, so that the search runs in C

    def after(self, ids: Sequence[int]) -> int | None:
        """Takes more of a reply. Returns the length of a run at its end that only repeats, if it has found one."""
        before = len(self._ids)
        self._ids += map(chr, ids)
        for run in self._runs:
            stride = run // _LOOKS
            if len(self._ids) >= run and len(self._ids) // stride > before // stride:
                tail = "".join(self._ids[-run:])
                period = tail.find(tail[: run - run // _MIN_TURNS], 1)
                if period > 0 and tail[period:] == tail[:-period]:
                    return run
        return None
