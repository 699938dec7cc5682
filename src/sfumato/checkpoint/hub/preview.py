"""Open a model where it lies on the Hub, with the readers that will load it. What they refuse is never downloaded."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from sfumato.checkpoint.architecture import Architectures
from sfumato.checkpoint.base import Checkpoint, check_tensors
from sfumato.checkpoint.files import MAX_JSON_BYTES, blamed, check_size, json_object
from sfumato.checkpoint.folder import MAX_TOKENIZER_BYTES, TOKENIZER, Folder
from sfumato.checkpoint.gguf.file import GgufFile
from sfumato.checkpoint.gguf.header import PLAIN_BYTES, Header, read_header
from sfumato.checkpoint.hub.transfer import RemoteFile
from sfumato.checkpoint.shards import FLOATS, Entry, check_entry, header_length
from sfumato.errors import CheckpointError

_GGUF_READ_AHEAD, _SHARD_READ_AHEAD = 8 << 20, 1 << 17


def preview_folder(
    name: str, settings: list[RemoteFile], files: Mapping[str, RemoteFile], known: Architectures
) -> tuple[Checkpoint, list[RemoteFile], int | None]:
    """The model without its weights, its shards among `files`, and the bytes of its text weights if quantised."""
    shards: list[RemoteFile] = []
    sizes: dict[str, int] = {}

    def list_shard(path: Path) -> list[Entry]:
        with blamed(path):
            if path.name not in files:
                raise FileNotFoundError
            shards.append(files[path.name])
            listed = _shard_header(shards[-1], path)
        sizes.update({entry.name: size for entry, size in listed})
        return [entry for entry, _ in listed]

    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            for file in settings:
                with blamed(folder / file.name):
                    check_size(file.size, MAX_TOKENIZER_BYTES if file.name == TOKENIZER else MAX_JSON_BYTES)
                    if file.name != TOKENIZER:  # too large to fetch twice; `Download.fetch` checks it
                        (folder / file.name).write_bytes(b"".join(file.stream(0, file.size)))
            checkpoint = Folder(folder, known, list_shard)
            check_tensors(checkpoint)
            checkpoint.chat_template()
            with blamed(folder):
                checkpoint.architecture.defaults_for(name, checkpoint.defaults)
        except CheckpointError as error:
            raise type(error)(str(error).replace(str(folder), name)) from None
    plain = all(stored.format.upper() in FLOATS for stored in checkpoint.tensors.values())
    text = sum(size for tensor, size in sizes.items() if not checkpoint.architecture.ignores(tensor))
    return checkpoint, shards, None if plain else text


def preview_gguf(parts: list[RemoteFile], known: Architectures) -> tuple[Checkpoint, int | None]:
    """The model without its weights, and their bytes if they are quantised."""
    checkpoint = _RemoteGguf(parts, known)
    check_tensors(checkpoint)
    checkpoint.tokenizer()
    plain = all(stored.format in PLAIN_BYTES for stored in checkpoint.tensors.values())
    return checkpoint, None if plain else sum(part.size for part in parts)


class _RemoteGguf(GgufFile):
    def __init__(self, parts: list[RemoteFile], known: Architectures) -> None:
        self._parts = {Path(part.repository, part.name): part for part in parts}
        super().__init__(next(iter(self._parts)), known)

    def _header(self, path: Path) -> tuple[Header, int]:
        if (part := self._parts.get(path)) is None:
            raise FileNotFoundError
        return read_header(io.BufferedReader(_Ranges(part), _GGUF_READ_AHEAD), part.size), part.size

    def _fill(self, path: Path, offset: int, target: memoryview) -> None:
        target[:] = b"".join(self._parts[path].stream(offset, offset + len(target)))


def _shard_header(shard: RemoteFile, path: Path) -> list[tuple[Entry, int]]:
    """Each tensor with its bytes. The safetensors library reads only files on disk."""
    file = io.BufferedReader(_Ranges(shard), _SHARD_READ_AHEAD)
    length = header_length(file, shard.size)
    header, listed, tensors = json_object(file.read(length)), [], _RemoteTensors(shard)
    header.pop("__metadata__", None)
    for name, about in header.items():
        match about:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(end)]} if all(
                type(size) is int and size >= 0 for size in shape
            ):
                listed.append((check_entry(Entry(name, dtype, tuple(shape), path, tensors)), end - start))
                tensors.places[name] = listed[-1][0], 8 + length + start, 8 + length + end
            case _:
                raise ValueError(f"the header's entry for {name!r:.100} is malformed")
    if (described := 8 + length + sum(size for _, size in listed)) != shard.size:
        raise ValueError(f"it has {shard.size:,} bytes, and its header describes {described:,}")
    return listed


class _RemoteTensors:
    """Fetches single tensors of a shard, where the rest of it is not wanted."""

    def __init__(self, shard: RemoteFile) -> None:
        self._shard, self.places = shard, dict[str, tuple[Entry, int, int]]()

    def get_tensor(self, name: str) -> torch.Tensor:
        entry, start, end = self.places[name]
        if entry.dtype not in FLOATS or end - start != math.prod(entry.shape) * FLOATS[entry.dtype].itemsize:
            raise ValueError(f"{name} is not a tensor of plain values")
        content = bytearray().join(self._shard.stream(start, end))
        return torch.frombuffer(content, dtype=FLOATS[entry.dtype]).view(entry.shape)


class _Ranges(io.RawIOBase):
    """A file on the Hub, of which each read is one request. Nothing goes into the cache."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, target: memoryview) -> int:  # type: ignore[override]
        content = b"".join(self._file.stream(self._at, min(self._file.size, self._at + len(target))))
        target[: len(content)] = content
        self._at += len(content)
        return len(content)
