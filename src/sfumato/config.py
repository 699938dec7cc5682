"""The two sets of numbers that everything else reads: the model's shape and the sampler's settings."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from sfumato.errors import OptionError

MAX_STEPS = 4096
MAX_BATCH = 16  # requests that share a pass
Activation = Literal["silu", "gelu_tanh"]
_CAUSAL_LOOKAHEAD = 64
_SHORT_CANVASES = (64, 128)


@dataclass(frozen=True)
class AttentionConfig:
    """One kind of attention layer. The defaults are Llama's."""

    heads: int
    kv_heads: int
    head_size: int
    rope_base: float
    rope_fraction: float = 1.0  # the share of each head's pairs that turn
    window: int | None = None  # None in a global layer
    rope_divisors: tuple[float, ...] = ()  # scaled RoPE: each pair's frequency is divided by its own
    rope_magnitude: float = 1.0  # YaRN multiplies the cosines and sines by this
    scaled: bool = True  # scores are divided by the root of the head size
    qkv_bias: bool = False
    qk_norm: bool = False  # an RMSNorm with a gain over each query and key head, before RoPE
    value_norm: bool = False  # one without a gain over each value head
    keys_as_values: bool = False  # there is no value projection: the key's is used again
    shares_kv: bool = False  # it makes only queries, and reads the cache of the last layer of its kind that has one

    @property
    def widths(self) -> tuple[int, ...]:
        """Rows of the query, key and value projections."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        if self.shares_kv:
            return (queries,)
        return (queries, keys) if self.keys_as_values else (queries, keys, keys)


@dataclass(frozen=True)
class Masking:
    """What the masked decoder has to know of a network."""

    mask_id: int
    # "full": every token sees every other, so no cache is exact. "block": it sees its own block and those before,
    # counted from position 0. "causal": it sees those before it, but the block being written sees all of itself.
    attention: Literal["full", "block", "causal"] = "full"
    block: int = 1  # tokens, under "block"
    shift: bool = False  # token i is read from row i - 1
    timed: bool = False  # it is told the level of noise
    scores: bool = False  # its logits are SEDD's log-scores, whose sum also says when to unmask


@dataclass(frozen=True)
class ModelConfig(ABC):
    """What the ops, the cache and the engine know of any model. Each family adds its own."""

    vocab: int
    hidden: int
    mlp_width: int
    experts: int = 0  # none in a dense model
    top_k: int = 0
    expert_width: int = 0
    canvas: int = 0  # DiffusionGemma's; none in a model that writes token by token, or by unmasking
    max_context: int = 2048
    soft_cap: float | None = None
    eps: float = 1e-6
    activation: Activation = "silu"
    masking: Masking | None = field(default=None, kw_only=True)

    sandwich_norms: ClassVar[bool] = False  # a branch is normed on its way out too, and a layer ends with a scalar

    @property
    @abstractmethod
    def layers(self) -> tuple[AttentionConfig, ...]: ...

    @property
    def attention_kinds(self) -> tuple[AttentionConfig, ...]:
        """Every shape that the attention ops meet."""
        return tuple(dict.fromkeys(self.layers))

    @property
    def mlp_widths(self) -> tuple[int, ...]:
        """One for each layer."""
        return (self.mlp_width,) * len(self.layers)

    @property
    def two_way_rows(self) -> int:
        """The most rows that attend to each other in both directions."""
        return self.max_context if self.masking and self.masking.attention != "block" else self.canvas

    @property
    def diffuses(self) -> bool:
        return bool(self.canvas or self.masking)

    @property
    def has_causal_pass(self) -> bool:
        """Whether it can write token by token."""
        return not self.masking or self.masking.attention == "causal"

    @property
    def is_two_way(self) -> bool:
        """Whether even its prompt sees the reply, so that every pass is over the whole sequence."""
        return self.masking is not None and self.masking.attention == "full"

    @property
    def causal_block(self) -> int:
        """In a causal pass, so many tokens at a time see each other."""
        return self.masking.block if self.masking else 1

    def cacheable(self, length: int) -> int:
        """How many of a sequence's first `length` tokens have keys and values that no later token changes."""
        return 0 if self.is_two_way else length - length % self.causal_block

    @property
    def window(self) -> int | None:
        """That of the sliding layers, if there are any."""
        return next((layer.window for layer in self.layers if layer.window), None)

    @property
    def lookahead(self) -> int:
        """The most rows that one pass writes past a sequence's end: a canvas, or a draft that is being verified."""
        return self.canvas or max(_CAUSAL_LOOKAHEAD, 2 * self.causal_block)

    @property
    def short_canvases(self) -> tuple[int, ...]:
        """The rows that a canvas may have in place of its own, the fewest first.

        A model learns on one length, and another may cost it steps. So each at least halves the work of a step.
        """
        return tuple(rows for rows in _SHORT_CANVASES if 2 * rows <= self.canvas)


@dataclass(frozen=True)
class SamplerConfig:
    """The defaults are those of the released model."""

    steps: int = 48
    entropy_bound: float = 0.1
    t_min: float = 0.4
    t_max: float = 0.8
    stability_threshold: int = 1
    confidence_threshold: float = 0.005

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, 1, MAX_STEPS)
        check_integer("stability_threshold", self.stability_threshold, 0, MAX_STEPS)
        check_number("entropy_bound", self.entropy_bound, 0, 1e9)
        check_number("confidence_threshold", self.confidence_threshold, 0, 1e9)
        check_number("t_min", self.t_min, 0, 100)
        check_number("t_max", self.t_max, 0.001, 100)
        if self.t_min > self.t_max:
            raise OptionError(f"t_min ({self.t_min}) must not be above t_max ({self.t_max})")

    def temperature(self, step: int) -> float:
        """Falls from `t_max` at step 0 towards `t_min`, which it never quite reaches."""
        return self.t_min + (self.t_max - self.t_min) * (self.steps - step) / self.steps


def check_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise OptionError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r:.40}")
    return value


def check_number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise OptionError(f"{name} must be a number from {low:g} to {high:g}, not {value!r:.40}")
    return float(value)
