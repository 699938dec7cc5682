"""How many tokens an answer can take, where its grammar is finite. It decides the size of a canvas, and limits nothing.

Prescribed text counts a token for each byte, which no tokenizer exceeds. A character of the model's choice counts one,
and so does the white space at a break in JSON. An answer that outgrows this takes another canvas.
"""

import json
from collections.abc import Iterable, Iterator
from math import inf
from typing import Any

from sfumato.errors import OptionError
from sfumato.structured.grammar import patterns
from sfumato.structured.grammar.formats import pattern_of_format
from sfumato.structured.grammar.lark import Clock
from sfumato.structured.grammar.patterns import Part
from sfumato.structured.grammar.schema import TYPES, Document, Node, Schema, as_list, bounds, item_schemas

_FENCE = len("```json\n\n```")
_BREAK = 2  # a comma or a colon, and the white space after it
_DEEPEST = 32  # no answer that is nested deeper would fit a short canvas
_LONGEST_PATTERN = 2000  # characters
_OPENERS = {"patternProperties", "minProperties", "if", "dependentRequired", "dependentSchemas", "dependencies"}


def of_choices(choices: Iterable[str]) -> float:
    return max(len(choice.encode()) for choice in choices)


def of_regex(pattern: str) -> float:
    return _of_part(whole) if (whole := _parsed(pattern)) else inf


def of_schema(document: Document) -> float:
    return _FENCE + _Values(document).longest(document.root)


def _parsed(pattern: str) -> Part | None:
    """llguidance reads more of Rust's syntax than `patterns.py` does. Its length bounds the work here."""
    try:
        return patterns.parse(pattern, Clock(inf, OptionError())) if len(pattern) <= _LONGEST_PATTERN else None
    except OptionError:
        return None


def _of_part(part: Part) -> float:
    if part.sign:
        return inf if part.sign[-1] in "123456789>" else 0  # a back-reference, or else it takes no text
    if part.one:
        once: float = len(part.one.encode()) if len(part.one) == 1 else 1
    else:
        once = max(sum(map(_of_part, parts)) for parts in part.options)
    return _times(part.most, once)


def _of_search(pattern: str) -> float:
    """A schema's pattern is searched for, so it bounds a string only if it is anchored at both ends."""
    whole = _parsed(pattern)
    anchored = whole and all(parts and (parts[0].sign, parts[-1].sign) == ("^", "$") for parts in whole.options)
    return _of_part(whole) if whole and anchored else inf


def _times(count: float, each: float) -> float:
    return count * each if count and each else 0


def _of_constant(value: Any) -> float:
    return len(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


class _Values:
    def __init__(self, document: Document) -> None:
        self._targets, self._known = document.targets, dict[int, float]()

    def longest(self, node: Node, depth: int = 0) -> float:
        if isinstance(node, bool) or depth > _DEEPEST:
            return 0 if node is False else inf
        if id(node) not in self._known:
            self._known[id(node)] = inf  # to a `$ref` that leads back here
            self._known[id(node)] = min(self._bounds(node, depth + 1))
        return self._known[id(node)]

    def _bounds(self, node: Schema, depth: int) -> Iterator[float]:
        """A value keeps every keyword, so each of these holds."""
        if "const" in node or "enum" in node:
            yield max(map(_of_constant, [node["const"]] if "const" in node else node["enum"]), default=0)
        if "$ref" in node:
            yield self.longest(self._targets[node["$ref"]], depth)
        if len(parts := node.get("allOf", ())) == 1:  # several may each add keys
            yield self.longest(parts[0], depth)
        for options in (node[key] for key in ("anyOf", "oneOf") if key in node):
            yield max((self.longest(option, depth) for option in options), default=0)
        yield max((self._of_type(kind, node, depth) for kind in as_list(node.get("type", [*TYPES]))), default=0)

    def _of_type(self, kind: str, node: Schema, depth: int) -> float:
        match kind:
            case "boolean" | "null":
                return len("false")
            case "integer":
                ends = ([len(str(int(limit))) for limit, _ in bounds(node, end)] for end in ("minimum", "maximum"))
                return max(min(digits, default=inf) for digits in ends)
            case "string":
                searched = filter(None, (node.get("pattern"), pattern_of_format(node)))
                return len('""') + min([node.get("maxLength", inf), *map(_of_search, searched)])
            case "array":
                (first, rest), most = item_schemas(node), node.get("maxItems", inf)
                listed = [_BREAK + self.longest(item, depth) for item in first[: int(min(most, len(first)))]]
                others = 0 if rest is False else _times(most - len(listed), _BREAK + self.longest(rest, depth))
                return len("[ ]") + sum(listed) + others
            case "object" if _is_closed(node):
                members = dict.fromkeys(node.get("required", ()), True) | node.get("properties", {})
                each = (_of_constant(key) + 2 * _BREAK + self.longest(value, depth) for key, value in members.items())
                return len("{ }") + sum(each)
        return inf  # a fraction may have any number of digits


def _is_closed(node: Schema) -> bool:
    """As in `values.py`, an object that lists keys takes no others unless it says so."""
    listed = bool(node.get("properties")) and node.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"})
    return node.get("additionalProperties", not listed) is False and _OPENERS.isdisjoint(node)
