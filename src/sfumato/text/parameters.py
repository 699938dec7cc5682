"""What a tool's JSON Schema says of its parameters' types, however it is spelled.

A schema is read as a list of options. An option is a schema with at most one `type`, and with no reference, `const` or
combination at its top. Nothing is refused here: what cannot be understood allows any value.
"""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from sfumato.text.fields import MAX_DEPTH

Option = dict[str, Any]

_KIND_OF = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALIASES = {kind.__name__: name for kind, name in _KIND_OF.items()} | {"tuple": "array"}
KINDS = {*_KIND_OF.values(), "null"}
_DEFINITIONS = ("$defs", "definitions")
_SPELLINGS = {"$ref", "allOf", "anyOf", "oneOf", "const", "if", "then", "else", "discriminator", *_DEFINITIONS}
_MEMBERS = {
    "object": ("properties", "additionalProperties", "patternProperties", "propertyNames"),
    "array": ("prefixItems", "items"),
}
_CHILDREN = (*_MEMBERS["object"], *_MEMBERS["array"])
_MAX_HOPS = 32  # references and combinations that lead to one another with no value in between
_MAX_GROWTH = 65_536  # characters that writing out references may add
_WORK_A_CHARACTER = 32


def kind_of(value: object) -> str:
    return _KIND_OF.get(type(value), "null")


def kind(option: Option) -> str:
    """One of JSON Schema's types, or "" for any."""
    name = str(option.get("type")).lower()
    return name if name in KINDS else _ALIASES.get(name, "")


