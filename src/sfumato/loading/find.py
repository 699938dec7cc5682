"""From the name a user gives to a folder or a GGUF file on this machine."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from sfumato.checkpoint import MINI, Checkpoint, hub
from sfumato.checkpoint.files import opened
from sfumato.checkpoint.folder import TOKENIZER, read_tokenizer
from sfumato.checkpoint.hub.names import gguf_files
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError
from sfumato.models import FAMILIES

Approve = Callable[[ModelConfig, int | None], object]


def find(model: str | os.PathLike[str] | None, approve: Approve, drafter: bool = False) -> Path:
    """Before a download, `approve` sees the model's shape and the bytes of its text weights if they are quantised.

    It may refuse by raising. `drafter` says which to take where there are files of a model and of its drafter.
    """
    if model is None:
        return hub.default_model() or _announced_mini()
    if model == "mini":
        return MINI
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise CheckpointError(f"model must be a folder, a GGUF file, owner/name or 'mini', not {model!r:.40}")
    text = os.path.expanduser(model)
    if os.path.isdir(text):
        return _in_folder(Path(text), drafter)
    if os.path.exists(text):
        return _gguf_file(Path(text))
    name = hub.Name.parse(text) if isinstance(model, str) else None
    if name and not name.repository.endswith(".gguf") and not os.path.isdir(os.path.dirname(text)):
        return _repository(name, approve, drafter)
    if release := hub.release_named(text):  # it could be a mistyped folder, so it starts no download
        if here := hub.cached(release.name):
            return here
        raise CheckpointError(f"{text} is not a folder here; `sfumato pull {release.short}` gets that release")
    raise CheckpointError(f"no such {'drafter' if drafter else 'model'} folder or GGUF file: {text}")


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    """Its own, or else the one that its family borrows from another repository."""
    own, repository = checkpoint.tokenizer(), checkpoint.architecture.tokenizer_repository(checkpoint.config)
    if own is not None or repository is None:
        return own
    try:
        return read_tokenizer(hub.fetch_files(repository, [TOKENIZER]))
    except CheckpointError as error:
        raise CheckpointError(f"{error}; or put its {TOKENIZER} in {checkpoint.path}, which needs it") from None


def _announced_mini() -> Path:
    line = f"using mini, a tiny demonstration model. `sfumato pull` gets the real one, {hub.REAL_MODEL}"
    print(f"sfumato: {line}", file=sys.stderr)
    return MINI


def _in_folder(folder: Path, drafter: bool) -> Path:
    """A folder of GGUF files may have a config.json too, but then it has no safetensors."""
    files = gguf_files((path.name for path in folder.glob("*")), drafter=drafter)
    if not files or ((folder / "config.json").exists() and any(folder.glob("*.safetensors*"))):
        return folder
    if len(files) > 1:
        raise CheckpointError(f"{folder} has several GGUF files; name one, such as {files[0]!r}")
    return folder / files[0]


def _gguf_file(path: Path) -> Path:
    """The caches of Hugging Face and Ollama name a file by its hash, with no suffix."""
    with opened(path) as file:
        if path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF":
            return path
    raise CheckpointError(f"{path} is a file, but not a GGUF; give the folder that holds config.json and the weights")


def _repository(name: hub.Name, approve: Approve, drafter: bool) -> Path:
    """A whole copy is used without asking the Hub: an update of many gigabytes is for `sfumato pull` to start."""
    if (path := hub.cached(name, drafter)) is None:
        download = hub.look_up(name, FAMILIES, drafter)
        approve(download.config, download.packed_bytes)
        return download.fetch()
    if path.is_dir():
        hub.complete(name.repository, path)
    elif name.tag is None:  # which file that is depends on what the cache holds
        print(f"sfumato: using {path.name} of {name}", file=sys.stderr)
    return path
