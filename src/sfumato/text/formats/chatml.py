"""ChatML, as in SmolLM2 and Qwen2; with Hermes tool calls, as in Qwen2.5; and with thinking, as in Qwen3."""

from collections.abc import Iterator
from dataclasses import replace

from sfumato.text.formats.base import ChatFormat, Run, Tools
from sfumato.text.formats.json_calls import read_calls, to_json, write_call
from sfumato.text.formats.source import Source, UnknownTemplate
from sfumato.text.messages import Turn, in_order
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

START, END = "<|im_start|>", "<|im_end|>"
_THINK, _THINK_END = "<think>", "</think>"
_CALL, _CALL_END = "<tool_call>", "</tool_call>"
_RESULT, _RESULT_END = "<tool_response>", "</tool_response>"
_NO_THOUGHT = f"{_THINK}\n\n{_THINK_END}\n\n"

_FRAGMENTS = (START, END, "\n", "system", "user", "assistant", "role", "content")
_TOOL_FRAGMENTS = (_CALL, _CALL_END, _RESULT, _RESULT_END, "tool", '{"name": "', '", "arguments": ', "}")
_THOUGHT_WORDS = ("enable_thinking", "split", "strip", "lstrip", "rstrip", "last", "first")


class ChatML(ChatFormat):
    name = "ChatML"
    markers = (START, END)
    # The templates that this was compared with. See `Source.fingerprint`.
    fingerprints = frozenset(
        {
            "cf88c6b5e7f9",  # without a default system message
            "2cb2dcbbc659",  # SmolLM2, Qwen2
            "c796d92b1252",  # Qwen2.5, Dream
            "af38e0fc4f48",  # Qwen3 as first released, SDAR
            "c2b1f4d17c45",  # Qwen3
            "58b8aabf4374",  # Qwen3 Instruct 2507
        }
    )

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        """The default system message and the words around the tools are the template's own."""
        super().__init__(tokenizer)
        self.default_system = source.take(r"<\|im_start\|>system\n((?:(?!<\|).)+)<\|im_end\|>\n") or ""
        self._default_with_tools = ""
        before_tools = source.take(r"(?!<\|im_start\|>).+\n<tools>")
        after_tools = source.take(r'(\n</tools>\n(?>.*?<tool_call>\n\{+"name").*)<\|im_end\|>\n')
        self._keeps_thoughts = _THINK_END in source.literals
        self._has_switch = _NO_THOUGHT in source.literals and "enable_thinking" in source.words
        self._always_thinks = f"{START}assistant\n{_THINK}\n" in source.literals
        self.can_think = self._has_switch or self._always_thinks

        fragments, words = [*_FRAGMENTS], []
        if before_tools and after_tools:
            fragments, words = [*fragments, *_TOOL_FRAGMENTS], ["tools", "tojson"]
            self.has_tools = _CALL in tokenizer and _CALL_END in tokenizer
            # Qwen2.5 spells its default a second time for use with tools, and the two may differ.
            if self.default_system and before_tools.startswith("\n\n"):
                self._default_with_tools = source.take(r"(?=.*\w \w)[^<>{}]*") or ""
        if self._keeps_thoughts:
            fragments, words = [*fragments, _THINK, _THINK_END], [*words, *_THOUGHT_WORDS]
        source.check(fragments, words)
        if self._keeps_thoughts and f"\n{_THINK_END}\n\n" not in source.literals:
            raise UnknownTemplate("treats earlier thoughts in a way of its own")
        if (_NO_THOUGHT in source.literals or "enable_thinking" in source.words) and not self._has_switch:
            raise UnknownTemplate("switches thinking in a way of its own")

        tokenizer.reserve(self.markers)
        self._start, self._end = tokenizer.marker(START), tokenizer.marker(END)
        self._before_tools = tokenizer.split(before_tools or "")
        self._after_tools = tokenizer.split(after_tools or "")
        # Qwen2.5 has no tokens for most of these, and spells them as text.
        tags = (_THINK, _THINK_END, _CALL, _CALL_END, _RESULT, _RESULT_END)
        self._tags: dict[str, Run] = {tag: tokenizer.marker(tag) if tag in tokenizer else tag for tag in tags}
        self.stop_ids = frozenset({self._end})
        self.syntax = ReplySyntax(
            turn_start=self._start,
            role_label="assistant\n",
            thought_start=tokenizer.find(_THINK),
            thought_end=tokenizer.find(_THINK_END),
            thought_gap="\n\n",
            thinks_by_default=self._has_switch,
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
        turns = in_order(turns)
        system = turns.pop(0).text if turns[0].is_system else None
        if tools:
            yield from self._turn("system", *self._declarations(system, tools))
        elif system is not None or self.default_system:
            yield from self._turn("system", self.default_system if system is None else system)

        last_query = max((index for index, turn in enumerate(turns) if _is_query(turn)), default=len(turns))
        for index, turn in enumerate(turns):
            if turn.role != "assistant":
                yield from self._turn("system" if turn.is_system else turn.role, turn.text)
                continue
            is_last = index == len(turns) - 1 and not turn.results
            if self._keeps_thoughts and not turn.thought and _THINK_END in turn.text:
                turn = _thought_apart(turn, to_generate)
            yield from self._turn("assistant", *self._reply(turn, index > last_query, is_last))
            if turn.results:
                yield from self._turn("user", *self._results(turn))

        yield from (self._start, "assistant\n")
        if self._always_thinks:
            yield from (self._tags[_THINK], "\n")
        elif self._has_switch and not think:
            yield from self._thought("")

    def _turn(self, role: str, *content: Run) -> tuple[Run, ...]:
        return self._start, f"{role}\n", *content, self._end, "\n"

    def _declarations(self, system: str | None, tools: Tools) -> Iterator[Run]:
        if self._default_with_tools:
            yield self._default_with_tools if system is None else system
        elif system is not None:
            yield system + "\n\n"
        yield from self._before_tools
        yield from ("\n" + to_json(tool) for tool in tools)
        yield from self._after_tools

    def _reply(self, turn: Turn, after_last_query: bool, is_last: bool) -> Iterator[Run]:
        """A thought is kept only while the model is still at work on the same query."""
        if self._keeps_thoughts and after_last_query and (is_last or turn.thought):
            yield from (*self._thought(turn.thought.strip("\n")), turn.text.lstrip("\n"))
        else:
            yield turn.text
        for index, call in enumerate(turn.calls):
            yield "\n" * bool(index or turn.text)
            yield from (self._tags[_CALL], f"\n{write_call(call, 'arguments')}\n", self._tags[_CALL_END])

    def _thought(self, text: str) -> tuple[Run, ...]:
        return self._tags[_THINK], f"\n{text}\n", self._tags[_THINK_END], "\n\n"

    def _results(self, turn: Turn) -> Iterator[Run]:
        for index, result in enumerate(turn.results):
            text = result.value if isinstance(result.value, str) else to_json(result.value)
            yield from ("\n" * bool(index), self._tags[_RESULT], f"\n{text}\n", self._tags[_RESULT_END])


def _thought_apart(turn: Turn, to_generate: bool) -> Turn:
    """The template drops all before the last end of a thought, even from a text that only speaks of one."""
    thought, _, answer = turn.text.partition(_THINK_END)
    if not to_generate:
        answer = answer.rpartition(_THINK_END)[2]
    elif not (thought.lstrip().startswith(_THINK) or thought.endswith("\n")):  # the prompt may have opened it
        return turn
    return replace(turn, texts=(answer.lstrip("\n"),), thought=thought.split(_THINK)[-1].strip("\n"))


def _is_query(turn: Turn) -> bool:
    return turn.role == "user" and not (turn.text.startswith(_RESULT) and turn.text.endswith(_RESULT_END))
