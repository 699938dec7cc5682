"""One canvas while it is denoised: the step loop that every mode and task shares."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple, Never

from sfumato.config import SamplerConfig
from sfumato.decoding.decoder import DecodeState
from sfumato.decoding.passes import Denoise, Task
from sfumato.decoding.request import Request
from sfumato.ops.types import NOT_FINITE, SETTLED
from sfumato.outputs import Draft
from sfumato.runners.model_runner import ModelRunner
from sfumato.runners.outputs import HiddenStates, StepOutput
from sfumato.sampling import Noise
from sfumato.structured.rules import Rules

_NEARLY_SETTLED = 0.75  # the share of a canvas that is accepted


class StepResult(NamedTuple):
    """A step's results on the host."""

    input_ids: list[int]
    best: list[int]
    entropy: list[float]
    accepted: list[bool]
    settled: bool
    hidden: HiddenStates


class CanvasState:
    def __init__(
        self,
        runner: ModelRunner,
        context: list[int],
        length: int,
        seed: int,
        number: int,
        sampler: SamplerConfig,
        rows: int,
    ) -> None:
        """Canvas `number` of a reply. It follows `context[:length]`."""
        self._runner, self._context, self._length, self._sampler = runner, context, length, sampler
        self._noise = Noise(seed, number, runner.config, sampler, runner.device, rows)
        self._launched = deque[StepOutput]()
        self.rows, self.steps = rows, 0

    @property
    def exhausted(self) -> bool:
        return self.steps == self._sampler.steps

    def start(self, pins: Mapping[int, int]) -> None:
        """Begin, or begin again, from noise around these pins. Steps that were taken still count."""
        if pins:
            self._noise.pin(pins)
        self._canvas = self._runner.blank_canvas(self._noise.before(self.steps))
        self._launched.clear()
        self._ahead = self._runner.runs_ahead and self._sampler.stability_threshold > 0  # this step cannot be the last

    def step(self) -> Task[Never, StepResult]:
        while len(self._launched) <= self._ahead and (step := self.steps + len(self._launched)) < self._sampler.steps:
            output = yield from Denoise(self._context, self._length, self._canvas, self._noise.at(step))
            self._canvas = output.canvas
            self._launched.append(output)
        output = self._launched.popleft()
        input_ids, best, entropy, accepted, status = output.read()
        if status == NOT_FINITE:
            raise self._runner.not_finite()
        self.steps += 1
        # A GPU would idle while the host reads a step and launches the next, so the host stays one step ahead.
        # It stops doing so when the canvas is about to settle, or that last step would be wasted.
        self._ahead = self._runner.runs_ahead and sum(accepted) < _NEARLY_SETTLED * len(accepted)
        return StepResult(input_ids, best, entropy, accepted, status == SETTLED, output.hidden)


def canvas_rows(runner: ModelRunner, most_tokens: int) -> int:
    """The rows of the shortest canvas that holds so many tokens and a stop id, or else those of a whole one."""
    sizes = runner.config.short_canvases if runner.model.ops.shortens_canvases else ()
    return next((rows for rows in sizes if most_tokens < rows), runner.config.canvas)


def reply_bound(request: Request) -> int:
    """The most tokens that its reply is expected to have, before that has begun."""
    return _bound(request.budget, request.rules)


def _bound(remaining: int, rules: Rules | None) -> int:
    return int(min(remaining, rules.expected_tokens)) if rules else remaining


def next_canvas(state: DecodeState, sampler: SamplerConfig) -> CanvasState:
    """The one that follows what has been encoded of a reply."""
    pins, known = canvas_pins(state), len(state.context) - state.encoded
    # A pin past the reply's end still tells the model where its text is going.
    rows = canvas_rows(state.runner, max(known + _bound(state.completion.remaining, state.rules), *pins, 0))
    canvas = CanvasState(state.runner, state.context, state.encoded, state.request.seed, state.canvases, sampler, rows)
    canvas.start(pins)
    state.canvases += 1
    return canvas


def canvas_pins(state: DecodeState) -> dict[int, int]:
    """By position in that canvas: the request's pins, and what is committed but not yet encoded."""
    start, size = state.encoded - len(state.request.prompt), state.runner.config.canvas
    pins = {at - start: token for at, token in state.request.pins.items() if start <= at < start + size}
    return pins | dict(enumerate(state.context[state.encoded :]))


def step_canvas(state: DecodeState, canvas: CanvasState) -> Task[Draft, StepResult]:
    """A step that the reply counts, and that its listener sees."""
    result = yield from canvas.step()
    state.steps, state.passes = state.steps + 1, state.passes + 1
    if state.request.drafts:
        text = state.completion.preview(result.best[len(state.context) - state.encoded :])
        yield Draft(state.canvases - 1, canvas.steps - 1, *result[:4], text)
    return result
