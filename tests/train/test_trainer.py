import time
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from sfumato.errors import CheckpointError, FallbackWarning
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.train.batch import Example, Objective, collate
from sfumato.train.feed import feed
from sfumato.train.initial import new_model
from sfumato.train.loop import Schedule, train
from sfumato.train.ops import TrainingOps
from sfumato.train.optimizer import Rates, orthogonalise
from sfumato.train.trainer import Trainer

CONFIG = DiffusionGemmaConfig(
    vocab=32, hidden=32, mlp_width=32, experts=4, top_k=2, expert_width=16, is_sliding=(True, False), canvas=4,
    sliding=gemma_attention(2, 2, 16, 100.0, window=8), full=gemma_attention(2, 1, 16, 1e4, 0.5),
)  # fmt: skip
OBJECTIVE = Objective(response_only=True, balance_weight=0.01)


def copying(step):
    rng = np.random.default_rng(step)
    return collate([Example(ids, ids) for ids in rng.integers(2, 32, (16, 3)).tolist()], 8, CONFIG, OBJECTIVE, rng)


def new_trainer(seed=0, compiled=False):
    ops = TrainingOps(torch.device("cpu"), CONFIG.eps, torch.float32, compiled)
    return Trainer(new_model(CONFIG, ops, seed), OBJECTIVE, Rates(muon=0.02, adam=0.02))


def test_it_learns_to_copy():
    trainer = new_trainer()
    history = [trainer.step(copying(step), 1.0) for step in range(250)]
    assert history[0].canvas.mean() > 2
    assert np.mean([result.canvas.mean() for result in history[-20:]]) < 0.6
    assert history[-1].causal < history[0].causal / 3
    assert history[-1].imbalance < 1.3


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    schedule, path = Schedule(8, warmup=2, save_seconds=0), tmp_path / "state.safetensors"
    whole, stopped, resumed = new_trainer(), new_trainer(), new_trainer(seed=1)
    train(whole, feed(copying, 0, 0), schedule, ["copy"], lambda: None)
    with pytest.raises(StopIteration):
        train(stopped, map(copying, range(5)), schedule, ["copy"], lambda: stopped.save(path, {}))
    resumed.restore(path, {})
    assert resumed.steps == 5
    with closing(feed(copying, resumed.steps, 2)) as batches:
        train(resumed, batches, schedule, ["copy"], lambda: None)
    assert resumed.steps == 8
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))


def test_a_deadline_ends_the_run(capsys):
    trainer, saves = new_trainer(), []
    train(trainer, feed(copying, 0, 0), Schedule(10**9, time.monotonic() + 0.5), ["copy"], lambda: saves.append(1))
    assert (trainer.progress, saves) == (1, [1])
    assert f"step {trainer.steps} (100%)  copy " in capsys.readouterr().out


def test_a_state_that_cannot_be_resumed_says_why(tmp_path):
    trainer, path = new_trainer(), tmp_path / "state.safetensors"
    with pytest.raises(CheckpointError, match="nothing to resume"):
        trainer.restore(path, {})
    trainer.save(path, {"seed": 1})
    with pytest.raises(CheckpointError, match="with seed 1, not 2"):
        trainer.restore(path, {"seed": 2})
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        trainer.restore(path, {"seed": 1})
    save_file({}, path, {"format": "99"})
    with pytest.raises(CheckpointError, match="format 99"):
        trainer.restore(path, {})


def test_a_failing_compiler_falls_back_aloud(monkeypatch):
    def broken(*args, **options):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr(torch, "compile", broken)
    with pytest.warns(FallbackWarning, match="no compiler here"):
        result = new_trainer(compiled=True).step(copying(0), 1.0)
    assert result.total == new_trainer().step(copying(0), 1.0).total


def test_an_overflowing_gradient_leaves_the_weights_finite():
    trainer = new_trainer()
    weights = dict(trainer.model.named_parameters())
    trainer.optimizer.step({name: weight * torch.inf for name, weight in weights.items()}, torch.tensor(1.0))
    assert all(weight.isfinite().all() for weight in weights.values())


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_orthogonalise(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4))
    assert 0.6 < values.min() < values.max() < 1.25
