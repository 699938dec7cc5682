"""Checked values from GGUF's keys. Raises OptionError; the caller knows which file to name."""

from collections.abc import Mapping, Sequence

from sfumato.checkpoint.architecture import Shapes
from sfumato.checkpoint.gguf.header import Keys
from sfumato.checkpoint.gguf.names import EMBEDDING
from sfumato.checkpoint.settings import check_off
from sfumato.config import check_integer, check_number
from sfumato.errors import OptionError

FILE_TYPES = {"q4_0": 2, "q8_0": 7, "q4_k_m": 15, "q5_k_m": 17, "q6_k": 18}  # llama.cpp's numbers, a mere label


class OwnKeys:
    """The keys whose names begin with the architecture's."""

    def __init__(self, keys: Keys, architecture: str) -> None:
        self.prefix = f"{architecture}."
        self.values = {key.removeprefix(self.prefix): keys[key] for key in keys if key.startswith(self.prefix)}

    def check_off(self, switches: Mapping[str, Sequence[object]]) -> None:
        check_off(self.values, switches, self.prefix)

    def integer(self, name: str, default: int | None = None, most: int = 1 << 24) -> int:
        return check_integer(self.prefix + name, self._get(name, default), 1, most)

    def count(self, name: str, most: int = 1 << 24) -> int:
        """Of something that a model may lack."""
        return check_integer(self.prefix + name, self._get(name, 0), 0, most)

    def flags(self, name: str, layers: int) -> tuple[bool, ...]:
        each = self.values.get(name)
        if not isinstance(each, list) or len(each) != layers or any(one not in (0, 1) for one in each):
            raise OptionError(f"{self.prefix}{name} must list true or false for each of the {layers} layers")
        return tuple(map(bool, each))

    def number(self, name: str, low: float, high: float, default: float | None = None) -> float:
        return check_number(self.prefix + name, self._get(name, default), low, high)

    def shared(self, name: str, layers: Sequence[bool], default: int | None = None) -> int:
        """A size that is given once or for each layer, and that must be the same in the chosen `layers`."""
        key = self.prefix + name
        if not isinstance(each := self.values.get(name), list):
            return self.integer(name, default)
        if len(each) != len(layers):
            raise OptionError(f"{key} has {len(each):,} entries for {len(layers)} layers")
        first, *rest = [size for size, chosen in zip(each, layers, strict=True) if chosen] or each[:1]
        if any(size != check_integer(key, first, 1, 1 << 24) for size in (first, *rest)):
            raise OptionError(f"{key} differs between layers of one kind, which is not supported")
        return int(first)

    def head_size(self, suffix: str = "", default: int | None = None) -> int:
        size = self.integer(f"attention.key_length{suffix}", default)
        for name in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
            if (value := self.values.get(name, size)) != size:
                raise OptionError(
                    f"{self.prefix}{name} = {value!r:.40} is not supported: it must be the key length, {size}"
                )
        return size

    def vocab(self, shapes: Shapes) -> int:
        if EMBEDDING not in shapes:
            raise OptionError(f"it lacks tensor {EMBEDDING}")
        rows = check_integer("the number of rows in the embedding", shapes[EMBEDDING][0], 1, 1 << 24)
        if (stated := self.values.get("vocab_size", rows)) != rows:
            raise OptionError(f"{self.prefix}vocab_size is {stated!r:.40}, but the embedding has {rows} rows")
        return rows

    def _get(self, name: str, default: float | None) -> object:
        if (value := self.values.get(name, default)) is None:
            raise OptionError(f"the key {self.prefix}{name} is missing")
        return value


def with_prefix(own: Keys, architecture: str) -> Keys:
    """The inverse of `OwnKeys`, with the keys that every file begins with."""
    keys = {"general.architecture": architecture, "general.type": "model", "general.quantization_version": 2}
    return keys | {f"{architecture}.{key}": value for key, value in own.items()}
