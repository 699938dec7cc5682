"""From the images in a conversation to their tokens. Every limit is checked before any of them is decoded."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sfumato.errors import PromptError
from sfumato.images import MAX_IMAGES, ImageToken, Picture, check_total
from sfumato.params import SamplingParams
from sfumato.runners.image_encoder import ImageEncoder
from sfumato.text import ChatFormat
from sfumato.text.history import NOT_TEXT, left_out
from sfumato.text.images import Attachment, Located, attachments, replaced, sign

DEFAULT_TOKENS = 280
_KEPT = 4  # the last so many stay decoded. Earlier ones are likely to be in the prefix cache


class Shown(NamedTuple):
    messages: Any  # with a sign for each image
    images: list[list[int]]  # the ids for each sign
    notes: list[str]


def with_images(messages: Any, params: SamplingParams, chat_format: ChatFormat, encoder: ImageEncoder) -> Shown:
    """A tool's image that cannot be shown is left out, since a client cannot take its history back."""
    messages = _with_option(messages, params)
    if not (found := attachments(messages)):
        return Shown(messages, [], [])
    pictures, notes = dict[int, Picture](), set[str]()
    try:
        side = encoder.open().token_side
        if not chat_format.image_markers:
            raise PromptError("its tokenizer has no tokens for them")
    except PromptError as reason:
        if own := next((one for one in found if not one.from_tool), None):
            raise PromptError(f"{own.where}: this model reads text only, not images: {reason}") from None
        return Shown(replaced(messages, lambda one: left_out(one.kind)), [], [NOT_TEXT])
    if len(found) > MAX_IMAGES:
        raise PromptError(f"the prompt has {len(found):,} images; it may have {MAX_IMAGES}")

    @contextmanager
    def unless_from_tool(index: int, one: Attachment) -> Iterator[None]:
        try:
            yield
        except PromptError as error:
            if not one.from_tool:
                raise
            pictures.pop(index, None)
            notes.add(f"a tool's image was left out: {error}")

    for index, one in enumerate(found):
        with unless_from_tool(index, one):
            budget = one.budget() or params.image_tokens or DEFAULT_TOKENS
            pictures[index] = Picture(one.source(), one.where, budget, side)
    check_total([*pictures.values()])
    images, (before, token, after) = [list[int]() for _ in found], chat_format.image_markers
    for index, picture in list(pictures.items()):
        with unless_from_tool(index, found[index]):
            picture.identify(params.cache_salt, keep=len(found) - index <= _KEPT)
            images[index] = [before, *[ImageToken(token, picture.digest, picture)] * picture.tokens, after]
    shown = (sign(index) if ids else left_out(found[index].kind) for index, ids in enumerate(images))
    return Shown(replaced(messages, lambda _: next(shown)), images, sorted(notes))


def _with_option(messages: Any, params: SamplingParams) -> Any:
    """Only here may a string be a path: messages may have come from a stranger, and this option cannot."""
    if not params.images:
        return messages
    each = list(enumerate(messages)) if isinstance(messages, list | tuple) else []
    users = [at for at, one in each if isinstance(one, Mapping) and one.get("role") == "user"]
    if not users:
        raise PromptError("images go with the last message of the user's, and there is none")
    parts = []
    for n, image in enumerate(params.images):
        if isinstance(image, str) and not image.startswith(("data:", "http://", "https://")):
            image = Path(os.path.expanduser(image))
        where = f"{os.fspath(image)!r:.200}" if isinstance(image, os.PathLike) else f"images[{n}]"
        where = image.where if isinstance(image, Located) else where
        parts.append(Located(image if isinstance(image, Mapping) else {"type": "image", "image": image}, where))
    last = messages[at := users[-1]]
    return [*messages[:at], {**last, "images": [*(last.get("images") or ()), *parts]}, *messages[at + 1 :]]
