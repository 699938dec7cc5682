"""`mini`'s shape and settings, and the run that turns them into a model folder."""

import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sfumato.checkpoint import write_whole
from sfumato.config import SamplerConfig
from sfumato.errors import CheckpointError
from sfumato.evals.tasks import counting, puzzles
from sfumato.models import DiffusionGemma, export, load_model, open_checkpoint
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig, write_checkpoint
from sfumato.models.gemma4 import gemma_attention
from sfumato.train.batch import Objective
from sfumato.train.feed import feed
from sfumato.train.folder import check_folder, check_still_free, claim_folder
from sfumato.train.initial import new_model
from sfumato.train.loop import Schedule, train
from sfumato.train.mini.data import TASKS, MiniData
from sfumato.train.mini.tokenizer import VOCAB, build_tokenizer, tokenizer_files
from sfumato.train.ops import TrainingOps
from sfumato.train.optimizer import Rates
from sfumato.train.state import STATE, recorded_shape
from sfumato.train.teacher import Teacher
from sfumato.train.trainer import Trainer

CONFIG = DiffusionGemmaConfig(
    vocab=VOCAB,
    hidden=192,
    mlp_width=192,
    experts=8,
    top_k=2,
    expert_width=64,
    # A low base gives enough fast pairs to tell a grid's rows and columns apart.
    sliding=gemma_attention(6, 6, 32, rope_base=100.0, window=256),
    # Every pair that turns does so several times within the trained length, so longer prompts bring no new angles.
    full=gemma_attention(6, 6, 32, rope_base=1e4, rope_fraction=0.5),
    is_sliding=(True, True, True, False) * 2,
    canvas=96,
    max_context=2048,
)
# A prompt's clues and names are random, so predicting them teaches nothing. A half-clean canvas gives any Sudoku away,
# so half of the examples are nearly all noise. Generation mostly uses the canvas, so the next-token loss counts half.
OBJECTIVE = Objective(causal_weight=0.5, response_only=True, balance_weight=0.003, heavy_noise=0.5, shifted=0.15)


@dataclass(frozen=True)
class Run:
    out: Path
    device: torch.device
    schedule: Schedule
    batch: int
    puzzles: int
    seed: int = 0
    rate: float = 1.0  # times the learning rates
    rollouts: int = 0  # the most steps in a run of the sampler that supplies inputs
    workers: int = 0
    compute: torch.dtype = torch.float32
    compiled: bool = False
    graph: bool = False
    resume: bool = False
    start_from: Path | None = None
    # Whose Sudoku is to be kept. A hard solution is mostly a surprise, so in small batches its gradient is noise.
    teacher: Path | None = None


def make_mini(run: Run) -> int:
    """Train, write the model to `run.out`, and return the number of steps taken in all."""
    state, rates = run.out / STATE, Rates(muon=Rates.muon * run.rate, adam=Rates.adam * run.rate)
    check_folder(run.out, run.resume, [run.start_from, run.teacher], tokenizer_files())
    data = MiniData(CONFIG, OBJECTIVE, _seed_puzzles(run.puzzles, run.workers), run.batch, run.seed)

    ops = TrainingOps(run.device, CONFIG.eps, run.compute, run.compiled)
    model = new_model(CONFIG, ops, run.seed)
    if run.start_from:
        _take_weights(model, run.start_from)
    else:
        _order_numbers(model)
    teacher = None
    if run.teacher:
        teacher = Teacher(new_model(CONFIG, ops, run.seed), TASKS.index("sudoku"))
        _take_weights(teacher.model, run.teacher)
    objective = replace(OBJECTIVE, rollout_steps=run.rollouts, keep_failures=True)
    trainer = Trainer(model, objective, rates, run.graph, teacher)
    identity = {"seed": run.seed, "batch": run.batch, "puzzles": run.puzzles, "model": recorded_shape(CONFIG)}
    if run.resume:
        trainer.restore(state, identity)
        if run.schedule.deadline is None:
            trainer.progress = trainer.steps / run.schedule.steps
    claim_folder(run.out)
    owns_state = run.resume

    def save() -> None:
        """The state comes first. If the run is killed before the rest is written, resuming writes it."""
        nonlocal owns_state
        if not owns_state:
            check_still_free(run.out)
        owns_state = True
        trainer.save(state, identity)
        for name, content in tokenizer_files().items():
            write_whole(run.out / name, content)
        write_checkpoint(run.out, CONFIG, SamplerConfig(), export(model), torch.bfloat16)

    with closing(feed(data, trainer.steps, run.workers)) as batches:
        train(trainer, batches, run.schedule, TASKS, save)
    return trainer.steps


def _seed_puzzles(count: int, workers: int) -> list[puzzles.Puzzle]:
    if not workers:
        return [puzzles.seed_puzzle(index) for index in range(count)]
    with ProcessPoolExecutor(workers) as pool:
        return list(pool.map(puzzles.seed_puzzle, range(count), chunksize=4))


def _take_weights(model: DiffusionGemma, folder: Path) -> None:
    checkpoint = open_checkpoint(folder)
    if checkpoint.config != CONFIG:
        raise CheckpointError(f"{folder} does not have mini's shape")
    model.load_state_dict(load_model(checkpoint, model.ops, {}).state_dict())


@torch.no_grad()
def _order_numbers(model: DiffusionGemma) -> None:
    """Start a third of each number's embedding as waves of its value, in which adding is a rotation."""
    tokenizer, numbers, waves = build_tokenizer(), range(counting.HIGHEST + 1), CONFIG.hidden // 6
    angles = torch.tensor(numbers)[:, None] * math.pi * len(numbers) ** -torch.linspace(0, 1, waves)
    code = torch.cat([angles.cos(), angles.sin()], 1) * (2 / CONFIG.hidden) ** 0.5
    ids = [tokenizer.token_to_id(str(number)) for number in numbers]
    model.get_parameter("embedding")[ids, : 2 * waves] = code.to(model.ops.device)
