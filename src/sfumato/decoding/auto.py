"""`mode="auto"`: diffusion or token by token, whichever should finish the reply sooner."""

import math
from typing import NamedTuple

from sfumato.decoding.canvas import canvas_rows
from sfumato.decoding.cost import PassCost
from sfumato.params import Mode
from sfumato.runners.model_runner import ModelRunner

_MIN_PARAMETERS = 10**9  # a smaller model is quick either way, and may have learnt its skills only on a canvas
_COPY_ROWS, _COPY_KEPT = 16, 12  # of a pass in which prompt lookup copies, and how many of them hold


class Forecast(NamedTuple):
    """What a kind of reply usually takes. The steps are those published for DiffusionGemma."""

    tokens: int
    steps: int  # for each canvas
    copies: bool = False  # most of it repeats the prompt


CHAT, STRUCTURED, HOLE = Forecast(256, 15), Forecast(100, 4), Forecast(32, 11)


def edit_of(tokens: int) -> Forecast:
    return Forecast(tokens, 3, copies=True)


def default_mode(runner: ModelRunner) -> Mode:
    """It is "auto" only where the request decides. An adapter may have changed the denoiser alone."""
    if not runner.config.canvas:
        return "diffusion" if runner.config.masking else "causal"
    on_card = runner.device.type != "cpu" and runner.model.expert_cache is None
    is_fixed = on_card or PassCost(runner.model).parameters < _MIN_PARAMETERS
    return "diffusion" if is_fixed or runner.model.has_adapter else "auto"


def quicker_mode(runner: ModelRunner, forecast: Forecast, most: int, threads: int | None = None) -> Mode:
    """`most` is a bound on the reply's tokens."""
    seconds, tokens = PassCost(runner.model, threads).seconds, min(forecast.tokens, most)
    canvases = math.ceil(tokens / runner.config.canvas)
    passes = canvases * (forecast.steps + 1) - 1  # each canvas but the last is encoded too
    token = min(seconds(1), seconds(_COPY_ROWS) / _COPY_KEPT) if forecast.copies else seconds(1)
    rows = canvas_rows(runner, most)
    return "diffusion" if passes * seconds(rows) < tokens * token else "causal"
