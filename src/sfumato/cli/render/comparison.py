"""Two sides' texts next to each other, and their figures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table as Columns
from rich.text import Text

from sfumato.cli.render.table import Table
from sfumato.cli.render.terminal import sanitize
from sfumato.evals.tables import NONE, score_cells

if TYPE_CHECKING:
    from sfumato.evals.comparison import Answer, Outcome

_PROMPT = 300  # characters that are shown of each
_VERDICTS = {True: "[right] ", False: "[wrong] ", None: ""}


def print_texts(names: Sequence[str], prompts: Sequence[str], outcomes: "Sequence[Outcome]", most: int) -> None:
    """Those that differ come first."""
    rows = list(zip(*(outcome.answers for outcome in outcomes), strict=True))
    shown = sorted(range(len(rows)), key=lambda row: rows[row][0].text == rows[row][1].text)[:most]
    console = Console(highlight=False)
    for row in shown:
        if len(rows) > 1:
            prompt = " ".join(prompts[row].split())
            console.print(_text(f"{row + 1}. {prompt[:_PROMPT]}{'...' * (len(prompt) > _PROMPT)}"))
        columns = Columns(box=box.SQUARE, expand=True)
        for name in names:
            columns.add_column(_text(name), ratio=1, overflow="fold")
        columns.add_row(*map(_answer, rows[row]))
        console.print(columns)
    same = sum(one.text == other.text for one, other in rows)
    if len(rows) > 1:
        rest = f"; {len(rows) - len(shown):,} are not shown (see --show and --json)" * (len(shown) < len(rows))
        print(f"The texts are the same in {same:,} of {len(rows):,} rows{rest}.")
    elif same:
        print("The texts are the same.")
    print()


def print_figures(names: Sequence[str], outcomes: "Sequence[Outcome]") -> None:
    rows = []
    for name, outcome in zip(names, outcomes, strict=True):
        cells, drafted = score_cells(outcome.score, with_valid=True, with_steps=False), outcome.drafted_tokens
        rows.append(
            {
                "side": name,
                **{key: cells[key] for key in ("mode", "accuracy", "95% interval", "valid")},
                "first token, s": f"{outcome.first_token:,.3f}",
                **{key: cells[key] for key in ("tokens/s", "tokens/pass")},
                "drafts held": f"{outcome.accepted_tokens / drafted:.0%}" if drafted else NONE,
            }
        )
    used = [key for key in rows[0] if key == "side" or any(row[key] != NONE for row in rows)]
    table = Table(rows)
    for row in rows:
        table.add({key: row[key] for key in used})


def _answer(answer: "Answer") -> Text:
    return _text(_VERDICTS[answer.correct] + answer.text + " [cut off]" * (answer.finish_reason == "length"))


def _text(text: str) -> Text:
    return Text(sanitize(text))
