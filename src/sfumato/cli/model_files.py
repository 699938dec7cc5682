"""What a command must know of its model before loading it: whether the user chose it, and which files it is."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from sfumato.errors import CheckpointError

_SUFFIXES = (".json", ".jinja", ".safetensors")  # of what is read from the folder of a model or an adapter


def is_fallback(model: str | None) -> bool:
    """Whether `mini` will answer only because no model was named or pulled."""
    from sfumato.checkpoint import hub

    return model is None and hub.default_model() is None


def served_name(model: str | None) -> str:
    """The model's id. Of a local one, clients see only the last part of its path."""
    from sfumato.checkpoint import hub

    path = Path(os.path.expanduser(model)) if model else hub.default_model()
    if path is None or model == "mini" or not path.exists():
        return model or "mini"
    parts = Path(os.path.abspath(path)).parts
    stored = (part.removeprefix("models--").replace("--", "/", 1) for part in parts if part.startswith("models--"))
    return next(stored, parts[-1].removesuffix(".gguf"))


def model_files(model: str | None, adapter: str | None, drafter: str | None) -> Iterator[Path]:
    """Those that are on this machine. Nothing is downloaded, and a bad name is left for the loader to report."""
    from sfumato.checkpoint import MINI, hub
    from sfumato.checkpoint.hub.layout import storage
    from sfumato.loading.find import find

    def decline(*_: object) -> NoReturn:
        raise CheckpointError("not downloaded")

    if adapter:
        path = Path(os.path.expanduser(adapter))
        yield from _in_folder(path if os.path.isdir(path) else path.parent)
    for name in filter(None, (hub.Name.parse(one) for one in (model, drafter) if one)):
        yield from storage(name.repository).rglob("*")  # a download would go on from these
    with suppress(CheckpointError):
        yield from files_at(find(drafter, decline, drafter=True)) if drafter else ()
    with suppress(CheckpointError):
        yield from files_at((hub.default_model() or MINI) if model is None else find(model, decline))


def files_at(path: Path) -> Iterator[Path]:
    """Of a model's folder, or of any part of a GGUF file."""
    from sfumato.checkpoint.hub.names import mmproj_files, parts
    from sfumato.checkpoint.shards import shard_names

    if path.is_dir():
        yield from _in_folder(path)
        yield from (path / name for name in shard_names(path))
    else:
        yield from map(path.with_name, parts(path.name))
        yield from map(path.with_name, mmproj_files((one.name for one in path.parent.glob("*")), path.name))


def _in_folder(folder: Path) -> Iterator[Path]:
    return (path for path in folder.glob("*") if path.suffix.lower() in _SUFFIXES)
