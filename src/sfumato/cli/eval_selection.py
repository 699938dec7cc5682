"""What `sfumato eval` is to run. All of it is read and checked before the model loads."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.columns import ExampleColumns
from sfumato.cli.json_files import read_schema
from sfumato.data.files import name_of, read_lines
from sfumato.errors import OptionError

if TYPE_CHECKING:
    from sfumato.evals.evaluator import Task

_CASES = 100

_option = partial(typer.Option, rich_help_panel="What to score")


@dataclass(frozen=True)
class Selection(ExampleColumns):
    data: Annotated[Path | None, _option(metavar="PATH", help="Your own rows, as JSON Lines or CSV.")] = None
    schema: Annotated[Path | None, _option(metavar="PATH", help="With --data: a JSON Schema for replies.")] = None
    system: Annotated[str | None, _option(metavar="TEXT", help="With --data: a system message.")] = None
    puzzles: Annotated[Path | None, _option(metavar="PATH", help="Sudoku puzzles; - is standard input.")] = None
    harness: Annotated[
        list[str] | None, _option(metavar="NAME", help="A task of lm-eval, or its YAML file. Repeatable.")
    ] = None
    shots: Annotated[int | None, _option(metavar="N", min=0, help="With --harness: examples in each prompt.")] = None
    cases: Annotated[
        int | None,
        _option(metavar="N", min=1, max=1_000_000, help=f"For each task. Default: {_CASES}; of a file, all."),
    ] = None

    def __post_init__(self) -> None:
        of_data = ("schema", "system", *(field.name for field in fields(ExampleColumns)))
        for name, needed in (dict.fromkeys(of_data, "data") | {"shots": "harness"}).items():
            if getattr(self, name) is not None and not getattr(self, needed):
                raise OptionError(f"--{name.replace('_', '-')} needs --{needed}")

    def tasks(self, patterns: list[str]) -> "list[Task]":
        """The tasks that `patterns` name, and all those of a file of which they name none."""
        from sfumato.evals.tasks.catalogue import BUILT_IN, built_in

        files = self._files()
        known = [*BUILT_IN, *(task.name for tasks in files for task in tasks)]
        named = [name for pattern in patterns for name in _named(pattern, known)]
        if not (patterns or files or self.harness):
            named = known
        chosen = [built_in(name, self.cases or _CASES) for name in dict.fromkeys(named) if name in BUILT_IN]
        for tasks in files:
            chosen += [task for task in tasks if task.name in named] or tasks
        return chosen

    def harness_tasks(self) -> dict[str, Any]:
        if not self.harness:
            return {}
        if not find_spec("lm_eval"):
            raise OptionError("--harness needs lm-evaluation-harness: pip install 'lm-eval>=0.4.13'")
        from sfumato.evals.harness import load_tasks

        with redirect_stdout(sys.stderr):  # a task's own code may print
            return load_tasks(self.harness, self.shots)

    def inputs(self, harness: dict[str, Any]) -> Iterator[Path | None]:
        """The files that are read. `harness` is what `harness_tasks` gave."""
        yield from (self.data, self.schema, self.puzzles)
        if self.harness:
            from sfumato.evals.harness_files import task_files

            yield from task_files(self.harness, harness)

    def _files(self) -> "list[list[Task]]":
        from sfumato.evals.tasks.data_files import data_tasks
        from sfumato.evals.tasks.puzzle_files import puzzle_tasks, read_puzzles

        files = []
        if self.puzzles:
            files.append(puzzle_tasks(read_puzzles(name_of(self.puzzles), read_lines(self.puzzles), self.cases)))
        if self.data:
            files.append(data_tasks(self.data, self._schema(), self.system, self.cases, columns=self.read()))
        return files

    def _schema(self) -> dict[str, Any] | None:
        from sfumato.evals.judging import validator

        if self.schema is None:
            return None
        schema = read_schema(self.schema)
        try:
            validator(schema)
        except OptionError as error:  # or the first row would be blamed
            raise OptionError(f"{self.schema}: {error}") from None
        return schema


def _named(pattern: str, known: list[str]) -> list[str]:
    """A name, a shell pattern, or the first word of several names."""
    for glob in (pattern, f"{pattern}-*"):
        if found := [name for name in known if fnmatchcase(name, glob)]:
            return found
    advice = "to score a file, use --data or --puzzles" if "." in pattern else "`sfumato eval --list` names them"
    raise OptionError(f"there is no task {pattern!r:.60}; {advice}")
