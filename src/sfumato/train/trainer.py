"""One training step, and the state that a run needs to go on from where it stopped."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sfumato.checkpoint import write_whole
from sfumato.errors import CheckpointError, FallbackWarning
from sfumato.model import Model
from sfumato.train.batch import Batch, HostBatch, Objective
from sfumato.train.graph import GraphedStep, Step
from sfumato.train.objective import Losses, losses
from sfumato.train.ops import TrainingOps
from sfumato.train.optimizer import Optimizer, Rates

FORMAT = "1"


class Trainer:
    def __init__(self, model: Model, objective: Objective, rates: Rates, graph: bool = False) -> None:
        self.model, self.objective, self.optimizer = model, objective, Optimizer(model, rates)
        self.steps = 0
        self.progress = 0.0  # through the schedule, from 0 to 1
        self._step: Step = GraphedStep(self._update) if graph else self._update

    def step(self, batch: HostBatch, scale: float) -> Losses:
        """Learn from one batch, with the learning rates times `scale`."""
        inputs = [*map(torch.from_numpy, batch), torch.tensor(scale, dtype=torch.float32)]
        results = self._step(*(tensor.to(self.model.ops.device) for tensor in inputs))
        self.steps += 1
        return Losses(*results)

    def save(self, path: Path, run: Mapping[str, object]) -> None:
        """One file, so that weights and moments cannot be of different steps. `run` is what a resume must share."""
        tensors = {name: tensor.detach().cpu() for name, tensor in self._tensors().items()}
        header = {"format": FORMAT, "steps": str(self.steps), "progress": repr(self.progress), "run": json.dumps(run)}
        write_whole(path, save(tensors, header))

    @torch.no_grad()
    def restore(self, path: Path, run: Mapping[str, object]) -> None:
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                if header.get("format") != FORMAT:
                    raise CheckpointError(f"{path} has format {header.get('format')}; this version reads {FORMAT}")
                saved = json.loads(header["run"])
                for key, value in json.loads(json.dumps(run)).items():
                    if saved.get(key) != value:
                        raise CheckpointError(f"{path} is from a run with {key} {saved.get(key)}, not {value}")
                for name, tensor in self._tensors().items():
                    tensor.copy_(file.get_tensor(name))
                self.steps, self.progress = int(header["steps"]), float(header["progress"])
        except FileNotFoundError:
            raise CheckpointError(f"nothing to resume: there is no {path}") from None
        except (OSError, SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise CheckpointError(f"{path} is damaged or incomplete: {error}") from None

    def _tensors(self) -> dict[str, Tensor]:
        weights = {f"model.{name}": weight for name, weight in self.model.named_parameters()}
        return {**weights, **{f"optimizer.{name}": moment for name, moment in self.optimizer.state.items()}}

    def _update(self, *inputs: Tensor) -> list[Tensor]:
        batch, scale, ops = Batch(*inputs[:-1]), inputs[-1], self.model.ops
        assert isinstance(ops, TrainingOps)
        try:
            results, gradients = self._gradients(batch)
        except Exception as error:  # the compiler's errors share no base class; any other will come again below
            if not ops.compiled or (scale.is_cuda and torch.cuda.is_current_stream_capturing()):
                raise
            warnings.warn(f"training without torch.compile: {error!s:.1000}", FallbackWarning, stacklevel=2)
            ops.compiled = False
            results, gradients = self._gradients(batch)
        self.optimizer.step(gradients, scale)
        return results

    def _gradients(self, batch: Batch[Tensor]) -> tuple[list[Tensor], dict[str, Tensor]]:
        weights = self.optimizer.weights
        results = losses(self.model, batch, self.objective)
        gradients = torch.autograd.grad(results.total, list(weights.values()))
        return [result.detach() for result in results], dict(zip(weights, gradients, strict=True))
