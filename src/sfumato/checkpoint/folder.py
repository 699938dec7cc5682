"""Read a Hugging Face folder, one weight at a time."""

from collections.abc import Callable
from os.path import lexists
from pathlib import Path
from typing import Any

import tokenizers

from sfumato.checkpoint.architecture import Architecture, Architectures, named_in_json
from sfumato.checkpoint.base import Checkpoint, Stored
from sfumato.checkpoint.bpe_files import read_bpe_files
from sfumato.checkpoint.files import blamed, read_json, read_text, tokenizers_blamed
from sfumato.checkpoint.layouts import gather
from sfumato.checkpoint.pieces import sort_tensors
from sfumato.checkpoint.sampling import stop_ids_from_json
from sfumato.checkpoint.schemes import read_scheme
from sfumato.checkpoint.settings import Json
from sfumato.checkpoint.shards import INDEX, PICKLE, SINGLE, Entry, check_not_pickled, list_shard, list_tensors
from sfumato.config import ModelConfig
from sfumato.params import SamplingParams
from sfumato.quant import Weight

TOKENIZER = "tokenizer.json"
MAX_TOKENIZER_BYTES = 256 << 20  # the real one has 31 MiB
MAX_TEMPLATE_BYTES = 1 << 20


class Folder(Checkpoint):
    """Some of its files are optional. A link to a deleted one, as a cache may hold, is damage all the same."""

    def __init__(
        self, folder: Path, known: Architectures, list_shard: Callable[[Path], list[Entry]] = list_shard
    ) -> None:
        self.path = folder
        self.architecture, config = read_config(folder, known)
        separate = folder / "generation_config.json"
        if lexists(separate):
            self.defaults, stop_ids = read_json(separate, self._generation)
        else:
            self.defaults, stop_ids = read_json(folder / "config.json", lambda root: self._generation(_embedded(root)))
        if stop_ids is None:
            stop_ids = self.architecture.stop_ids or read_json(folder / "config.json", stop_ids_from_json)
        self.stop_ids = stop_ids or frozenset()
        ignores = self.architecture.ignores
        scheme = read_scheme(folder, ignores)
        with blamed(folder):
            self.defaults = self.architecture.defaults_for(_release_name(folder), self.defaults)
            check_not_pickled(folder, {name for name in (SINGLE, INDEX, PICKLE) if lexists(folder / name)})
            entries = {name: entry for name, entry in list_tensors(folder, list_shard).items() if not ignores(name)}
            self._sources = sort_tensors(entries, scheme, self.architecture, config)
            self.config = self.architecture.with_tensors(config, self._sources)
        self.tensors = {name: Stored(shape, pieces[0].format) for name, (pieces, shape) in self._sources.items()}

    def read(self, name: str) -> Weight:
        return gather(*self._sources[name])

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        return read_tokenizer(self.path)

    def chat_template(self) -> str | None:
        if lexists(path := self.path / "chat_template.jinja"):
            return read_text(path, MAX_TEMPLATE_BYTES)
        if not lexists(path := self.path / "tokenizer_config.json"):
            return None
        template = read_json(path, lambda settings: settings.get("chat_template"))
        if isinstance(template, list):  # several, by name
            named = (one for one in template if isinstance(one, dict) and one.get("name") == "default")
            template = next(named, {}).get("template")
        return template if isinstance(template, str) else None

    def stored_name(self, name: str) -> str:
        return self._sources[name].pieces[0].codes.name if name in self._sources else name

    def _generation(self, settings: Json) -> tuple[SamplingParams, frozenset[int] | None]:
        return self.architecture.defaults_from_json(settings), stop_ids_from_json(settings)


def read_config(folder: Path, known: Architectures) -> tuple[Architecture[Any], ModelConfig]:
    def parse(root: Json) -> tuple[Architecture[Any], ModelConfig]:
        architecture = named_in_json(root, known)
        return architecture, architecture.config_from_json(root)

    return read_json(folder / "config.json", parse)


def read_tokenizer(folder: Path) -> tokenizers.Tokenizer | None:
    if not lexists(path := folder / TOKENIZER):
        return read_bpe_files(folder)
    content = read_text(path, MAX_TOKENIZER_BYTES)
    with blamed(path), tokenizers_blamed("cannot read the tokenizer"):
        return tokenizers.Tokenizer.from_str(content)


def _release_name(folder: Path) -> str:
    """In the Hugging Face cache, a folder is named for its commit."""
    folder = folder.absolute()
    return folder.parents[1].name if folder.parent.name == "snapshots" else folder.resolve().name


def _embedded(root: Json) -> Json:
    """MLX keeps a copy of generation_config.json in config.json."""
    embedded = root.get("generation_config")
    return embedded if isinstance(embedded, dict) else {}
