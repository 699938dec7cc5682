"""Lists the commands, and turns each way in which one can fail into one line and an exit status.

A command's module imports torch only once the command runs, which keeps `--help` instant.
"""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer

import sfumato
from sfumato.cli.commands.analyze import analyze
from sfumato.cli.commands.batch import batch
from sfumato.cli.commands.bench import bench
from sfumato.cli.commands.chat import chat
from sfumato.cli.commands.compare import compare
from sfumato.cli.commands.convert import convert
from sfumato.cli.commands.decide import decide
from sfumato.cli.commands.doctor import doctor
from sfumato.cli.commands.edit import edit
from sfumato.cli.commands.eval import evaluate
from sfumato.cli.commands.export import export
from sfumato.cli.commands.fill import fill
from sfumato.cli.commands.models import models
from sfumato.cli.commands.pull import pull
from sfumato.cli.commands.quantize import quantize
from sfumato.cli.commands.run import run
from sfumato.cli.commands.serve import serve
from sfumato.cli.commands.train import train
from sfumato.cli.commands.tune import tune
from sfumato.cli.render.terminal import complain, show_warning
from sfumato.cli.signals import INTERRUPTED
from sfumato.errors import SfumatoError

# Older versions of typer take this class from click and newer ones keep it private, but in both it is this base.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]})
app.command()(run)
app.command()(chat)
app.command()(batch)
app.command()(fill)
app.command()(edit)
app.command()(decide)
app.command()(serve)
app.command()(train)
app.command()(export)
app.command()(pull)
app.add_typer(models, name="models")
app.command()(quantize)
app.command()(convert)
app.command()(doctor)
app.command()(tune)
app.command("eval")(evaluate)
app.command()(compare)
app.command()(analyze)
app.command()(bench)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sfumato {sfumato.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run DiffusionGemma on your own machine."""


def execute(args: list[str] | None) -> int:
    args = sys.argv[1:] if args is None else args
    _prepare_output()
    warnings.showwarning = show_warning
    try:
        return typer.main.get_command(app).main(args or ["--help"], "sfumato", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except _UsageError as error:
        complain(f"{error.format_message()} (see `{error.ctx.command_path if error.ctx else 'sfumato'} --help`)")
        return 2
    except SfumatoError as error:
        complain(error)
        return 1
    except OSError as error:  # a full disk, say; typer itself ends quietly on a closed pipe
        complain(error)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try the unwritten output again as it exits
        return 1


def _prepare_output() -> None:
    """A model can write any character, whatever the locale. Files and pipes get UTF-8; a terminal, what it can show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
