"""The table of block formats. A row of a matrix is a run of blocks, each with its own scales.

The names that begin with q or iq, and mxfp4, are GGUF's, byte for byte. Releases in safetensors keep codes and scales
in separate tensors, which are gathered into blocks as they are read: NVFP4's into `nvfp4`, MLX's into `affine4` and
the like, and AWQ's and AutoRound's into `q4_0`, which is the same arithmetic. `bf16` and `f16` are plain values that
a back end widens only as it multiplies.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sfumato.quant import decode, encode, widen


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
    "iq4_nl": Format(32, 18, slice(0, 2), decode.iq4_nl, encode.iq4_nl),
    "iq4_xs": Format(256, 136, slice(0, 2), decode.iq4_xs, encode.iq4_xs),
    "odd4": Format(256, 136, slice(0, 2), decode.odd4, encode.odd4),
    "mxfp4": Format(32, 17, slice(0, 1), decode.mxfp4, encode.mxfp4),
    "nvfp4": Format(32, 18, slice(0, 2), decode.nvfp4, encode.nvfp4),
    "affine4": Format(64, 36, slice(0, 4), decode.affine4, encode.affine4),
    "affine8": Format(64, 68, slice(0, 4), decode.affine8, encode.affine8),
    "bf16": Format(32, 64, slice(0, 64), decode.bf16, encode.bf16),
    "f16": Format(32, 64, slice(0, 64), decode.f16, encode.f16),
}


class Narrow(NamedTuple):
    """A format with no kernel of ours. It is widened as it loads, unless the back end can hold it."""

    values: int
    bytes: int
    floats: slice
    wider: str
    widen: Callable[[Tensor], Tensor]
    encode: Callable[[Tensor], Tensor] | None = None  # for the check of a back end that holds it

    def decode(self, data: Tensor) -> Tensor:
        wider = FORMATS[self.wider]
        return wider.decode(self.widen(data).unflatten(-1, (-1, wider.bytes))).flatten(-2)


NARROW = {
    "q3_k": Narrow(256, 110, slice(108, 110), "q6_k", widen.q3_k),
    "iq3_s": Narrow(256, 110, slice(0, 2), "odd4", widen.iq3_s),
    "affine5": Narrow(64, 44, slice(0, 4), "q5_1", widen.affine5, partial(encode.affine, 5)),
    "affine6": Narrow(64, 52, slice(0, 4), "affine8", widen.affine6, partial(encode.affine, 6)),
    "mxfp8": Narrow(32, 33, slice(0, 1), "bf16", widen.mxfp8, encode.mxfp8),
}
STORED: dict[str, Format | Narrow] = {**FORMATS, **NARROW}
_BYTES = {"fp8": 1.0, "f32": 4.0, "f64": 8.0, "i32": 4.0, "i64": 8.0}


def bytes_a_value(format: str) -> float:
    """Also for those that have no blocks."""
    return _BYTES.get(format) or STORED[format].bytes / STORED[format].values
