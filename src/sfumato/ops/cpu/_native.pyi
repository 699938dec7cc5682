"""The types of `csrc/module.cpp`. Each op writes its results into its last arguments."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

GROUP: int
INSTRUCTION_SETS: list[str]  # those that this processor has, the fastest first

class Stack:
    def __init__(self, stored: _Array, format: str, rows: int, factors: _Array | None = None) -> None: ...

class Tape:
    def __len__(self) -> int: ...

class HostCall:
    def __init__(self, machine: Machine, tape: Tape, /) -> None: ...
    def pointers(self) -> list[int]: ...

class Machine:
    def __init__(self, instructions: str, threads: int, tape: Tape | None = None) -> None: ...
    def replay(self, tape: Tape, /) -> None: ...
    def interleave(self, blocks: _Array, out: Stack, /) -> None: ...
    def decode(self, weight: Stack, rows: _Array, out: _Array, /) -> None: ...
    def linear(self, x: _Array, weight: Sequence[Stack], out: _Array, /) -> None: ...
    def gate(self, gate_up: _Array, activation: str, out: _Array, /) -> None: ...
    def mlp(self, x: _Array, gate_up: Stack, down: Stack, activation: str, out: _Array, /) -> None: ...
    def route(self, x: _Array, router: Stack, expert_scale: _Array, experts: _Array, weights: _Array, /) -> None: ...
    def experts(
        self, x: _Array, experts: _Array, weights: _Array, gate_up: Stack, down: Stack, activation: str, out: _Array, /
    ) -> None: ...
    def norm(self, x: _Array, gain: _Array, eps: float, out: _Array, /) -> None: ...
    def add_and_norm(
        self,
        x: _Array,
        branch: _Array,
        gain: _Array | None,
        scalar: _Array | None,
        gains: Sequence[_Array],
        eps: float,
        out: _Array,
        normed: Sequence[_Array],
        /,
    ) -> None: ...
    def merge_and_norm(
        self,
        x: _Array,
        dense: _Array,
        sparse: _Array,
        gains: Sequence[_Array],
        scalar: _Array,
        eps: float,
        out: _Array,
        normed: _Array,
        /,
    ) -> None: ...
    def store(
        self,
        projected: _Array,
        cos: _Array,
        sin: _Array,
        query_gain: _Array | None,
        key_gain: _Array | None,
        bias: _Array | None,
        value_norm: bool,
        scale: float,
        eps: float,
        cache: Sequence[_Array],
        window: int,
        queries: _Array,
        /,
    ) -> None: ...
    def attend(self, queries: _Array, cache: Sequence[_Array], window: int, block: int, out: _Array, /) -> None: ...
    def logits(self, hidden: _Array, embedding: Stack, cap: float | None, out: _Array, /) -> None: ...
    def expect(self, probabilities: _Array, embedding: Stack, out: _Array, /) -> None: ...
    def predict(
        self,
        hidden: _Array,
        embedding: Stack,
        cap: float | None,
        temperature: _Array,
        uniform: _Array,
        best: _Array,
        sample: _Array,
        entropy: _Array,
        expected: _Array,
        /,
    ) -> None: ...
