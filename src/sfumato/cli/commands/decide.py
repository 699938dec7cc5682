"""`sfumato decide`: many questions about one text, answered in one pass and with probabilities."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size

from sfumato.cli.json_files import read_questions
from sfumato.cli.options import Images, ImageTokens, ModelOptions, with_option_groups
from sfumato.cli.prompts import note_unread_input, read_images, read_prompt
from sfumato.cli.render.terminal import sanitize
from sfumato.errors import OptionError

_LIKELIEST = 3  # options that the table lists for a question


@with_option_groups
def decide(
    model: ModelOptions,
    state: Annotated[
        str | None, typer.Argument(metavar="STATE", help="What to ask about. Without it: --file, or what is piped in.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A text file to put after the state; - is standard input.")
    ] = None,
    ask: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="A yes-or-no question. Repeatable.")] = None,
    questions: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A JSON file of yes-or-no, choice and score questions.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For the noise in the answers. Default: 0.")] = None,
    images: Images = None,
    image_tokens: ImageTokens = None,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print one JSON object.")] = False,
) -> None:
    """Answer questions about a text or an image in one pass, with probabilities."""
    asked, about = read_questions(questions) if questions else ({}, None)
    for question in dict.fromkeys(ask or ()):
        if not question.strip():
            raise OptionError("--ask must not be empty")
        if question in asked:
            raise OptionError(f"{questions} already has a question called {question!r:.60}")
        asked[question] = question
    if not asked:
        raise OptionError("there is no question: give --ask or --questions")
    is_given = state is not None or about is not None
    if (about is None and not images) or state is not None or file is not None:
        about = read_prompt(state, file, "state")
    shown, llm = read_images(images or ()), model.load()
    if is_given and file is None:
        note_unread_input("state")
    decisions = llm.decide(about, asked, seed, images=shown, image_tokens=image_tokens)
    report = asdict(decisions) | {"backend": llm.backend, "fallbacks": llm.fallbacks}
    print(json.dumps(report) if as_json else _table(decisions.answers), flush=True)


def _table(answers: dict[str, dict[str, Any]]) -> str:
    rows = [[sanitize(" ".join(cell.split())) for cell in (name, *_cells(one))] for name, one in answers.items()]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)


def _cells(answer: dict[str, Any]) -> tuple[str, str]:
    """The answer, and the likeliest options."""
    odds = answer.get("probabilities") or {"yes": answer["noul"], "no": 1 - answer["noul"]}
    ranked = sorted(odds, key=odds.__getitem__, reverse=True)[:_LIKELIEST]
    names = {level: meaning[:40] for level, meaning in answer.get("legend", {}).items() if isinstance(meaning, str)}
    listed = ", ".join(f"{names.get(option) or option} {odds[option]:.0%}" for option in ranked)
    return f"{answer['score']:.2f} of {len(odds) - 1}" if answer["type"] == "score" else ranked[0], listed
