"""Formats that no kernel here reads, each as a wider one that holds the same values exactly: from bytes to bytes."""

from functools import cache

import torch
from torch import Tensor

from sfumato.quant import encode
from sfumato.quant.decode import FP8, from_stream, half_power, in_order, planes


def q3_k(data: Tensor) -> Tensor:
    """256 third bits, 2 runs of 128 pairs of low bits, a 6-bit multiple of d for every 16 values, d. To Q6_K."""
    codes = planes(data[..., 32:96].unflatten(-1, (2, 32)), 2).flatten(-2) | planes(data[..., :32], 1) << 2
    multiples = planes(data[..., 96:104], 4) | planes(data[..., 104:108], 2) << 4
    return encode.q6_block(data[..., 108:], multiples.view(torch.int8) - 32, codes + (32 - 4))


def iq3_s(data: Tensor) -> Tensor:
    """d, 64 indices into a table of four odd numbers each, their ninth bits, 256 signs, 8 nibbles of scale. To odd4."""
    rows = data[..., 2:66].int() | in_order(data[..., 66:74], 1).int() << 8
    above = 8 + (_iq3_table().to(data.device)[rows].flatten(-2) >> 1)
    codes = above ^ 15 * in_order(data[..., 74:106], 1)
    return encode.xs_block(data[..., :2], 33 + 2 * in_order(data[..., 106:], 4), codes.unflatten(-1, (8, 32)))


def affine5(data: Tensor) -> Tensor:
    """d, m, 64 codes in one stream of bits. To two blocks of Q5_1."""
    codes = from_stream(data[..., 4:], 5).unflatten(-1, (2, 32))
    return encode.join(data[..., None, :4].expand(*codes.shape[:-1], 4), *encode.q5_fields(codes)).flatten(-2)


def affine6(data: Tensor) -> Tensor:
    """The same, to affine8."""
    return encode.join(data[..., :4], from_stream(data[..., 4:], 6))


def mxfp8(data: Tensor) -> Tensor:
    """An exponent, 32 values in FP8. To bfloat16."""
    return encode.bf16(2 * data[..., 1:].view(FP8).float() * half_power(data[..., :1]))


@cache
def _iq3_table() -> Tensor:
    """It cannot be derived, so it is ggml's own."""
    from gguf.quants import IQ3_S

    IQ3_S.init_grid()
    return torch.tensor(IQ3_S.grid).view(512, 4).to(torch.uint8)
