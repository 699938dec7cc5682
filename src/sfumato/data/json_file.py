"""Reads a file that holds one JSON value, such as a schema."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from sfumato.data.files import read_text
from sfumato.errors import DataError


def read_json(path: Path) -> Any:
    if not (text := read_text(path)).strip():
        raise DataError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_constant=_refuse_constant)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    except json.JSONDecodeError as error:
        cause = error.msg[0].lower() + error.msg[1:].removesuffix(" at").removesuffix(" starting")
        raise DataError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {cause}") from None
    except RecursionError:
        raise DataError(f"{path} is nested too deeply") from None
    except ValueError:
        raise DataError(f"{path} holds too large a number") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Keeping the last would drop a question or a property without a word."""
    if len(fields := dict(pairs)) < len(pairs):
        raise DataError(f"an object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} twice")
    return fields


def _refuse_constant(spelling: str) -> None:
    raise DataError(f"{spelling} is not a JSON number")
