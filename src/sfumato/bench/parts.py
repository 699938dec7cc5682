"""Where a step's time goes, op by op."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from sfumato.ops import Ops

PARTS = {
    "experts": ("experts",),
    "attention projections": ("linear",),
    "dense MLP": ("mlp",),
    "attention": ("store", "attend"),
    "router": ("route",),
    "norms": ("norm", "add_and_norm", "merge_and_norm"),
    "head and sampler": ("predict", "accept", "logits"),
}


@contextmanager
def timed_by_part(ops: Ops, wait: Callable[..., None]) -> Iterator[dict[str, float]]:
    """Adds up the seconds of each part while it is open. An op that another op calls counts as the caller's."""
    seconds: dict[str, float] = dict.fromkeys(PARTS, 0.0)
    before, busy = dict(vars(ops)), False

    def timed(part: str, op: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            nonlocal busy
            if busy:
                return op(*args)
            wait(args)
            busy, start = True, time.perf_counter()
            wait(result := op(*args))
            busy, seconds[part] = False, seconds[part] + time.perf_counter() - start
            return result

        return call

    vars(ops).update({name: timed(part, getattr(ops, name)) for part, names in PARTS.items() for name in names})
    try:
        yield seconds
    finally:
        vars(ops).clear()
        vars(ops).update(before)
