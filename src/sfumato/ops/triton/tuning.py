"""What `sfumato tune` found, kept beside Triton's compiled kernels.

A timing holds for one card, one compiler, one version of the kernels and one shape of model, so each combination has
a file of its own, and no file is ever out of date.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
import triton

from sfumato.atomic import replacing
from sfumato.config import ModelConfig
from sfumato.ops.triton.candidates import candidates
from sfumato.ops.triton.card import Card, Key
from sfumato.ops.triton.tiles import Tile

Choice = Tile | int


@dataclass
class Tuning:
    path: Path
    card: Card
    choices: dict[Key, Choice | None] = field(default_factory=dict)  # None where the default won
    finished: set[str] = field(default_factory=set)  # the sets of formats that have been gone through
    started: list[str] = field(default_factory=list)  # trials that did not end: they may have crashed the process
    damaged: bool = False

    @classmethod
    def of(cls, card: Card, dtype: torch.dtype, config: ModelConfig) -> Self:
        """Empty if there is none. A stored choice counts only if it is one of the candidates."""
        name = torch.cuda.get_device_name(card.device) if card.device.type == "cuda" else "interpreter"
        layers = sorted({(kind.heads, kind.kv_heads, kind.head_size) for kind in config.layers})
        shape = config.vocab, config.hidden, config.mlp_width, config.experts, config.top_k, config.expert_width, layers
        digest = hashlib.sha256(repr((name, card.processors, triton.__version__, dtype, shape)).encode())
        for source in sorted(Path(__file__).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        empty = cls(Path(triton.knobs.cache.dir) / "sfumato" / f"{digest.hexdigest()[:16]}.json", card)
        try:
            return empty._read()
        except FileNotFoundError:
            return empty
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return cls(empty.path, card, damaged=True)

    @property
    def winners(self) -> dict[Key, Choice]:
        return {key: choice for key, choice in self.choices.items() if choice is not None}

    def clear(self) -> None:
        self.choices, self.finished, self.started = {}, set(), []

    def save(self) -> None:
        choices = {"/".join(key): choice for key, choice in self.choices.items()}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as file:
            stored = {"choices": choices, "finished": sorted(self.finished), "started": self.started}
            file.write(json.dumps(stored).encode())

    def _read(self) -> Self:
        stored = json.loads(self.path.read_bytes())
        for name, value in stored["choices"].items():
            job, format, size = name.split("/")
            known = {json.dumps(choice): choice for choice in (None, *candidates(self.card, (job, format, size)))}
            self.choices[job, format, size] = known[json.dumps(value)]
        self.finished, self.started = set(map(str, stored["finished"])), list(map(str, stored["started"]))
        return self
