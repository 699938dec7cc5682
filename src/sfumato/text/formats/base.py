"""What every chat format offers, and the steps from messages to ids that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

from sfumato.errors import ContextError, OptionError, PromptError
from sfumato.params import Messages
from sfumato.text.messages import Turn, read_tools, read_turns
from sfumato.text.reply import ReplyParser
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

Run = str | int  # text, which stays text whatever it spells, or the id of a control token
Tools = list[dict[str, Any]]

_CHARACTERS_A_TOKEN = 6  # more than prose or code has
_CHUNK = 1 << 16


class ChatFormat(ABC):
    """Renders messages as token ids, and parses a reply from token ids.

    A format is Python because running a checkpoint's template would run a stranger's code, and because a template gives
    one string, in which a marker that a user spelled cannot be told from a real one.
    """

    name: str
    syntax = ReplySyntax()
    stop_ids: frozenset[int] = frozenset()  # those that end a turn, beside the checkpoint's own
    pad: int | None = None
    can_think = False
    has_tools = False
    default_system = ""  # for a conversation without a system message

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bos = tokenizer.bos  # what a text without turns starts with
        self.reply_opening: list[int] = []  # what a reply starts with when the model is not to think

    @property
    @abstractmethod
    def turn_end(self) -> int: ...

    @abstractmethod
    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterable[Run]:
        """A checked conversation, up to where the model is to write."""

    def prompt_ids(
        self,
        messages: Messages,
        think: bool = False,
        tools: Messages | None = None,
        note: str = "",
        context: int | None = None,
    ) -> list[int]:
        """The ids of a conversation, ending where the model is to write next. `note` ends the system message.

        Raises PromptError, naming the field, for anything malformed, for images and audio, and for data nested more
        than 100 levels deep. With a `context`, the prompt is one to generate from, and one that is far too long raises
        ContextError.
        """
        declared, turns = read_tools(tools), read_turns(messages)
        self.check_support(think, bool(declared) or any(turn.calls or turn.results for turn in turns))
        runs = _joined(self.render(self._with_note(turns, note), think, declared, context is not None))
        if context is not None:
            self._check_length(runs, context)
        return self.tokenizer.encode_runs(runs)

    def text_ids(self, text: str, context: int) -> list[int]:
        """Plain text to go on with, outside any turn."""
        self._check_length([text], context)
        return [*([] if self.bos is None else [self.bos]), *self.tokenizer.encode(text, at_start=True)]

    def check_text(self, text: str, room: int, name: str) -> None:
        """Refuses a text of far more than `room` tokens, without tokenising all of it."""
        if self._count_over([text], room):
            raise OptionError(f"{name} is longer than the {room:,} tokens that the context has room for")

    def parser(
        self, prompt_ids: Sequence[int], stop: Sequence[str] = (), tags: bool = True, tools: Messages | None = None
    ) -> ReplyParser:
        """For the reply to `prompt_ids`. Without `tags`, only control tokens open a thought or a call."""
        return ReplyParser(self.tokenizer, self.syntax, prompt_ids, stop, tags, read_tools(tools))

    def check_ids(self, ids: Sequence[int]) -> None:  # noqa: B027 (most formats have nothing to refuse)
        """Refuses a prompt of token ids that the model would misread."""

    def check_support(self, think: bool = False, tools: bool = False) -> None:
        if think and not self.can_think:
            raise OptionError(f"think cannot be used: this model's chat template ({self.name}) has no thinking")
        if tools and not self.has_tools:
            raise OptionError(f"tools cannot be used: this model's chat template ({self.name}) has no tool calls")

    def _with_note(self, turns: list[Turn], note: str) -> list[Turn]:
        if not note:
            return turns
        texts = turns[0].texts if turns[0].is_system else (self.default_system,)
        text = "\n\n".join(filter(None, [*(text.strip() for text in texts), note]))
        return [Turn("system", (text,), in_parts=False), *turns[turns[0].is_system :]]

    def _check_length(self, runs: list[Run], context: int) -> None:
        if count := self._count_over(runs, context):
            raise ContextError(f"the prompt has over {count} tokens, but the context holds {context} in all")

    def _count_over(self, runs: list[Run], most: int) -> int | None:
        """Tokenising takes about 100 bytes a character, so a text that may be far too long is tried in chunks."""
        if sum(len(run) if isinstance(run, str) else 1 for run in runs) <= max(_CHUNK, _CHARACTERS_A_TOKEN * most):
            return None
        counts = accumulate(count for run in runs for count in self._counts(run))
        return next((count for count in counts if count > most), None)

    def _counts(self, run: Run) -> Iterator[int]:
        if isinstance(run, int):
            yield 1
            return
        for start in range(0, len(run), _CHUNK):
            yield len(self.tokenizer.encode(run[start : start + _CHUNK])) - 8 * (len(run) > _CHUNK)  # a cut adds a few


class Plain(ChatFormat):
    """For a model without a chat format that is known here. It takes token ids, and its reply is plain text."""

    name = "plain"
    syntax = ReplySyntax(think_tags=False)

    def __init__(self, tokenizer: Tokenizer, reason: str) -> None:
        super().__init__(tokenizer)
        self.refusal = f"{reason}, so it takes token ids only"

    @property
    def turn_end(self) -> int:
        raise PromptError(self.refusal)

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterable[Run]:
        raise PromptError(self.refusal)

    def check_support(self, think: bool = False, tools: bool = False) -> None:
        if think or tools:
            raise PromptError(self.refusal)


def _joined(runs: Iterable[Run]) -> list[Run]:
    """Merges reach across everything between two control tokens, so that text is encoded as one."""
    joined: list[Run] = []
    for is_text, group in groupby(runs, lambda run: isinstance(run, str)):
        members = list(group)
        joined += ["".join(map(str, members))] if is_text else members
    return joined
