"""The two sets of numbers that everything else reads: the model's shape and the sampler's settings."""

from dataclasses import dataclass

from sfumato.errors import OptionError

MAX_STEPS = 4096


@dataclass(frozen=True)
class AttentionConfig:
    """One of the two kinds of attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    rope_base: float
    rope_fraction: float = 1.0  # the share of each head's pairs that turn
    window: int | None = None  # None in a global layer

    @property
    def widths(self) -> tuple[int, ...]:
        """Rows of the query, key and value projections. A global layer has no value projection: it reuses the key's."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return (queries, keys) if self.window is None else (queries, keys, keys)


@dataclass(frozen=True)
class ModelConfig:
    """The defaults are those of the released model, DiffusionGemma 26B-A4B."""

    vocab: int = 262_144
    hidden: int = 2816
    mlp_width: int = 2112
    experts: int = 128
    top_k: int = 8
    expert_width: int = 704
    sliding: AttentionConfig = AttentionConfig(16, 8, 256, rope_base=1e4, window=1024)
    full: AttentionConfig = AttentionConfig(16, 2, 512, rope_base=1e6, rope_fraction=0.25)
    is_sliding: tuple[bool, ...] = (True, True, True, True, True, False) * 5
    canvas: int = 256
    max_context: int = 262_144
    soft_cap: float = 30.0
    eps: float = 1e-6

    @property
    def layers(self) -> tuple[AttentionConfig, ...]:
        return tuple(self.sliding if sliding else self.full for sliding in self.is_sliding)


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
