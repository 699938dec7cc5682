"""How each kernel's work is cut up, by job, weight format and number of rows.

Hopper's tiles are at or near the fastest that do not spill, as timed on an H200. The others fit
99 KB of shared memory without spilling, and have not been timed: `sfumato tune` does that on the user's card. Nothing
is tuned at load, which would cost minutes at each first start and could change a seed's reply.

Codes of 4 or 6 bits are of kind "q4_0", of 5 "q5" and of 8 "q8_0". An embedding in panels of 128 is "wide".
"""

from typing import NamedTuple

from sfumato.ops.triton.card import Card, Key


class Tile(NamedTuple):
    """For a matmul: output features, tokens, inner columns. For attention: output columns, query rows, keys."""

    n: int
    t: int
    k: int
    warps: int
    stages: int
    waves: int = 1  # attention: programs to aim for on each processor, by splitting the keys
    int8: bool = False  # matmuls: on the int8 tensor cores
    stagger: bool = False  # attention: see its kernel

    def __str__(self) -> str:
        sizes = "x".join(map(str, filter(None, self[:3])))
        road, waves = "int8 " * self.int8 + "staggered " * self.stagger, f", {self.waves} waves" * (self.waves > 1)
        return f"{road}{sizes}, {self.warps} warps, {self.stages} stages{waves}"

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


# The tables' keys are a job or a family of jobs, a kind of weights or of mask, and a size of pass. "" stands for any.
FAMILIES = (
    dict.fromkeys(("widen", "narrow", "gated", "down", "logits"), "dense")
    | dict.fromkeys(("experts_gated", "experts_down"), "experts")
    | dict.fromkeys(("attend_256", "attend_512"), "attend")
)
LIKE = {"q5": "q4_0"}  # whose tiles a kind takes where it has none of its own
MAX_TOKEN_ROWS, MAX_CANVAS_ROWS = 16, 768
T = Tile

HOPPER: dict[Key, Tile] = {
    ("widen", "fp8", "canvas"): T(128, 128, 128, 8, 6),
    ("widen", "plain", "canvas"): T(128, 128, 64, 8, 6),
    ("widen", "", "canvas"): T(128, 128, 64, 8, 4),
    ("dense", "fp8", "canvas"): T(128, 64, 128, 4, 6),
    ("dense", "", "canvas"): T(128, 64, 64, 4, 6),
    ("dense", "fp8", "prefill"): T(128, 256, 128, 8, 3),
    ("dense", "", "prefill"): T(128, 256, 64, 8, 3),
    ("dense", "fp8", "token"): T(64, 16, 256, 4, 8),
    ("dense", "", "token"): T(64, 16, 128, 4, 8),
    ("experts_down", "q4_0", "canvas"): T(128, 64, 64, 4, 5),
    ("experts", "fp8", "canvas"): T(128, 64, 128, 4, 3),
    ("experts", "q8_0", "canvas"): T(128, 32, 64, 4, 5),
    ("experts", "", "canvas"): T(128, 64, 64, 4, 3),
    ("experts_gated", "q4_0", "prefill"): T(128, 64, 64, 4, 3),
    ("experts", "fp8", "prefill"): T(128, 128, 128, 4, 3),
    ("experts", "", "prefill"): T(128, 128, 64, 4, 3),
    ("experts", "fp8", "token"): T(64, 16, 256, 4, 4),
    ("experts", "", "token"): T(64, 16, 128, 4, 4),
    ("head", "plain", ""): T(128, 256, 64, 8, 4),
    ("head", "q4_0", ""): T(128, 256, 64, 8, 3),  # not timed. With four warps the tile is stored a value at a time.
    ("head", "wide", ""): T(128, 128, 128, 8, 3),  # not timed
    ("head", "", ""): T(128, 128, 64, 4, 3),
    ("flat", "plain", ""): T(256, 128, 64, 8, 3),
    ("flat", "wide", ""): T(128, 128, 64, 8, 3),  # not timed
    ("flat", "", ""): T(128, 256, 64, 8, 4),
    ("attend_256", "causal", "canvas"): T(256, 64, 32, 4, 3),  # the next one would spill
    ("attend_256", "", "canvas"): T(256, 64, 64, 4, 3),
    ("attend_256", "", "prefill"): T(256, 128, 32, 8, 3),
    ("attend_512", "", ""): T(256, 64, 32, 4, 3),
    ("attend", "", "token"): T(256, 16, 64, 4, 2),
}

SMALL: dict[Key, Tile] = {
    **{(job, "q5", ""): T(128, 64, 64, 8, 3) for job in ("widen", "gated", "experts_gated")},  # four warps spill
    ("widen", "q4_0", ""): T(128, 64, 64, 8, 3),  # and here, on an RTX 5090
    ("widen", "", ""): T(128, 64, 64, 4, 3),
    ("gated", "", ""): T(128, 64, 64, 4, 3),
    ("dense", "", ""): T(64, 64, 64, 4, 4),
    ("experts_gated", "", ""): T(128, 64, 64, 4, 3),
    ("experts", "", ""): T(64, 64, 64, 4, 4),
    # A few rows are bound by memory, so narrow tiles give every processor weights to read, many stages ahead.
    ("dense", "", "token"): T(32, 16, 128, 2, 6),
    ("experts", "", "token"): T(32, 16, 128, 2, 6),
    ("attend_256", "", "token"): T(256, 16, 32, 4, 2),
    ("attend_512", "", "token"): T(512, 16, 32, 4, 2),
    ("head", "wide", ""): T(128, 64, 128, 8, 2),
    ("head", "", ""): T(128, 128, 64, 8, 3),
    ("flat", "", ""): T(128, 128, 32, 8, 3),
    ("attend_256", "", ""): T(256, 64, 32, 8, 2),
    ("attend_512", "", ""): T(512, 32, 32, 8, 2),
}


def size_of(rows: int) -> str:
    return "token" if rows <= MAX_TOKEN_ROWS else "canvas" if rows <= MAX_CANVAS_ROWS else "prefill"


def table_for(card: Card, item_bytes: int) -> dict[Key, Tile]:
    if card.device.type == "cpu":  # the interpreter's time goes by the number of programs, so narrow tiles cost it dear
        return {key: tile for key, tile in SMALL.items() if key[2] != "token"}
    return HOPPER if card.hopper and item_bytes <= 2 else SMALL


def tile_for(card: Card, job: str, kind: str, rows: int, item_bytes: int, format: str = "") -> Tile:
    table, size, kinds = table_for(card, item_bytes), size_of(rows), (kind, LIKE.get(kind, kind), "")
    keys = ((j, k, s) for s in (size, "") for j in (job, FAMILIES.get(job, job)) for k in kinds)
    tile = next(table[key] for key in keys if key in table)
    if size == "token":
        tile = tile._replace(t=16)
    if item_bytes > 2:
        tile = tile._replace(t=min(tile.t, 32), stages=2)
    return card.choose((job, format or kind, size), tile)
