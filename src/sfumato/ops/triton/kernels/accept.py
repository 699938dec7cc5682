"""Acceptance, renoising and the stop rule. One program takes one request's canvas."""

import triton
import triton.language as tl

from sfumato.ops import types
from sfumato.ops.triton.kernels.common import wait_for_inputs

NOT_FINITE = tl.constexpr(types.NOT_FINITE)


@triton.jit(do_not_specialize_on_alignment=["noise", "rule"])
def accept(
    best, sample, entropy, noise, previous, streak, rule, ids, accepted, new_streak, status,
    C: tl.constexpr, RULE_STRIDE: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(HOPPER)
    request, positions = tl.program_id(0), tl.arange(0, triton.next_power_of_2(C))
    where, inside, rule = request * C + positions, positions < C, rule + request * RULE_STRIDE
    own = tl.load(entropy + where, inside, other=0.0)

    # In place of a sort, each position adds up the entropies that would come before its own.
    before = tl.zeros_like(own)
    for start in range(0, C, 32):
        others = start + tl.arange(0, 32)[None, :]
        theirs = tl.load(entropy + request * C + others, others < C, other=0.0)
        earlier = (theirs < own[:, None]) | ((theirs == own[:, None]) & (others < positions[:, None]))
        before += tl.sum(tl.where(earlier, theirs, 0.0), 1)
    keep = before <= tl.load(rule)
    tl.store(accepted + where, keep, inside)
    tl.store(ids + where, tl.where(keep, tl.load(sample + where, inside), tl.load(noise + where, inside)), inside)

    changes = tl.sum((tl.load(best + where, inside, 0) != tl.load(previous + where, inside, 0)).to(tl.int32))
    run, mean = tl.where(changes == 0, tl.load(streak + request) + 1, 0), tl.sum(own) / C
    settled = (run >= tl.load(rule + 2)) & (mean < tl.load(rule + 1))
    tl.store(new_streak + request, run)
    tl.store(status + request, tl.where(tl.abs(mean) < float("inf"), settled.to(tl.int32), NOT_FINITE))
