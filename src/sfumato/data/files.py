"""The one place where users' files and pipes become text. What is not Unicode is refused, never guessed at."""

import io
import json
import mimetypes
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from sfumato.errors import DataError

STANDARD_INPUT = Path("-")
BOM = "\ufeff"
MAX_CHARACTERS = 16_000_000  # far beyond any context, but a huge file passed by mistake is not read into memory
_BLOCK = 1 << 20  # characters
_UNICODE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")  # the first's mark begins with the third's
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and the stand-ins for bytes that did not decode
_SAVE_AS_UTF8 = "save it as UTF-8"


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path, limit: int = MAX_CHARACTERS, newline: str | None = None) -> str:
    """At most `limit` characters. `newline` is as for `open`."""
    blocks, length = [], 0
    with open_bytes(path) as raw:
        for block in decode(raw, path, newline):
            blocks.append(block)
            if (length := length + len(block)) > limit:
                raise DataError(f"{name_of(path)} is too long: over {limit:,} characters")
    return "".join(blocks).removeprefix(BOM).replace(f"\n{BOM}", "\n")  # files that were joined keep their marks


def read_lines(path: Path, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Each line as soon as it arrives, of at most `limit` characters."""
    with open_bytes(path) as raw:
        for number, line in enumerate(decode(raw, path, None, read=lambda text: text.readline(limit + 1)), 1):
            if len(line) > limit:
                raise DataError(f"{name_of(path)}, line {number}: too long, at over {limit:,} characters")
            yield line.removeprefix(BOM)


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    piped = path == STANDARD_INPUT
    try:
        with open(0 if piped else path, "rb", closefd=not piped) as raw:
            yield raw
    except OSError as error:
        raise DataError(f"cannot read {name_of(path)}: {error.strerror}") from None


def encoding_of(head: bytes, declared: str | None = None) -> str:
    """A codec that keeps the byte order and any mark. Unmarked UTF-16 and UTF-32 are told by JSON's rule (RFC 4627)."""
    marked = (one for one in _UNICODE if head.startswith(BOM.encode(one)))
    return next(marked, declared) or json.detect_encoding(head[:4])


def decode(
    raw: io.BufferedReader,
    path: Path,
    newline: str | None,
    declared: str | None = None,
    advice: str = _SAVE_AS_UTF8,
    read: Callable[[TextIO], str] = lambda text: text.read(_BLOCK),
) -> Iterator[str]:
    """The text of `raw`, a `read` at a time, with any byte order mark. `advice` is for a file that does not decode."""
    name, head, number = name_of(path), raw.peek(), 1
    encoding = encoding_of(head, declared)
    with io.TextIOWrapper(raw, encoding, "surrogateescape", newline) as text:
        try:
            while piece := read(text):
                if ("\0" in piece or not piece.isascii()) and (bad := _NOT_TEXT.search(piece)):  # the search is slow
                    number += piece.count("\n", 0, bad.start())
                    has_nul = "\0" in piece[bad.start() :].partition("\n")[0]
                    if has_nul and number > 1:
                        raise DataError(f"{name}, line {number}: holds a NUL character, which is binary data, not text")
                    if has_nul or "\0" in head.decode(encoding, "replace"):
                        raise DataError(_binary(path))
                    raise DataError(f"{name}, line {number}: not {encoding.upper()} text; {advice}")
                number += piece.count("\n")
                yield piece
        except UnicodeError:  # in a multibyte encoding, not every bad byte has a stand-in
            raise DataError(f"{name} is not {encoding.upper()} text; {advice}") from None


def _binary(path: Path) -> str:
    kind, compression = mimetypes.guess_type(path)
    if compression:
        return f"{path} is compressed with {compression}; unpack it first"
    if kind and kind.startswith("image/"):
        return f"{path} is an image, not text; `run` and `decide` take one with --image"
    return f"{name_of(path)} holds binary data, not text; export it as plain text, JSON Lines or CSV"
