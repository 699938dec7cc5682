"""Convert a folder whose weights are a pickle. Nothing else in sfumato opens one, and loading never comes here."""

import functools
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from sfumato.checkpoint.architecture import Architectures
from sfumato.checkpoint.base import check_tensors
from sfumato.checkpoint.files import blamed, opened
from sfumato.checkpoint.folder import Folder, read_config
from sfumato.checkpoint.shards import FLOATS, PICKLE, SINGLE
from sfumato.checkpoint.write import check_room, write_tensors
from sfumato.errors import CheckpointError, OptionError

_KEPT = ("*.json", "merges.txt", "chat_template.jinja")


def convert_pickle(source: Path, target: Path, known: Architectures) -> None:
    """`target` appears whole, and only if it is a model that loads."""
    read_config(source, known)
    tensors = _read(source / PICKLE)
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()))
    check_room(target, sum(tensor.numel() for tensor in tensors.values()) * dtype.itemsize)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".converting-", dir=target.parent) as scratch:
        write_tensors((folder := Path(scratch, target.name)) / SINGLE, tensors, {"format": "pt"}, dtype)
        for file in (file for pattern in _KEPT for file in source.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
        try:
            check_tensors(Folder(folder, known))
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(str(folder), str(source))) from None
        folder.rename(target)


def _read(path: Path) -> dict[str, Tensor]:
    with opened(path) as file, blamed(path):
        try:
            found = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # of many types, and with advice to turn the protection off
            raise OptionError(f"it is damaged, or holds more than tensors ({type(error).__name__})") from None
        named = found.items() if isinstance(found, dict) else ()
        if not named or not all(isinstance(name, str) and _is_plain(tensor) for name, tensor in named):
            raise OptionError("it must hold floating-point tensors by name, and nothing else")
    return dict(named)


def _is_plain(tensor: object) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and getattr(tensor, "dtype", None) in FLOATS.values()
