"""The card that kernels are launched on. Every launch and every output buffer goes through here."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = tuple[str, str, str]  # job, format of weights or kind of mask, size of pass
Choice = TypeVar("Choice")


@dataclass
class Card:
    device: torch.device
    capability: int  # 86 for an RTX 3090, 89 for a 4090, 90 for an H100, 120 for a 5090
    processors: int
    shared_memory: int  # bytes that one program may use
    poison: bool = False  # fill new buffers with rubbish, to prove that kernels write all of them
    tuned: dict[Key, Any] = field(default_factory=dict)  # what `sfumato tune` found quicker than the default
    asked: dict[Key, Any] = field(default_factory=dict)  # the defaults, for whoever wants to know what an op chose
    compile_only: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":
            return cls(device, 89, 8, 99 << 10)  # the interpreter plays a small card that has FP8
        found: Any = torch.cuda.get_device_properties(device)
        return cls(
            device, 10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
        )

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def hopper(self) -> bool:
        """Has warp-group matmuls, a copy engine and early launch. Later cards have the last two, but untried."""
        return self.capability == 90

    def choose(self, key: Key, default: Choice) -> Choice:
        self.asked[key] = default
        return self.tuned.get(key, default)

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        if self.poison:
            tensor.view(torch.uint8).fill_(255)  # NaN in every float type, -1 in every integer type
        return tensor

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> Any:
        options["enable_fp_fusion"] = True  # the default, until Triton 3.10
        options |= {"HOPPER": self.hopper, "launch_pdl": self.hopper}
        return kernel.run(*args, grid=grid, warmup=self.compile_only, **options)
