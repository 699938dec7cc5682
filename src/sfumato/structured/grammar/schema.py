"""Reads a user's JSON Schema: its wrapper, its limits, its references, and whether each keyword is well formed."""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard
from urllib.parse import unquote

from sfumato.errors import OptionError
from sfumato.structured.grammar.formats import pattern_of_format
from sfumato.text.fields import MAX_DEPTH, child, plain

Schema = dict[str, Any]
Node = Schema | bool  # any part of one
MAX_BYTES = 1 << 18
MAX_COUNT = 100_000  # for a bound on the length of a string, an array or an object
MAX_REFERENCES = 100  # to follow, on the shortest way to any part of a schema
TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_COUNTS = [f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples", "example")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "definitions"}
_UNSUPPORTED = {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
_CONDITIONS = ("not", "if", "then", "else")
_HOLD_ONE = ("items", "additionalItems", "contains", "additionalProperties", "propertyNames", *_CONDITIONS)
_HOLD_LIST = ("prefixItems", "allOf", "anyOf", "oneOf")
_HOLD_MAP = ("properties", "patternProperties", "dependentSchemas", "dependentRequired", "dependencies")


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_KEYWORDS: dict[str, tuple[str, Callable[[Any], bool]]] = {  # those that constrain, and what each must be
    "type": (f"one of {', '.join(TYPES)}", lambda value: all(name in TYPES for name in as_list(value))),
    "const": ("a value", lambda value: True),
    "required": ("a list of names", _are_names),
    "uniqueItems": ("true or false", lambda value: isinstance(value, bool)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    **dict.fromkeys(("minimum", "maximum"), ("a number", is_number)),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), ("a number", lambda one: isinstance(one, int | float))),
    **dict.fromkeys(("pattern", "format", "$ref"), ("a string", lambda value: isinstance(value, str))),
    **dict.fromkeys(_COUNTS, ("a count", lambda value: is_number(value) and value >= 0 and value % 1 == 0)),
    **dict.fromkeys(_HOLD_ONE, ("a schema", lambda value: isinstance(value, dict | bool))),
    "items": ("a schema", lambda value: isinstance(value, dict | bool | list)),
    **dict.fromkeys(("enum", *_HOLD_LIST), ("a list", lambda value: isinstance(value, list))),
    **dict.fromkeys(_HOLD_MAP, ("an object", lambda value: isinstance(value, dict))),
}


def read_schema(schema: Any, where: str = "schema") -> Schema:
    """A mapping or its JSON text, bare or in OpenAI's wrappers."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where} cannot be read: {error!s:.200}") from None
    schema = _unwrapped(plain(schema, where))
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise OptionError(f"{where} must be a JSON Schema object or a type, not {schema!r:.40}")
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except ValueError:
        raise OptionError(f"{where} holds NaN or infinity, which JSON does not have") from None
    if size > MAX_BYTES:
        largest = max(schema, key=lambda key: len(json.dumps(schema[key])))
        raise OptionError(f"{where} has {size:,} bytes, most of them in {largest!r:.40}; the limit is {MAX_BYTES:,}")
    strange = [key for key in schema if key not in _ANNOTATIONS and not key.startswith(("$", "x-", "content"))]
    if strange and not constraints(schema) and strange != ["format"]:
        raise OptionError(f"{where} constrains nothing: {strange[0]!r:.40} is no keyword. Is it an example of a value?")
    _check_references(schema, where)
    return schema


def constraints(node: Schema) -> Schema:
    """Without its annotations. A format that is not known is only a label."""
    own = {key: value for key, value in node.items() if key != "format" and (key in _KEYWORDS or key in _UNSUPPORTED)}
    return own | {"format": pattern} if (pattern := pattern_of_format(node)) else own


def is_leaf(node: Schema) -> bool:
    return node.keys().isdisjoint(_HOLD_ONE + _HOLD_LIST + _HOLD_MAP)


def _unwrapped(schema: Any) -> Any:
    while isinstance(schema, dict):
        inner = schema.get("json_schema", schema.get("schema"))
        if not isinstance(inner, dict | bool) or (schema.get("type") != "json_schema" and constraints(schema)):
            break
        schema = inner
    return schema


def _check_references(schema: Schema, where: str) -> None:
    """Breadth first, so that recursion is no deeper than it must be."""
    reached, seen = [schema], {id(schema)}
    for _ in range(MAX_REFERENCES + 1):
        unread: list[Any] = reached
        reached = []
        while unread:
            node = unread.pop()
            if isinstance(node, dict):
                target = _target(schema, node.get("$ref"))
                if isinstance(target, dict) and id(target) not in seen:
                    seen.add(id(target))
                    reached.append(target)
                parts = [part for key, part in node.items() if key not in _DATA + _MAPS]
                node = [*parts, *(list(part.values()) for key in _MAPS[:2] if isinstance(part := node.get(key), dict))]
            if isinstance(node, list):
                fresh = [part for part in node if not isinstance(part, dict) or id(part) not in seen]
                seen.update(id(part) for part in fresh if isinstance(part, dict))
                unread += fresh
        if not reached:
            return
    raise OptionError(f"{where} is nested more than {MAX_REFERENCES} levels deep through $ref")


def _target(node: Any, reference: object) -> object:
    """None for what is no pointer into the schema."""
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    for key in unquote(reference).split("/")[1 : MAX_DEPTH + 2]:
        if isinstance(node, list):
            node = node[int(key)] if re.fullmatch("[0-9]{1,6}", key) and int(key) < len(node) else None
        else:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


class Document:
    """A schema in which every part that can be reached is well formed, and every `$ref` leads somewhere."""

    def __init__(self, root: Schema, where: str) -> None:
        self.root, self.where = root, where
        self.targets: dict[str, Node] = {}  # of each `$ref`
        self.nodes: list[Schema] = []
        anchors, seen = dict(_anchors(root)) | {"#": root}, set()
        unread: list[tuple[Any, str]] = [(root, where)]
        while unread:
            node, path = unread.pop()
            if not isinstance(node, dict | bool):
                raise OptionError(f"{path} must be a schema, not {node!r:.40}")
            if isinstance(node, bool) or id(node) in seen:
                continue
            seen.add(id(node))
            self.nodes.append(node)
            _check_keywords(node, path)
            unread += _parts(node, path)
            if (reference := node.get("$ref")) is not None:
                if (target := anchors.get(reference, _target(root, reference))) is None:
                    raise OptionError(f"{path}.$ref must point within the schema, not to {reference!r:.60}")
                unread.append((target, f"{where}[{reference[:60]!r}]"))
                self.targets[reference] = unread[-1][0]


def _anchors(root: Schema) -> Iterator[tuple[str, Schema]]:
    unread: list[Any] = [root]
    while unread:
        if isinstance(node := unread.pop(), dict):
            if isinstance(name := node.get("$anchor"), str):
                yield f"#{name}", node
            unread += node.values()
        elif isinstance(node, list):
            unread += node


def _check_keywords(node: Schema, path: str) -> None:
    for key, value in node.items():
        if key in _UNSUPPORTED:
            raise OptionError(f"{path}.{key} is not supported")
        if key in _KEYWORDS and not _KEYWORDS[key][1](value):
            raise OptionError(f"{path}.{key} must be {_KEYWORDS[key][0]}, not {value!r:.40}")
        if key in _COUNTS and value > MAX_COUNT:
            raise OptionError(f"{path}.{key} is {value!r:.40}; the limit is {MAX_COUNT:,}")


def _parts(node: Schema, path: str) -> Iterator[tuple[Any, str]]:
    for key, value in node.items():
        if key in _HOLD_MAP:
            members = (one for one in value.items() if not (key.startswith("depend") and _are_names(one[1])))
            yield from ((member, child(f"{path}.{key}", name)) for name, member in members)
        elif key in _HOLD_LIST or (key == "items" and isinstance(value, list)):
            yield from ((member, f"{path}.{key}[{index}]") for index, member in enumerate(value))
        elif key in _HOLD_ONE:
            yield value, f"{path}.{key}"


def item_schemas(node: Schema) -> tuple[list[Node], Node]:
    """For an array's first items, and for the rest. Before 2020, a list in `items` stood for `prefixItems`."""
    if isinstance(items := node.get("items", True), list):
        return items, node.get("additionalItems", True)
    return node.get("prefixItems", []), items


def bounds(node: Schema, end: str) -> Iterator[tuple[float, bool]]:
    """Each "minimum" or each "maximum", and whether it is exclusive. OpenAPI 3.0 says that with a flag."""
    exclusive = node.get(f"exclusive{end.title()}")
    if end in node:
        yield node[end], exclusive is True
    if is_number(exclusive):
        yield exclusive, True


def count_range(nodes: list[Schema], what: str) -> tuple[int, float]:
    """What all of them allow of "Length", "Items", "Properties" or "Contains"."""
    least = max((int(node.get(f"min{what}", 0)) for node in nodes), default=0)
    return least, min((int(node[f"max{what}"]) for node in nodes if f"max{what}" in node), default=math.inf)
