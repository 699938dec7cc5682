"""The start of a GGUF file: keys with typed values, then a table of tensors. Nothing here knows about models.

No count or length is believed before it has been checked against the limits and against what is left of the file.
Raises OptionError; the caller knows which file to name.
"""

import math
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sfumato.errors import OptionError
from sfumato.quant import STORED

Keys = dict[str, Any]

MAGIC, ALIGNMENT = b"GGUF", 32
# The released files have a header of 15 MiB, with 44 keys, 1.3 million array elements and 692 tensors.
MAX_BYTES, MAX_KEYS, MAX_ELEMENTS, MAX_TENSORS = 128 << 20, 1 << 12, 1 << 22, 1 << 15
MAX_NAME, MAX_RANK = 1024, 4

UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = range(4, 10)
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", UINT32: "I", INT32: "i", FLOAT32: "f", BOOL: "?", 10: "Q", 11: "q", 12: "d"}

# ggml's numbers for the types of tensors. Those in capitals are here to be refused by name.
TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "Q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "Q8_1", 10: "Q2_K", 11: "q3_k",
    12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S",
    20: "iq4_nl", 21: "iq3_s", 22: "IQ2_S", 23: "iq4_xs", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
    29: "IQ1_M", 30: "bf16", 34: "TQ1_0", 35: "TQ2_0", 39: "mxfp4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}  # fmt: skip
CODES = {format: code for code, format in TYPES.items() if format.islower()}
PLAIN_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


class Entry(NamedTuple):
    shape: tuple[int, ...]  # slowest first, as in PyTorch; the file lists them the other way round
    code: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    keys: Keys
    tensors: dict[str, Entry]


def read_header(file: BinaryIO, size: int) -> Header:
    _check_magic(file.read(64))
    file.seek(len(MAGIC))
    cursor = _Cursor(file, size)
    version = cursor.number("I")
    if version and not version & 0xFFFF:
        raise OptionError("a big-endian GGUF file; only little-endian ones can be read")
    if version not in (2, 3):
        raise OptionError(f"GGUF version {version}; only versions 2 and 3 can be read")
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("keys", MAX_KEYS)

    keys: Keys = {}
    for _ in range(key_count):
        key = cursor.new_name("key", keys)
        keys[key] = cursor.value()
    alignment = keys.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or not 0 < alignment < 1 << 32 or alignment & alignment - 1:
        raise OptionError(f"general.alignment must be a power of two, not {alignment!r:.40}")

    tensors: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = cursor.new_name("tensor", tensors)
        sizes = [cursor.number("Q") for _ in range(cursor.count("dimensions", MAX_RANK, "I"))]
        tensors[name] = Entry(tuple(reversed(sizes)), cursor.number("I"), cursor.number("Q"))
        if not sizes or not all(sizes):
            raise cursor.damaged("has no values")
        if tensors[name].offset % alignment:
            raise cursor.damaged(f"is not aligned to {alignment} bytes")
    start = file.tell() + -file.tell() % alignment
    return Header(keys, {name: entry._replace(offset=start + entry.offset) for name, entry in tensors.items()})


def check_ranges(tensors: dict[str, Entry], size: int) -> None:
    """Every tensor is of a type that can be read, and has bytes of its own inside the file."""
    if refused := {TYPES.get(t.code, str(t.code)): n for n, t in tensors.items() if t.code not in CODES.values()}:
        others = f" (others are {', '.join(sorted(refused)[1:8])})" if len(refused) > 1 else ""
        raise OptionError(
            f"the tensor {refused[min(refused)]!r:.80} is of type {min(refused)}{others}, which cannot be read; "
            "use an IQ4_XS, Q4_K_M, Q5_K_M, Q6_K, Q8_0 or BF16 file"
        )
    end, last = 0, ""
    for name, (shape, code, offset) in sorted(tensors.items(), key=lambda item: item[1].offset):
        format = TYPES[code]
        if format not in PLAIN_BYTES and shape[-1] % STORED[format].values:
            raise OptionError(f"damaged: {name!r:.80} has rows of {shape[-1]}, which {format.upper()} cannot hold")
        if offset < end:
            raise OptionError(f"damaged: the tensors {last!r:.80} and {name!r:.80} overlap")
        end, last = offset + size_of(shape, format), name
    if end > size:
        raise OptionError(f"truncated or damaged: it has {size:,} bytes, but {last!r:.80} ends at {end:,}")


def size_of(shape: tuple[int, ...], format: str) -> int:
    if format in PLAIN_BYTES:
        return math.prod(shape) * PLAIN_BYTES[format]
    return math.prod(shape) // STORED[format].values * STORED[format].bytes


def _check_magic(start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise OptionError("an HTML page, not a GGUF file; the download link led to a web page")
    if not start.startswith(MAGIC):
        raise OptionError(f"not a GGUF file: it begins with {start[:8]!r}" if start else "the file is empty")


class _Cursor:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self._left, self._elements = min(size, MAX_BYTES) - file.tell(), MAX_ELEMENTS
        self._subject = "the header"

    def damaged(self, problem: str) -> OptionError:
        return OptionError(f"damaged: {self._subject} {problem}")

    def number(self, letter: str) -> Any:
        return struct.unpack(f"<{letter}", self._take(struct.calcsize(letter)))[0]

    def count(self, what: str, most: int, letter: str = "Q") -> int:
        count: int = self.number(letter)
        if count > most:
            raise self.damaged(f"claims {count:,} {what}; the limit is {most:,}")
        return count

    def new_name(self, kind: str, seen: dict[str, Any]) -> str:
        self._subject = f"the name of {kind} {len(seen) + 1}"
        name = self._take(self.count("bytes", MAX_NAME)).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise self.damaged("is not printable UTF-8 text")
        self._subject = f"the {kind} {name!r:.80}"
        if name in seen:
            raise self.damaged("appears twice")
        return name

    def value(self) -> Any:
        if (kind := self.number("I")) != ARRAY:
            (value,) = self._values(kind, 1)
            # The shortest decimal that rounds to the stored number is the one that was meant: 0.1, not 0.100000001.
            return float(str(np.float32(value))) if kind == FLOAT32 else value
        kind, count = self.number("I"), self.count("elements", self._elements)
        self._elements -= count
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == STRING:
            return self._strings(count)
        if kind not in NUMBERS:
            raise self.damaged("holds nested arrays" if kind == ARRAY else f"has a value of unknown type {kind}")
        return list(struct.unpack(f"<{count}{NUMBERS[kind]}", self._take(count * struct.calcsize(NUMBERS[kind]))))

    def _strings(self, count: int) -> list[str]:
        # `_take`, written out: the vocabulary and its merges come through this loop 777,000 times.
        read, integer, left, strings = self._file.read, int.from_bytes, self._left, []
        try:
            for _ in range(count):
                length = integer(read(8), "little")
                left -= 8 + length
                if left < 0:
                    raise self._overrun()
                strings.append(read(length).decode())
        except UnicodeDecodeError:
            raise self.damaged("holds text that is not UTF-8") from None
        self._left = left
        return strings

    def _take(self, length: int) -> bytes:
        self._left -= length
        if self._left < 0 or len(data := self._file.read(length)) < length:
            raise self._overrun()
        return data

    def _overrun(self) -> OptionError:
        if self._size > MAX_BYTES:
            return self.damaged(f"takes the header past its limit of {MAX_BYTES >> 20} MiB")
        return OptionError(f"truncated or damaged: {self._subject} runs past the file's {self._size:,} bytes")
