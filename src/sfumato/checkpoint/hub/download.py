"""Work out which of a repository's files a model needs, and fetch them."""

import re
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants

from sfumato.checkpoint.architecture import Architectures
from sfumato.checkpoint.base import Checkpoint
from sfumato.checkpoint.bpe_files import BPE_FILES
from sfumato.checkpoint.folder import TOKENIZER, read_tokenizer
from sfumato.checkpoint.hub.cache import COMPANIONS, holding, lacking, note_absent
from sfumato.checkpoint.hub.client import PAUSES, ask
from sfumato.checkpoint.hub.layout import cache_root, storage
from sfumato.checkpoint.hub.names import Name, gguf_files, mmproj_files, parts, tags
from sfumato.checkpoint.hub.preview import preview_folder, preview_gguf
from sfumato.checkpoint.hub.transfer import RemoteFile
from sfumato.checkpoint.schemes import MODELOPT_FILE
from sfumato.checkpoint.shards import INDEX, SINGLE, check_not_pickled
from sfumato.checkpoint.write import write_whole
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, FallbackWarning

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_FILE = re.compile(r"(\w[\w .+-]*/)*\w[\w .+-]*")  # such a name cannot leave its folder


@dataclass(frozen=True)
class Download:
    name: Name
    files: list[RemoteFile]  # the weights come last, so that having them means having everything
    path: Path  # what to load afterwards
    config: ModelConfig
    formats: frozenset[str]
    packed_bytes: int | None  # of the text weights; None if they are unquantised

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def missing(self) -> int:
        return sum(file.missing for file in self.files)

    def check_disk(self) -> None:
        root = cache_root().absolute()
        free = shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free
        if free < self.missing:
            raise CheckpointError(
                f"{self.name} needs {self.missing / 1e9:.1f} GB more on disk, but {root} has {free / 1e9:.1f} GB free; "
                "free some space, or set HF_HOME to a folder on another disk"
            )

    def fetch(self) -> Path:
        from huggingface_hub.utils import tqdm

        self.check_disk()
        style = {"unit": "B", "unit_scale": True, "mininterval": 0.2 if sys.stderr.isatty() else 30}
        with (
            _writing(),
            tqdm(total=self.size, initial=self.size - self.missing, disable=not self.missing, **style) as bar,
        ):
            for file in self.files:
                if not file.is_here:
                    file.fetch(bar.update)
                if file.name == TOKENIZER and self.missing:  # a wrong one is refused before the weights
                    read_tokenizer(self.path)
            main, commit = storage(self.name.repository) / "refs" / "main", self.files[0].commit.encode()
            if not main.exists() or main.read_bytes() != commit:  # a full cache may be read-only
                write_whole(main, commit)
        if self.path.is_dir():
            absent = {*COMPANIONS, *(() if (self.path / TOKENIZER).exists() else BPE_FILES)} - {
                file.name for file in self.files
            }
            note_absent(self.name.repository, self.files[0].commit, absent)
        return self.path


def remote_folder(repository: str, known: Architectures) -> Checkpoint:
    """Its tensors are fetched as they are read, and nothing goes into the cache."""
    files = _list_files(repository)
    return preview_folder(repository, [files[one] for one in ("config.json", INDEX) if one in files], files, known)[0]


def look_up(name: Name, known: Architectures, drafter: bool = False, vision: bool = False) -> Download:
    """Writes nothing to the cache. With `vision`, a GGUF file comes with its mmproj, if the repository has one."""
    files = _list_files(name.repository)
    if name.tag or (gguf_files(files) and not files.keys() & {SINGLE, INDEX}):
        return _gguf(name, files, known, drafter, vision)
    return _folder(name, files, known)


