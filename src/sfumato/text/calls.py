"""Reads the tool calls that a model wrote, in Gemma's notation or as JSON.

One rule: recover what has a single reading under the declared tools, and never invent, drop or alter a value.

- Other spellings of the same thing are simply read: parentheses, `=`, ordinary quotes, Python's constants, a comma too
  many or too few between members, `7` in quotes for an integer.
- A source that still does not parse is tried with each single edit of its punctuation. It is a call if the edits that
  parse and fit the tool all give the same one. Only a call that the model `closed` is tried, not one that was cut off.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from sfumato.outputs import ToolCall
from sfumato.text.fields import MAX_DEPTH
from sfumato.text.parameters import Option, Parameters, kind, kind_of, listed, mapping
from sfumato.text.syntax import QUOTE_SIGN, STRAY_SIGN, new_call
from sfumato.text.tokenizer import SURROGATE

Tools = Mapping[str, Parameters]

_Q = QUOTE_SIGN
_QUOTES = f"\"'{_Q}"
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_SCALAR = re.compile(rf"-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?+(?:[eE][-+]?[0-9]++)?+|{'|'.join(_CONSTANTS)}")
_BEFORE_A_KEY = re.compile(rf"(?:{_SCALAR.pattern})(?=\s*+(?:[^\W\d][\w.-]*+\s*+[:=]|[\"{_Q}])|\s++')")
_SPACE = re.compile(rf"[\s{STRAY_SIGN}]*+")
_BETWEEN_CALLS = re.compile(rf"[\s;,{STRAY_SIGN}]*+")
_NAME = re.compile(rf"(?:call\s*+:\s*+|call\s++(?![{{(]))?+([{_QUOTES}]?)([^\s{{}}()\[\]{_QUOTES}{STRAY_SIGN}]++)\1")
_NAME_PREFIX = re.compile(r"(?:(?:call|functions?|tools?|default_api)?[:.])++|call_?")
_BARE_KEY = re.compile(rf'[^:=,{{}}"{_Q}{STRAY_SIGN}]++')
_BARE_VALUE = re.compile(rf'[^,{{}}()\[\]"{_Q}{STRAY_SIGN}]++')
_KEY_INSIDE = re.compile(r"(?<=\s)[\w.-]++(?=\s*+[:=])")
_STRINGS = {quote: re.compile(rf"((?:[^{quote}\\]++|\\.)*+){quote}", re.DOTALL) for quote in "\"'"}
_STRINGS[_Q] = re.compile(f"([^{_Q}]*+){_Q}")
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})++|\\.", re.DOTALL)
_PUNCTUATION = re.compile(rf"[:=,{{}}()\[\]{_QUOTES}]|\s++|\Z")
_AFTER_A_STRING = re.compile(r"[\s})\]]{0,200}+(?:[,:=;})\]]|\Z)")
# A control token that was left out, or that ended the call, may have stood in a string whose quotes are amiss.
_DOUBTFUL = re.compile(rf"{STRAY_SIGN}|[:=,\[] ?[{_QUOTES}]\Z")
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_NOT_VALUES = ("NaN", "Infinity", "-Infinity", "undefined")
_MAX_DIGITS = 3_000  # as many as a history may hold
_MAX_STEPS, _STEPS_A_CHARACTER = 100_000, 100  # of the search for an edit
_UNDECLARED = Parameters({})


class _Fit(IntEnum):
    WRONG = 0  # the tool would refuse it
    STRAY = 1  # it has a key that the tool neither declares nor forbids
    RIGHT = 2


@dataclass(frozen=True)
class _Word:
    """A value without quotes. Its parameter's type says what it is."""

    text: str


class _Reading(NamedTuple):
    calls: list[tuple[str, dict[str, Any]]]
    fit: _Fit
    declared: bool  # it names no tool and no key that was not declared


class _Spent(Exception):
    """The search for an edit has had its share of time."""


def read_notation(source: str, tools: Tools, closed: bool) -> list[ToolCall]:
    """`call:name{key:value}`, with each quote marker as its sign. None, if it has no single reading."""
    return _Search(source, partial(_notation, tools=tools), is_json=False).calls(closed)


