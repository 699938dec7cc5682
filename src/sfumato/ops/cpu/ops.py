"""Each op as one call into C++: allocate the results, and pass everything as arrays, which the C++ checks."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from sfumato.config import Activation
from sfumato.errors import FallbackWarning, OptionError
from sfumato.ops.cpu import extension
from sfumato.ops.cpu.arena import Arena
from sfumato.ops.cpu.extension import array, machine, native
from sfumato.ops.cpu.graph import CpuGraphs
from sfumato.ops.cpu.interleaved import Interleaved
from sfumato.ops.reference import Ops
from sfumato.ops.types import Heads, Operand, Pages, Pass, Prediction, Reader, Routes
from sfumato.quant import Adapted, Blocks, Mixed, Packed, Role, Scaled, Weight, format_of


class CpuOps(Ops):
    name = "cpu"
    heads_first = True  # a task reads one head, and memory is read fastest in order
    shortens_canvases = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        eps: float,
        instructions: str | None = None,
        half_cache: bool = False,
    ) -> None:
        """`instructions` names an instruction set; by default, the fastest that this processor has."""
        if device.type != "cpu":
            raise OptionError(f"the cpu back end runs on the CPU, not on {device}")
        if dtype != torch.float32:
            raise OptionError(f"the cpu back end computes in float32, not {str(dtype).removeprefix('torch.')}")
        if extension.PROBLEM:
            raise OptionError(extension.PROBLEM)
        super().__init__(device, dtype, eps)
        self.cache_dtype = torch.float16 if half_cache else dtype
        self._arena = Arena()
        self.instructions = instructions or native.INSTRUCTION_SETS[0]
        if self.instructions not in native.INSTRUCTION_SETS:
            raise OptionError(f"instructions must be one of {', '.join(native.INSTRUCTION_SETS)}, not {instructions!r}")
        if self.instructions == "portable":
            message = "running the portable CPU kernels, several times slower than those for AVX2 or Arm dot products"
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def prepare(self, weight: Weight, role: Role) -> Weight:
        if isinstance(weight, Tensor):
            # A file may leave a tensor at any address, and loads that straddle cache lines are slow.
            return weight.contiguous() if weight.data_ptr() % 32 == 0 else weight.clone().contiguous()
        if isinstance(weight, Blocks) and weight.format not in ("bf16", "f16"):
            return Interleaved.from_blocks(weight)
        return weight

    def adopt(self, weight: Weight, role: Role) -> Weight:
        """Experts and the embedding are large, and stay where they are. Dense matrices move into the arena."""
        dense = role == "dense"
        if isinstance(weight, Blocks) and weight.format not in ("bf16", "f16"):
            return Interleaved.from_blocks(weight, in_place=not dense, arena=self._arena)
        if dense and isinstance(weight, Blocks):
            return replace(weight, data=self._arena.gather(weight.data))
        return self.prepare(self._arena.gather(weight) if dense and isinstance(weight, Tensor) else weight, role)

    def replayed(self, function: Pass) -> Pass:
        return CpuGraphs(function, self.instructions)

    @property
    def _machine(self) -> "native.Machine":
        return machine(self.instructions)

    # Matmuls. PyTorch's sum in an order that depends on the batch, so even an adapter's stay in the C++.

    def embed(self, ids: Tensor, embedding: Weight) -> Tensor:
        if not isinstance(embedding, Interleaved):
            return super().embed(ids, embedding)
        out = _floats(len(ids), embedding.shape[1])
        self._machine.decode(_stack(embedding), array(ids.long()), out.numpy())
        return out

    def linear(self, x: Operand, weight: Weight) -> Tensor:
        if isinstance(weight, Adapted):
            return self.linear(x, weight.base).add_(self.linear(self.linear(x, weight.down), weight.up))
        parts = weight.parts if isinstance(weight, Mixed) else (weight,)
        out = _floats(x.shape[0], weight.shape[-2])
        self._machine.linear(array(self._plain(x)), [_stack(part) for part in parts], out.numpy())
        return out

    def mlp(self, x: Operand, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        if isinstance(gate_up, Mixed | Adapted) or isinstance(down, Adapted):
            return super().mlp(x, gate_up, down, activation)
        out = _floats(x.shape[0], down.shape[-2])
        self._machine.mlp(array(self._plain(x)), _stack(gate_up), _stack(down), activation, out.numpy())
        return out

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        out = _floats(gate_up.shape[0], gate_up.shape[1] // 2)
        self._machine.gate(array(gate_up), activation, out.numpy())
        return out

    def route(self, x: Tensor, router: Tensor, expert_scale: Tensor, top_k: int) -> Routes:
        experts, weights = _integers(x.shape[0], top_k), _floats(x.shape[0], top_k)
        self._machine.route(array(x), _stack(router), array(expert_scale), experts.numpy(), weights.numpy())
        return Routes(experts, weights)

    def experts(self, x: Operand, routes: Routes, gate_up: Weight, down: Weight, activation: Activation) -> Tensor:
        out, chosen = _floats(x.shape[0], down.shape[-2]), (array(routes.experts.long()), array(routes.weights))
        self._machine.experts(array(self._plain(x)), *chosen, _stack(gate_up), _stack(down), activation, out.numpy())
        return out.unsqueeze(1)

    # Norms and residuals

    def norm(self, x: Tensor, reader: Reader) -> Operand:
        out = _floats(*x.shape)
        self._machine.norm(array(x), array(reader.gain), self.eps, out.numpy())
        return out

    def add_and_norm(
        self, x: Tensor, branch: Tensor, gain: Tensor | None, readers: Sequence[Reader], scalar: Tensor | None = None
    ) -> tuple[Tensor, list[Operand]]:
        out, normed = _floats(*x.shape), [_floats(*x.shape) for _ in readers]
        gains, results = [array(reader.gain) for reader in readers], [each.numpy() for each in normed]
        self._machine.add_and_norm(
            array(x), array(branch), _optional(gain), _optional(scalar), gains, self.eps, out.numpy(), results
        )
        return out, [*normed]

    def merge_and_norm(
        self, x: Tensor, dense: Tensor, sparse: Tensor, gains: Sequence[Tensor], scalar: Tensor, reader: Reader
    ) -> tuple[Tensor, Operand]:
        out, normed = _floats(*x.shape), _floats(*x.shape)
        all_gains = [array(gain) for gain in (*gains, reader.gain)]
        self._machine.merge_and_norm(
            array(x), array(dense), array(sparse), all_gains, array(scalar), self.eps, out.numpy(), normed.numpy()
        )
        return out, normed

    # Attention

    def store(self, projected: Tensor, heads: Heads, pages: Pages) -> Tensor:
        queries = _floats(projected.shape[0], heads.query_heads, pages.keys.shape[-1])
        rope = array(heads.cos), array(heads.sin)
        weights = _optional(heads.query_gain), _optional(heads.key_gain), _optional(heads.bias)
        self._machine.store(
            array(projected), *rope, *weights, heads.value_norm, heads.scale, self.eps, *_cache(pages), queries.numpy()
        )
        return queries

    def attend(self, queries: Tensor, pages: Pages, causal: bool, reader: Weight, value_norm: bool = False) -> Operand:
        out = _floats(queries.shape[0], queries.shape[1:].numel())
        self._machine.attend(array(queries), *_cache(pages), pages.block * causal, out.numpy())
        return out

    # The head and the sampler

    def logits(self, hidden: Tensor, head: Weight, cap: float | None) -> Tensor:
        out = _floats(hidden.shape[0], head.shape[0])
        self._machine.logits(array(hidden), _stack(head), cap, out.numpy())
        return out

    def expect(self, probabilities: Tensor, embedding: Weight) -> Tensor:
        out = _floats(probabilities.shape[0], embedding.shape[1])
        self._machine.expect(array(probabilities.float()), _stack(embedding), out.numpy())
        return out

    def predict(
        self, hidden: Tensor, head: Weight, cap: float | None, temperature: Tensor, uniform: Tensor
    ) -> Prediction:
        rows = hidden.shape[0]
        out = Prediction(_integers(rows), _integers(rows), _floats(rows), _floats(*hidden.shape))
        arrays = map(array, (temperature, uniform, *out))
        self._machine.predict(array(hidden), _stack(head), cap, *arrays)
        return out


def recorded_experts(
    x: Tensor, routes: Routes, gate_up: Weight, down: Weight, activation: Activation, out: Tensor
) -> "native.HostCall":
    """For a GPU's driver to call on whatever the tensors then hold. It runs once now."""
    tape = native.Tape()
    recorder = native.Machine(native.INSTRUCTION_SETS[0], torch.get_num_threads(), tape)
    inputs = x.numpy(), routes.experts.numpy(), routes.weights.numpy()
    recorder.experts(*inputs, _stack(gate_up), _stack(down), activation, out.numpy())
    return native.HostCall(recorder, tape)


