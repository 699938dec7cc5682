"""A family: all that sfumato knows about one kind of model. See "Adding a model" in docs/architecture.md."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from sfumato.checkpoint import Checkpoint
from sfumato.checkpoint.adapter import Adapter, Changes
from sfumato.checkpoint.architecture import Architecture, Config, Shapes
from sfumato.config import ModelConfig
from sfumato.models.layers import Model
from sfumato.ops import Ops
from sfumato.quant import Role
from sfumato.text import ChatFormat, Tokenizer, chat_format_for
from sfumato.text.formats.gemma4 import Dialect

HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Slot:
    """One of our weights. Matrices that read the same input are stacked, so that they cost one matmul."""

    name: str
    parts: dict[str, tuple[int, ...]]  # the checkpoint's names and shapes, in stacking order
    role: Role | None = None  # None for what is never packed
    packed_as: Role | None = None  # the role whose format a recipe gives it, if not its own
    on_host: bool = False  # a table that is only ever indexed, and so need not be on the device
    holds_ids: bool = False
    keeps_float32: bool = False  # a vector that decides a choice

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = list(self.parts.values())
        rows = max(0, len(shapes[0]) - 2)  # the axis: a stack's first is its experts
        return (*shapes[0][:rows], sum(shape[rows] for shape in shapes), *shapes[0][rows + 1 :])

    @property
    def experts_of(self) -> int | None:
        """The layer, if these are experts."""
        return int(self.name.split(".")[1]) if self.role == "experts" else None


class Family(Architecture[Config]):
    config_type: type[Config]  # no two families share one

    @abstractmethod
    def model(self, config: Config, ops: Ops) -> Model:
        """With its weights unset."""

    @abstractmethod
    def slots(self, config: Config) -> Iterator[Slot]:
        """Every weight of the model, and the tensors that it is read from."""

    def tensor_shapes(self, config: Config) -> Shapes:
        return {name: shape for slot in self.slots(config) for name, shape in slot.parts.items()}

    def config_to_load(self, checkpoint: Checkpoint) -> ModelConfig:
        """Adds what only the weights themselves show. The result may need less memory than was planned, never more."""
        return checkpoint.config

    def adapter_changes(self, adapter: Adapter) -> tuple[Changes, ...]:
        """Under the checkpoint's names. A second set is for the causal pass, if that is adapted separately."""
        return (adapter.changes,)

    def chat_format(self, config: Config, tokenizer: Tokenizer, template: str | None) -> ChatFormat:
        return chat_format_for(tokenizer, template, self.chat_dialect(config))

    def chat_dialect(self, config: Config) -> Dialect:
        """For a model with Gemma 4's markers."""
        return Dialect.DIFFUSION


def is_tied(checkpoint: Checkpoint, embedding: str) -> bool:
    """For a head that is stored although config.json ties it. As in transformers, it is tied only if it is equal."""
    one, other = checkpoint.read(HEAD), checkpoint.read(embedding)
    return isinstance(one, Tensor) and isinstance(other, Tensor) and torch.equal(one, other)
