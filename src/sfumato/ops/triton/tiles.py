"""How each kernel's work is cut up, by job, weight format and number of rows.

The H100's tiles are the winners of `benchmarks/tune_gpu.py`. The others are chosen to fit 99 KB of shared memory
without spilling registers, and have not been timed. Nothing is tuned at run time, which would cost minutes at each
first start and could change a seed's reply.
"""

from typing import NamedTuple

from sfumato.ops.triton.card import Card


class Tile(NamedTuple):
    """For a product: output features, tokens, inner columns. For attention: output columns, query rows, keys."""

    n: int
    t: int
    k: int
    warps: int
    stages: int
    waves: int = 1  # attention: programs to aim for on each processor, by splitting the keys


Key = tuple[str, str, str]  # job, kind of weights, size of pass; "" stands for any
T = Tile

HOPPER: dict[Key, Tile] = {
    ("widen", "plain", ""): T(128, 128, 64, 8, 4),
    ("widen", "fp8", ""): T(128, 128, 128, 8, 4),
    ("widen", "", ""): T(128, 128, 64, 8, 4),
    ("narrow", "plain", ""): T(64, 128, 64, 4, 5),
    ("narrow", "fp8", ""): T(64, 128, 128, 4, 5),
    ("narrow", "", ""): T(64, 128, 64, 4, 4),
    ("gated", "plain", ""): T(128, 64, 64, 4, 4),
    ("gated", "fp8", ""): T(128, 64, 128, 4, 4),
    ("gated", "", ""): T(128, 64, 64, 4, 4),
    ("down", "", ""): T(64, 64, 64, 4, 4),
    ("experts_gated", "plain", ""): T(128, 64, 64, 4, 3),
    ("experts_gated", "fp8", ""): T(128, 64, 128, 4, 3),
    ("experts_gated", "", ""): T(128, 64, 64, 4, 3),
    ("experts_down", "", ""): T(128, 64, 64, 4, 3),
    ("head", "", ""): T(128, 256, 64, 8, 4),
    ("flat", "", ""): T(128, 256, 64, 8, 3),
    ("attend_256", "", ""): T(256, 64, 64, 4, 3),
    ("attend_512", "", ""): T(256, 64, 32, 4, 3),
}

SMALL: dict[Key, Tile] = {
    ("widen", "", ""): T(128, 64, 64, 4, 3),
    ("narrow", "", ""): T(64, 64, 64, 4, 4),
    ("gated", "", ""): T(128, 64, 64, 4, 3),
    ("down", "", ""): T(64, 64, 64, 4, 4),
    ("experts_gated", "", ""): T(128, 64, 64, 4, 3),
    ("experts_down", "", ""): T(64, 64, 64, 4, 4),
    ("head", "", ""): T(128, 128, 64, 8, 3),
    ("flat", "", ""): T(128, 128, 32, 8, 3),
    ("attend_256", "", ""): T(256, 64, 32, 8, 2),
    ("attend_512", "", ""): T(512, 32, 32, 8, 2),
}


def size_of(rows: int) -> str:
    return "token" if rows <= 16 else "canvas" if rows <= 768 else "prefill"


def table_for(card: Card, item_bytes: int) -> dict[Key, Tile]:
    return HOPPER if card.capability == 90 and item_bytes <= 2 else SMALL


def tile_for(card: Card, job: str, kind: str, rows: int, item_bytes: int) -> Tile:
    table, size = table_for(card, item_bytes), size_of(rows)
    tile = next(table[job, k, s] for k in (kind, "") for s in (size, "") if (job, k, s) in table)
    if size == "token":
        tile = tile._replace(t=16)
    return tile._replace(t=min(tile.t, 32), stages=2) if item_bytes > 2 else tile
