"""The sampler: a canvas, its noise, and one denoising step."""

from sfumato.denoise.noise import Draw, Noise
from sfumato.denoise.step import Canvas, Outcome, blank_canvas, step

__all__ = ["Canvas", "Draw", "Noise", "Outcome", "blank_canvas", "step"]
