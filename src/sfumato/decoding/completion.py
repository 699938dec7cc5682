"""The reply that grows from a request, commit by commit."""

import re
from itertools import takewhile

from sfumato.decoding.repeats import MIN_RUN, Repeats
from sfumato.decoding.request import Request
from sfumato.outputs import Commit, FinishReason, Logprob, ToolCall

_OPENING = re.compile(r"\s*(`{1,3}(j(s(on?)?)?)?\s*)?")  # or any start of one, so that nothing has to be taken back


class Completion:
    """Decides where a reply ends. A canvas always has its full length, so the last one has to be cut."""

    def __init__(self, request: Request) -> None:
        self.request, self.parser = request, request.parser
        self._is_json = bool(request.rules and request.rules.constraint and request.rules.constraint.is_json)
        self.ids: list[int] = []
        self.confidence: list[float] = []
        self.logprobs: list[Logprob] | None = None if request.params.logprobs is None else []
        self.text = self.thought = ""
        self.tool_calls: list[ToolCall] = []
        self.finish_reason: FinishReason | None = None
        self.notes: list[str] = []
        # Whoever sets a high limit may want a long repeat.
        self._repeats = Repeats(max(MIN_RUN, request.budget // 4 if request.params.max_tokens else 0))
        self._last_pin = max(request.pins, default=-1)

    @property
    def remaining(self) -> int:
        return self.request.budget - len(self.ids)

    def through_stop(self, canvas: list[int]) -> list[int]:
        """The part that could be committed: up to a stop id, which is included and is not counted."""
        return canvas[: min(len(self._before_stop(canvas)), self.remaining) + 1]

    def preview(self, canvas: list[int]) -> str:
        if not self.parser:
            return ""
        more = self.parser.preview(self._before_stop(canvas)[: self.remaining])
        return self._bare(self.parser.text + more)[len(self.text) :] if self._is_json else more

    def commit(self, tokens: list[int], confidence: list[float], logprobs: list[Logprob] | None) -> Commit:
        wanted = self._before_stop(tokens)
        ids = wanted[: self.remaining]
        stopped = len(wanted) < len(tokens) and len(wanted) <= self.remaining
        ended = stopped or len(ids) == self.remaining
        before = len(self.text), len(self.thought), len(self.tool_calls)
        if parser := self.parser:
            parser.feed(ids)
            ended = ended or parser.stopped or self._loops(ids)
            if ended:
                parser.finish(cut_off=not stopped)
            if parser.stopped:
                ids, stopped = ids[: parser.consumed - len(self.ids)], True
            self.text, self.thought, self.tool_calls = self._bare(parser.text), parser.thought, list(parser.tool_calls)
        self.ids += ids
        self.confidence += confidence[: len(ids)]
        if self.logprobs is not None:
            self.logprobs += (logprobs := (logprobs or [])[: len(ids)])
        if stopped:
            self.finish_reason = "tool_calls" if self.tool_calls else "stop"
        elif ended:
            self.finish_reason = "length"
        return Commit(self.text[before[0] :], ids, self.thought[before[1] :], self.tool_calls[before[2] :], logprobs)

    def _loops(self, ids: list[int]) -> bool:
        """Only a reply with a parser is asked: an edit has none, and copies whatever the user's text repeats."""
        if (run := self._repeats.after(ids)) and len(self.ids) > self._last_pin:
            self.notes.append(f"the reply was ended because it had only repeated itself for {run:,} tokens")
            return True
        return False

    def _bare(self, text: str) -> str:
        """The model may put its JSON in a code fence, but the caller gets it without."""
        return _OPENING.sub("", text, count=1).rstrip("` \t\r\n") if self._is_json else text

    def _before_stop(self, canvas: list[int]) -> list[int]:
        stop_ids = self.request.stop_ids
        if self.parser:
            return canvas[: self.parser.length(canvas, stop_ids)]
        return list(takewhile(lambda token: token not in stop_ids, canvas))
