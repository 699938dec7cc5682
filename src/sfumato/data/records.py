"""Cuts a JSON Lines, JSON or CSV file into records as it is read, each with the line on which it begins."""

import csv
import json
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from sfumato.data.files import BOM, decode, name_of, open_bytes
from sfumato.data.json_file import without_repeats
from sfumato.data.layouts import HEADERS
from sfumato.errors import DataError

MAX_CHARACTERS = 1 << 30  # in a line or a record
_HEAD, _HEADER_ROWS = 1 << 16, 20  # a title and notes may stand above the header
_GAP = re.compile(r"(?:[\s,]|(?:#|//).*)*+")  # between JSON values
_CR_LF = re.compile(r"\r(?<!\r\r)\r*+\n")  # Python's csv on Windows ends rows in CR CR LF. Each run is tried once
_OBJECTS = re.compile(rf'{_GAP.pattern}(\[\s*)?{{\s*["}}]')
_TABLES, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")

Header = tuple[int, list[str], str]  # its last line, its names and its delimiter


def records(
    path: Path, columns: Collection[str], unique_keys: bool, or_lines: bool = False
) -> Iterator[tuple[str, Any]]:
    """A bad record comes as its DataError, if the next can still be found. Otherwise that is raised.

    A CSV file's header is the first row that names the most of `columns`. With `or_lines`, any other file gives its
    lines, as strings.
    """
    name, suffix, rest = name_of(path), path.suffix.lower(), _unfenced(_lines(path))
    head = _taken(rest, _HEAD)
    while not "".join(head).strip():
        if not (more := _taken(rest, _HEAD * len(head))):
            raise DataError(f"{name} is empty")
        head += more
    start, lines = "".join(head), chain(head, rest)
    may_be_lines = or_lines and suffix not in (*_TABLES, *_JSON)
    each: Iterable[tuple[int, Any]]
    if suffix not in _TABLES and re.match(_OBJECTS if may_be_lines else rf"{_GAP.pattern}[{{\[]", start):
        each = _JsonReader(lines, unique_keys)
    elif may_be_lines and (suffix == ".txt" or not _header(head[:1], columns)):
        if suffix != ".txt":  # it may be a table whose header is not known
            warnings.warn(
                f"{name} is neither JSON nor a table with a known header, so each line is a row", stacklevel=1
            )
        each = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    elif header := _header([line[:_HEAD] for line in head], columns):
        each = _table(lines, name, header)
    else:
        wanted = min({*columns} - HEADERS, default="prompt, messages or text; --prompt-column names another")
        raise DataError(f"{name} is not JSON Lines, nor CSV with a header such as {wanted}")
    for number, record in each:
        where = f"{name}, line {number}"
        yield where, DataError(f"{where}: {record}") if isinstance(record, DataError) else record


def _lines(path: Path) -> Iterator[str]:
    with open_bytes(path) as raw:
        for piece in decode(raw, path, "\n", read=lambda text: text.readline(MAX_CHARACTERS)):
            if len(piece) == MAX_CHARACTERS:
                raise DataError(f"{name_of(path)} has a line that is too long: over {MAX_CHARACTERS:,} characters")
            piece = piece.removeprefix(BOM).removesuffix("\x1a")  # files that were joined keep their marks
            *whole, last = _CR_LF.sub("\n", piece).split("\r")
            yield from (f"{line}\n" for line in whole)
            yield from [last] * bool(last)


def _unfenced(lines: Iterator[str]) -> Iterator[str]:
    """As it was copied from a chat."""
    if not re.fullmatch(r"```\w*\n", first := next(lines, "")):
        yield from chain([first] * bool(first), lines)
        return
    held = ["\n"]  # a fence closes the text only if nothing follows it
    for line in lines:
        if line.strip():
            yield from held
            held.clear()
        held.append(line)
    yield from held[held[0].strip() == "```" :]


def _taken(lines: Iterator[str], characters: int) -> list[str]:
    """At least one, if there is one."""
    taken = []
    for line in lines:
        taken.append(line)
        if (characters := characters - len(line)) <= 0:
            break
    return taken


