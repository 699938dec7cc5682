"""How much of a long file goes into the prompt around a passage, and how its line ends are kept."""

import re
from collections.abc import Sequence
from dataclasses import replace

from sfumato.editing.passage import AFTER, BEFORE, EDIT, OTHERS, Passage
from sfumato.engine import InputProcessor
from sfumato.errors import OptionError, PromptError
from sfumato.text.formats.base import Plain
from sfumato.text.tokenizer import check_unicode

MAX_TOKENS = 8192  # of the file and its neighbours; an editor waits for each one that is not cached
_CHARACTERS_A_TOKEN = 8
_MASKS = 128
REACH = 2 * MAX_TOKENS * _CHARACTERS_A_TOKEN  # characters; text further from a hole than this is never shown


def checked_text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise PromptError(f"{name} must be a string, not {type(value).__name__}")
    check_unicode(value, name)
    return value


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")


def line_end(before: str, after: str) -> str:
    """That of the line in which `before` meets `after`, or of the one above."""
    ends = re.findall(r"\r\n?|\n", after[:4096])[:1] or re.findall(r"\r\n?|\n", before[-4096:])
    return ends[-1] if ends else "\n"


def reply_size(processor: InputProcessor) -> int:
    """The tokens that a model writes at once."""
    return processor.config.canvas or _MASKS


def require_chat(processor: InputProcessor, what: str) -> None:
    if isinstance(processor.chat_format, Plain):
        raise OptionError(f"{what} needs a model that follows instructions, and this one has no known chat format")


def fitted(processor: InputProcessor, passage: Passage, others: Sequence[str] = (), reserved: int = 0) -> Passage:
    """With the nearest text that fits. `reserved` is for a passage and a reply that need more than a canvas each."""
    fixed = len(processor.tokenizer.encode(OTHERS + AFTER + BEFORE + EDIT)) + 2 * reply_size(processor) + reserved
    budget, shown = max(0, min(MAX_TOKENS, processor.context * 3 // 4 - fixed)), list[str]()
    spare = budget // 4
    for other in map(with_line_feeds, reversed(others)):
        if (
            len(other) <= _CHARACTERS_A_TOKEN * spare
            and (size := len(processor.tokenizer.encode(OTHERS + other)) + 16) <= spare
        ):
            shown.insert(0, other)
            spare, budget = spare - size, budget - size
    after, used = _head(processor, passage.after, budget // 3)
    return replace(passage, before=_tail(processor, passage.before, budget - used), after=after, others=shown)


def _head(processor: InputProcessor, text: str, most: int) -> tuple[str, int]:
    ids = processor.tokenizer.encode(text[: _CHARACTERS_A_TOKEN * most])
    if len(ids) <= most and len(text) <= _CHARACTERS_A_TOKEN * most:
        return text, len(ids)
    head = text[: len(processor.tokenizer.decode(ids[:most]))]
    return head.rpartition("\n")[0] or head, most


def _tail(processor: InputProcessor, text: str, most: int) -> str:
    """The cut moves in strides, not with every key, since all after it has to be encoded again when it does."""
    if not most:
        return ""
    ids = processor.tokenizer.encode(text[-_CHARACTERS_A_TOKEN * most :])
    if len(ids) <= most and len(text) <= _CHARACTERS_A_TOKEN * most:
        return text
    stride = max(1, most // 4)
    tail = text[-((len(processor.tokenizer.decode(ids[-most:])) - len(text)) // stride) * stride :]
    return tail.partition("\n")[2] or tail
