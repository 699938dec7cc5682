"""What every chat format offers, and the steps from messages to ids that they share."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, dropwhile, groupby
from typing import Any, NamedTuple

from sfumato.errors import ContextError, OptionError, PromptError
from sfumato.params import Messages
from sfumato.text.history import read_history, without_calls, without_oldest
from sfumato.text.images import expanded
from sfumato.text.messages import Turn, joined, read_tools, read_turns
from sfumato.text.reply import ReplyParser
from sfumato.text.syntax import ReplySyntax
from sfumato.text.tokenizer import Tokenizer

Run = str | int  # text, which stays text whatever it spells, or the id of a control token
Tools = list[dict[str, Any]]

_CHARACTERS_A_TOKEN = 6  # more than prose or code has
_CHUNK = 1 << 16
_LONGEST_MARKER = 128  # characters, with any space before it


class Rendered(NamedTuple):
    ids: list[int]
    notes: list[str]  # of what the model is not shown as it was given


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
    image_markers: tuple[int, ...] = ()  # before an image, for each of its tokens, and after it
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
        images: Sequence[list[int]] = (),
    ) -> list[int]:
        """The ids of a conversation, ending where the model is to write next. `note` ends the system message.

        Raises PromptError, naming the field, for anything malformed, for audio, and for data nested more than 100
        levels deep. Without a `context` they are the template's own; with one, `generation_prompt`'s. `images` has the
        ids for each sign that `text.images` has put in the messages.
        """
        if context is not None:
            return self.generation_prompt(messages, think, tools, note, context, images=images).ids
        declared, turns = read_tools(tools), read_turns(messages)
        self.check_support(think, bool(declared) or any(turn.calls or turn.results for turn in turns))
        runs = self.render(self._with_note(turns, note), think, declared, False)
        return self.tokenizer.encode_runs(_joined(expanded(runs, images)))

    def generation_prompt(
        self,
        messages: Messages,
        think: bool = False,
        tools: Messages | None = None,
        note: str = "",
        context: int | None = None,
        continues: bool = False,
        most: int | None = None,
        images: Sequence[list[int]] = (),
    ) -> Rendered:
        """A prompt to generate from. It departs from the template where that would lose or misplace something.

        One that is far too long for `context` raises ContextError. With `continues`, the last message is left open.
        The oldest turns are dropped until at most `most` tokens are left, or only the last turn is.
        """
        declared, notes = read_tools(tools), set[str]()
        turns, begun = read_history(messages, notes), None
        self.check_support(think, bool(declared))
        if continues:
            *turns, begun = turns
            if not turns or begun.role != "assistant" or begun.results:
                raise PromptError("continue_final_message needs a last message of the assistant's, with no tool calls")
            if think and begun.text and not begun.thought:
                notes.add("the answer is already begun, so the model did not think")
            think = (self.can_think and bool(begun.thought)) or (think and not begun.text)
        turns = self._with_note(turns, note)

        def ids_without(count: int) -> list[int]:
            kept = without_oldest(turns, count)
            kept = kept if self.has_tools else without_calls(kept, notes)
            runs = _joined(expanded(self.render(kept, think, declared, True), images))
            if context is not None:
                self._check_length([*runs, *((begun.thought, *begun.texts) if begun else ())], context)
            ids = self.tokenizer.encode_runs(runs)
            return ids + self._begun(ids, joined(begun.texts), begun.thought * think) if begun else ids

        def fits(count: int) -> bool:
            try:
                return most is None or len(ids_without(count)) <= most
            except ContextError:
                return False

        count = 0 if fits(0) else bisect_left(range(len(turns) - 1), True, key=fits)
        if dropped := len(turns) - len(without_oldest(turns, count)):
            notes.add(f"the prompt was too long, so the oldest {dropped:,} of its turns were dropped")
        if len(ids := ids_without(count)) > (most or len(ids)):
            notes.add(f"the prompt could not be cut to {most:,} tokens, since its last turn is kept whole")
        return Rendered(ids, sorted(notes))

    def text_ids(self, text: str, context: int) -> list[int]:
        """Plain text to go on with, outside any turn."""
        self._check_length([text], context)
        return [*([] if self.bos is None else [self.bos]), *self.tokenizer.encode(text, at_start=True)]

    def is_templated(self, text: str) -> bool:
        """Whether it opens with a control token. Further on, a marker may be what a plain text is about."""
        return any(isinstance(run, int) for run in self.tokenizer.split(text[:_LONGEST_MARKER].lstrip(), 1))

    def templated_ids(self, text: str, context: int) -> list[int]:
        """A prompt that its sender has formatted: markers are markers, and it has one BOS if the model takes one."""
        self._check_length(runs := self.tokenizer.split(text.lstrip(), 2 * context + 1), context)
        if len(runs) > 2 * context:
            raise ContextError(f"the prompt has over {context} tokens, but the context holds {context} in all")
        bos = [] if self.bos is None else [self.bos]
        return self.tokenizer.encode_runs([*bos, *dropwhile(bos.__contains__, runs)])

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

    def _begun(self, prompt: list[int], text: str, thought: str) -> list[int]:
        """The start of a reply, as the model would have written it. A thought with no text after it stays open."""
        syntax, encode, parser = self.syntax, self.tokenizer.encode, self.parser(prompt)
        ids = []
        if thought and syntax.thought_start is not None and not parser.in_thought:
            ids = [syntax.thought_start, *encode(syntax.thought_label or "\n")]
        elif not parser.in_thought:
            return self.reply_opening + encode(text) if text else []
        if not text:
            return ids + encode(thought)
        return ids + encode(f"{thought}\n" if thought else "") + parser.end_of_thought() + encode(text)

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


class Continuation(Plain):
    """For a model that knows only plain text: it goes on from the one message that it is given."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer, "")
        self.refusal = "this model has no chat format: it can only go on with one text, without other messages or tools"

    def render(self, turns: list[Turn], think: bool, tools: Tools, to_generate: bool) -> Iterable[Run]:
        if len(turns) != 1 or turns[0].role != "user":
            raise PromptError(self.refusal)
        return [turns[0].text]

    def _with_note(self, turns: list[Turn], note: str) -> list[Turn]:
        return turns  # it would take an instruction for part of the text


def _joined(runs: Iterable[Run]) -> list[Run]:
    """Merges reach across everything between two control tokens, so that text is encoded as one."""
    joined: list[Run] = []
    for is_text, group in groupby(runs, lambda run: isinstance(run, str)):
        members = list(group)
        joined += ["".join(map(str, members))] if is_text else members
    return joined
