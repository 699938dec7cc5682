"""The flags that map a file's columns, which `train`, `eval` and `batch` share."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from sfumato.data.columns import Columns

column_option = partial(typer.Option, rich_help_panel="Columns (the usual names need no flag)", metavar="NAME")


@dataclass(frozen=True)
class PromptColumns:
    template: Annotated[
        str | None, column_option(metavar="TEXT", help='Makes the prompt from columns: "Summarise: {body}".')
    ] = None
    prompt_column: Annotated[str | None, column_option(help="Holds the prompt, or messages.")] = None
    system_column: Annotated[str | None, column_option(help="Holds the system message.")] = None

    def read(self) -> Columns:
        return Columns(self.template, self.prompt_column, None, self.system_column)


@dataclass(frozen=True)
class ExampleColumns(PromptColumns):
    response_column: Annotated[str | None, column_option(help="Holds the right answer.")] = None

    def read(self) -> Columns:
        return Columns(self.template, self.prompt_column, self.response_column, self.system_column)
