"""Every option of a request, declared and checked once. Keywords, flags and HTTP fields all become `SamplingParams`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from re import Pattern
from typing import Any, Literal, Self, TypedDict, get_args

from sfumato.config import MAX_STEPS, SamplerConfig, check_integer, check_number
from sfumato.errors import OptionError
from sfumato.images import BUDGETS

Mode = Literal["auto", "diffusion", "causal", "verified"]
Messages = Sequence[Mapping[str, Any]]
Schema = Mapping[str, Any] | str | bool | object  # a JSON Schema, its text, or any type that pydantic takes
ToolChoice = str | Mapping[str, Any]
Progress = Callable[[int, int], object]  # takes how much is done, and how much there is
Remasking = Literal["low_confidence", "maskgit_plus", "topk_margin", "entropy", "random"]
Reveal = Literal["quota", "linear", "origin", "ddpm", "analytic", "euler"]
BlockCache = Literal["prefix", "dual"]
# What an option acts on: every request, sampled tokens, a canvas, a masked model's blocks, or the answer to a prompt.
Scope = Literal["request", "tokens", "canvas", "masks", "answer"]
Check = Callable[[str, Any], object]

MAX_ALTERNATIVES = 20
MAX_SALT = 1024  # characters
MAX_MASKS = 4096
_UNSHOWN = ("cache_salt", "images")  # a secret, and megabytes


def _option(scope: Scope, help: str, check: Check | None = None) -> Any:
    """Without a `check` the value needs the tokenizer, and is checked as the request is made."""
    return field(default=None, metadata={"scope": scope, "help": help, "check": check})


def _integer(low: int, high: int = 2**63) -> Check:
    return partial(check_integer, low=low, high=high)


def _number(low: float, high: float) -> Check:
    return partial(check_number, low=low, high=high)


def _such(kind: str, holds: Callable[[Any], bool]) -> Check:
    def check(name: str, value: object) -> None:
        if not holds(value):
            raise OptionError(f"{name} must be {kind}, not {value!r:.40}")

    return check


def _listed(names: object) -> str:
    *rest, last = map(repr, get_args(names))
    return f"{', '.join(rest)} or {last}"


def _choice(scope: Scope, help: str, names: object) -> Any:
    return _option(scope, help.format(_listed(names)), _such(_listed(names), get_args(names).__contains__))


def _are_stops(stop: object) -> bool:
    stops = [stop] if isinstance(stop, str) else stop
    return isinstance(stops, Sequence) and all(isinstance(one, str) and one for one in stops)


def _are_ids(ids: object) -> bool:
    return isinstance(ids, list | tuple) and all(type(one) is int for one in ids)


def _is_budget(tokens: object) -> bool:
    return type(tokens) is int and tokens in BUDGETS


def _check_salt(name: str, salt: object) -> None:
    if not (isinstance(salt, str) and 0 < len(salt) <= MAX_SALT):  # it is a secret, so the error does not quote it
        raise OptionError(f"{name} must be a string of 1 to {MAX_SALT:,} characters")


check_flag = _such("True or False", lambda value: isinstance(value, bool))


@dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """How to write a reply. An option that is None takes the model's default. See docs/api.md."""

    max_tokens: int | None = _option("request", "Cut the reply after this many tokens.", _integer(1))
    seed: int | None = _option("request", "Makes the reply repeatable.", _integer(-(2**63), 2**64 - 1))
    stop: str | Sequence[str] | None = _option(
        "request", "End the answer before this.", _such("a non-empty string or a list of them", _are_stops)
    )
    mode: Mode | None = _choice("request", "{}. Default: auto.", Mode)
    lookup: bool | None = _option("request", "In causal mode, draft from text that repeats. Default: on.", check_flag)
    logprobs: int | None = _option("request", "Alternatives to report for each token.", _integer(0, MAX_ALTERNATIVES))
    suppress_tokens: Sequence[int] | None = _option(
        "request", "Ids that the causal and verified modes never choose.", _such("a list of token ids", _are_ids)
    )
    cache_salt: str | None = _option("request", "Share cached prompts only with requests of this salt.", _check_salt)
    progress: Progress | None = _option(
        "request", "Told how much of the prompt is encoded.", _such("a function of (done, total)", callable)
    )

    temperature: float | None = _option("tokens", "Divides the logits; 0 is greedy.", _number(0, 100))
    top_k: int | None = _option("tokens", "Keep the N likeliest tokens; 0 keeps all.", _integer(-1))
    top_p: float | None = _option("tokens", "Keep the likeliest tokens that hold this mass.", _number(0, 1))
    min_p: float | None = _option("tokens", "Drop tokens below this share of the likeliest.", _number(0, 1))
    repetition_penalty: float | None = _option(
        "tokens", "Weakens tokens of the prompt and the reply; 1 is off.", _number(0.01, 100)
    )
    presence_penalty: float | None = _option("tokens", "Lowers tokens that the reply has used.", _number(-2, 2))
    frequency_penalty: float | None = _option("tokens", "The same, for each use.", _number(-2, 2))

    steps: int | None = _option("canvas", "The most steps for one canvas or block.", _integer(1, MAX_STEPS))
    entropy_bound: float | None = _option("canvas", "The entropy that a step may accept, in nats.", _number(0, 1e9))
    t_min: float | None = _option("canvas", "The temperature that the steps fall towards.", _number(0, 100))
    t_max: float | None = _option("canvas", "The temperature of the first step.", _number(0.001, 100))
    stability_threshold: int | None = _option("canvas", "Unchanged steps before a commit.", _integer(0, MAX_STEPS))
    confidence_threshold: float | None = _option(
        "canvas", "The mean entropy to get below for a commit.", _number(0, 1e9)
    )

    gen_length: int | None = _option("masks", "The masks after the prompt, if it sees them.", _integer(1, MAX_MASKS))
    block_length: int | None = _option("masks", "The masks that are filled together.", _integer(1, MAX_MASKS))
    reveal: Reveal | None = _choice("masks", "How many masks a step reveals: {}.", Reveal)
    remasking: Remasking | None = _choice("masks", "What ranks them: {}.", Remasking)
    threshold: float | None = _option("masks", "Also reveal all that are likelier than this; 1 is off.", _number(0, 1))
    edit_threshold: float | None = _option(
        "masks", "Replace a revealed token by one that is likelier than this; 1 is off.", _number(0, 1)
    )
    block_cache: BlockCache | None = _choice("masks", "Fast-dLLM's approximate cache: {}.", BlockCache)

    system: str | None = _option(
        "answer", "A system message, put before the prompt.", _such("a string", lambda value: isinstance(value, str))
    )
    think: bool | None = _option("answer", "Let the model think before it answers.", check_flag)
    think_budget: int | None = _option("answer", "End a thought after N tokens.", _integer(0))
    allow_empty: bool | None = _option("answer", "Let the answer be empty.", check_flag)
    schema: Schema | None = _option("answer", "A JSON Schema or a type for the answer.")
    regex: str | Pattern[str] | None = _option("answer", "What the whole answer must match.")
    choices: Sequence[str] | None = _option("answer", "The allowed answers.")
    tools: Messages | None = _option("answer", "OpenAI-style declarations.")
    tool_choice: ToolChoice | None = _option("answer", "auto, none, required, a tool's name or allowed_tools.")
    pins: Mapping[int, int | str] | None = _option("answer", "Token ids or text, by position in the reply.")
    images: Sequence[object] | None = _option(
        "answer", "For the last user message.", _such("a list", lambda value: isinstance(value, list | tuple))
    )
    image_tokens: int | None = _option(
        "answer", "The most tokens for an image. Default: 280.", _such(f"one of {str(BUDGETS)[1:-1]}", _is_budget)
    )
    continue_final_message: bool | None = _option("answer", "Go on with the assistant's last message.", check_flag)
    truncate_prompt_tokens: int | None = _option(
        "answer",
        "Drop the oldest turns until the prompt has at most N tokens; -1 leaves room for a reply.",
        _such("-1 or a count of tokens", lambda value: type(value) is int and (value == -1 or value > 0)),
    )
    stop_token_ids: Sequence[int] | None = _option(
        "answer", "End the reply before any of these.", _such("a list of token ids", _are_ids)
    )
    ignore_eos: bool | None = _option("answer", "Write on past the model's own end, as for a benchmark.", check_flag)

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if check := OPTIONS[name].metadata["check"]:
                check(name, value)
        for name in ("stop", "stop_token_ids", "suppress_tokens", "images"):
            if not isinstance(value := getattr(self, name), str | None):
                object.__setattr__(self, name, tuple(value))  # the caller's list may change
        if len(constraints := [name for name in self.given() if name in ("schema", "regex", "choices")]) > 1:
            raise OptionError(f"{' and '.join(constraints)} cannot go together: give only one of them")

    def __repr__(self) -> str:
        shown = (f"{name}={'...' if name in _UNSHOWN else repr(value)}" for name, value in self.given().items())
        return f"SamplingParams({', '.join(shown)})"

    def given(self, scope: Scope | None = None) -> dict[str, Any]:
        """The options that are not None, by name."""
        return {
            name: value
            for name, value in vars(self).items()
            if value is not None and scope in (None, OPTIONS[name].metadata["scope"])
        }

    def updated(self, options: Mapping[str, Any]) -> Self:
        """With each of `options` that is not None in place of its own."""
        if unknown := options.keys() - OPTIONS:
            raise OptionError(f"there is no option {min(unknown)!r:.40}")
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def sampler(self) -> SamplerConfig:
        """The canvas's options, with the released model's in place of those that are None."""
        return SamplerConfig(**self.given("canvas"))


