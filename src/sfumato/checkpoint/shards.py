"""The tensors in a folder's safetensors files.

They are read with pread. From a mapping, all that had been read would stay resident until the file was closed.
"""

import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sfumato.checkpoint.files import MAX_JSON_BYTES, blamed, opened, read_json
from sfumato.checkpoint.settings import Json
from sfumato.errors import CheckpointError, OptionError

SINGLE, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
MAX_TENSORS, MAX_NAME, MAX_RANK = 500_000, 255, 8


class Tensors(Protocol):
    def get_tensor(self, name: str) -> Tensor: ...


class Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    file: Tensors | None  # open as long as any of its entries lives, since its header may have megabytes

    def read(self) -> Tensor:
        assert self.file is not None
        with blamed(self.path), _as_damage():
            tensor: Tensor = self.file.get_tensor(self.name)
        return tensor


def check_not_pickled(model: object, files: Collection[str]) -> None:
    if PICKLE in files and SINGLE not in files and INDEX not in files:
        once = f"`sfumato convert {shlex.quote(str(model))} NEW_FOLDER` converts it once"
        raise CheckpointError(f"{model} has its weights only as a pickle, which is never loaded; {once}")


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    return read_json(folder / INDEX, _listed)


def list_tensors(folder: Path, list_shard: Callable[[Path], list[Entry]]) -> dict[str, Entry]:
    """Every shard is checked to be present and whole."""
    entries: dict[str, Entry] = {}
    for shard in shard_names(folder):
        for entry in list_shard(folder / shard):
            if entry.name in entries:
                raise CheckpointError(f"{entry.name} is in both {entries[entry.name].path} and {shard}")
            entries[entry.name] = entry
        if len(entries) > MAX_TENSORS:
            raise CheckpointError(f"{folder} has more than {MAX_TENSORS:,} tensors")
    return entries


def list_shard(path: Path) -> list[Entry]:
    with opened(path) as raw, _as_damage():
        header_length(raw, path.stat().st_size)
        file = safe_open(path, "pt", backend="pread")
        parts = ((name, file.get_slice(name)) for name in file.offset_keys())
        return [check_entry(Entry(name, one.get_dtype(), tuple(one.get_shape()), path, file)) for name, one in parts]


def header_length(file: BinaryIO, size: int) -> int:
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise ValueError(f"its header runs past its {size:,} bytes")
    if length > MAX_JSON_BYTES:
        raise OptionError(f"its header is larger than {MAX_JSON_BYTES >> 20} MiB")
    return length


def check_entry(entry: Entry) -> Entry:
    if not _is_name(entry.name) or len(entry.shape) > MAX_RANK:
        limits = f"a name may have {MAX_NAME} printable characters, and a shape {MAX_RANK} dimensions"
        raise ValueError(f"the header's entry for {entry.name!r:.100} is malformed: {limits}")
    return entry


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{repr(str(error))[1:-1]:.200}") from None  # it may quote a name from the file


def _listed(index: Json) -> list[str]:
    if not isinstance(index.get("weight_map"), dict):
        raise OptionError("weight_map is missing")
    for name in index["weight_map"].values():
        if not _is_name(name) or name in (".", "..") or "/" in name or "\\" in name or ":" in name:
            raise OptionError(f"the shard {name!r:.80} is not a file in the same folder")
    return sorted(set(index["weight_map"].values()))


def _is_name(name: object) -> bool:
    """Names are quoted in errors as they are."""
    return isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()
