"""What the Hugging Face cache holds. Nothing here uses the network."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from sfumato.checkpoint.bpe_files import BPE_FILES
from sfumato.checkpoint.files import read_json
from sfumato.checkpoint.hub.layout import Copy, cache_root, is_whole, storage
from sfumato.checkpoint.hub.names import Name, gguf_files, is_companion, is_drafter
from sfumato.checkpoint.hub.pulled import pulled
from sfumato.errors import CheckpointError

# What a folder needs beside its config and weights. A repository may lack any of them.
COMPANIONS = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def cached(name: Name, drafter: bool = False) -> Path | None:
    """A whole copy. A GGUF repository without a tag means its first file on record, or else the only one here."""
    files: dict[str, Path] = {}
    for snapshot in _snapshots(storage(name.repository)):
        if name.tag is None and is_whole(snapshot):
            return snapshot
        for path in filter(is_whole, snapshot.rglob("*.[gG][gG][uU][fF]")):
            files.setdefault(path.relative_to(snapshot).as_posix(), path)
    # The cache may hold only the other of a model and its drafter.
    if drafter:
        files = {file: path for file, path in files.items() if is_drafter(file) or is_drafter(name.repository)}
    elif not is_drafter(name.tag or ""):
        files = {file: path for file, path in files.items() if not is_companion(file)}
    own = [] if drafter or name.tag else [one for one in pulled() if one.name.repository == name.repository]
    if own:
        return files.get(own[0].file)
    return files[found[0]] if len(found := gguf_files(files, name.tag, drafter)) == 1 else None


def copies() -> list[Copy]:
    """One for each name that is whole, whichever program fetched it and whatever kind of model it is."""
    found = dict[Name, Copy]()
    for folder in sorted(cache_root().glob("models--*")):
        for snapshot in _snapshots(folder):
            files = gguf_files(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*"))
            for copy in map(Copy.at, filter(is_whole, (snapshot, *(snapshot / file for file in files)))):
                found.setdefault(copy.name, copy)
    return list(found.values())


def holding(repository: str, names: Iterable[str]) -> Path | None:
    """A snapshot that has these files."""
    return next((one for one in _snapshots(storage(repository)) if all((one / name).is_file() for name in names)), None)


def lacking(repository: str, snapshot: Path) -> list[str]:
    """The companions that another program may have left out: not here, and not known to be absent from the Hub."""
    wanted = COMPANIONS if (snapshot / "tokenizer.json").exists() else dict.fromkeys((*COMPANIONS, *BPE_FILES))
    unknown = [one for one in wanted if try_to_load_from_cache(repository, one, revision=snapshot.name) is None]
    if wanted is not COMPANIONS and "tokenizer_config.json" in unknown:
        return unknown
    if (snapshot / "chat_template.jinja").exists():  # the tokenizer's config matters only for the template in it
        return [one for one in unknown if one != "tokenizer_config.json"]
    with suppress(CheckpointError):
        if read_json(snapshot / "tokenizer_config.json", lambda settings: settings.get("chat_template")):
            return [one for one in unknown if one != "chat_template.jinja"]
    return unknown


def note_absent(repository: str, commit: str, names: Iterable[str]) -> None:
    """As huggingface_hub notes them, so that nobody asks the Hub again."""
    folder = storage(repository) / ".no_exist" / commit
    for name in names:
        with suppress(OSError):  # a full cache may be read-only
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).touch()


def _snapshots(folder: Path) -> list[Path]:
    """The main branch's first, then the newest. An older one still serves while an update is half-way."""
    main = ""
    with suppress(OSError, ValueError):
        main = (folder / "refs" / "main").read_text().strip()
    found = filter(Path.is_dir, folder.glob("snapshots/*"))
    return sorted(found, key=lambda path: (path.name == main, path.stat().st_mtime), reverse=True)
