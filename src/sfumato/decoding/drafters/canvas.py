"""The model's own canvas as its drafter."""

from dataclasses import replace
from itertools import accumulate

from sfumato.decoding.canvas import next_canvas, step_canvas
from sfumato.decoding.drafters import Drafter
from sfumato.decoding.passes import Task
from sfumato.outputs import Draft
from sfumato.params import SamplingParams

_MAX_ENTROPY = 4.0  # nats in all, after which the rest of a draft is not worth checking


class CanvasDrafter(Drafter):
    needs_canvas = True
    defaults = SamplingParams(steps=4)  # a draft has only to be likely

    def propose(self) -> Task[Draft, list[int]]:
        """The last token has not been encoded unless it is the prompt's, so it is pinned at the canvas's start."""
        state = self.state
        known = len(state.context) - state.encoded
        canvas = next_canvas(state, replace(state.params.sampler, stability_threshold=0))
        while True:
            result = yield from step_canvas(state, canvas)
            draft = state.completion.through_stop(result.best[known:])
            if result.settled or canvas.exhausted or all(result.accepted[: known + len(draft)]):
                return draft[: sum(total < _MAX_ENTROPY for total in accumulate(result.entropy[known:]))]
