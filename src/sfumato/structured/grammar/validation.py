"""Checks a whole value against a schema, for what a grammar cannot hold.

It runs inside the engine's step on schemas from anyone, so it keeps to a clock, which the jsonschema package cannot.
"""

import operator
from collections.abc import Hashable
from fractions import Fraction
from typing import Any, NamedTuple

import regex

from sfumato.structured.grammar import patterns
from sfumato.structured.grammar.formats import pattern_of_format
from sfumato.structured.grammar.lark import Clock
from sfumato.structured.grammar.numbers import exact
from sfumato.structured.grammar.schema import (
    Document,
    Node,
    Schema,
    as_list,
    bounds,
    count_range,
    is_number,
    item_schemas,
)

Path = tuple[str | int, ...]
_KINDS = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_BOUNDS = {"minimum": (operator.ge, operator.gt), "maximum": (operator.le, operator.lt)}


class Fault(NamedTuple):
    path: Path
    cause: str
    in_key: bool = False  # in the last key of the path, not in its value
    repeats: bool = False  # an earlier item


def types_of(value: Any) -> set[str]:
    if not is_number(value):
        return {_KINDS[type(value)]}
    return {"number", "integer"} if value % 1 == 0 else {"number"}


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset([(key, identity(member)) for key, member in value.items()])
    if isinstance(value, list):
        return ("array", *[identity(item) for item in value])
    return isinstance(value, bool), value


class Validator:
    def __init__(self, document: Document, clock: Clock) -> None:
        self._document, self._clock = document, clock
        self._searchers: dict[str, regex.Pattern[str]] = {}
        self._enums: dict[int, set[Hashable]] = {}

    def searcher(self, pattern: str) -> "regex.Pattern[str]":
        if pattern not in self._searchers:
            self._searchers[pattern] = patterns.searcher(pattern, self._clock)
        return self._searchers[pattern]

    def finds(self, pattern: str, text: str) -> bool:
        try:
            return bool(self.searcher(pattern).search(text, timeout=self._clock.left()))
        except (TimeoutError, MemoryError):
            raise self._clock.overrun from None

    def member_schemas(self, node: Schema, key: str) -> list[Node]:
        found = [member for pattern, member in node.get("patternProperties", {}).items() if self.finds(pattern, key)]
        found += [node["properties"][key]] if key in node.get("properties", ()) else []
        return found or [node.get("additionalProperties", True)]

    def fault(self, value: Any, node: Node, path: Path = ()) -> Fault | None:
        """The first that it finds."""
        self._clock.left()
        if isinstance(node, bool):
            return None if node else Fault(path, "nothing is allowed here")
        if keyword := self._broken_keyword(value, node):
            return Fault(path, f"it breaks {keyword}")
        if isinstance(value, dict) and (fault := self._in_object(value, node, path)):
            return fault
        if isinstance(value, list) and (fault := self._in_array(value, node, path)):
            return fault
        return self._in_combination(value, node, path)

    def _broken_keyword(self, value: Any, node: Schema) -> str | None:
        if "type" in node and types_of(value).isdisjoint(as_list(node["type"])):
            return "type"
        if "const" in node and identity(value) != identity(node["const"]):
            return "const"
        if "enum" in node:
            if id(node) not in self._enums:
                self._enums[id(node)] = set(map(identity, node["enum"]))
            if identity(value) not in self._enums[id(node)]:
                return "enum"
        if is_number(value):
            for end, holds in _BOUNDS.items():
                if not all(holds[exclusive](value, bound) for bound, exclusive in bounds(node, end)):
                    return end
            if "multipleOf" in node and Fraction(exact(value)) % Fraction(exact(node["multipleOf"])):
                return "multipleOf"
        elif isinstance(value, str | list | dict):
            what = "Length" if isinstance(value, str) else "Items" if isinstance(value, list) else "Properties"
            least, most = count_range([node], what)
            if not least <= len(value) <= most:
                return f"min{what}" if len(value) < least else f"max{what}"
        if isinstance(value, str):
            for keyword, pattern in (("pattern", node.get("pattern")), ("format", pattern_of_format(node))):
                if pattern and not self.finds(pattern, value):
                    return keyword
        return None

    def _in_object(self, value: dict[str, Any], node: Schema, path: Path) -> Fault | None:
        for key, member in value.items():
            if fault := self.fault(key, node.get("propertyNames", True), (*path, key)):
                return fault._replace(in_key=True)
            for schema in self.member_schemas(node, key):
                if fault := self.fault(member, schema, (*path, key)):
                    return fault._replace(in_key=True) if schema is False else fault
        needs = [node.get("required", [])]
        for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
            needs += [need for key, need in node.get(keyword, {}).items() if key in value]
        for need in needs:
            if not isinstance(need, list):
                if fault := self.fault(value, need, path):
                    return fault
            elif missing := [key for key in need if key not in value]:
                return Fault(path, f"it lacks {missing[0]!r:.40}")
        return None

    def _in_array(self, value: list[Any], node: Schema, path: Path) -> Fault | None:
        (first, rest), seen, found = item_schemas(node), set(), 0
        for index, item in enumerate(value):
            if fault := self.fault(item, first[index] if index < len(first) else rest, (*path, index)):
                return fault
            if node.get("uniqueItems"):
                seen.add(identity(item))
                if len(seen) <= index:
                    return Fault((*path, index), "it repeats an earlier item, against uniqueItems", repeats=True)
            found += "contains" in node and not self.fault(item, node["contains"])
        if "contains" in node and not node.get("minContains", 1) <= found <= node.get("maxContains", found):
            return Fault(path, "it breaks contains")
        return None

    def _in_combination(self, value: Any, node: Schema, path: Path) -> Fault | None:
        parts = [*node.get("allOf", ()), *([self._document.targets[node["$ref"]]] if "$ref" in node else ())]
        if "if" in node:
            parts.append(node.get("else" if self.fault(value, node["if"]) else "then", True))
        for part in parts:
            if fault := self.fault(value, part, path):
                return fault
        for keyword in ("anyOf", "oneOf"):
            faults = []
            for option in node.get(keyword, ()):
                faults.append(self.fault(value, option, path))
                if keyword == "anyOf" and not faults[-1]:
                    break
            if keyword in node and faults.count(None) != 1:
                general = Fault(path, f"it breaks {keyword}")
                return general if None in faults else max(filter(None, faults), key=_nearness, default=general)
        return Fault(path, "it breaks not") if "not" in node and not self.fault(value, node["not"]) else None


def _nearness(fault: Fault) -> tuple[bool, int]:
    """An option of another type, or with another tag, is not the one that was meant."""
    return not fault.cause.endswith(("type", "const", "enum")), len(fault.path)
