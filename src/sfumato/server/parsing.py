"""From a body's bytes to JSON data within the limits. No native call here takes long, whatever the bytes are."""

import codecs
import importlib
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, islice
from typing import Any, NamedTuple

from pydantic_core import from_json

from sfumato.server.errors import ApiError
from sfumato.server.guards import too_long
from sfumato.server.settings import MAX_BYTES, MAX_DEPTH, MAX_DIGITS, MAX_FRACTIONS, MAX_VALUES

_CHUNK = 1 << 16
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_FRACTION = re.compile(rb"[.eE][+-]?0[0eE+-]*+")  # once every digit is a zero
_SURROGATES = re.compile(rb"\\u[dD](?:[89abAB]\w\w(\\u[dD][c-fC-F]\w\w)?|[c-fC-F]\w\w)")  # a pair has the group


class Parsed(NamedTuple):
    data: Any
    values: int
    notes: list[str]  # of any repair


def unpacked(body: bytes) -> bytes:
    """System One's SDK and Codex compress long bodies."""
    try:
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    except ImportError:
        raise ApiError(415, "this server's Python has no zstd; send the body uncompressed") from None
    try:
        with zstd.ZstdFile(io.BytesIO(body)) as file:
            data = file.read(MAX_BYTES + 1)
    except (zstd.ZstdError, EOFError):
        raise ApiError(400, "the body is not valid zstd") from None
    if len(data) > MAX_BYTES:
        raise too_long()
    return data


def parsed(body: bytes) -> Parsed:
    """Sizes come first, since parsing is what would spend the time and the memory."""
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as Windows PowerShell saves a file
        with suppress(UnicodeError):
            body = body.decode("utf-16").encode()
    body, notes = body.removeprefix(codecs.BOM_UTF8), []
    bare = _without_strings(body)
    (tally := _Tally()).add(bare)
    if any(depth > MAX_DEPTH for depth in _depths(bare)):
        raise ApiError(400, f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        data = _loaded(body)
    except ApiError:
        # JavaScript clients cut long texts in the middle of an emoji. A refusal would end that conversation for good.
        data, notes = _loaded(_mended(body)), ["the body held half of a UTF-16 pair, which was read as U+FFFD"]
    for arguments in _arguments(data):
        tally.add(_without_strings(arguments.encode()), is_arguments=True)
    return Parsed(data, tally.values, notes)


def _loaded(body: bytes) -> Any:
    try:
        return from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON in UTF-8: {error}", "invalid_json") from None


def _masked(text: bytes) -> bytes:
    """Of the same length, and each backslash that is left begins an escape."""
    return text.replace(b"\\\\", b"__")


def _without_strings(text: bytes) -> bytes:
    text, kept, inside = _masked(text).replace(b'\\"', b"__"), [], 0
    for start in range(0, len(text), _CHUNK):
        pieces = text[start : start + _CHUNK].split(b'"')
        kept.append(b"".join(pieces[inside::2]))
        inside = (inside + len(pieces) - 1) % 2
    return b"".join(kept)


class _Tally:
    def __init__(self) -> None:
        self.values = self.fractions = 0

    def add(self, bare: bytes, is_arguments: bool = False) -> None:
        """Counts JSON without its strings, and raises at any limit."""
        self.values += sum(map(bare.count, b",[{"))
        if self.values > MAX_VALUES:
            raise ApiError(413, f"a body may hold at most {MAX_VALUES:,} JSON values", "request_too_large")
        zeros = bare.translate(_ZEROS, b" \t\r\n")
        if not is_arguments and b"0" * (MAX_DIGITS + 1) in zeros:  # in a call, such a number is shown as text
            raise ApiError(400, f"a number in the body has more than {MAX_DIGITS} digits")
        self.fractions += sum(1 for _ in islice(_FRACTION.finditer(zeros), MAX_FRACTIONS + 1))
        if self.fractions > MAX_FRACTIONS:
            message = f"a body may hold at most {MAX_FRACTIONS:,} numbers with a point or an exponent"
            raise ApiError(413, message, "request_too_large")


def _depths(bare: bytes) -> Iterator[int]:
    brackets = bare.translate(None, _NOT_BRACKETS)[: 2 * MAX_VALUES]  # any more would close what was never opened
    return accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)


def _mended(body: bytes) -> bytes:
    mended = bytearray(body)
    for found in _SURROGATES.finditer(_masked(body)):
        if not found[1]:
            mended[found.start() : found.end()] = b"\\ufffd"
    return bytes(mended)


def _arguments(data: Any) -> Iterator[str]:
    """A tool call's arguments are JSON within a string. They will be parsed too, so the same limits hold."""
    waiting = [data]
    while waiting:
        if isinstance(value := waiting.pop(), list):
            waiting += value
        elif isinstance(value, dict):
            waiting += value.values()
            if isinstance(arguments := value.get("arguments"), str):
                yield arguments
