"""Write files whole or not at all, and Hugging Face folders that both sfumato and transformers load."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors.torch import save
from torch import Tensor

from sfumato.checkpoint.settings import config_to_json, sampler_to_json
from sfumato.config import ModelConfig, SamplerConfig
from sfumato.errors import CheckpointError


def write_checkpoint(
    folder: Path, config: ModelConfig, sampler: SamplerConfig, tensors: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Each file is replaced whole or not at all. The tokenizer is the caller's to add."""
    settings = config_to_json(config, str(dtype).removeprefix("torch."))
    tensors = tensors | _blind_vision_tower(config.hidden, settings["vision_config"]["hidden_size"])
    stored = {name: tensor.to("cpu", dtype, copy=True) for name, tensor in tensors.items()}
    files = {
        "model.safetensors": save(stored, {"format": "pt"}),
        "generation_config.json": json.dumps(sampler_to_json(sampler), indent=2).encode() + b"\n",
        "config.json": json.dumps(settings, indent=2).encode() + b"\n",
    }
    for name, content in files.items():
        write_whole(folder / name, content)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves the old file or the new one. An error or Ctrl-C leaves the old one and nothing else."""
    partial = path.with_name(f"{path.name:.48}.{secrets.token_hex(4)}.partial")  # two writers must not share one
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BrokenPipeError:  # the caller's output, not this file
        raise
    except OSError as error:
        raise CheckpointError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def check_room(path: Path, size: int) -> None:
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if size > (free := shutil.disk_usage(folder).free):
        raise CheckpointError(f"{path} needs {size / 1e9:,.2f} GB, but {folder} has {free / 1e9:,.2f} GB free")


def _blind_vision_tower(hidden: int, width: int) -> dict[str, Tensor]:
    """Zeros for the tower that `config_to_json` describes, so that transformers finds nothing missing."""
    return {
        "model.encoder.embed_vision.embedding_projection.weight": torch.zeros(hidden, width),
        "model.encoder.vision_tower.patch_embedder.input_proj.weight": torch.zeros(width, 3),
        "model.encoder.vision_tower.patch_embedder.position_embedding_table": torch.zeros(2, width, width),
    }
