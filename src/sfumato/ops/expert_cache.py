"""Which experts a small card keeps: those that recent passes have used most.

Every pass counts the rows that it routes to each expert. Between passes, a host expert trades places with a resident
one if it has had more rows than chance explains, and if the copies that this saves would soon repay the trade. Where
an expert lies changes no result.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

import torch

from sfumato.config import ModelConfig
from sfumato.ops.offloaded import HostMemory, Offloaded, Placement, Staging
from sfumato.ops.reference import Ops
from sfumato.quant import Blocks, Mixed, Scaled, Weight, moved

BUS_BYTES_A_SECOND = 25e9  # PCIe 4.0 x16
CANVAS_REACH = 84 / 128  # the share of its experts that a canvas is reported to reach
_INTERVAL = 2  # passes between looks at the counts, each of which waits for the card
_MEMORY = 0.9  # for each look, so that about the last 20 passes count
_TRADE = 2  # copies that a trade takes: one each way
_HORIZON = 12  # passes in which a trade must repay them
_DEVIATIONS = 2


class ExpertCache:
    def __init__(self, config: ModelConfig, ops: Ops, host_experts: int, cpu_copy: bool = False) -> None:
        """`host_experts` of each layer stay in host memory. With `cpu_copy`, the CPU's kernels get all of them too."""
        self._ops, self._cpu_copy, self._resident = ops, cpu_copy, config.experts - host_experts
        shape = len(config.layers), config.experts
        self._order = torch.arange(config.experts, device=ops.device).repeat(shape[0], 1)
        self._hits = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        self._use = torch.zeros(shape, device="cpu")  # by expert
        self._placements = [Placement(*rows, self._resident) for rows in zip(self._order, self._hits, strict=True)]
        self._stacks = defaultdict[int, list[Offloaded]](list)
        self._staging = defaultdict[int, Staging](lambda: Staging(ops.device))
        self._memory = HostMemory(pinned=ops.device.type == "cuda")
        self._seen = 0.0  # the passes behind `_use`, faded as it is
        self._passes, self._pending = 0, deque[Callable[[], object]]()
        self.host_share = host_experts / config.experts

    def add(self, layer: int, weight: Weight) -> Offloaded:
        """Takes over one of a layer's stacks, which the back end has not laid out yet."""
        ops, stacks = self._ops, self._stacks[layer]
        parts = [ops.prepare(part, "experts") for part in (weight.parts if isinstance(weight, Mixed) else [weight])]
        laid_out = Mixed(tuple(parts)) if parts[1:] else parts[0]
        stack = Offloaded(laid_out, self._placements[layer], self._staging[len(stacks)], self._memory)
        if self._cpu_copy and isinstance(weight, Blocks | Scaled):
            from sfumato.ops.cpu import CpuOps

            cpu = torch.device("cpu")
            stack.on_cpu = CpuOps(cpu, torch.float32, ops.eps).prepare(moved(weight, cpu), "experts")
        ops.capturable &= ops.fetches_on_device and stack.reachable
        stacks.append(stack)
        return stack

    def before_pass(self) -> None:
        """Ctrl-C must not leave a trade half done. So each step can be repeated, and stays queued until it has run."""
        if not self._pending and self._passes >= _INTERVAL:
            self._passes = 0
            self._pending = deque(self._trades())
        while self._pending:
            self._pending[0]()
            self._pending.popleft()
        self._passes += 1

    def _trades(self) -> list[Callable[[], object]]:
        order, kept = self._order.to("cpu", copy=True), self._resident
        self._use.mul_(_MEMORY).scatter_add_(1, order, self._hits.cpu().float())
        self._hits.zero_()
        self._seen = _MEMORY * self._seen + _INTERVAL
        use, pairs = self._use.gather(1, order), min(kept, order.shape[1] - kept)
        (cold, leaving), (hot, entering) = use[:, :kept].topk(pairs, largest=False), use[:, kept:].topk(pairs)
        saved = (-cold / self._seen).exp() - (-hot / self._seen).exp()  # copies a pass, if rows come at random
        pays = (saved * _HORIZON > _TRADE) & (hot - cold > _DEVIATIONS * (hot + cold).sqrt())
        steps = list[Callable[[], object]]()
        for layer, pair in pays.nonzero().tolist():
            slot, host_slot = int(leaving[layer, pair]), int(entering[layer, pair])
            order[layer, [slot, kept + host_slot]] = order[layer, [kept + host_slot, slot]]
            for stack in self._stacks[layer]:
                on_card, on_host = stack.records[slot], stack.host[host_slot]
                steps += [
                    partial(stack.fetch, host_slot),
                    partial(on_host.copy_, on_card, non_blocking=True),
                    partial(on_card.copy_, stack.staging[host_slot]),
                ]
        return [*steps, partial(self._order.copy_, order)] if steps else []
