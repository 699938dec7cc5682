"""`sfumato batch`: a reply to every row of a file."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sfumato.cli.columns import PromptColumns, column_option
from sfumato.cli.commands.run import RunOptions
from sfumato.cli.model_files import is_fallback, served_name
from sfumato.cli.options import ModelOptions, System, with_option_groups
from sfumato.cli.output_files import Output
from sfumato.cli.render.progress import RowCounter
from sfumato.cli.render.terminal import complain
from sfumato.cli.signals import unwinding
from sfumato.data.files import STANDARD_INPUT
from sfumato.errors import DataError, OptionError
from sfumato.server.settings import Settings

if TYPE_CHECKING:
    from sfumato.batch.jobs import Job, JobReader

_LOOKED_AT = 1000  # rows; if none of the first so many is good, the file or a flag is wrong


@with_option_groups
def batch(
    columns: PromptColumns,
    options: RunOptions,
    model: ModelOptions,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="JSON Lines, CSV, a prompt a line or OpenAI's format; - is a pipe.")
    ],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="PATH", help="JSON Lines. Default: standard output.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", metavar="", help="Go on after the rows in --out.")] = False,
    id_column: Annotated[str | None, column_option(help="Default: id, or else the row's number.")] = None,
    system: System = None,
    images: Annotated[
        list[str] | None, typer.Option("--image", metavar="PATH", help='For each row, as in "scans/{file}".')
    ] = None,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, max=16, help="Long rows to have room for.")] = 4,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="With --ray: engines. Default: one a GPU, or a machine.")
    ] = None,
) -> None:
    """Answer every row of a file, in shared passes. A run that is cut short can be resumed."""
    from sfumato.batch.jobs import JobReader
    from sfumato.batch.results import Results
    from sfumato.batch.settings import BatchSettings

    out, keywords = None if out == STANDARD_INPUT else out, options.keywords()
    if (resume and not out) or (workers and not ray):
        raise OptionError("--resume needs --out" if resume and not out else "--workers needs --ray")
    if out:
        Output("the results", out, chain((file, options.schema, options.tools), model.files()))
    jobs, total, are_requests = _surveyed(JobReader(file, columns.read(), id_column, system, images or ()))
    flags = {**keywords, **vars(columns), "system": system, "image": images, "id_column": id_column}
    flags |= {"seed": None, "think": options.think or None}
    if are_requests and (idle := [name for name, value in flags.items() if value is not None]):
        raise OptionError(f"--{idle[0].replace('_', '-')} does not apply to OpenAI's format; set it in each body")
    server = Settings(served_name(model.model), is_fallback=is_fallback(model.model)) if are_requests else None
    settings = BatchSettings(dataclasses.asdict(model) | {"slots": parallel}, keywords, server)

    with closing(Results(out, resume)) as results:
        results.skip_done(jobs)
        if first := next(jobs, None):
            if ray:
                from sfumato.integrations.ray import batch_rows

                rows = batch_rows(ray, settings, chain([first], jobs), workers)
            else:
                options.note_unused(llm := model.load(parallel))
                rows = settings.worker(llm).rows(chain([first], jobs))
            with unwinding(), closing(rows), closing(RowCounter(results.rows, total, drawn=bool(out))) as counter:
                for row in rows:
                    results.add(row)
                    counter(results.rows)
    failed = f", of which {results.failed:,} failed; the first: {results.first_error}" * bool(results.failed)
    if out or failed:
        complain(f"{results.rows:,} row{'s' * (results.rows != 1)}{f' in {out}' * bool(out)}{failed}")
    if failed:
        raise typer.Exit(1)


def _surveyed(reader: "JobReader") -> "tuple[Iterator[Job], int | None, bool]":
    """The jobs; their number, unless they come through a pipe; and whether they are in OpenAI's format."""
    jobs, head = iter(reader), []
    for job in islice(jobs, _LOOKED_AT):
        head.append(job)
        if not job.error:
            break
    else:
        raise DataError(head[0].error if head else f"{reader.path} has no rows")
    return chain(head, jobs), reader.count(), head[-1].url is not None
