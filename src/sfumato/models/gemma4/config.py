"""The shape of a Gemma 4 stack."""

from dataclasses import dataclass, field, replace

from sfumato.config import Activation, AttentionConfig, ModelConfig
from sfumato.errors import OptionError


def gemma_attention(
    heads: int, kv_heads: int, head_size: int, rope_base: float, rope_fraction: float = 1.0, window: int | None = None
) -> AttentionConfig:
    """Gemma 4 norms queries, keys and values in place of scaling the scores."""
    return AttentionConfig(
        heads, kv_heads, head_size, rope_base, rope_fraction, window,
        scaled=False, qk_norm=True, value_norm=True, keys_as_values=window is None,
    )  # fmt: skip


@dataclass(frozen=True)
class Gemma4Config(ModelConfig):
    """The defaults are those of 26B-A4B."""

    vocab: int = 262_144
    hidden: int = 2816
    mlp_width: int = 2112
    experts: int = 128
    top_k: int = 8
    expert_width: int = 704
    max_context: int = 262_144
    soft_cap: float | None = 30.0
    activation: Activation = "gelu_tanh"
    sliding: AttentionConfig = gemma_attention(16, 8, 256, rope_base=1e4, window=1024)  # noqa: RUF009 (frozen)
    full: AttentionConfig = gemma_attention(16, 2, 512, rope_base=1e6, rope_fraction=0.25)  # noqa: RUF009
    is_sliding: tuple[bool, ...] = (True, True, True, True, True, False) * 5
    # E2B and E4B:
    shared_layers: int = 0  # the last so many read an earlier layer's cache
    shared_mlp_width: int = 0  # in those, if it is not `mlp_width`
    per_layer_width: int = 0  # of the embedding that each layer has for each token
    # Whether an image's tokens see each other, in the sliding layers. GGUF has no key for it, so it is not compared.
    two_way_images: bool = field(default=True, compare=False)
    # How a file stores it:
    tied_head: bool = True
    head_may_be_tied: bool = False
    split_experts: bool = False  # gate and up projections are two stacks

    sandwich_norms = True

    @property
    def layers(self) -> tuple[AttentionConfig, ...]:
        kinds = [self.sliding if sliding else self.full for sliding in self.is_sliding]
        return (*kinds[: self.own_layers], *(replace(kind, shares_kv=True) for kind in kinds[self.own_layers :]))

    @property
    def own_layers(self) -> int:
        """Those that have a cache of their own."""
        return len(self.is_sliding) - self.shared_layers

    @property
    def mlp_widths(self) -> tuple[int, ...]:
        return (self.mlp_width,) * self.own_layers + (self.shared_mlp_width or self.mlp_width,) * self.shared_layers

    def check(self) -> None:
        """Refuses what a file can say of a model, and no release does."""
        if set(self.is_sliding) != set(self.is_sliding[: self.own_layers]):
            raise OptionError(
                f"the last {self.shared_layers} layers share a cache, but no earlier one is of their kind"
            )
        if self.experts and self.per_layer_width:
            raise OptionError("experts together with per-layer embeddings are not supported")
