"""Checks on the JSON-like data that callers hand in, each of which names the field at fault."""

from collections.abc import Mapping
from typing import Any, TypeVar

from sfumato.errors import PromptError
from sfumato.text.tokenizer import check_unicode

T = TypeVar("T")

_KINDS = {
    str: "a string",
    dict: "an object",
    list: "a list",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    type(None): "missing or null",
}
MAX_DEPTH = 100  # bounds recursion, for values that go into a prompt and for arguments that come out of a reply
_MAX_INTEGER_BITS = 10_000  # Python refuses to print integers of more than about 14,000 bits


class Signs(str):
    """Lone surrogates that stand for images. No valid text holds one, and no JSON gives this type."""


def plain(value: object, where: str) -> Any:
    """A copy of `value` in built-in JSON types, of bounded depth, in which no string can hold a marker's sign."""

    def copy(item: object, path: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise PromptError(f"{where} is nested more than {MAX_DEPTH} levels deep")
        if isinstance(item, Signs):
            return item
        if isinstance(item, str):
            check_unicode(item, path)
            return str.__str__(item)  # a subclass, such as an enum, may print as something else
        if isinstance(item, Mapping):
            fields = {}
            for key, field in item.items():
                name = expect(copy(key, f"a key of {path}", depth), str, f"a key of {path}")
                fields[name] = copy(field, child(path, name), depth + 1)
            return fields
        if isinstance(item, list | tuple):
            return [copy(element, f"{path}[{index}]", depth + 1) for index, element in enumerate(item)]
        if isinstance(item, int) and item.bit_length() > _MAX_INTEGER_BITS:
            raise PromptError(f"{path} is too large a number")
        if item is None or isinstance(item, int | float):
            return item
        raise PromptError(f"{path} must be JSON data, not {type(item).__name__}")

    return copy(value, where, 0)


def child(where: str, key: str) -> str:
    """The path of a field, on one line whatever the key holds."""
    return f"{where}.{key[:40]}" if key.isidentifier() else f"{where}[{key[:40]!r}]"


def expect(value: object, kind: type[T], where: str) -> T:
    if not isinstance(value, kind):
        found = _KINDS.get(type(value), type(value).__name__)
        raise PromptError(f"{where} must be {_KINDS[kind]}, but it is {found}")
    return value


def optional(value: object, kind: type[T], where: str) -> T:
    """As `expect`, but null gives the empty value of `kind`."""
    return kind() if value is None else expect(value, kind, where)


def objects(value: object, where: str) -> list[tuple[dict[str, Any], str]]:
    """The members of an optional list of objects, each with its path."""
    paths = ((item, f"{where}[{index}]") for index, item in enumerate(optional(value, list, where)))
    return [(expect(item, dict, path), path) for item, path in paths]
