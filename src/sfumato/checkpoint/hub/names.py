"""`owner/name`, `owner/name:Q4_K_M`, and the GGUF file that the second means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.+-]*))?", re.ASCII)
_PART = re.compile(r"-([0-9]{5})-of-([0-9]{5})(?=\.gguf$)", re.IGNORECASE)
_COMPANION = re.compile(r"(^|/)(mtp|dflash)[-/]", re.IGNORECASE)
_NO_NAME = re.compile(r"mmproj|(?<![a-z0-9])(model|b?f16|f32|i?q\d\w*)(?![a-z0-9])")
_DRAFTER = re.compile(r"(?<![a-z])(mtp|dflash|assistant)(?![a-z])", re.IGNORECASE)


class Name(NamedTuple):
    repository: str
    tag: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        return cls(found[1], found[2]) if (found := _NAME.fullmatch(text)) else None

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}" if self.tag else self.repository


def gguf_files(files: Iterable[str], tag: str | None = None, drafter: bool = False) -> list[str]:
    """One for each model: no image projector, and no part but the first. With a tag, the plainest name that has it.

    A repository may hold a model and its drafter. Files of the other kind count only if the tag names them.
    """
    models = [file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower()]
    models = sorted(file for file in models if not (part := _PART.search(file)) or int(part[1]) == 1)
    if drafter:
        models = [file for file in models if is_drafter(file)] or models
    elif not is_drafter(tag or ""):
        models = [file for file in models if not is_companion(file)] or models
    if tag is None:
        return models
    ending = re.compile(rf"(^|[-.]){re.escape(tag.lower().removesuffix('.gguf'))}$")
    return sorted((file for file in models if ending.search(stem(file).lower())), key=len)[:1]


def mmproj_files(files: Iterable[str], model: str) -> list[str]:
    """Those that may be the vision tower of a GGUF file, the likeliest first. A folder may hold other models' too."""

    def words(file: str) -> str:
        return re.sub(r"[\W_]", "", _NO_NAME.sub("", stem(file).lower()))

    found = [file for file in files if file.lower().endswith(".gguf") and "mmproj" in PurePosixPath(file).name.lower()]
    own = [file for file in found if words(model).startswith(words(file))]
    return sorted(own, key=lambda file: (stem(model) not in file, -len(words(file)), "f16" not in file.lower(), file))


def is_drafter(file: str) -> bool:
    """By its name."""
    return bool(_DRAFTER.search(file))


def is_companion(file: str) -> bool:
    """A drafter under llama.cpp's name for one that lies among its model's files. A model may be an "assistant" too."""
    return bool(_COMPANION.search(file))


def tags(files: Iterable[str]) -> str:
    return ", ".join(sorted({re.split(r"[-.]", stem(file))[-1] for file in gguf_files(files)}))


def parts(file: str) -> list[str]:
    """All the files of a model that may be split."""
    if not (part := _PART.search(file)):
        return [file]
    return [_PART.sub(f"-{n:05}-of-{part[2]}", file) for n in range(1, max(1, int(part[2])) + 1)]


def stem(file: str) -> str:
    return PurePosixPath(_PART.sub("", file)).stem
