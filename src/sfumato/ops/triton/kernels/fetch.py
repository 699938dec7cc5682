"""Copy the routed experts from pinned host memory. Only the card knows which they are, so a CUDA graph needs this."""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import wait_for_inputs


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["counts"])
def fetch(
    addresses, counts, staging, slots, WORDS: tl.constexpr, BE: tl.constexpr, BLOCK: tl.constexpr, HOPPER: tl.constexpr
):  # fmt: skip
    """A few programs fill the bus, and leave the rest of the card to the resident experts."""
    wait_for_inputs(HOPPER)
    BLOCKS: tl.constexpr = (WORDS + BLOCK - 1) // BLOCK
    names = tl.arange(0, BE)
    wanted = tl.cumsum((tl.load(counts + names, names < slots, other=0) > 0).to(tl.int32))
    for piece in range(tl.program_id(0), tl.max(wanted) * BLOCKS, tl.num_programs(0)):
        slot = tl.sum((wanted <= piece // BLOCKS).to(tl.int32))
        source = tl.multiple_of(tl.load(addresses + slot).to(tl.pointer_type(tl.int32)), 16)
        words = piece % BLOCKS * BLOCK + tl.arange(0, BLOCK)
        tl.store(staging + slot.to(tl.int64) * WORDS + words, tl.load(source + words, words < WORDS), words < WORDS)
