"""Look up rows of a packed embedding."""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import put, wait_for_inputs
from sfumato.ops.triton.kernels.decode import whole_tile


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ids"])
def embed(
    ids, codes, high, scales, factors, out, rows,
    V: tl.constexpr, H: tl.constexpr, FORMAT: tl.constexpr, BITS: tl.constexpr, SPAN: tl.constexpr, BT: tl.constexpr,
    BK: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(HOPPER)
    row, k = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT), tl.program_id(1) * BK
    tokens, columns = tl.load(ids + row, row < rows, other=0), k + tl.arange(0, BK)[None, :]
    values = whole_tile(codes, high, scales, factors, tokens, k, V, H, BK, FORMAT, BITS, SPAN, tl.float32)
    put(out + row[:, None] * H + columns, values, (row < rows)[:, None] & (columns < H))
