"""LoRA adapters in PEFT's layout: adapter_config.json and adapter_model.safetensors."""

import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from sfumato.checkpoint import fingerprint
from sfumato.checkpoint.adapter_config import checked
from sfumato.checkpoint.files import blamed, read_json
from sfumato.checkpoint.settings import Json
from sfumato.checkpoint.shards import FLOATS, Entry, list_shard
from sfumato.checkpoint.write import write_tensors, write_whole
from sfumato.errors import CheckpointError, OptionError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SCALE = 2  # alpha over rank, in those that we write
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.\w+)?\.weight")
_VISION = re.compile(r"\.(vision_tower|embed_vision|vision_embedder|audio_tower|embed_audio)\.")
_BASE = "sfumato_base"  # in the header of the weights, since peft warns of a setting that it does not know


class Change(NamedTuple):
    """A matrix becomes `weight + up @ down`."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], times the adapter's scale


Changes = dict[str, Change]  # by the name of the checkpoint's tensor


@dataclass(frozen=True)
class Adapter:
    path: Path
    changes: Changes  # under the names that the trained module had; a family may know others for them
    base: fingerprint.Fingerprint | None = None  # of the model that it was trained on, if that was recorded
    base_name: str = ""
    changes_vision: bool = False  # those changes are not among `changes`


def read_adapter(name: object) -> Adapter:
    folder = _folder(name)
    settings = read_json(folder / CONFIG, checked)
    pairs: dict[str, dict[str, Entry]] = {}
    entries = list_shard(folder / WEIGHTS)
    with blamed(folder / WEIGHTS):
        for entry in (entry for entry in entries if not _VISION.search(entry.name)):
            if not (key := _KEY.fullmatch(entry.name)):
                raise OptionError(f"{entry.name} is not LoRA on attention, a dense MLP or a router")
            pairs.setdefault(key[1], {})[key[2]] = entry
        if not pairs:
            raise OptionError("it changes none of the text model's weights")
        changes = {f"{module}.weight": _change(module, pair, settings) for module, pair in pairs.items()}
        assert isinstance(entries[0].file, safe_open)
        record = (entries[0].file.metadata() or {}).get(_BASE)
        base = None if record is None else fingerprint.from_text(record)
        # Training on text alone leaves the vision tower's lora_B at zero.
        vision = any(
            one.read().bool().any() for one in entries if _VISION.search(one.name) and "lora_A" not in one.name
        )
        return Adapter(folder, changes, base, str(settings.get("base_model_name_or_path")), vision)


def write_adapter(folder: Path, changes: Changes, base_name: str, base: fingerprint.Fingerprint) -> None:
    """All must have one rank."""
    tensors, rank = {}, len(next(iter(changes.values())).down)
    modules = [name.removesuffix(".weight") for name in changes]
    for module, change in zip(modules, changes.values(), strict=True):
        tensors[f"base_model.model.{module}.lora_A.weight"] = change.down
        tensors[f"base_model.model.{module}.lora_B.weight"] = change.up / SCALE
    settings = {"peft_type": "LORA", "base_model_name_or_path": base_name, "r": rank, "lora_alpha": SCALE * rank}
    settings |= {"lora_dropout": 0.0, "bias": "none", "inference_mode": True, "target_modules": modules}
    write_whole(folder / CONFIG, json.dumps(settings, indent=2).encode() + b"\n")
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt", _BASE: fingerprint.to_text(base)}, torch.float32)


def _folder(name: object) -> Path:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise OptionError(f"adapter must be a folder, not {name!r:.40}")
    path = Path(os.path.expanduser(name))
    if path.name in (CONFIG, WEIGHTS):
        path = path.parent
    if not os.path.isdir(path):
        raise CheckpointError(f"no such adapter folder: {path}; it must be on this machine, and hold {WEIGHTS}")
    if not (path / WEIGHTS).exists() and (path / "adapter_model.bin").exists():
        raise CheckpointError(f"{path} holds a pickle, which could run code; save it again as {WEIGHTS}")
    return path


def _change(module: str, pair: dict[str, Entry], settings: Json) -> Change:
    if len(pair) < 2:
        raise OptionError(f"{module} has only one of lora_A and lora_B")
    if any(entry.dtype not in FLOATS or len(entry.shape) != 2 or 0 in entry.shape for entry in pair.values()):
        raise OptionError(f"{module} does not have two matrices of floats")
    down, up = pair["A"].read().float(), pair["B"].read().float()
    if up.shape[1] != (rank := len(down)) or (rank != settings["r"] and not settings.get("rank_pattern")):
        raise OptionError(f"{module} has ranks {rank} and {up.shape[1]}, but {CONFIG} says {settings['r']}")
    if not (down.isfinite().all() and up.isfinite().all()):
        raise OptionError(f"{module} holds NaN or infinity")
    patterns = settings.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(own, settings["lora_alpha"])
    return Change(down, up * alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))
