"""Checked values from transformers' JSON files. Raises OptionError; the caller knows which file to name."""

from collections.abc import Mapping, Sequence
from typing import Any

from sfumato.config import check_integer
from sfumato.errors import OptionError

Json = dict[str, Any]


def size(settings: Json, key: str, default: int | None = None) -> int:
    return check_integer(key, default if settings.get(key) is None else settings[key], 1, 1 << 24)


def flag(settings: Json, key: str, default: bool = False) -> bool:
    if not isinstance(value := settings.get(key, default), bool | None):
        raise OptionError(f"{key} must be true or false, not {value!r:.40}")
    return bool(value)


def section(parent: Json, key: str) -> Json:
    if not isinstance(found := parent.get(key), dict):
        raise OptionError(f"{key} is missing or is not an object")
    return found


def check_off(settings: Json, switches: Mapping[str, Sequence[object]], prefix: str = "") -> None:
    """Each key must be absent, or have one of the values listed for it."""
    for name, off in switches.items():
        if settings.get(name, off[0]) not in off:
            raise OptionError(f"{prefix}{name} = {settings[name]!r:.40} is not supported")


def check_heads(heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads or head_size % 2:
        raise OptionError(f"{heads} heads of size {head_size} cannot share {kv_heads} key/value heads")