def read_json(source: str, tools: Tools, closed: bool, bare: bool) -> list[ToolCall]:
    """All the calls in `source`, or none if anything else is in it. A `bare` one, with no markers, needs arguments."""
    fenced = _FENCED.fullmatch(source.strip())
    return _Search(fenced[1] if fenced else source, partial(_json, tools=tools, bare=bare), is_json=True).calls(closed)


class _Search:
    def __init__(self, source: str, read: Callable[["_Reader"], _Reading], is_json: bool) -> None:
        self._source, self._read, self._is_json = source.strip(), read, is_json

    def calls(self, closed: bool) -> list[ToolCall]:
        reader = _Reader(self._source, self._is_json)
        try:
            reading: _Reading | None = self._read(reader)
        except ValueError:
            reading = None
        if reading is None or (reader.lacked_comma and not reading.declared):
            try:
                reading = self._mended(reader) if closed and not _DOUBTFUL.search(self._source) else None
            except _Spent:
                reading = None
        return [new_call(*call) for call in reading.calls] if reading else []

    def _mended(self, failed: "_Reader") -> _Reading | None:
        source, found = self._source, dict[str, tuple[_Reading, bool]]()
        steps: float = min(_MAX_STEPS, _STEPS_A_CHARACTER * len(source))
        for at, removed, added in self._edits(failed):
            edited = source[:at] + added + source[at + removed :]
            reader = _Reader(edited, self._is_json, steps - len(source) // 1000, edit=at)
            try:
                reading = self._read(reader)
                found[repr(reading.calls)] = reading, not reader.lacked_quotes and _is_whole(reader.edited_string)
            except ValueError:
                pass
            steps = reader.steps
        possible = [one for one in found.values() if one[0].fit > _Fit.WRONG] or list(found.values())
        return next((one for one, is_sure in possible if len(possible) == 1 and is_sure and one.declared), None)

    def _edits(self, failed: "_Reader") -> Iterator[tuple[int, int, str]]:
        """A place, the number of characters to remove there, and what to put in."""
        source = self._source
        quotes = [quote for quote in (_Q, '"') if (source.count(quote) - _escaped(source, quote)) % 2]
        for found in _PUNCTUATION.finditer(source, 0, failed.at + 1):
            at, mark = found.start(), found[0]
            if quotes:
                places = self._quote_places(found, may_open=at < failed.endless_at)
                yield from ((place, 0, quote) for place in places for quote in quotes)
            elif mark.isspace() or (mark and mark in f"{{[{_QUOTES}"):
                yield from ((at, 0, separator) for separator in ",:")
            elif mark in ",})]":  # or it is the end
                yield from ((at, 0, closer) for closer in "}])")
                yield from [(at, 1, "")] * (mark not in ",")

    def _quote_places(self, found: re.Match[str], may_open: bool) -> list[int]:
        """Blanks may be layout or part of the string, so both sides of them are tried."""
        source, (start, end), mark = self._source, found.span(), found[0]
        places = [start] if _AFTER_A_STRING.match(source, start) else []
        if may_open and mark and (mark in ":=,{([" or mark.isspace()):
            is_layout = self._is_json and '": ' in source[:16] and source[start : end + 1] in (": ", ", ")
            places += [] if is_layout else [end] + [start + 1] * (end > start + 1)
        return places


def _escaped(source: str, quote: str) -> int:
    return 0 if quote == _Q else source.replace("\\\\", "").count("\\" + quote)


def _is_whole(text: str) -> bool:
    """Otherwise more than a quote may be amiss: the string may have lost its end, or have another quote for one."""
    paired = all(text.count(opener) == text.count(closer) for opener, closer in ("{}", "[]", "()"))
    return paired and not any(text.count(quote) % 2 for quote in {text[:1], text[-1:]} & {*"\"'`\u201c\u201d\u2019"})


def _notation(reader: "_Reader", tools: Tools) -> _Reading:
    name = _tool_name(reader.name(), tools)
    reader.keys = tools.get(name, _UNDECLARED).names
    return _typed_calls([(name, reader.arguments())], tools, is_json=False)


def _json(reader: "_Reader", tools: Tools, bare: bool) -> _Reading:
    values = [one for value in reader.values() for one in (value if isinstance(value, list) else [value])]
    return _typed_calls([_unwrapped(value, tools, bare) for value in values], tools, is_json=True)


def _unwrapped(value: object, tools: Tools, bare: bool) -> tuple[str, dict[str, Any]]:
    fields = dict(value) if isinstance(value, dict) else {}
    if fields.get("type") == "function":
        del fields["type"]
    if fields.keys() - {"id"} == {"function"}:
        return _unwrapped(fields["function"], tools, bare)
    if not (isinstance(name := fields.pop("name", None), str) and name):
        raise ValueError("no name")
    name = _tool_name(name, tools)
    if fields.keys() - {"id"} in ({"arguments"}, {"parameters"}):
        arguments = fields.get("arguments", fields.get("parameters"))
        if isinstance(arguments, str):  # as OpenAI's messages hold them
            arguments = _Reader(arguments, is_json=True).only_value(1)
        if isinstance(arguments, dict):
            return name, arguments
    elif not bare and fields.keys() <= tools.get(name, _UNDECLARED).names:  # the arguments stand beside the name
        return name, fields
    raise ValueError("no arguments, or something beside them")


def _tool_name(written: str, tools: Tools) -> str:
    """An unknown name is kept, so that the client can tell the model that there is no such tool."""
    if written in tools:
        return written
    prefix = _NAME_PREFIX.match(written)
    rest = written[prefix.end() if prefix else 0 :].removesuffix(":")
    if rest in tools:
        return rest
    alike = [name for name in tools if name.lower().replace("-", "_") == rest.lower().replace("-", "_")]
    return alike[0] if len(alike) == 1 else written


def _typed_calls(written: list[tuple[str, dict[str, Any]]], tools: Tools, is_json: bool) -> _Reading:
    calls, fit, declared = [], _Fit.RIGHT, True
    for name, arguments in written:
        types = _Types(tools.get(name, _UNDECLARED), is_json)
        calls.append((name, types.typed(arguments, types.parameters.options(types.parameters.root), 0)))
        fit, declared = min(fit, types.fit), declared and types.declared and (name in tools or not tools)
    return _Reading(calls, fit, declared)


class _Types:
    """Gives each value its parameter's type where its spelling allows that, and notes how well the call fits."""

    def __init__(self, parameters: Parameters, is_json: bool) -> None:
        self.parameters, self._is_json, self.fit, self.declared = parameters, is_json, _Fit.RIGHT, True

    def typed(self, value: Any, options: list[Option], depth: int, in_list: bool = False) -> Any:
        if isinstance(value, _Word):
            value = self._word(value.text, options, in_list)
        elif isinstance(value, str) and not _allowing(options, value):
            value = _unquoted(value, options, depth)
        if not (allowing := _allowing(options, value)):
            self.fit = _Fit.WRONG
        if isinstance(value, list):
            items = (self._within([_item(option, at) for option in allowing]) for at in range(len(value)))
            return [self.typed(item, own, depth + 1, True) for item, own in zip(value, items, strict=True)]
        return self._fields(value, allowing, depth) if isinstance(value, dict) else value

    def _fields(self, fields: dict[str, Any], options: list[Option], depth: int) -> dict[str, Any]:
        options = [option for option in options if self._may_be(option, fields)] or options
        if not any(fields.keys() >= {*map(str, listed(option, "required"))} for option in options):
            self.fit = _Fit.WRONG
        typed = {}
        for key, value in fields.items():
            schemas = [schema for option in options for schema in _field(option, key)]
            if options and not schemas:
                is_closed = all(option.get("additionalProperties") is False for option in options)
                self.fit, self.declared = min(self.fit, _Fit.WRONG if is_closed else _Fit.STRAY), False
            typed[key] = self.typed(value, self._within(schemas), depth + 1)
        return typed

    def _may_be(self, option: Option, fields: dict[str, Any]) -> bool:
        """Of several kinds of object, the required keys and the tags tell which is meant."""
        properties = mapping(option, "properties")
        tags = ((key, value) for key, value in fields.items() if isinstance(value, str) and key in properties)
        return fields.keys() >= {*map(str, listed(option, "required"))} and all(
            _allowing(own, value) or not _allowing([{"type": kind(one)} for one in own], value)
            for key, value in tags
            if (own := self.parameters.options(properties[key]))
        )

    def _within(self, schemas: list[object]) -> list[Option]:
        return [option for schema in schemas for option in self.parameters.options(schema)] or [{}]

    def _word(self, text: str, options: list[Option], in_list: bool) -> object:
        is_text = any(kind(option) == "string" for option in _allowing(options, text))
        if _SCALAR.fullmatch(text):
            value = _scalar(text)
            return text if is_text and value is not None and not _allowing(options, value) else value
        if self._is_json and (text in _NOT_VALUES or not is_text or ":" in text):
            raise ValueError("not a value")
        may_be_text = any(kind(option) in ("string", "") for option in options)
        if (in_list or ":" in text or "=" in text) and not may_be_text:
            raise ValueError("values that have run together")
        if in_list and _SCALAR.match(text) and not all(kind(option) == "string" for option in options):
            raise ValueError("values that may have run together")
        return text


def _allowing(options: list[Option], value: object) -> list[Option]:
    own = kind_of(value)
    is_whole = isinstance(value, float) and value.is_integer()
    kinds = ("", "integer", "number") if own == "integer" or is_whole else ("", own)
    is_scalar = not isinstance(value, dict | list)
    return [
        one for one in options if kind(one) in kinds and (not is_scalar or value in (listed(one, "enum") or [value]))
    ]


def _item(option: Option, at: int) -> object:
    first = listed(option, "prefixItems")
    return first[at] if at < len(first) else option.get("items")


def _field(option: Option, key: str) -> list[object]:
    """The schemas that may be this key's. A stranger's patterns are not run, so any of them may match."""
    if key in (properties := mapping(option, "properties")):
        return [properties[key]]
    others = option.get("additionalProperties", "properties" not in option and "patternProperties" not in option)
    return [*mapping(option, "patternProperties").values(), *([] if others is False else [others])]


def _unquoted(text: str, options: list[Option], depth: int) -> object:
    """What a string spells, if that is exactly a value of its parameter's type. Otherwise the string."""
    try:
        value = _Reader(text, is_json=True).only_value(depth)
        _Types(_UNDECLARED, is_json=True).typed(value, [{}], depth)
        if isinstance(value, _Word):
            spelling, value = value.text, _scalar(value.text)
            if isinstance(value, float) and Decimal(repr(value)) != Decimal(spelling):
                return text
    except (ValueError, ArithmeticError):
        return text
    return value if not isinstance(value, str) and _allowing(options, value) else text


def _scalar(text: str) -> object:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if len(text) > _MAX_DIGITS or (number := json.loads(text)) in (math.inf, -math.inf):
        raise ValueError("a number that JSON cannot carry")
    return number


def _unescaped(text: str) -> str:
    """A backslash that starts no escape is itself. But then, in `C:\\dir\\new`, the next may be itself too."""
    letters = {escape[1] for escape in _ESCAPE.findall(text) if len(escape) == 2}
    if letters & {*"bfnrt"} and letters - {*"bfnrt\"'\\/"}:
        raise ValueError("backslashes that may or may not be escapes")

    def meaning(found: re.Match[str]) -> str:
        escape = found[0]
        return (
            "'" if escape == "\\'" else json.loads(f'"{escape}"') if escape[2:] or escape[1] in 'bfnrt"\\/' else escape
        )

    return _ESCAPE.sub(meaning, text)


class _Reader:
    """Recursive descent that never steps back. Every method raises ValueError on text that does not fit."""

    def __init__(self, source: str, is_json: bool, steps: float = math.inf, edit: int | None = None) -> None:
        """A source that has had an `edit` at some place is allowed no second slip."""
        self._source, self._is_json, self._edit = source, is_json, edit
        self.at, self.steps = 0, steps
        self.keys: frozenset[str] = frozenset()  # those that the tool declares
        self.lacked_comma = self.lacked_quotes = False
        self.edited_string = ""
        self.endless_at = len(source)  # where a string starts that does not end

    def name(self) -> str:
        self._read(_SPACE)
        return self._read(_NAME)[2]

    def arguments(self) -> dict[str, Any]:
        if not self._skip("("):
            self._need("{")
            arguments = self._fields("}", 1)
        elif self._skip("{"):
            arguments = self._fields("}", 1)
            self._need(")")
        else:
            arguments = self._fields(")", 1)
        self._end()
        return arguments

    def values(self) -> Iterator[object]:
        while self.at < len(self._source):
            if self._peek() not in "{[":
                raise ValueError("not a call")
            yield self._value(-1)
            self._read(_BETWEEN_CALLS)

    def only_value(self, depth: int) -> object:
        value = self._value(depth)
        self._end()
        if self.lacked_comma:
            raise ValueError("a slip inside a string")
        return value

    def _fields(self, closer: str, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        while self._more(closer, first=not fields):
            key = self._key()
            if not self._skip("="):
                self._need(":")
            value = self._value(depth, before_key=True)
            if fields.setdefault(key, value) != value:
                raise ValueError("a key with two values")
        return fields

    def _key(self) -> str:
        if (key := self._string()) is not None:
            return key
        start, key = self.at, self._read(_BARE_KEY)[0].strip()
        if self.keys and key not in self.keys:  # a declared one may hold punctuation, as `xml:lang` does
            self.steps -= len(self.keys) // 10
            if whole := max((one for one in self.keys if self._source.startswith(f"{one}:", start)), default=""):
                self.at, key = start + len(whole), whole
        if self._is_json and not key.isidentifier():
            raise ValueError("not a key")
        return key

    def _value(self, depth: int, before_key: bool = False) -> object:
        if depth > MAX_DEPTH:
            raise ValueError("nested too deeply")
        if self._skip("{"):
            return self._fields("}", depth + 1)
        if self._skip("["):
            items: list[object] = []
            while self._more("]", first=not items):
                items.append(self._value(depth + 1))
            return items
        if (text := self._string()) is not None:
            return text
        if before_key and _BEFORE_A_KEY.match(self._source, self.at):
            return _Word(self._read(_BEFORE_A_KEY)[0])
        word = self._read(_BARE_VALUE)[0].strip()
        if not self.keys.isdisjoint(_KEY_INSIDE.findall(word)):
            raise ValueError("a member inside a value without quotes")
        self.lacked_quotes |= not _SCALAR.fullmatch(word)
        return _Word(word)

    def _string(self) -> str | None:
        if (quote := self._peek()) not in _STRINGS:
            return None
        start = self.at
        found = _STRINGS[quote].match(self._source, start + 1)
        self.at = found.end() if found else len(self._source)
        self.steps -= (self.at - start) // 100
        if not found:
            self.endless_at = start
            raise ValueError("a string without an end")
        text = found[1]
        if quote != _Q and "\\" in text:  # between quote markers nothing is escaped
            self.steps -= text.count("\\")
            text = _unescaped(text)
        if not text.isascii() and SURROGATE.search(text):
            raise ValueError("a quote marker or half a character inside a string")
        if self._edit in (start, self.at - 1):
            self.edited_string = text
        return text

    def _more(self, closer: str, first: bool) -> bool:
        """Moves to the next member, or past `closer`."""
        end = self.at
        if first or self._skip(","):
            return not self._skip(closer)
        if self._skip(closer):
            return False
        last, following = self._source[end - 1], self._peek()
        # In a list, `"say "so" now"` and `"a""b"` may be one string each.
        is_clear = closer != "]" or (last in f"]}}{_QUOTES}" and following in f"[{{{_QUOTES}")
        if (
            self._edit is not None
            or not following
            or not is_clear
            or (last in "\"'" and self.at == end and closer == "]")
        ):
            raise ValueError("expected a comma")
        self.lacked_comma = True
        return True

    def _peek(self) -> str:
        self._read(_SPACE)
        return self._source[self.at : self.at + 1]

    def _skip(self, character: str) -> bool:
        found = self._peek() == character
        self.at += found
        return found

    def _need(self, character: str) -> None:
        if not self._skip(character):
            raise ValueError(f"expected {character}")

    def _end(self) -> None:
        if self._peek():
            raise ValueError("text after the end")

    def _read(self, pattern: re.Pattern[str]) -> re.Match[str]:
        self.steps -= 1
        if self.steps < 0:
            raise _Spent
        if (found := pattern.match(self._source, self.at)) is None:
            raise ValueError(f"expected {pattern.pattern!r}")
        self.at = found.end()
        return found
