"""Sudoku puzzles with one solution. Search is slow, so it makes a few seeds, and symmetry makes the rest."""

from random import Random
from typing import NamedTuple

_UNITS = [(cell // 9, 9 + cell % 9, 18 + cell // 27 * 3 + cell % 9 // 3) for cell in range(81)]
_ALL = 0b11_1111_1110  # bit d stands for digit d
_DIGITS = [[digit for digit in range(1, 10) if options >> digit & 1] for options in range(_ALL + 1)]


class Puzzle(NamedTuple):
    clues: str  # 81 digits, 0 for a blank
    solution: str


def solve(clues: str, banned: tuple[int, int] | None = None) -> str | None:
    """Some solution, if there is one. `banned` is a cell and a digit that it may not hold."""
    grid, used = [int(digit) for digit in clues], [0] * 27
    for cell, digit in enumerate(grid):
        for unit in _UNITS[cell] if digit else ():
            if used[unit] >> digit & 1:
                return None
            used[unit] |= 1 << digit
    allowed = [_ALL] * 81
    if banned:
        allowed[banned[0]] ^= 1 << banned[1]
    blanks = [(cell, allowed[cell], *_UNITS[cell]) for cell in range(81) if not grid[cell]]
    return "".join(map(str, grid)) if _search(grid, used, blanks) else None


def _search(grid: list[int], used: list[int], blanks: list[tuple[int, int, int, int, int]]) -> bool:
    """Depth first, always on the blank with the fewest options."""
    if not blanks:
        return True
    best, fewest, digits = 0, 10, _DIGITS[0]
    for index, (_, allowed, row, column, box) in enumerate(blanks):
        options = _DIGITS[allowed & ~(used[row] | used[column] | used[box])]
        if len(options) < fewest:
            best, fewest, digits = index, len(options), options
            if fewest < 2:
                break
    cell, _, row, column, box = blanks[best]
    rest = blanks[:best] + blanks[best + 1 :]
    for digit in digits:
        grid[cell], after = digit, used.copy()
        for unit in (row, column, box):
            after[unit] |= 1 << digit
        if _search(grid, after, rest):
            return True
    return False


def seed_puzzle(index: int, held_out: bool = False) -> Puzzle:
    """A minimal puzzle: no clue can go without letting in a second solution."""
    rng = Random(f"puzzle {index} {held_out}")
    cells = ["0"] * 81
    for corner in (0, 30, 60):  # the diagonal boxes share no unit, so any filling of them can be completed
        for offset, digit in enumerate(rng.sample("123456789", 9)):
            cells[corner + offset // 3 * 9 + offset % 3] = digit
    solution = solve("".join(cells))
    assert solution
    clues = solution
    for cell in rng.sample(range(81), 81):
        fewer = f"{clues[:cell]}0{clues[cell + 1 :]}"
        if not solve(fewer, banned=(cell, int(solution[cell]))):
            clues = fewer
    return Puzzle(clues, solution)


def vary(rng: Random, seed: Puzzle, clues: int) -> Puzzle:
    """A random symmetry of `seed`, topped up from its solution to at least `clues` clues."""
    cells = list(seed.clues)
    blanks = [cell for cell, digit in enumerate(cells) if digit == "0"]
    for cell in rng.sample(blanks, max(0, clues - 81 + len(blanks))):
        cells[cell] = seed.solution[cell]
    down, across = rng.choice(((9, 1), (1, 9)))
    rows, columns = _lines(rng), _lines(rng)
    order = [row * down + column * across for row in rows for column in columns]
    labels = str.maketrans("123456789", "".join(rng.sample("123456789", 9)))
    return Puzzle(*("".join([grid[cell] for cell in order]).translate(labels) for grid in (cells, seed.solution)))


def _lines(rng: Random) -> list[int]:
    orders = ((0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0))
    return [3 * band + line for band in rng.choice(orders) for line in rng.choice(orders)]
