"""Write a model with an adapter merged into it, a tensor at a time."""

import json
import math
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from sfumato.atomic import unfinished_path
from sfumato.checkpoint import Checkpoint, write_whole
from sfumato.checkpoint.files import read_json
from sfumato.checkpoint.folder import Folder
from sfumato.checkpoint.gguf import convert
from sfumato.checkpoint.gguf.header import CODES
from sfumato.checkpoint.shards import FLOATS, INDEX, SINGLE, Entry, list_shard, list_tensors
from sfumato.checkpoint.write import Deferred, check_room, write_tensors
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError, FallbackWarning, OptionError
from sfumato.loading.loader import Loader
from sfumato.models import check_adapter
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig, write_checkpoint
from sfumato.models.merge import Merged
from sfumato.params import Progress
from sfumato.quant import is_finite, unpack
from sfumato.train.folder import check_outside

_FORMATS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "q8_0": "q8_0"}
_SHARD_BYTES, _SLICE = 5 * 10**9, 1 << 22
_QUANTISATION = ("quantization_config", "quantization")
_COMPANIONS = (
    *(
        "generation_config.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
    ),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
    *("processor_config.json", "preprocessor_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)


def export_merged(loader: Loader, out: Path, dtype: str, progress: Progress) -> None:
    """A GGUF file for a .gguf name, and otherwise a folder.

    `dtype` is for the matrices that change, and for those whose packing `out` cannot hold. The rest keep their bits.
    """
    adapter, gguf = loader.adapter, out.suffix.lower() == ".gguf"
    assert adapter
    if (format := _FORMATS.get(dtype.lower())) is None or (format == "q8_0" and not gguf):
        raise OptionError(f"--dtype must be float32, bfloat16, float16 or, for a GGUF file, q8_0; not {dtype!r:.40}")
    _check_free(out, gguf)

    def approve(config: ModelConfig, _: int | None) -> None:  # the model need not fit in memory
        check_adapter(adapter, config)

    merged = Merged(loader.open(approve), adapter)
    kept = CODES if gguf else [name.lower() for name in FLOATS]
    formats = {
        name: one.format if one.format in kept and name not in merged.changes else format
        for name, one in merged.tensors.items()
    }
    if gguf:
        with warnings.catch_warnings():  # that one is about figures which only `quantize` prints
            warnings.filterwarnings("ignore", ".* is already quantised")
            convert(merged, out, formats, progress, lambda _: None)
    else:
        check_outside(out, [merged.path, adapter.path])
        _write_folder(merged, out, {name: FLOATS[one.upper()] for name, one in formats.items()}, progress)


def _check_free(out: Path, gguf: bool) -> None:
    if os.path.lexists(out) and (gguf or not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} exists already; give a new --out")
    if out.is_dir() and (os.path.ismount(out.resolve()) or out.samefile(".")):
        raise CheckpointError(f"{out} is in use as a mount or as the current folder; give an --out inside it")


def _write_folder(merged: Merged, out: Path, dtypes: dict[str, torch.dtype], progress: Progress) -> None:
    base, config, others = merged.base, merged.config, _other_tensors(merged.base)
    done, total = 0, sum(math.prod(one.shape) for one in merged.tensors.values())

    def fetch(name: str) -> Tensor:
        nonlocal done
        values = _plain(merged, name, dtypes[name])
        progress(done := done + values.numel(), total)
        return values

    tensors = {name: Deferred(one.shape, partial(fetch, name)) for name, one in merged.tensors.items()}
    if others is not None:
        if merged.adapter.changes_vision:
            raise CheckpointError(f"{merged.adapter.path} changes the vision tower, which cannot be merged here")
        tensors |= {name: Deferred(entry.shape, entry.read) for name, entry in others.items()}
        dtypes |= {name: FLOATS[entry.dtype] for name, entry in others.items()}
        check_room(out, sum(math.prod(one.shape) * dtypes[name].itemsize for name, one in tensors.items()))
        with _appearing(out) as folder:
            _write_shards(folder, tensors, dtypes)
            settings = read_json(base.path / "config.json", dict)
            _write_json(folder / "config.json", {key: one for key, one in settings.items() if key not in _QUANTISATION})
            _copy_companions(base, folder)
        return
    if not isinstance(config, DiffusionGemmaConfig):
        raise CheckpointError(f"{base.path} lacks the settings that a folder needs; give an --out that ends in .gguf")
    dtype = dtypes[next(iter(merged.changes))]
    check_room(out, total * dtype.itemsize)
    message = f"{base.path} has no vision tower that can be copied, so {out} will read text only"
    warnings.warn(message, FallbackWarning, stacklevel=2)
    with _appearing(out) as folder:
        _copy_companions(base, folder)
        write_checkpoint(folder, config, base.defaults.sampler, tensors, dtype)


def _other_tensors(base: Checkpoint) -> dict[str, Entry] | None:
    """Those that transformers reads and we do not. None if they cannot be copied as they are."""
    if not isinstance(base, Folder):
        return None
    entries = list_tensors(base.path, list_shard)
    if any(base.architecture.usual_name(name) != name for name in entries):  # MLX's
        return None
    others = {name: entry for name, entry in entries.items() if base.architecture.ignores(name)}
    return others if all(entry.dtype in FLOATS for entry in others.values()) else None


def _plain(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    weight = checkpoint.read(name)
    if isinstance(weight, Tensor) and weight.dtype == dtype:
        return weight
    values, step = torch.empty(weight.shape, dtype=dtype), max(1, _SLICE // math.prod(weight.shape[1:]))
    for start in range(0, len(values), step):  # unpacking takes several times the size of its result
        values[start : start + step] = unpack(weight, dtype, slice(start, start + step))
    if not is_finite(values):
        raise CheckpointError(f"{name} holds values too large for {dtype}; give another --dtype")
    return values


def _write_shards(folder: Path, tensors: Mapping[str, Deferred], dtypes: Mapping[str, torch.dtype]) -> None:
    """Each holds one type."""
    shards: dict[tuple[torch.dtype, int], dict[str, Deferred]] = {}
    sizes = dict.fromkeys(dtypes.values(), 0)
    for name, tensor in tensors.items():
        dtype = dtypes[name]
        shards.setdefault((dtype, sizes[dtype] // _SHARD_BYTES), {})[name] = tensor
        sizes[dtype] += math.prod(tensor.shape) * dtype.itemsize
    places: dict[str, str] = {}
    for n, ((dtype, _), shard) in enumerate(shards.items(), 1):
        file = SINGLE if len(shards) == 1 else f"model-{n:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard, {"format": "pt"}, dtype)
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        _write_json(folder / INDEX, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places})


def _copy_companions(base: Checkpoint, folder: Path) -> None:
    if isinstance(base, Folder):
        for name in _COMPANIONS:
            if (base.path / name).is_file():
                write_whole(folder / name, (base.path / name).read_bytes())
        return
    if tokenizer := base.tokenizer():
        write_whole(folder / "tokenizer.json", tokenizer.to_str().encode())
        _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    if template := base.chat_template():
        write_whole(folder / "chat_template.jinja", template.encode())


def _write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def _appearing(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` once it is whole. The system refuses to rename it over anything but an empty one."""
    place = out.resolve()
    unfinished = unfinished_path(place)
    try:
        unfinished.mkdir(parents=True)
        if place.is_dir():
            shutil.copymode(place, unfinished)  # it may have been made private
        yield unfinished
        unfinished.rename(place)
    except OSError as error:
        raise CheckpointError(f"cannot write {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
