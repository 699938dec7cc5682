"""Fill a hole as a masked model was trained to: masks of a given number, between the plain text on both sides."""

from dataclasses import replace

from sfumato.decoding import Task
from sfumato.editing.attempts import Attempts
from sfumato.editing.surroundings import REACH, with_line_feeds
from sfumato.errors import OptionError
from sfumato.outputs import Draft, Reply

DEFAULT_LENGTH = 16
_AROUND = 1024  # tokens in all, since every step runs them


def fill_masks(attempts: Attempts, prefix: str, suffix: str, length: int | None) -> Task[Draft, Reply]:
    """The reply has the hole's tokens alone."""
    processor, params = attempts.processor, attempts.params
    if length is None:
        length = params.max_tokens or DEFAULT_LENGTH
        attempts.note(f"this model cannot choose a hole's length, so it was given {length:,} tokens")
    if length >= processor.context:
        raise OptionError(f"a hole of {length:,} tokens does not fit in a context of {processor.context:,}")
    tokenizer, room = processor.tokenizer, min(_AROUND, processor.context - length)
    before = processor.chat_format.text_ids(with_line_feeds(prefix[-REACH:]), 2 * REACH)
    after = tokenizer.encode(with_line_feeds(suffix[:REACH]))[: max(room // 2, room - len(before))]
    before = before[max(0, len(before) + len(after) - room) :]
    ends = {*(params.suppress_tokens or ()), *tokenizer.special_ids, *processor.stop_ids}
    size = max(1, length)  # a reply has at least one token
    own = {"suppress_tokens": sorted(ends), "gen_length": size, "block_length": params.block_length or size}

    def preview(draft: Draft, committed: list[int]) -> str:
        return attempts.text_of((committed + draft.token_ids)[:length])

    pins = dict(enumerate(after or [0] * (not length), length))
    reply = yield from attempts.write(before, params.updated(own), size, pins, preview)
    return replace(reply, token_ids=reply.token_ids[:length])
