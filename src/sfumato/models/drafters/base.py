"""What the runner knows of any drafter. The model that it drafts for is its *target*."""

from abc import abstractmethod
from collections.abc import Iterator

from torch import Tensor

from sfumato.cache import AttentionMetadata, KVStorage
from sfumato.config import AttentionConfig, ModelConfig
from sfumato.models.layers import Model, Taps


class DraftConfig(ModelConfig):
    @property
    @abstractmethod
    def max_draft(self) -> int: ...

    @property
    def block(self) -> int:
        """The rows of one of its passes. With one, it drafts a token a pass."""
        return 1

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's layers whose outputs it reads, at every position."""
        return ()

    @property
    def cached_layers(self) -> tuple[AttentionConfig, ...]:
        return ()

    @property
    def cpu_bytes(self) -> int:
        """What it may hold on a CPU beside its weights."""
        return 0

    @abstractmethod
    def mismatches(self, target: ModelConfig) -> Iterator[str]:
        """Each way in which it does not fit, in words that go on from "it"."""

    def _size_mismatches(self, target: ModelConfig, hidden: int) -> Iterator[str]:
        if hidden != target.hidden:
            yield f"was made for a hidden size of {hidden:,}, and the model's is {target.hidden:,}"
        if self.vocab != target.vocab:
            yield f"has a vocabulary of {self.vocab:,}, and the model {target.vocab:,}"


class DraftModel(Model):
    config: DraftConfig
    target: Model

    def bind(self, target: Model) -> None:
        """Once both have their weights."""
        self.target = target

    def observe(self, taps: Taps, metadata: AttentionMetadata, storage: KVStorage) -> None:
        """Called with every causal pass of the target, if it has taps."""

    @abstractmethod
    def states(
        self, tokens: Tensor, hidden: Tensor, metadata: AttentionMetadata, storage: KVStorage
    ) -> tuple[Tensor, Tensor]:
        """One pass. `tokens` [B] follow what is cached, and were predicted from the target's final states `hidden`.

        Returns a row for the head for each token that it drafts, [B, tokens, width], and `hidden` for the next pass.
        """

    def choose(self, states: Tensor) -> Tensor:
        """[R, width] -> [R]. The likeliest token is the best guess at any temperature."""
        return self.logits(states).argmax(-1)