OPTIONS = {option.name: option for option in fields(SamplingParams)}


def options_of(scope: Scope) -> dict[str, Field[Any]]:
    return {name: option for name, option in OPTIONS.items() if option.metadata["scope"] == scope}


# The same options as keywords, for editors and type checkers. A test holds the two in step.


class _Tuning(TypedDict, total=False):
    cache_salt: str | None
    progress: Progress | None
    lookup: bool | None
    suppress_tokens: Sequence[int] | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    entropy_bound: float | None
    t_min: float | None
    t_max: float | None
    stability_threshold: int | None
    confidence_threshold: float | None
    gen_length: int | None
    block_length: int | None
    reveal: Reveal | None
    remasking: Remasking | None
    threshold: float | None
    edit_threshold: float | None
    block_cache: BlockCache | None


class KeywordOnly(_Tuning, total=False):
    """Those that `generate` does not also take by position."""

    system: str | None
    think_budget: int | None
    allow_empty: bool | None
    pins: Mapping[int, int | str] | None
    images: Sequence[object] | None
    image_tokens: int | None
    continue_final_message: bool | None
    truncate_prompt_tokens: int | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None


class EditingKeywords(_Tuning, total=False):
    max_tokens: int | None
    seed: int | None
    steps: int | None
    stop: str | Sequence[str] | None
    mode: Mode | None
    logprobs: int | None


class Keywords(EditingKeywords, KeywordOnly, total=False):
    think: bool | None
    schema: Schema | None
    regex: str | Pattern[str] | None
    choices: Sequence[str] | None
    tools: Messages | None
    tool_choice: ToolChoice | None