class _JsonReader:
    """One value after another, each on as many lines as it likes, with or without a list around them."""

    def __init__(self, lines: Iterator[str], unique_keys: bool) -> None:
        self._lines, self._decoder = lines, json.JSONDecoder(object_pairs_hook=without_repeats if unique_keys else None)
        self._text, self._at, self._line = "", 0, 1  # whole lines; a place in them, and its line in the file

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        in_list = self._skip_gap() and self._skip("[")
        while self._skip_gap():
            if in_list and self._skip("]"):
                in_list = self._skip_gap() and self._skip("[")
            else:
                yield self._line, self._value()
        if in_list:
            yield self._line, DataError("not valid JSON: the list is not closed, so the file may be cut short")

    def _value(self) -> Any:
        while True:
            try:
                record, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if error.pos == len(self._text) < MAX_CHARACTERS and self._read():
                    continue
                line = self._line + self._text.count("\n", self._at, error.pos)
                cause = f"not valid JSON: {error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
            except DataError as error:
                cause = str(error)
            except (RecursionError, ValueError):
                cause = "nested too deeply, or holds too large a number"
            else:
                self._move(end)
                return record
            self._skip_record()
            return DataError(cause)

    def _skip_record(self) -> None:
        """Its line; or if it is laid out over several, up to the one that closes it."""
        before = self._text[self._text.rfind("\n", 0, self._at) + 1 : self._at]
        if self._skip_line().strip() == "{":
            indent = len(before) - len(before.lstrip())
            while (line := self._skip_line()) and not line[: indent + 1].strip():
                pass

    def _skip_line(self) -> str:
        if self._at == len(self._text):
            self._read()
        start = self._at
        self._move(self._text.find("\n", start) + 1 or len(self._text))
        return self._text[start : self._at]

    def _skip_gap(self) -> bool:
        """Returns whether anything follows."""
        while gap := _GAP.match(self._text, self._at):
            self._move(gap.end())
            if self._at < len(self._text) or not self._read():
                break
        return self._at < len(self._text)

    def _skip(self, sign: str) -> bool:
        found = self._text.startswith(sign, self._at)
        self._at += found
        return found

    def _move(self, to: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, to), to

    def _read(self) -> bool:
        """As much again as is held, so that a long value is not parsed over and over."""
        cut = self._text.rfind("\n", 0, self._at) + 1
        if more := "".join(_taken(self._lines, len(self._text) - cut)):
            self._text, self._at = self._text[cut:] + more, self._at - cut
        return bool(more)


def _table(lines: Iterator[str], source: str, header: Header) -> Iterator[tuple[int, Any]]:
    end, names, delimiter = header
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{source}, line {end}: there are two columns named {twice[0]!r:.40}")
    keys, line = [name or f"unnamed column {number}" for number, name in enumerate(names, 1)], end + 1
    reader = csv.reader(islice(lines, end, None), delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"put a cell that holds {delimiter!r} in double quotes"
                yield line, DataError(f"{len(cells)} cells under {len(names)} columns; {advice}")
            elif any(cell.strip() for cell in cells) and _names(cells) != names:  # joined files repeat their header
                yield line, dict(zip_longest(keys, cells[: len(keys)]))
            line = end + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{source}, line {line}: a quote is not closed or not doubled ({error})") from None


def _header(lines: list[str], columns: Collection[str]) -> Header | None:
    """The delimiter is the one that makes a header. `csv.Sniffer` goes by counts, which prose and a title mislead."""
    csv.field_size_limit(MAX_CHARACTERS)
    found = list[Header]()
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
        rows = [(reader.line_num, _names(cells), delimiter) for cells in islice(reader, _HEADER_ROWS)]
        known = [len({name for name in map(column_name, names) if name in columns}) for _, names, _ in rows]
        found += [rows[known.index(max(known))]] if any(known) else []
    return max(found, key=lambda one: len(one[1]), default=None)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def column_name(spelled: str) -> str:
    return "_".join(spelled.lower().split())