def complete(repository: str, snapshot: Path) -> None:
    """Fetches the small files that a cached folder lacks, from its own commit, so that no weights need updating."""
    if not (names := lacking(repository, snapshot)):
        return
    try:
        files = _list_files(repository, snapshot.name, pauses=())  # the copy may well do as it is
        with _writing():
            for name in files.keys() & names:
                files[name].fetch()
        note_absent(repository, snapshot.name, set(names) - files.keys())
    except CheckpointError as error:
        warnings.warn(f"the cached copy has no {', '.join(names)}, and {error}", FallbackWarning, stacklevel=2)


def fetch_files(repository: str, names: Sequence[str]) -> Path:
    """The folder of a few files that are no whole model. Cached ones are used without asking the Hub."""
    if folder := holding(repository, names):
        return folder
    files = _list_files(repository)
    if absent := [name for name in names if name not in files]:
        raise CheckpointError(f"{repository} has no {absent[0]}")
    with _writing():
        for name in names:
            files[name].fetch()
    return files[names[0]].link.parent


def _list_files(
    repository: str, revision: str | None = None, pauses: Iterable[float] = PAUSES
) -> dict[str, RemoteFile]:
    def listed() -> dict[str, RemoteFile]:
        commit = hub.HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        files = (file for file in _tree(repository, _checked(commit)) if _FILE.fullmatch(file.name))
        return {file.name: file for file in files}

    return ask(repository, listed, pauses)


def _tree(repository: str, commit: str) -> Iterator[RemoteFile]:
    """The client's `list_repo_tree` takes no timeout."""
    from huggingface_hub.utils import build_hf_headers

    page: str | None = f"{constants.ENDPOINT}/api/models/{repository}/tree/{commit}?recursive=true"
    while page:
        reply = hub.get_session().get(page, headers=build_hf_headers(), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        hub.hf_raise_for_status(reply)
        for file in (hub.hf_api.RepoFile(**about) for about in reply.json() if about["type"] == "file"):
            digest = _checked(file.lfs.sha256 if file.lfs else file.blob_id)
            yield RemoteFile(repository, commit, file.path, int(file.size), digest)
        page = reply.links.get("next", {}).get("url")


def _checked(digest: str | None) -> str:
    """It becomes a path in the cache."""
    if digest is None or not _HASH.fullmatch(digest):
        raise ValueError(digest)
    return digest


def _gguf(name: Name, files: dict[str, RemoteFile], known: Architectures, drafter: bool, vision: bool) -> Download:
    if not (choices := tags(files)):
        raise CheckpointError(f"{name.repository} has no GGUF files; name it without :{name.tag}")
    if len(found := gguf_files(files, name.tag, drafter)) != 1:
        problem = f"has no {name.tag} file" if name.tag else "has several GGUF files"
        raise CheckpointError(f"{name.repository} {problem}; give {name.repository}:TYPE, with one of {choices}")
    if absent := [one for one in parts(found[0]) if one not in files]:
        raise CheckpointError(f"{name} has no {absent[0]}")
    wanted = [files[one] for one in parts(found[0])]
    model, packed_bytes = preview_gguf(wanted, known)
    tower = [files[one] for one in mmproj_files(files, found[0])[:1] if vision and model.architecture.may_see]
    return Download(name, [*tower, *wanted], wanted[0].link, model.config, _formats(model), packed_bytes)


def _folder(name: Name, files: dict[str, RemoteFile], known: Architectures) -> Download:
    small = ("config.json", MODELOPT_FILE, *[INDEX] * (SINGLE not in files), *COMPANIONS)
    settings = [files[one] for one in dict.fromkeys((*small, *BPE_FILES * (TOKENIZER not in files))) if one in files]
    check_not_pickled(name, files)
    model, shards, packed_bytes = preview_folder(str(name), settings, files, known)
    return Download(name, [*settings, *shards], settings[0].link.parent, model.config, _formats(model), packed_bytes)


def _formats(model: Checkpoint) -> frozenset[str]:
    return frozenset(stored.format for stored in model.tensors.values())


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "make room there, or set HF_HOME to another folder"
        raise CheckpointError(f"cannot write to {cache_root()}: {error.strerror or error}; {advice}") from None
