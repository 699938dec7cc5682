"""The tokens of the autoregressive decoder, guessed first by a drafter so that one causal pass can confirm many."""

from sfumato.decoding.autoregressive import forced, verify
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.drafters import Drafter
from sfumato.decoding.passes import Task
from sfumato.outputs import Commit, Draft

_MAX_PAUSE = 64  # tokens


class SpeculativeDecoder(Decoder):
    def __init__(self, drafter: type[Drafter]) -> None:
        self.drafter, self.needs_canvas, self.defaults = drafter, drafter.needs_canvas, drafter.defaults

    def decode(self, state: DecodeState) -> Task[Draft | Commit, None]:
        """Drafting changes no token, only the cost. So while drafts do not pay for their passes, there are fewer."""
        yield from state.prefill(len(state.context) - (not self.needs_canvas))  # `verify` encodes the last token
        drafter, pause = self.drafter(state), 0
        while not state.finished:
            start, passes = len(state.context), state.passes
            yield from verify(state, (yield from drafter.propose()))
            pause = 0 if len(state.context) - start >= state.passes - passes else min(_MAX_PAUSE, 2 * pause + 1)
            end = len(state.context) + pause
            while not state.finished and len(state.context) < end:
                yield from verify(state, forced(state))
