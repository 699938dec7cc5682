"""What every way of writing shares: the state of one reply, from its prefill to its totals."""

import math
import time
from abc import ABC, abstractmethod
from typing import Never

from torch import Tensor

from sfumato.decoding.completion import Completion
from sfumato.decoding.mending import checked
from sfumato.decoding.passes import Task
from sfumato.decoding.prefill import prefill
from sfumato.decoding.request import Request
from sfumato.outputs import Commit, Draft, Event, Finished, Logprob, Reply, Timings, Usage
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner
from sfumato.sampling.tokens import Penalties


class DecodeState:
    def __init__(self, runner: ModelRunner, request: Request) -> None:
        self.runner, self.request, self.params = runner, request, request.params
        self.completion, self.rules, self.notes = Completion(request), request.rules, list(request.notes)
        self.penalties = Penalties(self.params, request.prompt, runner.config.vocab, runner.device)
        self.context = list(request.prompt)  # and what has been committed
        self.encoded = 0  # how much of that has had its causal pass
        self.steps = self.passes = self.canvases = self.repairs = self._cached = 0
        self.drafted = self.accepted = 0  # tokens
        self.hidden: Tensor | None = None  # the final state that predicted the last token, if a causal pass did
        self._began, self._prefilled, self._commits = time.perf_counter(), 0.0, list[float]()

    @property
    def finished(self) -> bool:
        return self.completion.finish_reason is not None

    def prefill(self, length: int) -> Task[Never, None]:
        if self._commits:  # after `rewind`: the first pass finds the rest in the cache
            self.encoded = length
            return
        self._cached = yield from prefill(self.runner, self.context, length, self.params)
        self.encoded, self._prefilled = length, time.perf_counter() - self._began

    def rewind(self, request: Request, commits: list[Commit]) -> list[Commit]:
        """Starts the reply over as the same `request`, unused, and makes the tokens of `commits` again."""
        old, start, self.hidden = self.completion, 0, None
        self.completion, self.context = Completion(request), list(request.prompt)  # a pass's list may only grow
        self.penalties = Penalties(self.params, request.prompt, self.runner.config.vocab, self.runner.device)
        again = []
        for commit in commits:
            again.append(
                self.completion.commit(
                    commit.token_ids, old.confidence[start : start + len(commit.token_ids)], commit.logprobs
                )
            )
            self.context += commit.token_ids
            self.penalties.observe(commit.token_ids)
            start += len(commit.token_ids)
        return again

    def commit(self, tokens: list[int], entropies: list[float], logprobs: list[Logprob]) -> Commit:
        """Makes tokens final, up to the reply's end. They are encoded by the next pass, which the last never needs."""
        confidence = [min(1.0, math.exp(-entropy)) for entropy in entropies]
        commit = self.completion.commit(tokens, confidence, None if self.params.logprobs is None else logprobs)
        self.context += commit.token_ids
        self.penalties.observe(commit.token_ids)
        self._commits.append(time.perf_counter() - self._began)
        return commit

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def reply(self) -> Reply:
        done, first, total = self.completion, self._commits[0], self._commits[-1]
        assert done.finish_reason
        return Reply(
            text=done.text,
            token_ids=done.ids,
            finish_reason=done.finish_reason,
            thought=done.thought,
            tool_calls=done.tool_calls,
            steps=self.steps,
            forward_passes=self.passes,
            seed=self.request.seed,
            usage=Usage(len(self.request.prompt), len(done.ids), self._cached),
            timings=Timings(self._prefilled, first, total, len(done.ids) / (total - self._prefilled)),
            confidence=done.confidence,
            logprobs=done.logprobs,
            stop_string=done.parser.stop_string if done.parser else None,
            repairs=self.repairs,
            mode=self.params.mode or "",
            drafted_tokens=self.drafted,
            accepted_tokens=self.accepted,
            notes=[*self.notes, *done.notes],
        )


class Decoder(ABC):
    """One way of writing. It keeps no state of its own, so one serves every request."""

    needs_canvas = False
    samples_tokens = True  # whether temperature, filters and penalties decide its text
    defaults = SamplingParams()  # in place of the checkpoint's

    @abstractmethod
    def decode(self, state: DecodeState) -> Task[Draft | Commit, None]:
        """Prefills, then commits tokens until the state is finished."""

    def generate(self, runner: ModelRunner, request: Request) -> Task[Event, None]:
        state = DecodeState(runner, request)
        yield Finished((yield from checked(state, self.decode)))
