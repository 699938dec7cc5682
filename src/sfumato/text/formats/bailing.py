"""The format of inclusionAI's Ling, which LLaDA-MoE and LLaDA 2 have. Its tool calls are ChatML's."""

from collections.abc import Iterator

from sfumato.text.formats.base import ChatFormat, Run, Tools
from sfumato.text.formats.json_calls import read_calls, to_json, write_call
from sfumato.text.formats.source import Source, UnknownTemplate
from sfumato.text.messages import Turn, in_order
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

ROLE, ROLE_END, END = "<role>", "</role>", "<|role_end|>"
_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_TAGS = (_CALL, _CALL_END, "<tool_response>", "</tool_response>", "<think>", "</think>")
_FRAGMENTS = (
    *(ROLE, ROLE_END, END, *_TAGS, "SYSTEM", "HUMAN", "ASSISTANT", "OBSERVATION", "detailed thinking ", "off", "\n"),
    *("system", "user", "assistant", "tool", "role", "content", '{"name": "', '", "arguments": ', "}"),
)
_WORDS = ("tools", "tojson", "split", "strip", "lstrip", "rstrip")


class Bailing(ChatFormat):
    name = "Ling"
    markers = (ROLE, ROLE_END, END)
    fingerprints = frozenset({"d7c519a05ae4"})  # Ling 2.0. See `Source.fingerprint`

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        """The words around the tools are the template's own."""
        super().__init__(tokenizer)
        before, after = source.take(r".+\n<tools>"), source.take(r"\n</tools>\n.*")
        source.check(_FRAGMENTS, _WORDS)
        if not any("detailed thinking " in literal for literal in source.literals):
            raise UnknownTemplate("has no switch for thinking")
        tokenizer.reserve(self.markers)
        self._role, self._role_end, self._end = map(tokenizer.marker, self.markers)
        self._before_tools, self._after_tools = tokenizer.split(before or ""), tokenizer.split(after or "")
        self._tags: list[Run] = [tokenizer.marker(tag) if tag in tokenizer else tag for tag in _TAGS]
        self.has_tools = bool(before and after) and _CALL in tokenizer and _CALL_END in tokenizer
        self.stop_ids = frozenset({self._end})
        self.syntax = ReplySyntax(
            thought_start=tokenizer.find("<think>"),
            thought_end=tokenizer.find("</think>"),
            call_start=tokenizer.find(_CALL),
            call_end=tokenizer.find(_CALL_END),
            call_gap="\n" * self.has_tools,
            read_calls=read_calls,
            arguments_key="arguments",
            markers_are_words=True,
        )

    @property
    def turn_end(self) -> int:
        return self._end

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterator[Run]:
        """The model is never asked to think, but a thought about the last query is shown."""
        turns, (call, call_end, result, result_end, thought, thought_end) = in_order(turns), self._tags
        yield from (*self._heading("SYSTEM"), turns.pop(0).text + "\n" if turns[0].is_system else "")
        if tools:
            yield from (*self._before_tools, *("\n" + to_json(tool) for tool in tools), *self._after_tools)
        yield from ("detailed thinking off", self._end)
        last_query = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=len(turns))
        for at, turn in enumerate(turns):
            role = "SYSTEM" if turn.is_system else "ASSISTANT" if turn.role == "assistant" else "HUMAN"
            yield from self._heading(role)
            if shown := at > last_query and turn.thought:
                yield from ("\n", thought, "\n", turn.thought.strip("\n"), "\n", thought_end, "\n\n")
            yield turn.text.lstrip("\n") if shown else turn.text
            for index, one in enumerate(turn.calls):
                yield from ("\n" * bool(index or turn.text), call, f"\n{write_call(one, 'arguments')}\n", call_end)
            yield self._end
            if turn.results:
                yield from self._heading("OBSERVATION")
                for value in (each.value for each in turn.results):
                    yield from ("\n", result, f"\n{value if isinstance(value, str) else to_json(value)}\n", result_end)
                yield self._end
        yield from self._heading("ASSISTANT")

    def _heading(self, role: str) -> tuple[Run, ...]:
        return self._role, role, self._role_end
