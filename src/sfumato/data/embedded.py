"""Data that a row holds as text, as every cell of a CSV file does."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from sfumato.errors import PromptError
from sfumato.text.fields import plain

_MAX_LITERAL = 1 << 20  # characters; Python's parser takes hundreds of bytes for each


def parsed(value: Any, name: str) -> Any:
    """A string is JSON, or the Python literal that pandas and some public sets write in its place."""
    if not isinstance(value, str):
        return value
    try:
        data = json.loads(value)
    except (ValueError, RecursionError) as error:
        if (data := _literal(value.strip())) is None:
            raise PromptError(f"{name} is not valid JSON: {error}") from None
    return plain(data, name)


def maybe_parsed(value: Any) -> Any:
    """The list or object that a string spells, or else the value itself."""
    with suppress(PromptError):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            return parsed(value, "it")
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _literal(text: str) -> Any:
    if not text.startswith(("[", "{")) or len(text) > _MAX_LITERAL:
        return None
    quietly = warnings.catch_warnings(action="ignore")  # an escape such as \d is kept as written, with a warning
    with quietly, suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return None
