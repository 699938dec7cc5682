"""Finds the images in messages, in any API's shape, and puts a sign in the place of each."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sfumato.errors import PromptError
from sfumato.images import MAX_IMAGES
from sfumato.images.picture import from_text
from sfumato.text.fields import Signs

IMAGE_TYPES = ("image", "image_url", "input_image")
_FIRST_SIGN = 0xD900
SIGN = re.compile(f"([{chr(_FIRST_SIGN)}-{chr(_FIRST_SIGN + MAX_IMAGES - 1)}])")
_DETAILS = {"low": 70, "high": 1120, "original": 1120, "auto": None, None: None}


class Located(dict[str, Any]):
    """A part that has been moved, with where its sender put it."""

    def __init__(self, part: Mapping[str, Any], where: str) -> None:
        super().__init__(part)
        self.where = where


class Attachment(NamedTuple):
    part: object  # a content part, or an entry of a message's `images`
    where: str
    from_tool: bool

    @property
    def kind(self) -> str:
        return str(self.part.get("type", "image")) if isinstance(self.part, Mapping) else "image"

    def source(self) -> object:
        """For a `Picture`."""
        match self.part:
            case str(data) | {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:
                return from_text(data, self.where, bare=True)
            case {"image_url": {"url": url}} | {"image_url": url} | {"source": {"url": url}} if url is not None:
                pass
            case {"image": url} | {"url": url} | {"path": url}:
                pass
            case Mapping():
                raise PromptError(f"{self.where} holds no image; give a data URL, since no files are stored here")
            case url:
                pass
        return from_text(url, self.where) if isinstance(url, str) else url

    def budget(self) -> int | None:
        match self.part:
            case {"image_url": {"detail": detail}} | {"detail": detail}:
                if not isinstance(detail, str | None) or detail not in _DETAILS:
                    raise PromptError(f"the detail of {self.where} must be low, auto, high or original")
                return _DETAILS[detail]
        return None


Show = Callable[[Attachment], str]  # gives `Signs`, or the text that stands for an image that is left out


def sign(index: int) -> Signs:
    return Signs(chr(_FIRST_SIGN + index))


def attachments(messages: object) -> list[Attachment]:
    found = list[Attachment]()
    replaced(messages, lambda one: found.append(one) or "")  # type: ignore[func-returns-value]
    return found


def replaced(messages: Any, show: Show) -> Any:
    """Only users and tools can show an image. Whatever is malformed is left for `read_messages` to name."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        _message(one, f"messages[{n}]", show) if isinstance(one, Mapping) else one for n, one in enumerate(messages)
    ]


def expanded(runs: Iterable[str | int], images: Sequence[list[int]]) -> Iterator[str | int]:
    """With each sign as its image's tokens."""
    for run in runs:
        for at, piece in enumerate(SIGN.split(run) if images and isinstance(run, str) else [run]):
            yield from images[ord(str(piece)) - _FIRST_SIGN] if at % 2 else [piece]


def trimmed(text: str) -> str:
    """The template trims each text around an image."""
    return "".join(piece.strip() for piece in SIGN.split(text))


def _message(message: Mapping[str, Any], where: str, show: Show) -> Mapping[str, Any]:
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function"):
        return _result(message, "content", where, show)
    if role == "assistant" and (results := _listed(message.get("tool_responses"))):
        each = ((one, f"{where}.tool_responses[{n}]") for n, one in enumerate(results))
        own = [_result(one, "response", path, show) if isinstance(one, Mapping) else one for one, path in each]
        return {**message, "tool_responses": own}
    first = _in_field(message, where, False) if role == "user" else []
    if role != "user" or not (first or any(map(is_image, _listed(content)))):
        return message
    parts = [_text(show(one)) for one in first]
    for n, part in enumerate(content if isinstance(content, list | tuple) else [_text(content or "")]):
        parts.append(_text(show(_attachment(part, f"{where}.content[{n}]", False))) if is_image(part) else part)
    return {**message, "content": parts, "images": None}


def _result(result: Mapping[str, Any], key: str, where: str, show: Show) -> Mapping[str, Any]:
    """Its images follow it, so their signs get a field of their own."""
    value, last = result.get(key), _in_field(result, where, True)
    parts = _listed(value) if key == "content" else ()  # a response is the tool's own data
    if not (last or any(map(is_image, parts))):
        return result
    each = [
        show(_attachment(one, f"{where}.{key}[{n}]", True)) if is_image(one) else one for n, one in enumerate(parts)
    ]
    each += map(show, last)
    kept = [_text(one) if isinstance(one, str) else one for one in each if not isinstance(one, Signs)]
    if parts:
        value = kept
    elif kept and isinstance(value, str | None):
        value = "\n".join(filter(None, [value, *(one["text"] for one in kept)]))
    return {**result, key: value, "images": Signs("".join(one for one in each if isinstance(one, Signs)))}


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _in_field(fields: Mapping[str, Any], where: str, from_tool: bool) -> list[Attachment]:
    """As Ollama's clients send them."""
    return [_attachment(one, f"{where}.images[{n}]", from_tool) for n, one in enumerate(_listed(fields.get("images")))]


def _attachment(part: object, where: str, from_tool: bool) -> Attachment:
    return Attachment(part, part.where if isinstance(part, Located) else where, from_tool)


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _text(text: object) -> dict[str, Any]:
    return {"type": "text", "text": text}


def has_images(messages: Iterable[object]) -> bool:
    """Quicker than `attachments`, and it may err towards yes."""
    each = [one for one in messages if isinstance(one, Mapping)]
    each += [result for one in each for result in _listed(one.get("tool_responses")) if isinstance(result, Mapping)]
    return any(one.get("images") or any(map(is_image, _listed(one.get("content")))) for one in each)


def as_parts(images: Iterable[object], where: str) -> list[Located]:
    """For a stranger's list of parts, data URLs or base64. As parts, none of them can be taken for a path."""
    each = (one if isinstance(one, Mapping) else {"type": "image", "data": one} for one in images)
    return [Located(one, f"{where}[{n}]") for n, one in enumerate(each)]