_stacks = WeakKeyDictionary[Packed, "native.Stack"]()  # describing a weight takes as long as a small model's matmul


def _stack(weight: Weight) -> "native.Stack":
    if isinstance(weight, Tensor):
        return _described(weight)
    return _stacks.get(weight) or _stacks.setdefault(weight, _described(weight))


def _described(weight: Weight) -> "native.Stack":
    if isinstance(weight, Interleaved):
        return weight.stack()
    (rows, width), factors = weight.shape[-2:], None
    if isinstance(weight, Scaled):
        values, factors = weight.values, array(weight.scales.reshape(-1, rows))
    else:
        assert isinstance(weight, Tensor | Blocks)
        values = weight if isinstance(weight, Tensor) else weight.data
    stored = values.contiguous().view(torch.uint8).view(weight.shape[:-2].numel(), rows, width, -1)
    return native.Stack(stored.numpy(), format_of(weight), rows, factors)


def _cache(pages: Pages) -> tuple[list[NDArray[Any]], int]:
    """The keys and values are written in place, so they must not be copied on the way."""
    held = [(each.view(torch.int16) if each.dtype == torch.float16 else each).numpy() for each in pages[:2]]
    return [*held, array(pages.table), array(pages.lengths)], pages.window or 0


def _optional(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else array(tensor)


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _integers(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device="cpu")
