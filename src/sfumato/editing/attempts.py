"""A task may write several replies, whose text is not yet its answer. This runs them and adds up what they cost."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile

from sfumato.decoding import DecodeState, Request, Task
from sfumato.decoding.auto import Forecast
from sfumato.engine import InputProcessor
from sfumato.errors import OptionError
from sfumato.outputs import Commit, Draft, Reply, Timings, Usage
from sfumato.params import SamplingParams

Preview = Callable[[Draft, list[int]], str]  # a draft's text, given the tokens that are committed before it


class Attempts:
    def __init__(
        self, processor: InputProcessor, name: str, given: SamplingParams, drafts: bool, forecast: Forecast
    ) -> None:
        processor.require_canvas(name)
        if foreign := [option for option, value in given.given("answer").items() if value is not False]:
            raise OptionError(f"there is no option {foreign[0]!r} for {name}")
        self.processor, self.params, self._drafts = processor, processor.resolve(given, forecast), drafts
        self.replies: list[Reply] = []
        self.notes, self.began = processor.unused(given, self.params), time.perf_counter()
        self.passes = self.canvases = 0  # the passes are those outside any reply

    def write(
        self, prompt: list[int], params: SamplingParams, budget: int, pins: dict[int, int], preview: Preview
    ) -> Task[Draft, Reply]:
        """Passes on drafts, with `preview`'s text, but no commit."""
        request = Request(prompt, params, budget, self.processor.stop_ids, pins=pins, drafts=self._drafts)
        state = DecodeState(self.processor.runner, request)
        task, result = self.processor.decoder_for(params).decode(state), None
        while True:
            try:
                item = task.send(result)
            except StopIteration:
                break
            if isinstance(item, Draft):
                item = replace(item, canvas=self.canvases + item.canvas, text=preview(item, state.completion.ids))
            result = None if isinstance(item, Commit) else (yield item)
        self.canvases += state.canvases
        self.replies.append(reply := state.reply())
        return reply

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def bytes_of(self, token: int) -> bytes:
        tokenizer = self.processor.tokenizer
        return b"" if token in tokenizer.special_ids else tokenizer.decode_bytes([token])

    def text_of(self, ids: list[int]) -> str:
        """Up to a stop id, and without markers."""
        wanted = takewhile(lambda token: token not in self.processor.stop_ids, ids)
        return b"".join(map(self.bytes_of, wanted)).decode(errors="replace")

    def summed(self, *parts: Reply) -> Reply:
        """One reply, with the tokens and notes of `parts` and the cost of every attempt."""
        ids = [token for part in parts for token in part.token_ids]
        first, total = self.replies[0], time.perf_counter() - self.began
        prefill = sum(reply.timings.prefill for reply in self.replies)
        return replace(
            parts[-1],
            token_ids=ids,
            finish_reason="length" if any(part.finish_reason == "length" for part in parts) else "stop",
            steps=sum(reply.steps for reply in self.replies),
            forward_passes=self.passes + sum(reply.forward_passes for reply in self.replies),
            drafted_tokens=sum(reply.drafted_tokens for reply in self.replies),
            accepted_tokens=sum(reply.accepted_tokens for reply in self.replies),
            usage=Usage(first.usage.prompt_tokens, len(ids), first.usage.cached_tokens),
            timings=Timings(prefill, total, total, len(ids) / (total - prefill)),
            confidence=[one for part in parts for one in part.confidence],
            logprobs=None if first.logprobs is None else [one for part in parts for one in part.logprobs or ()],
            notes=list(dict.fromkeys([*self.notes, *(note for part in parts for note in part.notes)])),
        )
