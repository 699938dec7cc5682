"""Llama 3's format. From 3.1 on it has a dated system message, and tool calls as JSON."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial

from sfumato.errors import PromptError
from sfumato.params import Messages
from sfumato.text.formats.base import ChatFormat, Run, Tools
from sfumato.text.formats.json_calls import read_calls, to_json, write_call
from sfumato.text.formats.source import Source, UnknownTemplate
from sfumato.text.messages import Turn, in_order, read_tools
from sfumato.text.reply import ReplyParser
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

HEADER, HEADER_END, END = "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"
_CALL, _AWAITS_RESULT = "<|python_tag|>", "<|eom_id|>"
_BOS = ("<|begin_of_text|>", "<|startoftext|>")  # Llama's, and LLaDA's
_WITH_TOOLS, _TODAY, _DATE = "Environment: ipython\n", "Today Date: ", "%d %b %Y"
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")  # in any locale

_FRAGMENTS = (HEADER, HEADER_END, END, "\n\n", "system", "user", "assistant", "role", "content")
_DATED_FRAGMENTS = (
    _WITH_TOOLS,
    _TODAY,
    _DATE,
    "ipython",
    "tool",
    "tool_calls",
    '{"name": "',
    '", ',
    '"parameters": ',
    "}",
)
_DATED_WORDS = ("strftime_now", "tojson", "custom_tools")
# These are reached only through inputs of the template that no request here can set.
_BUILTIN_FRAGMENTS = (_CALL, _AWAITS_RESULT, "Tools: ", "equalto", "code_interpreter", ", ", ".call(", '="', '"', ")")
_BUILTIN_WORDS = ("builtin_tools", "reject", "join", "items", "arg_val")
_TOOLS_IN_SYSTEM = r"You have access to .*"


class Llama3(ChatFormat):
    name = "Llama 3"
    markers = (HEADER, HEADER_END, END)
    # The templates that this was compared with. See `Source.fingerprint`.
    fingerprints = frozenset(
        {
            "9bc715ae8b82",  # Llama 3 as first released, LLaDA
            "13d80683b282",  # Llama 3
            "eeab4ef19061",  # Llama 3.1 and 3.3
            "889a7e5cc254",  # Llama 3.2
        }
    )

    def __init__(self, tokenizer: Tokenizer, source: Source) -> None:
        """The dates and the words before the tools are the template's own."""
        super().__init__(tokenizer)
        self._cutoff = source.take(r"Cutting Knowledge Date: .*\n")
        self._date = source.take(r"\d\d? \w+ \d{4}")
        self._is_dated_today = "strftime_now" in source.words
        self._before_tools = ""
        fragments, words = [*_FRAGMENTS], ["bos_token", "trim"]
        if self._cutoff:
            self._before_tools = "".join(source.take_after(f"{HEADER}user{HEADER_END}\n\n", r"(?=.*\w )[^<]*"))
            source.take(_TOOLS_IN_SYSTEM)
            fragments, words = (
                [*fragments, *_DATED_FRAGMENTS, *_BUILTIN_FRAGMENTS],
                [*words, *_DATED_WORDS, *_BUILTIN_WORDS],
            )
        source.check(fragments, words)
        if missing := {"bos_token", "trim"} - source.words:
            raise UnknownTemplate(f"does not use {min(missing)}")
        if self._cutoff and not (self._date or self._is_dated_today):
            raise UnknownTemplate("has no date")
        if not (bos := next((spelling for spelling in _BOS if spelling in tokenizer), None)):
            raise UnknownTemplate(f"needs a {_BOS[0]} token")

        tokenizer.reserve([bos, *self.markers])
        self.bos = self._bos = tokenizer.marker(bos)
        self._header, self._header_end, self._end = map(tokenizer.marker, self.markers)
        self.stop_ids = frozenset(tokenizer.marker(end) for end in (END, _AWAITS_RESULT) if end in tokenizer)
        self.has_tools = bool(self._before_tools) and _CALL in tokenizer
        self.syntax = ReplySyntax(
            call_start=tokenizer.find(_CALL), read_calls=partial(read_calls, bare=True), arguments_key="parameters"
        )
        self._opening_with_tools = tokenizer.encode_runs([self._bos, *self._heading("system", _WITH_TOOLS)])

    @property
    def turn_end(self) -> int:
        return self._end

    def parser(
        self, prompt_ids: Sequence[int], stop: Sequence[str] = (), tags: bool = True, tools: Messages | None = None
    ) -> ReplyParser:
        """A call needs no marker, so JSON is taken for one only if the prompt declares tools."""
        opening = self._opening_with_tools
        with_tools = self.has_tools and list(prompt_ids[: len(opening)]) == opening
        syntax = replace(self.syntax, bare_calls=with_tools, think_tags=not with_tools)
        return ReplyParser(self.tokenizer, syntax, prompt_ids, stop, tags, read_tools(tools))

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterator[Run]:
        turns = in_order(turns)
        yield self._bos
        if self._cutoff:
            system = turns.pop(0).text.strip() if turns[0].is_system else ""
            yield from self._turn(
                "system", f"{_WITH_TOOLS * bool(tools)}{self._cutoff}{_TODAY}{self._today()}\n\n{system}"
            )
        if tools:
            asks = bool(turns) and turns[0].role == "user"
            if not (asks or to_generate):
                raise PromptError("this model takes tools in the first user message, so messages must start with one")
            declared = self._before_tools + "".join(to_json(tool, indent=4) + "\n\n" for tool in tools)
            yield from self._turn("user", declared + turns.pop(0).text.strip() if asks else declared.rstrip())
        for turn in turns:
            if turn.calls or turn.results:
                if to_generate and turn.text.strip():  # the template drops it
                    yield from self._turn("assistant", turn.text.strip())
                yield from self._calls(turn)
            else:
                yield from self._turn("system" if turn.is_system else turn.role, turn.text.strip())
        yield from self._heading("assistant")

    def _calls(self, turn: Turn) -> Iterator[Run]:
        """The template allows a turn one call and no text. Several calls are given a turn each, with its result."""
        waiting, places = dict(enumerate(turn.results)), defaultdict[str, deque[int]](deque)
        for place, result in waiting.items():
            places[result.call_id].append(place)
        for call in turn.calls:
            yield from self._turn("assistant", write_call(call, "parameters"))
            if own := places.get(call.id):
                yield from self._turn("ipython", to_json(waiting.pop(own.popleft()).value))
        for result in waiting.values():
            yield from self._turn("ipython", to_json(result.value))

    def _today(self) -> str | None:
        today = date.today()
        return f"{today.day:02} {_MONTHS[today.month - 1]} {today.year}" if self._is_dated_today else self._date

    def _heading(self, role: str, text: str = "") -> tuple[Run, ...]:
        return self._header, role, self._header_end, "\n\n" + text

    def _turn(self, role: str, text: str) -> tuple[Run, ...]:
        return *self._heading(role, text), self._end
