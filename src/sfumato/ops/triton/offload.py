"""The experts of a layer that is partly in host memory. Three things run side by side.

The card multiplies its own experts. The routed ones of the rest are copied, and multiplied when they have arrived.
And if the tuner has found that quicker, the CPU takes those that have few rows: it reads memory faster than the bus.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from sfumato.config import Activation
from sfumato.ops.offloaded import Offloaded
from sfumato.ops.triton import matmul
from sfumato.ops.triton.card import Card, Key
from sfumato.ops.triton.cpu_experts import CpuExperts
from sfumato.ops.triton.kernels.fetch import fetch
from sfumato.ops.triton.tiles import size_of
from sfumato.ops.types import Operand, Routes
from sfumato.quant import unpack

FETCH: Key = "fetch", "", ""  # the programs of the kernel that copies. With none, the host reads the routes and copies
CPU_EXPERTS = "cpu_experts"  # the job whose choice is the most rows that an expert may have and go to the CPU
_BLOCK = 4096  # words that a program has on the bus at a time


class OffloadedExperts:
    def __init__(self, card: Card, dtype: torch.dtype) -> None:
        self._card, self._dtype, self._cpu = card, dtype, CpuExperts(card.device)
        self._device: Any = torch.cuda if card.device.type == "cuda" else torch.cpu

    @cached_property
    def _streams(self) -> tuple[Any, Any]:
        """For copies and for the CPU. They go first, or the resident experts' kernels would keep the bus waiting."""
        return self._device.Stream(priority=-1), self._device.Stream(priority=-1)

    def __call__(
        self, x: Operand, routes: Routes, gate_up: Offloaded, down: Offloaded, activation: Activation
    ) -> Tensor:
        """[R, H] -> [R, K, H]. The routes have their lists."""
        card, placement, (rows, top_k) = self._card, down.placement, routes.experts.shape
        assert routes.counts is not None and routes.members is not None
        counts, members = (each.index_select(0, placement.order) for each in (routes.counts, routes.members))
        if size_of(rows) != "prefill":  # which reaches every expert
            placement.count(counts)
        own, away = slice(placement.resident), slice(placement.resident, None)
        out, wanted = card.empty(self._dtype, rows * top_k, down.shape[1]), counts[away]

        has_cpu = gate_up.on_cpu is not None and down.on_cpu is not None and size_of(rows) != "prefill"
        if few := card.choose((CPU_EXPERTS, "", size_of(rows)), 0) if has_cpu else 0:
            for_cpu = torch.zeros_like(counts, dtype=torch.bool).scatter_(0, placement.order[away], wanted <= few)
            chosen = routes.experts.long()
            inputs = unpack(x, torch.float32), torch.where(for_cpu[chosen], chosen, -1), routes.weights
            wanted, from_cpu = wanted * (wanted > few), card.empty(torch.float32, rows, down.shape[1])
            out.zero_()

        main, (copies, cpu) = self._device.current_stream(), self._streams
        copies.wait_stream(main)
        if few:
            cpu.wait_stream(main)
            with self._device.stream(cpu):
                self._cpu.run(inputs, gate_up, down, activation, from_cpu)
        if placement.resident:
            resident = routes._replace(counts=counts[own], members=members[own])
            matmul.mlp(card, self._dtype, x, gate_up.resident, down.resident, activation, resident, out)
        staged = gate_up.staged, down.staged  # their memory is made at first use, and belongs to this stream
        try:
            with self._device.stream(copies):
                self._fetch(wanted, gate_up, down)
        finally:  # after Ctrl-C too: a trade must not meet these copies
            main.wait_stream(copies)
        matmul.mlp(
            card, self._dtype, x, *staged, activation, routes._replace(counts=wanted, members=members[away]), out
        )
        out = out.unflatten(0, (rows, top_k))
        if few:
            main.wait_stream(cpu)
            out[:, 0] += from_cpu
        return out

    def _fetch(self, counts: Tensor, *stacks: Offloaded) -> None:
        if all(stack.reachable for stack in stacks) and (programs := self._card.choose(FETCH, 0)):
            slots = max(matmul.MIN_EXPERTS, next_power_of_2(len(counts)))
            for stack in stacks:
                words = stack.staging.view(torch.int32)
                self._card.launch(
                    fetch, (programs,), stack.addresses, counts, words, *words.shape, slots, _BLOCK, num_warps=4
                )
            return
        for slot, count in enumerate(counts.tolist()):  # waits for the router, and not for the resident experts
            for stack in stacks if count else ():
                stack.fetch(slot)
