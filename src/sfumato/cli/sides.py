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
        from sfumato.decoding import WITH_LOOKUP, decoders_for, missing_mode
        from sfumato.loading.loader import Loader

        loader = Loader(**dataclasses.asdict(self.model))
        checkpoint = loader.open()
        loader.plan(checkpoint.config, loader.footprint(checkpoint))
        modes = decoders_for(checkpoint.config, None if self.model.drafter is None else WITH_LOOKUP)
        for mode in get_args(Mode):
            if mode == self.mode and mode not in modes:
                raise missing_mode(checkpoint.config, mode, f"{checkpoint.path}: mode {mode!r}")
