"""How a chat format marks the parts of a reply. The reply parser and the rules of structured output both read this."""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sfumato.outputs import ToolCall
from sfumato.text.parameters import Parameters

# Stands for the `quote` token in a call's source. As a lone surrogate it is in no valid text.
QUOTE_SIGN = "\udfff"
STRAY_SIGN = "\udffe"  # for a control token outside a call's strings, which is harmless only between values


@dataclass(frozen=True, kw_only=True)
class ReplySyntax:
    """Each id is None in a format that has no such token."""

    turn_start: int | None = None
    role_label: str = ""  # follows `turn_start`
    thought_start: int | None = None
    thought_label: str = ""  # follows `thought_start`
    thought_end: int | None = None
    thought_gap: str = ""  # follows `thought_end`
    think_tags: bool = True  # `<think>`, written as ordinary text, may open a reply
    think_switch: int | None = None  # near the start of a prompt, it asks for a thought
    thinks_by_default: bool = False  # a prompt asks for a thought unless it ends with one

    call_start: int | None = None
    call_end: int | None = None  # without one, a call runs to the end of the turn
    call_gap: str = ""  # comes before `call_start`, unless that opens the reply
    bare_calls: bool = False  # a reply that opens with `{` is a call too
    # From a call's source, the declared tools and whether the model closed it. None, if it cannot be read.
    read_calls: Callable[[str, Mapping[str, Parameters], bool], list[ToolCall]] = lambda *_: []
    arguments_key: str | None = None  # if a call is a JSON object: the key beside "name"
    quote: int | None = None  # if it is not: the token on each side of a string

    # The markers of thoughts and calls are also words, which the model may use to talk about them.
    markers_are_words: bool = False

    @property
    def delimiters(self) -> tuple[int | None, ...]:
        return self.thought_start, self.thought_end, self.call_start, self.call_end


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, arguments)
