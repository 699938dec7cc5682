"""From the name a user gives to a folder on this machine."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from sfumato.checkpoint.base import Checkpoint
from sfumato.checkpoint.folder import Folder, read_config
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, SfumatoError

REAL_MODEL = "google/diffusiongemma-26B-A4B-it"
MINI = Path(__file__).parents[1] / "mini"

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILES = ["config.json", "generation_config.json", "tokenizer.json", "model*.safetensors*"]


Approve = Callable[[ModelConfig, int | None], object]


def open_checkpoint(path: Path) -> Checkpoint:
    if path.is_dir():
        return Folder(path)
    from sfumato.checkpoint.gguf import GgufFile

    return GgufFile(path)


def is_mini(path: Path) -> bool:
    return path == MINI


def find(model: str | os.PathLike[str] | None, approve: Approve) -> Path:
    """`approve` sees a repository's shape before its weights are downloaded, and may refuse it by raising."""
    if model is None:
        print(f"sfumato: using mini, a tiny demonstration model. The real one: --model {REAL_MODEL}", file=sys.stderr)
    if model is None or model == "mini":
        return MINI
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise CheckpointError(f"model must be a folder, a repository (owner/name) or 'mini', not {model!r:.40}")
    name = os.path.expanduser(model)
    if os.path.isdir(name):
        files = [] if os.path.exists(f"{name}/config.json") else list(Path(name).glob("*.gguf"))
        return files[0] if len(files) == 1 else Path(name)
    if os.path.isfile(name):
        with open(name, "rb") as file:
            if name.lower().endswith(".gguf") or file.read(4) == b"GGUF":
                return Path(name)
    if os.path.exists(name):
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the weights")
    if isinstance(model, str) and _REPOSITORY.fullmatch(name) and not os.path.isdir(os.path.dirname(name)):
        return _download(name, approve)
    raise CheckpointError(f"no such model folder: {name}")


def _download(repository: str, approve: Approve) -> Path:
    import huggingface_hub as hub

    try:
        approve(read_config(Path(hub.hf_hub_download(repository, "config.json"))), None)
        return Path(hub.snapshot_download(repository, allow_patterns=_FILES))
    except SfumatoError:
        raise
    except hub.errors.GatedRepoError:
        cause = "it is gated: accept its terms on huggingface.co, then run `hf auth login`"
    except hub.errors.RepositoryNotFoundError:
        cause = "there is no such repository, or it is private"
    except hub.errors.LocalEntryNotFoundError:
        cause = "it is not in the local cache, and Hugging Face is out of reach or refuses it"
    except Exception as error:  # the client's network errors share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    raise CheckpointError(f"{repository} is not a folder here and cannot be downloaded: {cause}")
