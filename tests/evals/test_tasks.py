import json
import re
import shutil
import subprocess
from random import Random

import pytest

from sfumato.evals.tasks import counting, extraction, names, other, puzzles, sudoku

SEED = puzzles.seed_puzzle(0)


def is_solved(grid):
    rows = [grid[start : start + 9] for start in range(0, 81, 9)]
    boxes = ["".join(row[x : x + 3] for row in rows[y : y + 3]) for x in (0, 3, 6) for y in (0, 3, 6)]
    return all(set(unit) == set("123456789") for unit in [*rows, *boxes, *zip(*rows, strict=True)])


@pytest.mark.parametrize("clues", [28, 36, 45])
def test_a_varied_puzzle_agrees_with_its_solution(clues):
    puzzle = puzzles.vary(Random(clues), SEED, clues)
    assert 81 - puzzle.clues.count("0") == clues
    assert is_solved(puzzle.solution)
    assert all(clue in ("0", digit) for clue, digit in zip(*puzzle, strict=True))
    assert puzzles.solve(puzzle.clues) == puzzle.solution


@pytest.mark.skipif(not shutil.which("qqwing"), reason="qqwing is not installed")
def test_another_solver_finds_one_solution():
    made = [puzzles.vary(Random(index), puzzles.seed_puzzle(index), 0) for index in range(5)]
    command = ["qqwing", "--solve", "--count-solutions", "--one-line"]
    text = "".join(f"{puzzle.clues}\n" for puzzle in made)
    found = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    assert found.count("is unique") == 5
    assert re.findall(r"\d{81}", found) == [puzzle.solution for puzzle in made]


def test_a_wrong_size_is_never_81():
    rng = Random(0)
    assert all(len(re.findall(r"[0-9.]", sudoku.wrong_size(rng, SEED).prompt)) != 81 for _ in range(500))


def test_extraction_is_answerable_and_keeps_held_out_names_out():
    rng, shapes = Random(0), set()
    held_out = {*names.HELD_OUT_GIVEN, *names.HELD_OUT_FAMILY, *names.HELD_OUT_PLACES}
    for _ in range(2000):
        case = extraction.extract(rng)
        fields = json.loads(case.reply)
        assert all(str(value) in case.prompt for value in fields.values())
        assert held_out.isdisjoint([*fields["name"].split(), fields["city"]])
        assert not re.search(r"[\[\]{}|]", case.prompt)
        shapes.add(extraction.sentence(rng, "N", 0, "C"))
    assert len(shapes) > 1000


def test_counting_ends_where_it_is_asked_to():
    rng = Random(0)
    for case in (counting.count(rng) for _ in range(200)):
        first, last = [1, *map(int, re.findall(r"\d+", case.prompt))][-2:]
        assert json.loads(f"[{case.reply}]") == list(range(first, last + 1))


def test_other_prompts_are_varied_and_never_empty():
    rng = Random(0)
    prompts = [other.other(rng).prompt for _ in range(5000)]
    assert all(prompt.strip().encode() for prompt in prompts)
    assert len(set(prompts)) > 4000
