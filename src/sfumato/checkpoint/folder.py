"""Read a Hugging Face folder, one tensor at a time."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import tokenizers
from safetensors import SafetensorError, safe_open

from sfumato.checkpoint.base import Checkpoint, Stored
from sfumato.checkpoint.settings import Json, config_from_json, sampler_from_json
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, OptionError
from sfumato.quant import Weight, is_finite

Parsed = TypeVar("Parsed")
VISION = ("model.encoder.vision_tower.", "model.encoder.embed_vision.")
MAX_JSON_BYTES = 64 << 20


class Folder(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.config = read_config(folder / "config.json")
        settings = folder / "generation_config.json"
        self.sampler, self.stop_ids = (
            _read_json(settings, sampler_from_json) if settings.exists() else sampler_from_json({})
        )
        self.tensors = {}
        self._files: dict[str, Path] = {}
        for path in self._shards():
            self._list(path)

    def read(self, name: str) -> Weight:
        # The file is opened anew each time, so that the pages of what has been packed do not stay resident.
        with _opened(self._files[name]) as file:
            tensor = file.get_tensor(name).clone()
        if not is_finite(tensor):
            raise CheckpointError(f"{self._files[name]} is damaged: {name} holds NaN or infinity")
        return tensor

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        path = self.path / "tokenizer.json"
        if not path.exists():
            return None
        try:
            content = path.read_bytes()
            return tokenizers.Tokenizer.from_str(content.decode(json.detect_encoding(content)))
        except Exception as error:  # the library raises nothing more specific
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None

    def _shards(self) -> list[Path]:
        index, single = self.path / "model.safetensors.index.json", self.path / "model.safetensors"
        if single.exists() or not index.exists():
            return [single]
        return [self.path / name for name in _read_json(index, _shard_names)]

    def _list(self, path: Path) -> None:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                if name.startswith(VISION):
                    continue
                header = file.get_slice(name)
                if name in self._files:
                    raise CheckpointError(f"{name} is in both {self._files[name]} and {path.name}")
                if header.get_dtype() not in ("BF16", "F16", "F32", "F64"):
                    raise CheckpointError(f"{path}: {name} is stored as {header.get_dtype()}, which cannot be read yet")
                self.tensors[name] = Stored(tuple(header.get_shape()), header.get_dtype().lower())
                self._files[name] = path


def read_config(path: Path) -> ModelConfig:
    return _read_json(path, config_from_json)


def _shard_names(index: Json) -> list[str]:
    if not isinstance(index.get("weight_map"), dict):
        raise OptionError("weight_map is missing")
    for name in index["weight_map"].values():
        if not isinstance(name, str) or Path(name).name != name:
            raise OptionError(f"the shard {name!r:.80} is not a file in the same folder")
    return sorted(set(index["weight_map"].values()))


def _read_json(path: Path, parse: Callable[[Json], Parsed]) -> Parsed:
    with _blamed(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise OptionError(f"larger than {MAX_JSON_BYTES >> 20} MiB")
        root = json.loads(path.read_bytes())  # from bytes, json copes with a BOM and with UTF-16
        if not isinstance(root, dict):
            raise OptionError("not a JSON object")
        return parse(root)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _blamed(path):
        with path.open("rb") as raw:
            if raw.read(23) == b"version https://git-lfs":
                raise OptionError("a Git LFS pointer, not the weights; run `git lfs pull`")
        with safe_open(path, "pt") as file:
            yield file


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    """Whatever goes wrong with a file becomes one line that names it."""
    try:
        yield
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror or error}") from None
    except OptionError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except (SafetensorError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged or incomplete: {error}") from None
