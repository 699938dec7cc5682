"""A sample is one call of the public API with its expected result. An evaluator runs samples in one mode."""

import json
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from sfumato.errors import SfumatoError
from sfumato.outputs import UNSOLVED, Event, Finished, Reply

if TYPE_CHECKING:  # files are read and checked before torch is imported
    from sfumato.llm import LLM

MODES: dict[str, dict[str, Any]] = {
    "diffusion": {"mode": "diffusion"},
    "causal": {"mode": "causal", "lookup": False},
    "verified": {"mode": "verified"},
    "one-step": {"mode": "diffusion", "steps": 1},
}
MAX_REPLY_TOKENS = 4096  # tokens, where nothing says how long it should be
_WARM_DRAFTS = 24  # tokens, over which drafts of several lengths are verified


@dataclass(frozen=True)
class Sample:
    case: int  # its number, from 0
    arguments: tuple[Any, ...]
    expected: str | None
    options: Mapping[str, Any] = field(default_factory=dict)
    method: Literal["generate", "infill", "edit", "decide"] = "generate"
    judge: Callable[[str, str], bool] = operator.eq  # of the reply and `expected`
    is_valid: Callable[[str], bool] | None = None
    source: str | None = None  # the file and line of a user's row


class Task(NamedTuple):
    name: str
    samples: Sequence[Sample]
    modes: Sequence[str] = tuple(MODES)

    @property
    def only_generates(self) -> bool:
        """Its samples are plain replies, and not infill, edits or decisions."""
        return self.samples[0].method == "generate"


class SampleResult(NamedTuple):
    case: int
    correct: bool | None
    valid: bool | None
    tokens: int
    steps: int
    passes: int
    seconds: float  # after the prompt's encoding
    cut_off: bool = False
    notes: Sequence[str] = ()
    got: str = ""


class Recorder(Protocol):
    def reply(self, case: int, prompt: Any, keywords: dict[str, Any], events: list[Event]) -> None: ...
    def score(self, case: int, correct: bool, expected: str) -> None: ...


@dataclass(frozen=True)
class Evaluator:
    """`settings` are keywords of `generate`, and override a sample's own. A case's number is added to their seed."""

    llm: "LLM"
    mode: str = "diffusion"
    settings: Mapping[str, Any] = field(default_factory=dict)
    recorder: Recorder | None = None

    def check(self, sample: Sample) -> None:
        """Refuses a user's row that the model cannot take, without running it."""
        if sample.source:
            try:
                self.llm.stream(sample.arguments[0], **self._keywords_of(sample)).close()
            except SfumatoError as error:
                raise type(error)(f"{sample.source}: {error}") from None

    def warm_up(self) -> None:
        """Kernels compile on first use, which is no part of a model's speed."""
        processor, options = self.llm.processor, self.keywords(0, {})
        drafts = processor.has_drafter and self.mode in ("auto", "verified")
        lengths = 4, *processor.config.short_canvases * (self.mode != "causal")  # each outgrows the canvas before
        for most in (_WARM_DRAFTS,) if drafts else lengths:
            options.update(max_tokens=most, steps=1 if processor.config.canvas and not drafts else None)
            self.llm.generate("Hello", **options)

    def run(self, sample: Sample) -> SampleResult:
        return self._decide(sample) if sample.method == "decide" else self.judged(sample, self.answer(sample))

    def answer(self, sample: Sample) -> Reply:
        keywords = self._keywords_of(sample)
        if sample.method == "generate":
            return self.reply(sample.case, sample.arguments[0], keywords)
        keywords.pop("think", None)  # their replies begin with pins
        return getattr(self.llm, sample.method)(*sample.arguments, **keywords)

    def judged(self, sample: Sample, reply: Reply) -> SampleResult:
        ended, correct = reply.finish_reason == "stop", None
        if sample.expected is not None:
            correct = ended and sample.judge(reply.text, sample.expected)
            if self.recorder and sample.method == "generate":
                self.recorder.score(sample.case, correct, sample.expected)
        return sample_result(
            sample.case, reply, correct, ended and sample.is_valid(reply.text) if sample.is_valid else None
        )

    def reply(self, case: int, prompt: Any, keywords: dict[str, Any]) -> Reply:
        if self.recorder is None:
            return self.llm.generate(prompt, **keywords)
        events = list(self.llm.stream(prompt, **keywords))  # written afterwards, so that the disk is not timed
        self.recorder.reply(case, prompt, keywords, events)
        assert isinstance(events[-1], Finished)
        return events[-1].reply

    def keywords(self, number: int, own: Mapping[str, Any]) -> dict[str, Any]:
        seed = (self.settings.get("seed", 0) + number) % 2**63
        return {**own, **self.settings, **MODES.get(self.mode, {}), "seed": seed}

    def _keywords_of(self, sample: Sample) -> dict[str, Any]:
        limit = MAX_REPLY_TOKENS
        if sample.expected is not None and sample.method == "generate":
            # A reply that runs on is already wrong, so it need not be waited for. A user's may be laid out otherwise.
            length = len(self.llm.tokenize(sample.expected))
            limit = (2 * length + 64 if sample.source else length + 16) + limit * bool(self.settings.get("think"))
        return self.keywords(sample.case, {"max_tokens": limit, **sample.options})

    def _decide(self, sample: Sample) -> SampleResult:
        """Right only if every question is. The prompt's time cannot be told apart here."""
        began, (state, questions) = time.perf_counter(), sample.arguments
        result = self.llm.decide(state, questions, seed=self.keywords(sample.case, {})["seed"])
        each = [
            list(one["probabilities"].values()) if "probabilities" in one else [one["noul"], 0.5]
            for one in result.answers.values()
        ]
        got, passes = json.dumps([odds.index(max(odds)) for odds in each]), result.forward_passes
        cost = len(each), passes, passes, time.perf_counter() - began
        return SampleResult(sample.case, got == sample.expected, None, *cost, got=got)


def sample_result(case: int, reply: Reply, correct: bool | None = None, valid: bool | None = None) -> SampleResult:
    seconds = reply.timings.total - reply.timings.prefill
    cut_off = reply.finish_reason == "length" and not any(UNSOLVED in note for note in reply.notes)
    cost = reply.usage.completion_tokens, reply.steps, reply.forward_passes, seconds
    return SampleResult(case, correct, valid, *cost, cut_off, reply.notes, reply.text)
