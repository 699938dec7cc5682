"""Time single ops against each other, as a pass would meet them: in a CUDA graph, with nothing left in the caches."""

import statistics
import time
from collections.abc import Callable

import torch

_FLUSH_BYTES = 256 << 20  # more than any card's L2 cache, or a desktop's L3
_ROUNDS = 15

Call = Callable[[], object]


class Timer:
    """For Triton's interpreter, where the times mean nothing."""

    def ready(self, call: Call, graphed: bool) -> Call:
        """Runs it once, and gives what to time."""
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def compare(self, calls: list[Call], on_host: bool) -> list[float]:
        """Seconds for each. `on_host` says that they read host memory too."""
        return [float(call()) for call in calls]  # type: ignore[arg-type]


class CudaTimer(Timer):
    def __init__(self) -> None:
        self._card, self._host = (torch.ones(_FLUSH_BYTES // 4, device=device) for device in ("cuda", "cpu"))
        self._stream, self._graphs = torch.cuda.Stream(), list[torch.cuda.CUDAGraph]()

    def ready(self, call: Call, graphed: bool) -> Call:
        call()
        torch.cuda.synchronize()
        if not graphed:
            return call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graphs[0].pool() if self._graphs else None, self._stream):
            call()
        self._graphs.append(graph)
        return graph.replay

    def compare(self, calls: list[Call], on_host: bool) -> list[float]:
        """They take turns, since a card's clock drifts as it warms."""
        rounds = [[self._once(call, on_host) for call in calls] for _ in range(_ROUNDS)]
        self._graphs.clear()
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _once(self, call: Call, on_host: bool) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if on_host:
            self._host.max()
        self._card.max()  # which also keeps the card busy while the call is launched
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000
