"""Where things are in the Hugging Face cache.

A repository's folder has its files in blobs/, named by their hashes, and links to them in snapshots/COMMIT/. A link
appears only once its file is whole.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from sfumato.checkpoint.hub.names import Name, parts, stem
from sfumato.checkpoint.shards import shard_names
from sfumato.errors import CheckpointError


@dataclass(frozen=True)
class Copy:
    """A model in the cache: a snapshot, or a GGUF file in one. Or the user's own, which was made the default."""

    PLACE = re.compile(r"models--[\w.-]+/snapshots/[\w.-]+(/[^\0]+)?|(/|[A-Za-z]:/)[^\0]+")

    place: str  # relative to the cache, so that the cache can be moved; absolute for the user's own

    @classmethod
    def at(cls, path: Path) -> "Copy":
        path, root = path.absolute(), cache_root().absolute()
        return cls((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())

    @property
    def is_cached(self) -> bool:
        return self.place.startswith("models--")

    @property
    def path(self) -> Path:
        return cache_root() / self.place

    @property
    def file(self) -> str:
        """Within the repository. Empty for a folder."""
        return "/".join(self.place.split("/")[3:])

    @property
    def name(self) -> Name:
        """What `pull` and `load` know it by, at any commit."""
        if not self.is_cached:
            return Name(self.place)
        repository = self.place.partition("/")[0].removeprefix("models--").replace("--", "/")
        return Name(repository, stem(self.file) or None)

    @property
    def is_whole(self) -> bool:
        return is_whole(self.path)


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE)


def storage(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


def is_whole(path: Path) -> bool:
    if not path.is_dir():
        return all(path.with_name(part).is_file() for part in parts(path.name))
    try:
        return all((path / name).is_file() for name in ("config.json", *shard_names(path)))
    except CheckpointError:
        return False
