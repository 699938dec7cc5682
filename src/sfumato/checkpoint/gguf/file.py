"""Read a GGUF file, one tensor at a time."""

import os
import re
from pathlib import Path

import tokenizers
import torch

from sfumato.checkpoint.architecture import Architectures, named_in_keys
from sfumato.checkpoint.base import Checkpoint, Stored
from sfumato.checkpoint.files import blamed, opened
from sfumato.checkpoint.gguf.header import MAX_TENSORS, TYPES, Entry, Header, Keys, check_ranges, read_header, size_of
from sfumato.checkpoint.gguf.names import ROPE_DIVISORS, TensorNames
from sfumato.checkpoint.gguf.vocabulary import stop_ids_from_keys, tokenizer_from_keys
from sfumato.config import check_integer
from sfumato.errors import CheckpointError, OptionError
from sfumato.quant import STORED, Blocks, Weight, allocate, is_finite, take, unpack

MAX_PARTS = 1024
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class GgufFile(Checkpoint):
    """One file, or any part of a split one."""

    def __init__(self, path: Path, known: Architectures) -> None:
        self.path, self._known = path, known
        self.files: dict[Path, tuple[int, int]] = {}  # each part, with its size and age when it was opened
        self._entries: dict[str, tuple[Path, Entry]] = {}
        self.keys = self._open(path)
        with blamed(path):
            if (count := check_integer("split.count", self.keys.get("split.count", 1), 0, MAX_PARTS)) > 1:
                self.keys = self._open_parts(count)
            self.architecture = named_in_keys(self.keys, known)
            skips = self.architecture.gguf_skips
            self._entries = {name: found for name, found in self._entries.items() if not name.startswith(skips)}
            self._names, self.tensors = TensorNames(self.architecture.gguf_names), {}
            self._stand_ins = self.architecture.gguf_stand_ins(self._entries)
            self._entries |= {usual: self._entries[own] for usual, own in self._stand_ins.items()}
            shapes = {name: entry.shape for name, (_, entry) in self._entries.items()}
            self.config = self.architecture.config_from_keys(self.keys, shapes)
            for name, (_, entry) in self._entries.items():
                if (ours := self._names.in_folder(name)) and not self.architecture.is_unused(self.config, ours):
                    self.tensors[ours] = Stored(entry.shape, TYPES[entry.code])
            used = {ROPE_DIVISORS, *self._stand_ins.values()}
            if unknown := [name for name in shapes if name not in used and not self._names.in_folder(name)]:
                raise CheckpointError(f"{path} has an unexpected tensor {unknown[0]:.80}")
            if ROPE_DIVISORS in shapes:
                divisors = unpack(self._read(ROPE_DIVISORS), torch.float32)
                self.config = self.architecture.with_rope_divisors(self.config, divisors)
            self.defaults = self.architecture.defaults_from_keys(self.keys)
            self.stop_ids = stop_ids_from_keys(self.keys, self.config.vocab, self.architecture.stop_ids)

    def read(self, name: str) -> Weight:
        weight, order = self._read(self.stored_name(name)), self.architecture.gguf_row_order(self.config, name)
        return weight if order is None else take(weight, order.argsort())

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        with blamed(self.path):
            return tokenizer_from_keys(self.keys, self.config.vocab)

    def chat_template(self) -> str | None:
        return template if isinstance(template := self.keys.get("tokenizer.chat_template"), str) else None

    def stored_name(self, name: str) -> str:
        usual = self._names.in_gguf(name)
        return self._stand_ins.get(usual, usual)

    def _open(self, path: Path) -> Keys:
        with blamed(path):
            (keys, tensors), size = self._header(path)
            if "general.architecture" in keys:  # said first: a file of another model is wrong whatever its types
                named_in_keys(keys, self._known)
            check_ranges(tensors, size)
            if twice := [name for name in tensors if name in self._entries]:
                raise OptionError(f"the tensor {min(twice)!r:.80} is in an earlier part too")
            if len(self._entries) + len(tensors) > MAX_TENSORS:
                raise OptionError(f"with the earlier parts it passes the limit of {MAX_TENSORS:,} tensors")
        self._entries |= {name: (path, entry) for name, entry in tensors.items()}
        return keys

    def _open_parts(self, count: int) -> Keys:
        """Returns the keys of the first part, which speaks for all."""
        if not (named := _PART.fullmatch(self.path.name)) or int(named[2]) != count:
            raise OptionError(f"one of {count} parts of a split file, but not named like NAME-00001-of-{count:05}.gguf")
        first, *rest = (self.path.with_name(f"{named[1]}-{n + 1:05}-of-{count:05}{named[3]}") for n in range(count))
        self._entries.clear()
        keys = self._open(first)
        for part in rest:
            self._open(part)
        return keys

    def _read(self, name: str) -> Weight:
        path, (shape, code, offset) = self._entries[name]
        format = TYPES[code]
        flat = allocate((size_of(shape, format),))
        with blamed(path):
            self._fill(path, offset, flat.numpy().data)
        weight: Weight
        if format in _DTYPES:
            weight = flat.view(_DTYPES[format]).view(shape)
        else:
            weight = Blocks(format, flat.view(*shape[:-1], -1, STORED[format].bytes))
        if not is_finite(weight):
            raise CheckpointError(f"{path} is damaged: {name} holds NaN or infinity")
        return weight

    # Only these two touch a file. One that is still on the Hub has its own.

    def _header(self, path: Path) -> tuple[Header, int]:
        """With the size of the file."""
        with opened(path) as file:
            status = os.fstat(file.fileno())
            self.files[path] = _version(status)
            return read_header(file, status.st_size), status.st_size

    def _fill(self, path: Path, offset: int, target: memoryview) -> None:
        # Copied rather than mapped: touching a mapping of a file that has since shrunk would kill the process.
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(target) < len(target) or _version(os.fstat(file.fileno())) != self.files[path]:
                raise OptionError("the file changed while it was being read")


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
