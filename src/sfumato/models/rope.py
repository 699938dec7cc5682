"""Rotary position embeddings, and the ways of stretching them over a longer context than a model was trained on."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from sfumato.checkpoint.gguf.settings import OwnKeys
from sfumato.checkpoint.settings import Json, flag, section, size
from sfumato.config import AttentionConfig, check_number
from sfumato.errors import OptionError

RopeTables = dict[AttentionConfig, tuple[Tensor, Tensor]]  # cosines and sines, for each kind of layer


def rope_tables(angles: Tensor, magnitude: float) -> tuple[Tensor, Tensor]:
    cos, sin = angles.cos(), angles.sin()
    return (cos, sin) if magnitude == 1 else (cos * magnitude, sin * magnitude)


@dataclass(frozen=True)
class RopeScaling:
    """Slow pairs have their frequency divided by `factor`, fast ones keep theirs, and those between get a blend."""

    type: str  # "linear", in which every pair counts as slow; "llama3" or "yarn"
    factor: float
    original_context: int = 0
    slow_turns: float = 1.0  # a pair that turns fewer times than this in the original context is slow
    fast_turns: float = 32.0
    magnitude: float = 1.0
    truncate: bool = True  # YaRN's blend begins and ends on a whole pair

    def applied(self, kind: AttentionConfig) -> AttentionConfig:
        divisors = (1 / (1 - slow + slow / self.factor) for slow in self._slowness(kind))
        return replace(kind, rope_divisors=tuple(divisors), rope_magnitude=self.magnitude)

    def _slowness(self, kind: AttentionConfig) -> list[float]:
        pairs, turns = range(half := kind.head_size // 2), self.original_context / math.tau  # of the fastest pair
        if self.type == "linear":
            return [1.0] * half
        if self.type == "llama3":  # the blend is linear in the number of turns
            each = (turns / kind.rope_base ** (pair / half) for pair in pairs)
            ramp = [(self.fast_turns - own) / (self.fast_turns - self.slow_turns) for own in each]
        else:  # and here in the pair's index
            low, high = (half * math.log(turns / n, kind.rope_base) for n in (self.fast_turns, self.slow_turns))
            low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
            low, high = max(low, 0), min(high, kind.head_size - 1)
            ramp = [(pair - low) / (high - low or 0.001) for pair in pairs]
        return [min(max(share, 0.0), 1.0) for share in ramp]


def rope_from_json(root: Json, context: int) -> tuple[float, RopeScaling | None]:
    """The base and the scaling, from `rope_theta` and `rope_scaling`, or from transformers 5's `rope_parameters`."""
    key = "rope_scaling" if root.get("rope_scaling") else "rope_parameters"
    rope = {name: value for name, value in (section(root, key) if root.get(key) else {}).items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        raise OptionError(f"{key} for each type of layer is not supported")
    if (share := rope.get("partial_rotary_factor", root.get("partial_rotary_factor"))) not in (None, 1):
        raise OptionError(f"partial_rotary_factor = {share!r:.40} is not supported")
    base = check_number("rope_theta", rope.get("rope_theta", root.get("rope_theta", 1e4)), 2, 1e30)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return base, None
    if kind not in ("linear", "llama3", "yarn"):
        raise OptionError(f"RoPE scaling of type {kind!r:.40} is not supported; 'linear', 'llama3' and 'yarn' are")

    def number(name: str, default: float | None = None) -> float:
        return check_number(f"{key}.{name}", rope.get(name, default), 1e-6, 1e9)

    factor, name = number("factor"), "original_max_position_embeddings"
    if kind == "linear":
        return base, RopeScaling(kind, factor)
    original = size(root if root.get(name) else rope, name, context)
    if kind == "llama3":
        if (slow := number("low_freq_factor")) >= (fast := number("high_freq_factor")):
            raise OptionError(f"{key}.high_freq_factor must be above low_freq_factor")
        return base, RopeScaling(kind, factor, original, slow, fast)
    magnitude = _yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        magnitude = _yarn_magnitude(factor, number("mscale")) / _yarn_magnitude(factor, number("mscale_all_dim"))
    turns, magnitude = (number("beta_slow", 1), number("beta_fast", 32)), number("attention_factor", magnitude)
    return base, RopeScaling(kind, factor, original, *turns, magnitude, flag(rope, "truncate", True))


def scaling_from_keys(own: OwnKeys, context: int) -> RopeScaling | None:
    """GGUF holds llama3's as a tensor of divisors instead."""
    name = "rope.scaling.factor" if "rope.scaling.factor" in own.values else "rope.scale_linear"
    kind, factor = own.values.get("rope.scaling.type", "linear"), own.number(name, 0, 1e9, default=0) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise OptionError(f"RoPE scaling of type {kind!r:.40} is not supported; 'linear' and 'yarn' are")
    own.check_off({"rope.scaling.attn_factor": (1,), "rope.scaling.yarn_log_multiplier": (0,)})
    if kind == "none" or factor == 1:
        return None
    if kind == "linear":
        return RopeScaling(kind, factor)
    own.check_off({"rope.scaling.yarn_ext_factor": (1,), "rope.scaling.yarn_attn_factor": (1,)})
    slow, fast = (own.number(f"rope.scaling.yarn_beta_{end}", 1e-6, 1e9, n) for end, n in (("slow", 1), ("fast", 32)))
    original = own.integer("rope.scaling.original_context_length", context)
    return RopeScaling(kind, factor, original, slow, fast, _yarn_magnitude(factor))


def scaling_to_keys(scaling: RopeScaling | None) -> Json:
    if scaling is None or scaling.type == "llama3":
        return {}
    keys: Json = {"rope.scaling.type": scaling.type, "rope.scaling.factor": scaling.factor}
    if scaling.type == "linear":
        return keys
    if scaling != RopeScaling(
        "yarn", scaling.factor, scaling.original_context, magnitude=_yarn_magnitude(scaling.factor)
    ):
        raise OptionError("YaRN with its own attention_factor, betas or truncate cannot be written as GGUF")
    return keys | {"rope.scaling.original_context_length": scaling.original_context}


def _yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))
