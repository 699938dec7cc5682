"""Deletes a model from the Hugging Face cache, which other programs use too."""

from typing import NamedTuple

from huggingface_hub import DeleteCacheStrategy, scan_cache_dir

from sfumato.checkpoint.hub.layout import cache_root, storage
from sfumato.checkpoint.hub.names import Name, gguf_files, stem
from sfumato.checkpoint.hub.pulled import forget


class Removal(NamedTuple):
    name: Name
    strategy: DeleteCacheStrategy | None

    @classmethod
    def of(cls, name: Name) -> "Removal":
        """A tag stands for one GGUF file, with all its parts, in every snapshot. The last takes the tower along."""
        cache = scan_cache_dir(cache_root()) if storage(name.repository).is_dir() else None
        own = (repo for repo in (cache.repos if cache else ()) if repo.cache_id == f"model/{name.repository}")
        files = [file for repo in own for revision in repo.revisions for file in revision.files]
        ggufs = [file for file in files if file.file_name.lower().endswith(".gguf")]
        chosen = [file for file in ggufs if stem(file.file_name) == name.tag] if name.tag else []
        chosen = chosen if name.tag else [file for file in files if file not in ggufs]
        left = [file.file_name for file in files if file not in chosen]
        if not (gguf_files(left) or any(".safetensors" in one for one in left)):
            chosen += [file for file in ggufs if file not in chosen]
        return cls(name, cache.delete_files(*chosen) if cache and chosen else None)

    @property
    def size(self) -> int:
        return self.strategy.expected_freed_size if self.strategy else 0

    def execute(self) -> None:
        if self.strategy:
            self.strategy.execute()
        forget(self.name)
