"""The arithmetic of choosing tokens: a canvas, its noise and one denoising step; and the sampling of single tokens."""

from sfumato.sampling.noise import FREE, Draw, Noise, token_noise
from sfumato.sampling.step import Canvas, Outcome, blank_canvas, finish_step, step

__all__ = ["FREE", "Canvas", "Draw", "Noise", "Outcome", "blank_canvas", "finish_step", "step", "token_noise"]
