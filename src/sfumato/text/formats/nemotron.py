"""Nemotron 3's ChatML: a system turn that may be empty, and thoughts without line breaks around them."""

from collections.abc import Iterator

from sfumato.text.formats.base import ChatFormat, Run, Tools
from sfumato.text.formats.chatml import END, START
from sfumato.text.formats.source import Source
from sfumato.text.messages import Turn, in_order
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

NO_THOUGHT = "<think></think>"


class Nemotron(ChatFormat):
    """Its tool calls, which are XML, are not implemented. So the template is not read, and always gets a warning."""

    name = "Nemotron's ChatML"
    markers = (START, END, "<think>", "</think>")
    fingerprints = frozenset[str]()
    can_think = True

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        super().__init__(tokenizer)
        tokenizer.reserve(self.markers)
        self._start, self._end, self._think, self._think_end = map(tokenizer.marker, self.markers)
        self.stop_ids = frozenset({self._end})
        self.syntax = ReplySyntax(
            turn_start=self._start,
            role_label="assistant\n",
            thought_start=self._think,
            thought_end=self._think_end,
            markers_are_words=True,
        )

    @property
    def turn_end(self) -> int:
        return self._end

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterator[Run]:
        turns = in_order(turns)
        for turn in turns if turns[0].is_system else [Turn("system", ("",), in_parts=False), *turns]:
            yield from (self._start, "system\n" if turn.is_system else f"{turn.role}\n")
            yield from (self._think, self._think_end, turn.text.strip()) if turn.role == "assistant" else (turn.text,)
            yield from (self._end, "\n")
        yield from (self._start, "assistant\n", self._think, "\n" if think else self._think_end)
