"""The table of block formats. A row of a matrix is a run of blocks, each with its own scales.

The names that begin with q are GGUF's, byte for byte. Releases in safetensors keep codes and scales in separate
tensors, which are gathered into blocks as they are read: NVFP4's into `nvfp4`, MLX's into `affine4` and `affine8`,
and AWQ's into `q4_0`, which is the same arithmetic. `bf16` and `f16` are plain values that a back end widens only
as it multiplies.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sfumato.quant import decode, encode


class Format(NamedTuple):
    values: int  # in a block
    bytes: int
    floats: slice  # the bytes of a block that hold floating-point numbers, and so could hold NaN
    decode: Callable[[Tensor], Tensor]
    encode: Callable[[Tensor], Tensor]


FORMATS = {
    "q4_0": Format(32, 18, slice(0, 2), decode.q4_0, encode.q4_0),
    "q5_0": Format(32, 22, slice(0, 2), decode.q5_0, encode.q5_0),
    "q5_1": Format(32, 24, slice(0, 4), decode.q5_1, encode.q5_1),
    "q8_0": Format(32, 34, slice(0, 2), decode.q8_0, encode.q8_0),
    "q4_k": Format(256, 144, slice(0, 4), decode.q4_k, encode.q4_k),
    "q5_k": Format(256, 176, slice(0, 4), decode.q5_k, encode.q5_k),
    "q6_k": Format(256, 210, slice(208, 210), decode.q6_k, encode.q6_k),
    "nvfp4": Format(32, 18, slice(0, 2), decode.nvfp4, encode.nvfp4),
    "affine4": Format(64, 36, slice(0, 4), decode.affine4, encode.affine4),
    "affine8": Format(64, 68, slice(0, 4), decode.affine8, encode.affine8),
    "bf16": Format(32, 64, slice(0, 64), decode.bf16, encode.bf16),
    "f16": Format(32, 64, slice(0, 64), decode.f16, encode.f16),
}


def bytes_a_value(format: str) -> float:
    """Also for those that have no blocks."""
    return {"fp8": 1.0, "f32": 4.0, "f64": 8.0, "i32": 4.0, "i64": 8.0}.get(format) or FORMATS[format].bytes / FORMATS[
        format
    ].values
