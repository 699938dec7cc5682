"""From a JSON Schema to the rules of its values, in which an object's keys come in any order.

llguidance's own translation fixes their order, and one spelling of each value. Where a keyword is beyond a grammar,
these rules allow more than the schema does and say so, and `validation.py` checks the finished value.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import combinations
from math import inf
from typing import Any, NamedTuple

from sfumato.errors import OptionError
from sfumato.structured.grammar import cost, numbers, objects, strings
from sfumato.structured.grammar.formats import pattern_of_format
from sfumato.structured.grammar.lark import Lark, repeated
from sfumato.structured.grammar.matching import refusal
from sfumato.structured.grammar.objects import Member
from sfumato.structured.grammar.schema import (
    TYPES,
    Document,
    Node,
    Schema,
    as_list,
    constraints,
    count_range,
    is_leaf,
    is_number,
    item_schemas,
)
from sfumato.structured.grammar.validation import Validator, identity

MAX_KEYS = 1000  # that may come at one place; the parser holds an item for each
# The model's own line breaks and indents: forcing compact JSON makes it stretch values to fill the gaps.
_GAP = r"[ \t\r\n]{0,128}"
PUNCTUATION = rf"""
BRACE: /\{{{_GAP}/
END_BRACE: /{_GAP}\}}/
BRACKET: /\[{_GAP}/
END_BRACKET: /{_GAP}\]/
COMMA: /{_GAP},{_GAP}/
COLON: /{_GAP}:{_GAP}/"""
_COMBINERS = {"allOf", "anyOf", "oneOf", "$ref"}
_CONDITIONS = {"if", "dependentRequired", "dependentSchemas", "dependencies"}
_OPENERS = {"additionalProperties", "patternProperties", "minProperties", *_CONDITIONS}
_BEYOND_A_GRAMMAR = {"not", "contains", *_CONDITIONS}
_BARE_KEY = re.compile(r"""(?!\s)[^:=,{}"'\\\x00-\x1f\x7f]+(?<!\s)""")


class _Option(NamedTuple):
    """One way to write a value. A rule that nothing fits would be a dead end, so `write` is told which are possible."""

    needs: set[str]
    write: Callable[[set[str]], str]
    keys: int = 0


