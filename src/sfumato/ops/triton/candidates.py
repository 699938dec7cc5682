"""What the tuner tries in place of each default. The lists are short, since each entry takes seconds to compile."""

from functools import partial
from itertools import product

from sfumato.ops.formats import Formats, named
from sfumato.ops.triton.card import Card, Key
from sfumato.ops.triton.layout import SCHEMES
from sfumato.ops.triton.offload import CPU_EXPERTS, FETCH
from sfumato.ops.triton.scales import TABLES
from sfumato.ops.triton.tiles import FAMILIES, Tile

T, Int8 = Tile, partial(Tile, int8=True)
INT8_FORMATS = {format for format, scheme in SCHEMES.items() if scheme.scales not in TABLES}

# By family of jobs and size of pass. Block formats ignore `k`, and FP8 doubles it.
MATMULS = {
    ("dense", "token"): [T(16, 16, 128, 1, 8), T(32, 16, 128, 2, 8), T(64, 16, 128, 4, 4)],
    ("dense", "canvas"): [T(64, 64, 64, 4, 4), T(64, 128, 64, 4, 3), T(128, 128, 64, 8, 3)],
    ("dense", "prefill"): [T(128, 128, 64, 8, 3)],
    ("experts", "token"): [T(64, 16, 64, 4, 4), T(128, 16, 64, 4, 4)],
    ("experts", "canvas"): [T(64, 32, 64, 4, 4), T(128, 32, 64, 4, 4)],
    ("experts", "prefill"): [T(128, 128, 64, 8, 3)],
    ("head", "canvas"): [T(128, 64, 64, 8, 3)],
}
INT8_MATMULS = {
    ("dense", "token"): [Int8(32, 16, 0, 2, 6)],
    ("dense", "canvas"): [Int8(128, 64, 0, 8, 3), Int8(64, 64, 0, 4, 3), Int8(128, 32, 0, 4, 3)],
    ("dense", "prefill"): [Int8(128, 64, 0, 8, 3)],
    ("experts", "token"): [Int8(64, 16, 0, 4, 4)],
    ("experts", "canvas"): [Int8(64, 64, 0, 4, 3), Int8(128, 32, 0, 4, 3)],
    ("experts", "prefill"): [Int8(64, 64, 0, 4, 3)],
    ("head", "canvas"): [Int8(128, 64, 0, 8, 3)],
}
HOPPER_INT8 = Int8(64, 32, 0, 4, 3)  # more tokens spill there
# Twice the rows for each warp, which takes a quarter fewer instructions. Only these formats leave the registers for it.
TALL_INT8, TALL_FORMATS = Int8(128, 64, 0, 4, 3), ("q5_0", "q8_0", "q6_k")

# These compute each score once, where the defaults do so twice. On a small card that takes 8 keys for each warp.
_ONCE_256, _ONCE_512 = [T(256, 32, 64, 8, 2), T(256, 32, 32, 4, 2)], [T(512, 16, 32, 4, 2), T(512, 32, 32, 4, 2)]
ATTENTION = {
    ("attend_256", "token"): [T(256, 16, 32, 4, 2, waves=2), T(256, 16, 64, 8, 2)],
    ("attend_256", "canvas"): _ONCE_256,
    ("attend_256", "prefill"): _ONCE_256,
    ("attend_512", "canvas"): _ONCE_512,
    ("attend_512", "prefill"): _ONCE_512,
}
HOPPER_ATTENTION = {
    ("attend_512", "token"): [T(512, 16, 32, 4, 3)],
    ("attend_512", "canvas"): [T(512, 64, 32, 8, 2, stagger=True), T(512, 64, 32, 8, 2, waves=2, stagger=True)],
    ("attend_512", "prefill"): [T(512, 64, 32, 8, 2, stagger=True)],
}
FETCH_PROGRAMS = [8, 32]
CPU_ROWS = {"token": [1, 16], "canvas": [1, 4, 16]}


def candidates(card: Card, key: Key) -> list[Tile | int]:
    job, format, size = key
    if key == FETCH:
        return [*FETCH_PROGRAMS]
    if job == CPU_EXPERTS:
        return [*CPU_ROWS.get(size, [])]
    family = FAMILIES.get(job, job)
    if family == "attend":
        return [*(HOPPER_ATTENTION if card.hopper else ATTENTION).get((job, size), [])]
    tiles = [tile._replace(k=tile.k << (format == "fp8")) for tile in MATMULS.get((family, size), [])]
    int8 = INT8_MATMULS.get((family, size), []) if format in INT8_FORMATS else []
    if int8 and size != "token" and card.hopper:
        int8 = [HOPPER_INT8._replace(n=128) if family == "head" else HOPPER_INT8]
    elif int8 and size != "token" and family != "experts" and format in TALL_FORMATS:
        int8 = [*int8, TALL_INT8]
    return [*tiles, *int8]


def new_roads(card: Card, formats: Formats) -> dict[Key, Tile | int]:
    """Choices that take every road that no default takes, so that all can be checked."""
    chosen: dict[Key, Tile | int] = {FETCH: FETCH_PROGRAMS[0]}
    chosen |= {(CPU_EXPERTS, "", size): rows[0] for size, rows in CPU_ROWS.items()}
    names = {name for role in formats for name in named(formats, role)} | {"", "causal"}
    for key in product([*FAMILIES, "head"], names, ("token", "canvas", "prefill")):
        attends = key[0].startswith("attend")
        if own := [tile for tile in candidates(card, key) if isinstance(tile, Tile) and (tile.int8 or attends)]:
            chosen[key] = own[0]
    return chosen
