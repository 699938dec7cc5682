"""Requests to solve a Sudoku, in the ways that people type them."""

from random import Random

from sfumato.evals.tasks.case import Case, expand, recase
from sfumato.evals.tasks.puzzles import Puzzle

COMMAND = "Solve this sudoku:"
PHRASINGS = (
    "[Solve|Solve|Please solve|Complete|Finish|Fill in] [this|this|the|my|the following] [sudoku|Sudoku|sudoku puzzle"
    "|puzzle|grid][:|:|| please:| for me:|.]",
    "[Can|Could] you [solve|finish] [this|this sudoku|my sudoku][?|:| please?]",
    "[Sudoku:|Sudoku|Solve:|Solve|Solve sudoku:|Here is a sudoku:|What is the solution of this sudoku?|]",
)
WRONG_SIZE = "A sudoku needs exactly 81 cells: digits, with 0 or . for a blank. Please check yours."


def command(rng: Random) -> str:
    return recase(rng, COMMAND if rng.random() < 0.6 else expand(rng, rng.choice(PHRASINGS)))


def rows(cells: str) -> str:
    return "\n".join(cells[start : start + 9] for start in range(0, len(cells), 9))


def typed(rng: Random, cells: str) -> str:
    """The cells as a grid, with some choice of blanks, spaces, bars, rules and line ends."""
    gap, bar = rng.choice(("", " ")), rng.choice(("", " ", "|", " | "))
    edge = rng.choice(("", "|"))
    rule = rng.choice(("", "", "------+-------+------", "+---+---+---+", "-----------", "===|===|==="))
    lines = [rule] if rule and edge else []
    for number, row in enumerate(rows(cells.replace("0", rng.choice("0."))).split("\n"), 1):
        lines.append(edge + (bar or gap).join(gap.join(row[start : start + 3]) for start in (0, 3, 6)) + edge)
        if rule and (number in (3, 6) or (number == 9 and edge)):
            lines.append(rule)
    return rng.choice(("\n", "\n", "\r\n", " \n", " ")).join(lines)


def on_one_line(rng: Random, puzzle: Puzzle) -> Case:
    return Case("sudoku", f"{command(rng)} {puzzle.clues.replace('0', rng.choice('0.'))}", rows(puzzle.solution))


def in_rows(rng: Random, puzzle: Puzzle) -> Case:
    return Case("sudoku", f"{command(rng)}\n{rows(puzzle.clues)}", rows(puzzle.solution))


def as_grid(rng: Random, puzzle: Puzzle) -> Case:
    after = expand(rng, "[|||||\nThanks|\nThank you!| please|\nUse 0 for a blank.]")
    return Case("sudoku", f"{command(rng)}\n{typed(rng, puzzle.clues)}{after}", rows(puzzle.solution))


def wrong_size(rng: Random, puzzle: Puzzle) -> Case:
    size = rng.choice(
        (80, 82, 72, 90, rng.randint(73, 80), rng.randint(83, 100), rng.randint(0, 72), rng.randint(0, 20))
    )
    cells = (puzzle.clues * 2)[:size]
    if size > 81:  # a dot after 81 digits would be read as a full stop
        return Case("wrong size", f"{recase(rng, COMMAND)} {cells}", WRONG_SIZE)
    cells = typed(rng, cells) if rng.random() < 0.2 else cells.replace("0", rng.choice("0."))
    return Case("wrong size", f"{recase(rng, COMMAND)} {cells}", WRONG_SIZE)
