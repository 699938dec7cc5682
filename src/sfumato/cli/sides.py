"""The two things that `sfumato compare` compares, as the command line names them."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, get_args

from sfumato.cli.options import ModelOptions
from sfumato.errors import OptionError
from sfumato.params import Mode

_KEYS = ("model", "mode", "drafter", "adapter", "quantize", "backend", "device", "dtype")


@dataclass(frozen=True)
class Side:
    name: str
    model: ModelOptions
    mode: str | None

    @classmethod
    def parse(cls, text: str, shared: ModelOptions, mode: str | None) -> "Side":
        """Settings with commas between them, in place of the shared ones. A bare word is a mode, or else a model."""
        own: dict[str, Any] = {}
        for part in [text] if os.path.exists(text) else map(str.strip, text.split(",")):
            key, equals, value = part.partition("=")
            if part in get_args(Mode):
                key, value = "mode", part
            elif not equals or os.path.exists(part):
                key, value = "model", part
            if key not in _KEYS or not value or key in own:
                problem = f"gives {key} twice" if key in own else f"has {part!r:.60}"
                raise OptionError(
                    f"{text!r:.80} {problem}; a side is a model, a mode, or KEY=VALUE for {', '.join(_KEYS)}"
                )
            own[key] = None if value == "none" and key in ("drafter", "adapter", "quantize") else value
        if (mode := own.pop("mode", mode)) not in (None, *get_args(Mode)):
            raise OptionError(f"the mode of {text!r:.80} must be one of {', '.join(get_args(Mode))}")
        return cls(text, dataclasses.replace(shared, **own), None if mode == "auto" else mode)

    def check(self) -> None:
        """As far as headers show, so that the second side is not found wrong after the first has run."""
        from sfumato.decoding import DECODERS
        from sfumato.loading.loader import Loader

        loader = Loader(**dataclasses.asdict(self.model))
        checkpoint = loader.open()
        loader.plan(checkpoint.config, loader.footprint(checkpoint))
        drafts = self.mode == "verified" and self.model.drafter is not None
        needs_canvas = any(decoder.needs_canvas for mode, decoder in DECODERS.items() if mode == self.mode)
        if needs_canvas and not (drafts or checkpoint.config.canvas):
            lacking = "a canvas or a drafter" if self.mode == "verified" else "a canvas"
            raise OptionError(f"mode {self.mode!r} needs {lacking}, and {checkpoint.path} has none")
