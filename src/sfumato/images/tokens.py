"""The tokens that stand for an image."""

from itertools import groupby
from typing import Self

from sfumato.images.picture import Picture


class ImageToken(int):
    """The placeholder's id, which knows its image. Whatever compares prompts then tells two images apart by itself."""

    digest: bytes
    picture: Picture | None  # the cache's books keep none

    def __new__(cls, token: int, digest: bytes = b"", picture: Picture | None = None) -> Self:
        self = super().__new__(cls, token)
        self.digest, self.picture = digest, picture
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageToken) and self.digest == other.digest

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__


def image_spans(ids: list[int]) -> list[range]:
    if ImageToken not in set(map(type, ids)):
        return []
    spans, at = [], 0
    for kind, run in groupby(map(type, ids)):
        span = range(at, at := at + len(list(run)))
        spans += [span] * (kind is ImageToken)
    return spans


def outside_images(ids: list[int], length: int) -> int:
    """`length`, or if that would cut an image, the image's start."""
    while 0 < length < len(ids) and type(ids[length]) is type(ids[length - 1]) is ImageToken:
        length -= 1
    return length
