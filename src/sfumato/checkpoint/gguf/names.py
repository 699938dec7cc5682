"""Translate tensor names between GGUF and a Hugging Face folder."""

import re
from collections.abc import Mapping

EMBEDDING = "token_embd.weight"
ROPE_DIVISORS = "rope_freqs.weight"  # the one tensor that is a setting

_NUMBER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]*)(?=\.)")


class TensorNames:
    def __init__(self, to_folder: Mapping[str, str]) -> None:
        self._to_folder, self._to_gguf = to_folder, {ours: theirs for theirs, ours in to_folder.items()}

    def in_folder(self, name: str) -> str | None:
        """None for a tensor that this architecture does not have."""
        return _translated(name, self._to_folder)

    def in_gguf(self, name: str) -> str:
        return _translated(name, self._to_gguf) or name


def _translated(name: str, table: Mapping[str, str]) -> str | None:
    pattern = None if "{}" in name else table.get(_NUMBER.sub("{}", name))
    return pattern and pattern.format(*_NUMBER.findall(name))
