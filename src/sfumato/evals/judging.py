"""Whether a reply is the expected one, and whether it fits a schema."""

import json
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from sfumato.errors import OptionError

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_NOT_JSON = object()


def matches(text: str, expected: str) -> bool:
    """The same text but for the space around it, or, where an object or a list is expected, the same JSON value."""
    if text.strip() == expected.strip():
        return True
    # Python takes 1 for True, and rounds long numbers.
    exact = dict.fromkeys(("parse_int", "parse_float"), lambda spelling: ("number", Decimal(spelling)))
    wanted = _value(expected, **exact)
    return isinstance(wanted, dict | list) and _value(text, **exact) == wanted


def validator(schema: dict[str, Any]) -> Callable[[str], bool]:
    """It shares no code with the grammar that enforces a schema, so it can tell when that fails."""
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    from sfumato.structured.grammar import read_schema

    schema = read_schema(schema)

    def follow_references(resource: Any, resolver: Any) -> None:
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            try:
                resolver.lookup(resource.contents["$ref"])
            except Unresolvable:
                raise OptionError(f"$ref {resource.contents['$ref']!r:.60} is not within the schema") from None
        for inner in resource.subresources():
            follow_references(inner, resolver.in_subresource(inner))

    if not isinstance(schema.get("$schema", ""), str):
        raise OptionError("not a valid schema: $schema must be a string")
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise OptionError(f"not a valid schema at {error.json_path}: {error.message:.200}") from None
    nothing: Registry[Any] = Registry()  # the default one would download references
    root = DRAFT202012.detect(schema).create_resource(schema)
    follow_references(root, nothing.resolver_with_root(root))
    checker = kind(schema, registry=nothing, format_checker=kind.FORMAT_CHECKER)

    def is_valid(text: str) -> bool:
        try:
            with _in_time():
                return (value := _value(text)) is not _NOT_JSON and checker.is_valid(value)
        except RecursionError:
            return False

    return is_valid


@contextmanager
def _in_time() -> Iterator[None]:
    """Patterns and `$ref` can take exponential time, and only a signal stops `re`."""

    def give_up(*_: object) -> None:
        raise OptionError("the schema takes over 2 s to check a reply; simplify its patterns")

    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return
    usual = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def _value(text: str, **parsers: Any) -> Any:
    """A code fence around it is allowed, as it is when a schema is enforced."""
    fenced = _FENCED.fullmatch(text.strip())
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=int, **parsers)  # int refuses NaN
    except (ValueError, ArithmeticError, RecursionError):
        return _NOT_JSON
