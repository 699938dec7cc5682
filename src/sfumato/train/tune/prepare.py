"""Everything before the first step, in the order that finds a mistake soonest: rows, headers, tokens, weights."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from sfumato.checkpoint import Checkpoint, is_mini
from sfumato.checkpoint.fingerprint import Fingerprint, to_text
from sfumato.checkpoint.write import check_room
from sfumato.config import ModelConfig
from sfumato.data.columns import Columns
from sfumato.data.rows import Row, read_rows
from sfumato.errors import CheckpointError, OptionError
from sfumato.loading.loader import Loader
from sfumato.loading.memory import Footprint
from sfumato.loading.memory.free import free_memory
from sfumato.models import DiffusionGemma, family_of, fingerprint, load_model, slots
from sfumato.ops import choose_dtype
from sfumato.ops.formats import UNPACKED
from sfumato.params import Progress
from sfumato.quant import unpack
from sfumato.text import Tokenizer
from sfumato.train.folder import check_folder
from sfumato.train.ops import TrainingOps
from sfumato.train.state import STATE, Identity, recorded_run, recorded_shape
from sfumato.train.tune.examples import MAX_VALIDATION, Batches, examples_of, split, unused
from sfumato.train.tune.group import Group
from sfumato.train.tune.learners import FullFinetune, Learner, Lora, continued_changes, new_changes
from sfumato.train.tune.settings import DEFAULT_RANK, Tuning
from sfumato.train.tune.tuner import Tuner

_LARGE = 10**8  # weights; from here on memory counts for more than time
_SMALL = 1 << 20  # values; gains and routers have fewer
_WORKSPACE = 3 << 30  # of a large model: a layer's activations and a canvas of logits


class Prepared(NamedTuple):
    tuner: Tuner
    training: Batches
    validation: Batches  # it may have no examples
    identity: Identity


def prepare(
    tuning: Tuning, loader: Loader, group: Group, say: Callable[[str], None], progress: Progress | None
) -> Prepared:
    literal = (state := tuning.out / STATE).exists() and _LAYOUTS not in recorded_run(state)
    rows = [_rows(path, literal, tuning.columns, say) for path in (tuning.data, tuning.validation) if path]
    checkpoint = loader.open(partial(_approve, tuning, loader, group))
    check_folder(tuning.out, tuning.resume, [checkpoint.path])
    config, weights = checkpoint.config, _weights(checkpoint.config)
    _check_trainable(config)
    _check_memory(tuning, config, Footprint.of(config, torch.bfloat16, loader.recipe, checkpoint.tensors).total, group)
    if tuning.all_weights and group.is_main:
        check_room(tuning.out / STATE, 14 * weights)  # the weights, their two moments, and the model in bfloat16
    if (backend := checkpoint.tokenizer()) is None:
        raise CheckpointError(f"{checkpoint.path} has no tokenizer, so it cannot read your rows")
    tokenizer, limit = Tokenizer(backend), min(tuning.max_length, config.max_context)
    groups = [examples_of(some, tokenizer, config.canvas, limit, literal) for some in rows]
    sets = [
        [one for row in some for one in row] for some in (groups if len(rows) > 1 else split(groups[0], tuning.seed))
    ]
    training = Batches(sets[0], config, tuning.objective, tuning.batch * group.size, tuning.seed)
    held_out = sets[1][:: -(-len(sets[1]) // MAX_VALIDATION) or 1]
    validation = replace(training, examples=held_out, objective=replace(tuning.objective, rollout_steps=0))

    base = fingerprint(checkpoint)
    learner = _learner(tuning, loader, checkpoint, base, group, progress)
    if weights >= _LARGE if tuning.gradient_checkpointing is None else tuning.gradient_checkpointing:
        learner.enable_gradient_checkpointing()
    tuner = Tuner(learner, group, tuning.micro_batch or (1 if weights >= _LARGE else tuning.batch))
    identity = {
        "a model of digest": _digest(checkpoint),
        _EXAMPLES: _examples_digest(training, state),
        "a whole batch of": training.rows,
        "trained weights numbering": sum(weight.numel() for weight in tuner.weights.values()),
        "--learning-rate": tuning.peak_rate(config),
        **{f"--{name.replace('_', '-')}": getattr(tuning, name) for name in _FIXED_ON_RESUME},
        "base weights of digest": _wider_digest(checkpoint, base),
        "adapted matrices of digest": _hashed(repr(learner.names if isinstance(learner, Lora) else None).encode()),
        **({} if literal else {_LAYOUTS: 1}),
    }
    return Prepared(tuner, training, validation, identity)


_FIXED_ON_RESUME = ("seed", "quantize", "from_scratch", "distill", "response_only")
_EXAMPLES = "examples of digest"
_LAYOUTS = "layouts of version"  # a state without it learnt from rows read literally, and has to go on with those


def _rows(path: Path, literal: bool, columns: Columns, say: Callable[[str], None]) -> list[Row]:
    file = read_rows(path, literal, columns)
    for note in file.notes(unused):
        say(f"{note}; a resumed run reads its rows as it did at its start" if literal else note)
    return file.rows


def _learner(
    tuning: Tuning, loader: Loader, checkpoint: Checkpoint, base: Fingerprint, group: Group, progress: Progress | None
) -> Learner:
    config, compute = checkpoint.config, choose_dtype(tuning.dtype, group.device)
    if compute not in (torch.float32, torch.bfloat16):
        raise OptionError("training needs --dtype float32 or bfloat16")
    ops = TrainingOps(group.device, config.eps, compute, frozen=not tuning.all_weights)
    if tuning.all_weights:
        return FullFinetune(checkpoint, ops, group, tuning.seed if tuning.from_scratch else None)
    if loader.adapter:
        start = continued_changes(loader.adapter, config, tuning.lora_rank)
    else:
        start = new_changes(config, tuning.lora_rank or DEFAULT_RANK, tuning.seed)
    name = "mini" if is_mini(checkpoint.path) else tuning.model or str(checkpoint.path)
    model = load_model(checkpoint, ops, loader.recipe, progress=progress)
    assert isinstance(model, DiffusionGemma)
    return Lora(model, start, name, base)


def _approve(tuning: Tuning, loader: Loader, group: Group, config: ModelConfig, packed_bytes: int | None) -> None:
    _check_trainable(config)
    _check_memory(tuning, config, packed_bytes or Footprint.of(config, torch.bfloat16, loader.recipe).total, group)


def _check_trainable(config: ModelConfig) -> None:
    if not config.canvas:
        raise OptionError(
            f"training needs a model with a canvas, and this {family_of(config).model_type} model has none"
        )


def _check_memory(tuning: Tuning, config: ModelConfig, frozen_bytes: int, group: Group) -> None:
    """A floor: long rows need more."""
    weights, memory = _weights(config), free_memory(group.device)
    need = (16 * weights / group.size if tuning.all_weights else frozen_bytes) + _WORKSPACE * (weights >= _LARGE)
    if need > (free := memory.host if memory.card is None else memory.card):
        advice = "use LoRA, or more GPUs" if tuning.all_weights else "use a 4-bit release, or --quantize q4_0"
        sizes = f"{need / 2**30:,.1f} GiB on {group.device}, which has {free / 2**30:,.1f} GiB free"
        raise OptionError(f"this training needs at least {sizes}; {advice}")


def _weights(config: ModelConfig) -> int:
    return sum(math.prod(slot.shape) for slot in slots(config))


def _digest(checkpoint: Checkpoint) -> str:
    """Of the shape and one matrix, wherever they are kept. Every state has this one."""
    matrix = unpack(checkpoint.read("model.decoder.layers.0.self_attn.q_proj.weight"), torch.float32)
    return _hashed(repr(recorded_shape(checkpoint.config)).encode(), matrix.numpy().tobytes())


def _wider_digest(checkpoint: Checkpoint, base: Fingerprint) -> str:
    """All that is cheap to read. Two releases may differ only in how their experts are packed."""
    tensors = sorted(checkpoint.tensors.items())
    packed = [(name, format) for name, (_, format) in tensors if format not in UNPACKED]
    small = (checkpoint.read(name) for name, (shape, _) in tensors if math.prod(shape) <= _SMALL)
    values = (hashlib.sha256(unpack(one, torch.float32).numpy().tobytes()).digest() for one in small)
    return _hashed(to_text(base).encode(), repr(packed).encode(), *values)


def _examples_digest(training: Batches, state: Path) -> str:
    """A state may hold the digest of every prompt's tokens, which is slow to find for long conversations."""
    quick = training.digest()
    saved = recorded_run(state).get(_EXAMPLES) if state.exists() else quick
    return quick if saved == quick else training.digest(every_prompt=True)


def _hashed(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
