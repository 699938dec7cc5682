"""Cuts a JSON Lines, JSON or CSV file into records, each with the line on which it begins."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from sfumato.data.files import name_of, read_text
from sfumato.data.json_file import without_repeats
from sfumato.errors import DataError

MAX_CHARACTERS = 1 << 30
_HEADER_ROWS = 20  # a title and notes may stand above the header
_GAP = re.compile(r"(?:[\s,]|(?:#|//).*)*+")  # between JSON values
_CR_LF = re.compile(r"\r(?<!\r\r)\r*+\n")  # Python's csv on Windows ends rows in CR CR LF. Each run is tried once
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)  # as it was copied from a chat


def records(path: Path, columns: Collection[str], unique_keys: bool) -> Iterator[tuple[str, Any]]:
    """A CSV file's header is the first row that names the most of `columns`."""
    name, text = name_of(path), read_text(path, MAX_CHARACTERS, newline="\n")
    if not text.strip():
        raise DataError(f"{name} is empty")
    text = _CR_LF.sub("\n", text).replace("\r", "\n").removesuffix("\x1a")
    text = fenced[1] if (fenced := _FENCED.fullmatch(text)) else text
    is_json = path.suffix.lower() not in (".csv", ".tsv") and re.match(rf"{_GAP.pattern}[{{\[]", text)
    for line, record in _json(text, name, unique_keys) if is_json else _table(text, name, columns):
        yield f"{name}, line {line}", record


def _json(text: str, source: str, unique_keys: bool) -> Iterator[tuple[int, Any]]:
    """One value after another, each on as many lines as it likes, with or without a list around them."""
    text = text.rstrip()
    if (opening := re.match(rf"({_GAP.pattern})\[", text)) and text.endswith("]"):
        text = f"{opening[1]} {text[opening.end() : -1]}"
    decoder, at, line = json.JSONDecoder(object_pairs_hook=without_repeats if unique_keys else None), 0, 1
    while (gap := _GAP.match(text, at)) and (start := gap.end()) < len(text):
        line += text.count("\n", at, start)
        try:
            record, at = decoder.raw_decode(text, start)
        except DataError as error:
            raise DataError(f"{source}, line {line}: {error}") from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise DataError(f"{source}, line {line}: not valid JSON: {cause}") from None
        except (RecursionError, ValueError):
            raise DataError(f"{source}, line {line}: nested too deeply, or holds too large a number") from None
        yield line, record
        line += text.count("\n", start, at)


def _table(text: str, source: str, columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """The delimiter is the one that makes a header. `csv.Sniffer` goes by counts, which prose and a title mislead."""
    csv.field_size_limit(MAX_CHARACTERS)
    found = [(*header, delimiter) for delimiter in ",;\t|" if (header := _header(text, delimiter, columns))]
    if not found:
        raise DataError(f"{source} is not JSON Lines, nor CSV with a header such as prompt, messages or text")
    end, names, delimiter = max(found, key=lambda one: len(one[1]))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise DataError(f"{source}, line {end}: there are two columns named {twice[0]!r:.40}")
    keys = [name or f"unnamed column {number}" for number, name in enumerate(names, 1)]
    lines = islice(io.StringIO(text), end, None)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True), end + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"put a cell that holds {delimiter!r} in double quotes"
                raise DataError(f"{source}, line {line}: {len(cells)} cells under {len(names)} columns; {advice}")
            # Joined files repeat their header.
            if any(cell.strip() for cell in cells) and _names(cells) != names:
                yield line, dict(zip_longest(keys, cells[: len(keys)]))
            line = end + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{source}, line {line}: a quote is not closed or not doubled ({error})") from None


def _header(text: str, delimiter: str, columns: Collection[str]) -> tuple[int, list[str]] | None:
    """Its last line, and its names."""
    reader = csv.reader(io.StringIO(text[: 1 << 16]), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    rows = [(reader.line_num, _names(cells)) for cells in islice(reader, _HEADER_ROWS)]
    known = [len({name for name in names if name in columns}) for _, names in rows]
    return rows[known.index(max(known))] if any(known) else None


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