class Parameters:
    """One tool's schema. It is read only as far as it is asked about, so a recursive one serves at any depth."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self.root = schema
        self._read: dict[int, tuple[object, list[Option]]] = {}  # holding a schema keeps its id from being reused
        self._work = 0

    def options(self, schema: object) -> list[Option]:
        """For the root, or a schema inside it."""
        return self._options(schema, 0) or [{}]

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the properties, at any depth."""
        return frozenset(name for schema in _objects(self.root) for name in mapping(schema, "properties"))

    def written_out(self) -> dict[str, Any]:
        """Without references, with `nullable` for a null, and with `anyOf` only for a true choice.

        A recursive type is shown inside itself once. If that is too large it is not, and then ever less depth is shown.
        """
        size = self._size
        room = min(32 * size, 2 * size + _MAX_GROWTH)
        attempts = [(2, MAX_DEPTH, 2 * size + room // 8), *((1, depth, room) for depth in (MAX_DEPTH, 8, 5, 3, 2, 1))]
        for attempt in attempts:
            try:
                return _Writer(self, *attempt).write(self.root, ())
            except OverflowError:
                continue
        names = {name: one for option in self.options(self.root) for name, one in mapping(option, "properties").items()}
        return {"type": "object", "properties": {name: _outline(self.options(one)) for name, one in names.items()}}

    @cached_property
    def _size(self) -> int:
        return len(json.dumps(self.root, ensure_ascii=False))

    def _options(self, schema: object, hops: int) -> list[Option]:
        if not isinstance(schema, dict) or hops > _MAX_HOPS:
            return [{}]
        if id(schema) not in self._read:
            self._read[id(schema)] = schema, []  # a schema that is one of its own options gains nothing by that
            self._read[id(schema)] = schema, self._combined(schema, hops + 1)
        return self._read[id(schema)][1]

    def _combined(self, schema: dict[str, Any], hops: int) -> list[Option]:
        options = _own(schema)
        parts = [self._target(schema["$ref"])] if isinstance(schema.get("$ref"), str) else []
        for part in [*parts, *listed(schema, "allOf")]:
            options = self._both(options, self._options(part, hops))
        for key in ("anyOf", "oneOf"):
            choices = [option for part in listed(schema, key) for option in self._options(part, hops)]
            if any(option.keys() & {"type", "enum"} for option in choices):  # others only say which keys are required
                options = self._both(options, _gathered(choices))
        conditional: dict[str, dict[str, list[object]]] = {}  # properties that only a condition brings
        known = {name for one in options for name in mapping(one, "properties")} if "if" in schema else set()
        for option in [one for key in ("then", "else") for one in self._options(schema.get(key), hops)]:
            for name, one in mapping(option, "properties").items():
                if name not in known:
                    conditional.setdefault(name, {"anyOf": []})["anyOf"].append(one)
        if conditional:
            options = self._both(options, [{"type": "object", "properties": conditional}])
        if schema.get("nullable") is True and all(kind(option) != "null" for option in options):
            options = [*options, {"type": "null"}]
        return options

    def _both(self, ours: list[Option], theirs: list[Option]) -> list[Option]:
        """Choices multiply when they are combined, so the work is held in proportion to the schema."""
        work = len(ours) * sum(map(_weight, theirs)) + len(theirs) * sum(map(_weight, ours))
        if self._work + work > _WORK_A_CHARACTER * self._size:
            return ours
        self._work += work
        return [both for one in ours for other in theirs if (both := _merged(one, other)) is not None] or ours

    def _target(self, reference: str) -> object:
        """A schema that was pasted into another keeps its definitions, so a pointer that misses is tried by name."""
        address, _, pointer = unquote(reference).partition("#")
        steps = [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")]
        found: object = self._named.get(address) if address else self.root
        for step in steps[1:]:
            if isinstance(found, list) and step.isdecimal() and len(step) < 9 and int(step) < len(found):
                found = found[int(step)]
            else:
                found = found.get(step) if isinstance(found, dict) else None
        return self._named.get(steps[-1]) if found is None or steps[0] else found

    @cached_property
    def _named(self) -> dict[str, object]:
        named: dict[str, object] = {}
        for schema in _objects(self.root):
            labels = {str(schema[key]).lstrip("#"): schema for key in ("$id", "$anchor") if key in schema}
            for name, one in (mapping(schema, "$defs") | mapping(schema, "definitions") | labels).items():
                named[name] = one if named.get(name, one) == one else None
        return named


class _Writer:
    def __init__(self, parameters: Parameters, visits: int, depth: int, room: int) -> None:
        """Raises OverflowError once it has written about `room` characters."""
        self._parameters, self._visits, self._depth, self._room = parameters, visits, depth, room

    def write(self, schema: object, path: tuple[int, ...]) -> dict[str, Any]:
        options = self._parameters.options(schema)
        self._spend(len(options))
        present = [option for option in options if kind(option) != "null"] or options[:1]
        written = [self._option(option, path) for option in present]
        nullable = {"nullable": True} if len(present) < len(options) else {}
        if len(written) == 1:
            return written[0] | nullable
        choice = _outline(present) | nullable
        if isinstance(schema, dict) and "description" in schema:
            choice["description"] = schema["description"]
        elif all(one.get("description") == written[0].get("description") for one in written):
            choice |= {key: value for key, value in written[0].items() if key == "description"}
        for one in written:
            if one.get("description") == choice.get("description"):
                one.pop("description", None)
        detailed = any(one.keys() & {"description", "enum", *_CHILDREN} for one in written)
        return choice | ({"anyOf": written} if detailed else {})

    def _option(self, option: Option, path: tuple[int, ...]) -> dict[str, Any]:
        children = {key: option[key] for key in _CHILDREN if isinstance(option.get(key), dict | list)}
        written = {key: value for key, value in option.items() if key not in children}
        self._spend(len(json.dumps(written, ensure_ascii=False)))
        identity = id(next(iter(children.values()), None))  # the same wherever a definition is used
        if path.count(identity) >= self._visits or len(path) > self._depth:
            return {key: value for key, value in written.items() if key != "required"}
        path = (*path, identity)
        for key, child in children.items():
            if isinstance(child, list):
                written[key] = [self.write(one, path) for one in child] if key == "prefixItems" else child
            elif key in ("properties", "patternProperties"):
                self._spend(sum(map(len, child)))
                written[key] = {name: self.write(one, path) for name, one in child.items()}
            else:
                written[key] = self.write(child, path)
        return written

    def _spend(self, characters: int) -> None:
        self._room -= characters
        if self._room < 0:
            raise OverflowError


def mapping(schema: dict[str, Any], key: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(key), dict) else {}


def listed(schema: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _own(schema: dict[str, Any]) -> list[Option]:
    """The options that a schema has before any other is combined with it."""
    own = {key: value for key, value in schema.items() if key not in _SPELLINGS}
    if own.get("nullable") is True:
        del own["nullable"]
    if "const" in schema:
        own["enum"] = [schema["const"]]
    if isinstance(own.get("items"), list):  # a tuple, as drafts before 2020 spell it
        own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", None)
    if own.get("type") and not isinstance(own["type"], list):
        return [own]
    values = listed(own, "enum")
    implied = [*map(kind_of, values)] or [name for name, keys in _MEMBERS.items() if own.keys() & keys]
    names = [kind({"type": "null" if name is None else name}) for name in listed(own, "type") or implied]
    own.pop("type", None)
    options = []
    for name in dict.fromkeys(names) if all(names) else ():
        foreign = {key for other, keys in _MEMBERS.items() if other != name for key in keys}
        option = {key: value for key, value in own.items() if key not in foreign} | {"type": name}
        if values:
            option["enum"] = [one for one in values if name == kind_of(one) or (name, type(one)) == ("number", int)]
        if option.get("enum") != [] or name == "null":
            options.append(option)
    return options or [own]


def _merged(one: Option, other: Option) -> Option | None:
    """What fits both, or None if nothing does. Where both have a description, it is that of `one`."""
    both, kinds = other | one, {kind(one), kind(other)} - {""}
    if kinds == {"integer", "number"}:
        both["type"] = "integer"
    elif len(kinds) > 1:
        return None
    if listed(one, "enum") and listed(other, "enum"):
        allowed = set(map(repr, other["enum"]))
        if not (shared := [value for value in one["enum"] if repr(value) in allowed]):
            return None
        both["enum"] = shared
    if listed(one, "required") and listed(other, "required"):
        both["required"] = list(dict.fromkeys(map(str, [*other["required"], *one["required"]])))
    if "properties" in one and "properties" in other:
        ours, theirs = mapping(one, "properties"), mapping(other, "properties")
        shared_names = ours.keys() & theirs.keys()
        both["properties"] = theirs | ours | {name: {"allOf": [ours[name], theirs[name]]} for name in shared_names}
    for key in ("items", "additionalProperties"):
        if mapping(one, key) and mapping(other, key):
            both[key] = {"allOf": [one[key], other[key]]}
    return both


def _gathered(options: list[Option]) -> list[Option]:
    """Constants of one type become one enum, unless each has a description to show."""
    enums: dict[str, Option] = {}
    gathered = []
    for option in {id(option): option for option in options}.values():
        if not listed(option, "enum") or "description" in option:
            gathered.append(option)
        elif kind(option) in enums:
            enums[kind(option)]["enum"] += option["enum"]
        else:
            gathered.append(enums.setdefault(kind(option), option | {"enum": [*option["enum"]]}))
    for option in enums.values():
        option["enum"] = list({repr(value): value for value in option["enum"]}.values())
    return gathered


def _outline(options: list[Option]) -> dict[str, Any]:
    kinds = list(dict.fromkeys(map(kind, options)))
    return {"type": kinds if len(kinds) > 1 else kinds[0]} if all(kinds) else {}


def _weight(option: Option) -> int:
    return 8 + len(option) + sum(len(value) for value in option.values() if isinstance(value, dict | list))


def _objects(value: object) -> Iterator[dict[str, Any]]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