class Values:
    """The rules of one schema, written into `lark`.

    Attributes:
        start: the rule of the whole value.
        exact: whether all that the rules allow is valid.
        may_repeat_keys: whether some object takes keys that it does not list.
        keys: how many may come first.
    """

    def __init__(self, lark: Lark, document: Document, bare_keys: bool = False) -> None:
        self._lark, self._document, self._bare_keys = lark, document, bare_keys
        self._validator = Validator(document, lark.clock)
        self._names: dict[frozenset[int], str] = {}
        self._wanted: list[tuple[str, list[Node]]] = []  # it also keeps alive the nodes whose ids are in `_names`
        self._leaves: dict[str, Schema] = {}
        self._known: dict[frozenset[int], list[_Option]] = {}
        self.exact, self.may_repeat_keys = True, False
        self.start = self._rule([document.root])
        rules: dict[str, list[_Option]] = {}
        try:
            for name, nodes in self._wanted:  # which grows meanwhile
                rules[name] = [option for flat in self._flattened(nodes) for option in self._shared_options(flat)]
                if (keys := sum(option.keys for option in rules[name])) > MAX_KEYS:
                    raise refusal(document.where, f"an object has {keys:,} keys; the limit is {MAX_KEYS:,}")
        except RecursionError:
            raise refusal(document.where, "a $ref leads back to itself") from None
        self.keys = sum(option.keys for option in rules[self.start])
        self._write(rules)
        for node in () if self.exact else document.nodes:  # what the validator cannot read is refused now
            for pattern in filter(None, [node.get("pattern"), *node.get("patternProperties", ())]):
                self._validator.searcher(pattern)

    def _write(self, rules: dict[str, list[_Option]]) -> None:
        possible, before = set[str](), -1
        while len(possible) > before:
            self._lark.clock.left()
            before = len(possible)
            possible.update(name for name in reversed(rules) if any(one.needs <= possible for one in rules[name]))
        if self.start not in possible:
            raise refusal(self._document.where, "nothing matches it; see to its minimum, maximum, types and $ref")
        written = cache(lambda write: write(possible))
        for name in filter(possible.__contains__, rules):
            ways = dict.fromkeys(written(option.write) for option in rules[name] if option.needs <= possible)
            self._lark.lines.append(f"{name}: {' | '.join(ways)}")

    def _rule(self, nodes: list[Node]) -> str:
        """For a value that fits all of `nodes`."""
        self._lark.clock.left()
        nodes = [node for node in map(self._shared, nodes) if node is not True]
        if (key := frozenset(map(id, nodes))) not in self._names:
            self._names[key] = self._lark.fresh("value")
            self._wanted.append((self._names[key], nodes))
        return self._names[key]

    def _shared(self, node: Node) -> Node:
        """One node for all that say the same, so that they have one rule."""
        if isinstance(node, bool) or not (own := constraints(node)):
            return node is not False
        return self._leaves.setdefault(json.dumps(own), node) if is_leaf(own) else node

    def _shared_options(self, flat: list[Schema]) -> list[_Option]:
        """A definition is written once, however many unions it is in."""
        flat = [node for node in flat if constraints(node).keys() - _COMBINERS]
        if (key := frozenset(map(id, flat))) not in self._known:
            self._known[key] = list(self._options(flat))
        return self._known[key]

    def _flattened(self, nodes: list[Node]) -> Iterator[list[Schema]]:
        """For each way through `anyOf` and `oneOf`, all the nodes whose own keywords then apply."""
        ways: list[tuple[dict[int, Schema], list[tuple[list[Node], frozenset[int]]]]] = []
        ways.append(({}, [([node], frozenset()) for node in nodes]))
        while ways:
            self._lark.clock.left()
            flat, choices = ways.pop()
            if not choices:
                yield list(flat.values())
                continue
            (options, within), rest = choices[0], choices[1:]
            for node in reversed(options):
                self._lark.clock.left()
                if node is True or (id(node) in flat and id(node) not in within):
                    ways.append((flat, rest))
                elif node is not False and id(node) not in within:  # else it is defined by nothing but itself
                    inner = [(choice, within | {id(node)}) for choice in self._choices(node)]
                    ways.append((flat | {id(node): node}, inner + rest))

    def _choices(self, node: Schema) -> list[list[Node]]:
        if self.exact and "oneOf" in node:
            self.exact = all(self._are_apart(*pair) for pair in combinations(node["oneOf"], 2))
        parts = [*([self._document.targets[node["$ref"]]] if "$ref" in node else ()), *node.get("allOf", ())]
        return [[part] for part in parts] + [node[key] for key in ("anyOf", "oneOf") if key in node]

    def _are_apart(self, one: Node, other: Node, by_tag: bool = True) -> bool:
        """Whether no value fits both, as far as types, constants and a required tag show."""
        self._lark.clock.left()
        targets = self._document.targets
        pair = [targets.get(node.get("$ref", ""), node) for node in (one, other) if isinstance(node, dict)]
        nodes = [node for node in pair if isinstance(node, dict)]
        if len(nodes) < 2:
            return False
        constants = [_constants([node]) for node in nodes]
        if constants[0] is not None and constants[1] is not None:
            return set(map(identity, constants[0])).isdisjoint(map(identity, constants[1]))
        if (types := _types(nodes)) != ["object"] or not by_tag:
            return not types
        tags = set.intersection(*(set(node.get("required", ())) & node.get("properties", {}).keys() for node in nodes))
        return any(self._are_apart(nodes[0]["properties"][tag], nodes[1]["properties"][tag], False) for tag in tags)

    def _options(self, flat: list[Schema]) -> Iterator[_Option]:
        if (constants := _constants(flat)) is not None:
            yield from self._of_constants([value for value in constants if self._fits(value, flat)])
            return
        if any(_BEYOND_A_GRAMMAR & node.keys() or node.get("uniqueItems") for node in flat):
            self.exact = False
        for kind in (types := _types(flat)):
            if kind in ("object", "array"):
                yield from self._object(flat) if kind == "object" else self._array(flat)
            elif kind == "string":
                yield from _plain(self._string(flat))
            elif kind in ("boolean", "null"):
                yield from _plain(self._lark.regex("true|false" if kind == "boolean" else "null"))
            elif kind == "number" or "number" not in types:
                yield from _plain(numbers.within(self._lark, flat, integer=kind == "integer"))

    def _fits(self, value: Any, nodes: list[Schema]) -> bool:
        return not any(self._validator.fault(value, node) for node in nodes)

    def _of_constants(self, values: list[Any]) -> Iterator[_Option]:
        spellings = []
        for value in values:
            if isinstance(value, dict):
                members = {key: {"const": member} for key, member in value.items()}
                yield from self._object([{"properties": members, "required": [*value], "additionalProperties": False}])
            elif isinstance(value, list):
                items = [{"const": item} for item in value]
                yield from self._array([{"prefixItems": items, "minItems": len(value), "maxItems": len(value)}])
            elif isinstance(value, str):
                spellings.append(strings.literal(self._lark, value))
            else:
                spellings.append(numbers.literal(value) if is_number(value) else json.dumps(value))
        yield from _plain(self._lark.regex("|".join(spellings)) if spellings else None)

    def _string(self, flat: list[Schema]) -> str | None:
        least, most = count_range(flat, "Length")
        if least > most:
            return None
        own = [node["pattern"] for node in flat if "pattern" in node]
        formats = filter(None, map(pattern_of_format, flat))
        conditions = [*map(self._matching, own), *(strings.matching(self._lark, one)[0] for one in formats)]
        if least or most < inf or not conditions:
            conditions.append(strings.of_length(self._lark, least, most))
        terminal = self._lark.terminal(" & ".join(conditions))
        if len(conditions) > 1:
            self._lark.intersections[terminal] = next(filter(None, [*own, *(one.get("format") for one in flat)]), "")
        return terminal

    def _matching(self, pattern: str) -> str:
        terminal, exact = strings.matching(self._lark, pattern)
        self._lark.extra_cost += cost.of_pattern(pattern)
        self.exact &= exact
        return terminal

    def _array(self, flat: list[Schema]) -> Iterator[_Option]:
        (least, most), parts = count_range(flat, "Items"), [item_schemas(node) for node in flat]
        if least > most:
            return
        listed = int(min(most, max((len(first) for first, _ in parts), default=0)))
        items = [self._rule([first[at] if at < len(first) else rest for first, rest in parts]) for at in range(listed)]
        other = self._rule([rest for _, rest in parts]) if most > listed else ""
        self._lark.extra_cost += (least + (most if most < inf else 0)) // 100

        def write(possible: set[str]) -> str:
            limit = next((at for at, item in enumerate([*items, other]) if item not in possible), most)
            head = [*items, other][: int(min(limit, max(1, listed)))]
            rest = repeated(f"COMMA {other}", max(0, least - len(head)), limit - len(head))
            for at, item in reversed(list(enumerate(head))):
                rest = self._lark.rule(f"{'COMMA ' * bool(at)}{item} {rest}") + "?" * (at >= least)
            return f"BRACKET {rest} END_BRACKET"

        yield _Option({*items[:least], *[other] * (least > listed)}, write)

    def _object(self, flat: list[Schema]) -> Iterator[_Option]:
        required = dict.fromkeys(key for node in flat for key in node.get("required", ()))
        names = required | dict.fromkeys(key for node in flat for key in node.get("properties", ()))
        naming = [node["propertyNames"] for node in flat if "propertyNames" in node]
        # Where schemas are merged, a key that one does not list may be another's.
        alone = sum("properties" in node or "required" in node for node in flat) == 1
        closed = (
            alone and any(node.get("properties") for node in flat) and not any(_OPENERS & one.keys() for one in flat)
        )
        free = []
        for way in () if closed else self._flattened(naming):
            if (constants := _constants(way)) is not None:
                names |= dict.fromkeys(key for key in constants if isinstance(key, str))
            elif "string" in _types(way) and (string := self._string(way)):
                self.exact &= not any(_BEYOND_A_GRAMMAR & node.keys() for node in way)
                free.append(string)
        listed = []
        for name in names:
            if self._bare_keys and not _BARE_KEY.fullmatch(name):
                raise OptionError(f"{self._document.where}: a tool call cannot spell the name {name!r:.40}")
            schemas = [schema for node in flat for schema in self._validator.member_schemas(node, name)]
            value = self._rule(schemas if self._fits(name, naming) else [False])
            listed.append(Member(self._lark.regex(strings.literal(self._lark, name)), value, name in required))
        others = list(self._other_members(flat, free, listed)) if free else []
        least, most = count_range(flat, "Properties")

        def write(possible: set[str]) -> str:
            known, unknown = ([one for one in members if one.value in possible] for members in (listed, others))
            rule, exact = objects.in_any_order(self._lark, known, unknown, least, most)
            self.exact &= exact
            self.may_repeat_keys |= bool(unknown)
            return rule

        if max(least, len(required)) <= most and (others or least <= len(listed)):
            yield _Option({member.value for member in listed if member.required}, write, len(listed))

    def _other_members(self, flat: list[Schema], free: list[str], listed: list[Member]) -> Iterator[Member]:
        lark, patterns = self._lark, {pattern for node in flat for pattern in node.get("patternProperties", ())}
        key = lark.terminal(" | ".join(free))
        if listed or patterns:
            key = f"{key} & {strings.plainly_spelled(lark)}"
        if listed:
            key += f" & ~{lark.terminal(' | '.join(member.key for member in listed))}"
        rest = [node.get("additionalProperties", True) for node in flat]
        if len(patterns) > 1 or not all(strings.matching(lark, pattern)[1] for pattern in patterns):
            self.exact = False
            yield Member(lark.terminal(key), self._rule([]))
            return
        for pattern in patterns:
            matched = [
                node.get("patternProperties", {}).get(pattern, one) for node, one in zip(flat, rest, strict=True)
            ]
            yield Member(lark.terminal(f"{key} & {self._matching(pattern)}"), self._rule(matched))
            key += f" & ~{self._matching(pattern)}"
        if not any(one is False for one in rest):
            yield Member(lark.terminal(key), self._rule(rest))


def _plain(symbol: str | None) -> list[_Option]:
    return [_Option(set(), lambda _: symbol)] if symbol else []


def _constants(nodes: list[Schema]) -> list[Any] | None:
    """The values that the first `const` or `enum` lists."""
    listing = next((node for node in nodes if "const" in node or "enum" in node), None)
    return None if listing is None else [listing["const"]] if "const" in listing else listing["enum"]


def _types(nodes: list[Schema]) -> list[str]:
    allowed = [as_list(node["type"]) for node in nodes if "type" in node]
    return [kind for kind in TYPES if all(kind in one or (kind == "integer" and "number" in one) for one in allowed)]
