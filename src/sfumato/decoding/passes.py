"""What a request can ask of the engine.

A request runs as a *task*: a generator that yields the passes it needs, and events for its listener in between. So
the code for one reply reads from top to bottom, while the engine runs many and batches their passes.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from torch import Tensor

from sfumato.cache import BlockTable
from sfumato.params import Progress
from sfumato.runners.masked_runner import MaskedInput
from sfumato.runners.outputs import HiddenStates, StepOutput
from sfumato.sampling import Canvas, Draw

Output = TypeVar("Output")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Pass(Generic[Result]):
    """It runs once the cache holds `context[:length]`. A task may only ever append to that list."""

    context: list[int]
    length: int

    @property
    def reach(self) -> int:
        """The tokens that it needs pages for, besides a lookahead."""
        return self.length

    def __iter__(self) -> Generator[Self, Any, Result]:
        """`result = yield from the_pass` is a task's `await`."""
        return (yield self)


class Prefilled(NamedTuple):
    table: BlockTable  # the task's own until it next yields
    encoded: int  # the tokens that had to be, since the last result


@dataclass(frozen=True)
class PromptPass(Pass[Prefilled]):
    """What a task begins with. From here on it shares cached tokens only with tasks of the same salt."""

    salt: str | None = None


@dataclass(frozen=True)
class Prefill(PromptPass):
    """Only that: have the context in the cache."""

    last: bool = True  # it is a prompt's end


@dataclass(frozen=True)
class MatchPrefix(PromptPass):
    """Returns at once, with whatever part of the context the prefix cache had."""


@dataclass(frozen=True)
class Forward(Pass[HiddenStates]):
    """A causal pass over at most a lookahead of tokens. Each row predicts the next token."""

    tokens: list[int]


@dataclass(frozen=True)
class Propose(Pass[list[int]]):
    """The drafter's guess at the `count` tokens that follow `context[length]`."""

    hidden: Tensor  # the final state from which that token was predicted
    count: int


@dataclass(frozen=True)
class Denoise(Pass[StepOutput]):
    """One denoising step."""

    canvas: Canvas
    draw: Draw

    @property
    def rows(self) -> int:
        return self.canvas.ids.shape[1]


@dataclass(frozen=True)
class Unmask(Pass[HiddenStates]):
    """A masked model's pass over tokens that the cache does not keep."""

    given: MaskedInput

    @property
    def reach(self) -> int:
        return self.given.end


class PrefillProgress(NamedTuple):
    """An event that no listener sees: it calls the request's `progress` in the listener's thread."""

    callback: Progress
    done: int
    total: int


# Task[Output, Result] gives its listener events of one type, and returns the other to the task that called it.
Task: TypeAlias = Generator[Pass[Any] | PrefillProgress | Output, Any, Result]
