"""A checkpoint's defaults for tokens that are chosen one at a time. They mean what they mean to transformers."""

import warnings
from collections.abc import Callable
from typing import Any

from sfumato.checkpoint.settings import Json, flag
from sfumato.config import check_integer
from sfumato.errors import FallbackWarning, OptionError
from sfumato.params import SamplingParams

_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}
_WHEN_SAMPLING: Json = {"temperature": 1.0, "top_k": 50}
# Other ways to choose tokens, and the value that leaves each off.
_NOT_APPLIED: Json = {
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "no_repeat_ngram_size": 0,
    "penalty_alpha": 0, "bad_words_ids": [], "begin_suppress_tokens": [], "sequence_bias": [],
    "general.sampling.mirostat": 0, "general.sampling.xtc_probability": 0,
}  # fmt: skip


def from_json(generation: Json) -> SamplingParams:
    _report_others(generation)
    given = {name: generation[name] for name in _KEYS if generation.get(name) is not None}
    return _defaults(given if flag(generation, "do_sample") else given | {"temperature": 0.0})


def from_keys(keys: Json, usual: Json | None = None) -> SamplingParams:
    """GGUF has no `do_sample`, so a file samples if it says how to. If it does not, it gets `usual`, or is greedy."""
    _report_others(keys)
    given = {ours: keys[theirs] for ours, theirs in _KEYS.items() if theirs in keys}
    try:
        samples = given.keys() - {"repetition_penalty", "suppress_tokens"}
        return _defaults(given if samples else given | (usual or {"temperature": 0.0}))
    except OptionError as error:
        raise OptionError(f"in the general.sampling.* keys, {error}") from None


def to_keys(defaults: SamplingParams) -> Json:
    typed: dict[str, Callable[[Any], object]] = {"top_k": lambda value: max(value, 0), "suppress_tokens": list}
    given = {ours: value for ours, value in defaults.given().items() if ours in _KEYS and value != ()}
    return {_KEYS[ours]: typed.get(ours, float)(value) for ours, value in given.items()}


def stop_ids_from_json(settings: Json) -> frozenset[int] | None:
    if (stops := settings.get("eos_token_id")) is None:
        return None
    return frozenset(check_integer("eos_token_id", n, 0, 1 << 24) for n in (stops if type(stops) is list else [stops]))


def _defaults(given: Json) -> SamplingParams:
    """A greedy file keeps its filters, which apply once a request gives a temperature."""
    return SamplingParams(**(given if given.get("temperature") == 0 else _WHEN_SAMPLING | given))


def _report_others(settings: Json) -> None:
    if on := [key for key, off in _NOT_APPLIED.items() if settings.get(key) not in (None, off)]:
        warnings.warn(f"the model's default {', '.join(on)} is not applied", FallbackWarning, stacklevel=2)
