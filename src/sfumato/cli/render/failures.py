"""The cases that `eval` failed, with what was expected beside what came."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sfumato.cli.render.terminal import sanitize

if TYPE_CHECKING:
    from sfumato.evals.scores import Score

_SHOWN, _BEFORE = 200, 40  # characters: of a text; of those, before the first difference


def show_failures(score: "Score", most: int) -> None:
    """On stderr, so that stdout stays one table."""
    if not (shown := score.failures[:most]):
        return
    count = f"{len(score.failures):,} of {score.cases:,} failed"
    more = f"; the first {len(shown)}, and --failures shows more" * (len(shown) < len(score.failures))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, show_lines=True)
    for name in ("case", "expected", "got"):
        table.add_column(name, overflow="fold")
    for one in shown:
        pairs = list(zip(one.expected or "", one.got, strict=False))
        same = next((at for at, (wanted, got) in enumerate(pairs) if wanted != got), len(pairs))
        start = same - _BEFORE if same > _SHOWN - _BEFORE else 0
        expected = "(a value that fits the schema)" if one.expected is None else _part(one.expected, start)
        where = one.source.rpartition(", ")[2] if one.source else str(one.case)
        table.add_row(*(Text(sanitize(cell)) for cell in (where, expected, _part(one.got, start) or "(nothing)")))
    Console(stderr=True).print(Text(sanitize(f"\n{score.task}, {score.mode}: {count}{more}")), table)


def _part(text: str, start: int) -> str:
    return "…" * bool(start) + text[start : start + _SHOWN] + "…" * (len(text) > start + _SHOWN)
