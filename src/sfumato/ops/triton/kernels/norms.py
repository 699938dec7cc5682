"""A layer's norms and residual additions, fused. One program takes one row.

Each also rounds its output to FP8 when it is given somewhere to put the scale.
"""

import triton
import triton.language as tl

from sfumato.ops.triton.kernels.common import FP8_MAX, get, put, wait_for_inputs


@triton.jit
def norm(x, gain, out, scales, eps, H: tl.constexpr, HOPPER: tl.constexpr):
    wait_for_inputs(HOPPER)
    row, columns, inside = _place(H)
    _emit(out, scales, _unit(get(x + row * H + columns, inside), eps, H) * get(gain + columns, inside), H)


@triton.jit
def add_and_norm(
    x, branch, gain, scalar, stream, gain_a, out_a, scales_a, gain_b, out_b, scales_b, gain_c, out_c, scales_c, eps,
    H: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    """The branch's gain, the scalar and any reader may be None."""
    row, columns, inside = _place(H)
    if gain is not None:
        own = get(gain + columns, inside)
    if scalar is not None:
        factor = tl.load(scalar).to(tl.float32)
    if gain_a is not None:
        a = get(gain_a + columns, inside)
    if gain_b is not None:
        b = get(gain_b + columns, inside)
    if gain_c is not None:
        c = get(gain_c + columns, inside)
    wait_for_inputs(HOPPER)
    values, added = get(x + row * H + columns, inside), get(branch + row * H + columns, inside)
    if gain is not None:
        added = _unit(added, eps, H) * own
    values += added
    if scalar is not None:
        values *= factor
    put(stream + row * H + columns, values, inside)
    unit = _unit(values, eps, H)
    if gain_a is not None:
        _emit(out_a, scales_a, unit * a, H)
    if gain_b is not None:
        _emit(out_b, scales_b, unit * b, H)
    if gain_c is not None:
        _emit(out_c, scales_c, unit * c, H)


@triton.jit
def merge_and_norm(
    x, dense, sparse, dense_gain, sparse_gain, gain, scalar, stream, next_gain, out, scales, eps,
    H: tl.constexpr, PARTS: tl.constexpr, HOPPER: tl.constexpr,
):  # fmt: skip
    row, columns, inside = _place(H)
    a, b = get(dense_gain + columns, inside), get(sparse_gain + columns, inside)
    c, d, factor = get(gain + columns, inside), get(next_gain + columns, inside), tl.load(scalar).to(tl.float32)
    wait_for_inputs(HOPPER)
    values, from_mlp = get(x + row * H + columns, inside), get(dense + row * H + columns, inside)
    from_experts = tl.zeros_like(values)
    for part in tl.static_range(PARTS):
        from_experts += get(sparse + (row * PARTS + part) * H + columns, inside)
    branch = _unit(from_mlp, eps, H) * a + _unit(from_experts, eps, H) * b
    values = (values + _unit(branch, eps, H) * c) * factor
    put(stream + row * H + columns, values, inside)
    _emit(out, scales, _unit(values, eps, H) * d, H)


@triton.jit
def round_to_fp8(x, out, scales, H: tl.constexpr, HOPPER: tl.constexpr):
    """For results whose rows no single program sees whole: an MLP's inner activations, or attention's output."""
    wait_for_inputs(HOPPER)
    row, columns, inside = _place(H)
    _emit(out, scales, get(x + row * H + columns, inside), H)


@triton.jit
def _place(H: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(H))
    return tl.program_id(0).to(tl.int64), columns, columns < H


@triton.jit
def _unit(x, eps, H: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / H + eps)


@triton.jit
def _emit(out, scales, values, H: tl.constexpr):
    row, columns, inside = _place(H)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-20) / FP8_MAX
        tl.store(scales + row, scale)
        values *= 1 / scale
    put(out + row * H + columns, values, inside)
