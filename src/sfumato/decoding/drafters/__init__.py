"""Drafters propose what comes next, for one causal pass to check."""

from abc import ABC, abstractmethod

from sfumato.decoding.decoder import DecodeState
from sfumato.decoding.passes import Task
from sfumato.outputs import Draft
from sfumato.params import SamplingParams


class Drafter(ABC):
    """One is made for each reply."""

    needs_canvas = False
    defaults = SamplingParams()  # in place of the checkpoint's

    def __init__(self, state: DecodeState) -> None:
        self.state = state

    @abstractmethod
    def propose(self) -> Task[Draft, list[int]]:
        """Tokens that may follow `state.context`. It adds its own passes to `state.passes`."""
