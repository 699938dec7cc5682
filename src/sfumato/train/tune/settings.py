"""What a fine-tuning run is asked to do, and the recipe that follows from it."""

import math
from dataclasses import dataclass
from pathlib import Path

from sfumato.config import ModelConfig, check_integer, check_number
from sfumato.data.columns import STANDARD, Columns
from sfumato.errors import OptionError
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.train.batch import Objective

DEFAULT_RANK = 16
BETAS, DECAY, CLIP = (0.95, 0.99), 1e-4, 1.0  # Google's, as is the schedule
_RATE = 1.5e-4  # for LoRA on the released model
_ROLLOUT_STEPS = 16


@dataclass(frozen=True)
class Tuning:
    """The options of `sfumato train`."""

    data: Path
    out: Path
    validation: Path | None = None
    columns: Columns = STANDARD
    model: str | None = None
    adapter: str | None = None
    allow_other_base: bool = False
    quantize: str | None = None
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    lora_rank: int | None = None  # 0 trains all weights
    from_scratch: bool = False
    distill: bool = False
    response_only: bool = False
    steps: int = 1000
    batch: int = 8  # in each process
    micro_batch: int | None = None
    learning_rate: float | None = None
    max_length: int = 4096
    gradient_checkpointing: bool | None = None
    seed: int = 0
    save_seconds: float = 60
    resume: bool = False

    def __post_init__(self) -> None:
        check_integer("--steps", self.steps, 1, 10**7)
        if check_integer("--batch", self.batch, 2, 65_536) % 2:
            raise OptionError("--batch must be even, since half of it is self-conditioned")
        check_integer("--max-length", self.max_length, 2, 1 << 20)
        check_integer("--seed", self.seed, 0, 2**32)
        check_number("--save-seconds", self.save_seconds, 0, 1e9)
        check_integer("--lora-rank", self.lora_rank or 0, 0, 1024)
        if self.micro_batch is not None:
            check_integer("--micro-batch", self.micro_batch, 1, self.batch)
        if self.learning_rate is not None:
            check_number("--learning-rate", self.learning_rate, 1e-9, 1)
        if self.from_scratch and self.lora_rank:
            raise OptionError("--from-scratch trains all weights, so it takes no --lora-rank")
        if self.all_weights and (self.adapter or self.quantize):
            raise OptionError(f"{'--adapter' if self.adapter else '--quantize'} is for LoRA, not for all weights")

    @property
    def all_weights(self) -> bool:
        return self.from_scratch or self.lora_rank == 0

    @property
    def objective(self) -> Objective:
        return Objective(
            response_only=self.response_only,
            scored_fill=False,
            balance_weight=0.003 * self.from_scratch,  # only then does the router learn
            rollout_steps=_ROLLOUT_STEPS * self.distill,
        )

    def peak_rate(self, config: ModelConfig) -> float:
        """A narrower model takes a higher rate, in proportion."""
        gentle = self.all_weights and not self.from_scratch
        return self.learning_rate or _RATE * DiffusionGemmaConfig.hidden / config.hidden / (10 if gentle else 1)

    def scale(self, step: int) -> float:
        """Of the learning rate: a warm-up, then a cosine down to a tenth."""
        warmup = min(100, self.steps // 10)
        if step < warmup:
            return (step + 1) / warmup
        return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (self.steps - warmup))
