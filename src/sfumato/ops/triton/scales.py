"""How a row's scales are held on the GPU: in int32 words, since a load of under four bytes cannot run ahead.

Only Q6_K's take more memory than in the file, by 1%, and MXFP4's in narrow panels, by 6%. `pack` takes a row's blocks,
uint8 [..., blocks, bytes], and gives its words. `unpack` takes those and the row's width, and gives float32 scales and
offsets, one for each group of columns. `kernels/scales.py` reads the same words.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.quant import FP8, decode

Unpacked = tuple[Tensor, Tensor | None]


class Scales(NamedTuple):
    name: str
    group: int  # columns that share a scale
    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor, int], Unpacked]


def _words(data: Tensor) -> Tensor:
    """The bytes of all of a row's blocks, in order."""
    row = data.flatten(-2)
    return F.pad(row, (0, -row.shape[-1] % 4)).clone(memory_format=torch.contiguous_format).view(torch.int32)


def _halves(words: Tensor, width: int) -> Unpacked:
    return words.view(torch.float16).float(), None


def _fp8(words: Tensor, width: int) -> Unpacked:
    return words.view(FP8).float(), None


def _pairs(words: Tensor, width: int) -> Unpacked:
    both = words.view(torch.float16).float()
    return both[..., 0::2], both[..., 1::2]


def _pack_k_pairs(data: Tensor) -> Tensor:
    """Two words for each half of a block: four 6-bit multiples of d, four of m, and d in one half, m in the other."""
    multiples = torch.cat([each.unflatten(-1, (2, 4)) for each in decode.k_multiples(data)], dim=-1).long()
    bits = (multiples << torch.arange(0, 48, 6, device=data.device)).sum(-1, keepdim=True).view(torch.uint8)
    return _words(torch.cat([bits[..., :6], data[..., :4].unflatten(-1, (2, 2))], dim=-1).flatten(-2))


def _k_pairs(words: Tensor, width: int) -> Unpacked:
    d, m = words.view(torch.float16).unflatten(-1, (-1, 8))[..., 3::4, None, None].float().unbind(-3)
    bits = words.view(torch.int64).unflatten(-1, (-1, 2, 1))
    multiples = bits >> torch.arange(0, 48, 6, device=words.device) & 63
    return (multiples[..., :4] * d).flatten(-3), (multiples[..., 4:] * -m).flatten(-3)


def _pack_k_bytes(data: Tensor) -> Tensor:
    """The whole row's signed multiples of d, then every block's d as a float32."""
    return torch.cat([_words(data[..., 192:208]), decode.half(data, 208)[..., 0].view(torch.int32)], dim=-1)


def _k_bytes(words: Tensor, width: int) -> Unpacked:
    multiples, d = words[..., : width // 64].view(torch.int8), words[..., width // 64 :].view(torch.float32)
    return (multiples.unflatten(-1, (-1, 16)) * d[..., None]).flatten(-2), None


def _pack_xs(data: Tensor) -> Tensor:
    """A word for each half of a block: four 6-bit multiples of d, and one of d's bytes."""
    multiples = decode.xs_multiples(data).unflatten(-1, (2, 4)).int()
    bits = (multiples << torch.arange(0, 24, 6, device=data.device)).sum(-1, dtype=torch.int32)
    return (bits | data[..., :2].int() << 24).flatten(-2)


def _xs(words: Tensor, width: int) -> Unpacked:
    d = words.view(torch.uint8)[..., 3::4].contiguous().view(torch.float16).float()
    multiples = words[..., None] >> torch.arange(0, 24, 6, device=words.device) & 63
    return ((multiples.flatten(-2).unflatten(-1, (-1, 8)) - 32) * d[..., None]).flatten(-2), None


def _powers(step: int, words: Tensor, width: int) -> Unpacked:
    return 2 * decode.half_power(words.view(torch.uint8)[..., ::step]), None


HALVES = Scales("halves", 32, lambda data: _words(data[..., :2]), _halves)
FP8_FOR_FP4 = Scales("fp4", 16, HALVES.pack, _fp8)
# A panel needs a word of its own, so in a narrow one each exponent has 16 bits.
POWERS = Scales("powers", 32, lambda data: _words(data[..., :1]), partial(_powers, 1))
SPACED_POWERS = Scales("powers", 32, lambda data: _words(F.pad(data[..., :1], (0, 1))), partial(_powers, 2))
IQ4_HALVES, IQ4_XS = HALVES._replace(name="iq4_nl"), Scales("iq4_xs", 32, _pack_xs, _xs)
ODD_XS = IQ4_XS._replace(name="odd_xs")
# What codes stand for, where that is not the code less the middle one.
TABLES = dict.fromkeys((FP8_FOR_FP4, POWERS, SPACED_POWERS), decode.FP4_VALUES) | {ODD_XS: decode.ODD_VALUES}
TABLES |= dict.fromkeys((IQ4_HALVES, IQ4_XS), decode.IQ4_VALUES)
PAIRS_32 = Scales("pairs_32", 32, lambda data: _words(data[..., :4]), _pairs)
PAIRS_64 = PAIRS_32._replace(name="pairs_64", group=64)
K_PAIRS = Scales("k_pairs", 32, _pack_k_pairs, _k_pairs)
K_BYTES = Scales("k_bytes", 16, _pack_k_bytes, _k_bytes)
