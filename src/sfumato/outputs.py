"""What a generation tells its listener. The terminal, traces and the Python API all read this one stream."""

from collections.abc import Callable
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls"]
UNSETTLED = "not settled"  # in the note on a canvas that ran out of steps
UNSOLVED = "not solved"  # in the note on a hole for which no text was likely; the reply then ends with "length"
UNMET = "does not fit its schema"  # in the note on a value that could not be mended; that ends with "length" too


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class Logprob(NamedTuple):
    """At temperature 1, before any penalty or constraint."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens and their log-probabilities


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int  # thought included; the stop id and the fill after it are not
    cached_tokens: int  # of the prompt, those that did not have to be encoded again


@dataclass(frozen=True)
class Timings:
    """Seconds of wall time, so a slow listener lengthens them."""

    prefill: float
    first_token: float  # until the first commit, prefill included
    total: float
    tokens_per_second: float  # completion tokens over the time after prefill


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]  # as generated, thought and markers included, without the stop id
    finish_reason: FinishReason
    thought: str
    tool_calls: list[ToolCall]
    steps: int  # denoising steps
    forward_passes: int  # those, and every causal pass after the prompt's
    seed: int  # the one given, or the one drawn
    usage: Usage
    timings: Timings
    confidence: list[float] = field(default_factory=list)  # for each token, e to the minus entropy
    logprobs: list[Logprob] | None = None  # for each token, if they were asked for
    stop_string: str | None = None  # the one that ended the answer
    repairs: int = 0  # times that a canvas broke a rule
    notes: list[str] = field(default_factory=list)  # a sentence for each fallback
    parsed: Any = None  # with a schema and "stop": the instance of the class, or the JSON value
    mode: str = ""  # the one that wrote it, which is never "auto"
    drafted_tokens: int = 0  # guesses that a causal pass checked, from any drafter
    accepted_tokens: int = 0  # those of them that held


@dataclass(frozen=True)
class Draft:
    """The canvas after one denoising step. Any of it may still change."""

    canvas: int
    step: int
    input_ids: list[int]
    token_ids: list[int]  # the likeliest token at each position
    entropy: list[float]  # tempered, in nats
    accepted: list[bool]
    text: str  # what this canvas would add to the answer if it were committed now
    masked: bool = False  # a masked model's block: what is not accepted is still a mask, and `token_ids` has a guess


@dataclass(frozen=True)
class Commit:
    """Final text. Joined, the commits are the reply's fields of the same names."""

    text: str
    token_ids: list[int]
    thought: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] | None = None


@dataclass(frozen=True)
class Finished:
    reply: Reply


Event = Draft | Commit | Finished


def as_data(record: Any, detokenize: Callable[[list[int]], str]) -> dict[str, Any]:
    """An event or a reply for JSON. `asdict` copies each number, which is too slow for a draft."""

    def token(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token_id": token_id, "token": detokenize([token_id]), "logprob": logprob}

    data = {name: as_data(one, detokenize) if is_dataclass(one) else one for name, one in vars(record).items()}
    if data.get("tool_calls"):
        data["tool_calls"] = [vars(call) for call in record.tool_calls]
    if data.get("logprobs"):
        data["logprobs"] = [
            token(one.token_id, one.logprob) | {"top": [token(*other) for other in one.top]} for one in record.logprobs
        ]
    return data


def form_is_unmet(reply: Reply, keywords: dict[str, Any]) -> bool:
    """Free text that is cut off is still text. With tools, what was cut off may have been a call."""
    promised = any(name in keywords for name in ("schema", "regex", "choices"))
    return reply.finish_reason == "length" and (
        promised or ("tools" in keywords and keywords.get("tool_choice") != "none")
    )
