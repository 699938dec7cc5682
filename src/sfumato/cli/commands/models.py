"""`sfumato models`: what is downloaded, whether it fits, and which is the default."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.completion import model_names
from sfumato.cli.model_files import files_at
from sfumato.cli.options import Device
from sfumato.cli.render.table import Table
from sfumato.cli.render.terminal import complain, file_size, sanitize
from sfumato.errors import CheckpointError, OptionError

if TYPE_CHECKING:
    from sfumato.checkpoint.hub.layout import Copy

models = typer.Typer(invoke_without_command=True)
_Name = Annotated[str, typer.Argument(metavar="NAME", help="As it is listed.", autocompletion=model_names)]


@models.callback()
def shelf(
    context: typer.Context,
    device: Device = None,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print one JSON list.")] = False,
) -> None:
    """List the downloaded models, with their sizes and whether they fit; remove one, or make it the default."""
    if context.invoked_subcommand:
        return
    from sfumato.checkpoint import MINI
    from sfumato.checkpoint.hub.pulled import pulled

    usual = [one.name for one in pulled()]
    entries: list[dict[str, Any]] = [{"name": "mini", "default": not usual} | _examined(MINI, device)]
    for copy in _shelved():
        if (about := _examined(copy.path, device))["family"] or copy.name in usual:
            entries.append({"name": str(copy.name), "default": [copy.name] == usual[:1]} | about)
    if as_json:
        return print(json.dumps(entries))
    rows = [
        {"model": one["name"] + " (default)" * one["default"], "here": one["status"], "size": file_size(one["bytes"])}
        for one in entries
    ]
    table = Table(rows)
    for row in rows:
        table.add(row)


@models.command("rm")
def remove(
    name: _Name, yes: Annotated[bool, typer.Option("--yes", "-y", metavar="", help="Do not ask first.")] = False
) -> None:
    """Delete a downloaded model. Of a file or folder of your own, only the entry in the list goes."""
    from sfumato.checkpoint.hub.pulled import forget, pulled
    from sfumato.checkpoint.hub.removal import Removal

    copy, before = _named(name), pulled()[:1]
    if copy.is_cached:
        what = f"{copy.name} ({file_size((removal := Removal.of(copy.name)).size)})"
        if not (yes or _confirmed(f"Delete {what} from the Hugging Face cache, which other programs share?")):
            return print("Nothing was deleted.")
        removal.execute()
        if copy.is_whole:
            raise CheckpointError(f"cannot delete {copy.path}")
        print(sanitize(f"Deleted {what}."))
    else:
        forget(copy.name)
        print(sanitize(f"{copy.name} is off the list; its files are as they were."))
    if (after := pulled()[:1]) != before:
        complain(f"the default is now {after[0].name if after else 'mini'}")


@models.command()
def default(name: _Name) -> None:
    """Use this model when no --model is given: one from the list, or a file or folder of your own."""
    from sfumato.checkpoint.hub import remember
    from sfumato.loading.drafter import check_is_model
    from sfumato.loading.find import find
    from sfumato.models import check_tensors, open_checkpoint

    path = find(name, lambda *_: None) if name != "mini" and os.path.exists(os.path.expanduser(name)) else None
    checkpoint = open_checkpoint(Path(os.path.abspath(path or _named(name).path)))
    check_is_model(name, checkpoint.config)
    check_tensors(checkpoint)
    print(sanitize(f"The default is now {remember(checkpoint.path, as_default=True).name}."))


def _shelved() -> "list[Copy]":
    from sfumato.checkpoint.hub.cache import copies
    from sfumato.checkpoint.hub.pulled import pulled

    own, whole = ({one.name: one for one in each} for each in (pulled(), copies()))
    return list((own | whole | {name: one for name, one in own.items() if one.is_whole}).values())


def _named(text: str) -> "Copy":
    from sfumato.checkpoint import hub
    from sfumato.checkpoint.hub.layout import Copy

    if text == "mini":
        raise OptionError("mini is part of sfumato, and the default only while there is no other; give --model mini")
    name = release.name if (release := hub.release_named(text)) else hub.Name.parse(text)
    spellings = {text, Path(os.path.abspath(os.path.expanduser(text))).as_posix()}
    if name and name.tag and (path := hub.cached(name)):
        spellings.add(str(Copy.at(path).name))
    listed = _shelved()
    found = [one for one in listed if str(one.name) in spellings or one.name == name]
    found = found or [one for one in listed if name and not name.tag and one.name.repository == name.repository]
    if len(found) > 1:
        raise OptionError(f"{text} has several files here; name one: {', '.join(str(one.name) for one in found)}")
    if not found:
        raise OptionError(f"{text!r:.100} is not downloaded; `sfumato models` lists those that are")
    return found[0]


def _examined(path: Path, device: str | None) -> dict[str, Any]:
    """`family` is None for what sfumato cannot run, such as another program's model."""
    from sfumato.checkpoint.hub.layout import is_whole
    from sfumato.loading.loader import Loader
    from sfumato.models import DraftConfig, family_of, open_checkpoint

    loader = Loader(path, device)
    about: dict[str, Any] = {"path": str(path), "bytes": 0, "family": None, "context": None}
    if not is_whole(path):
        return about | {"status": "its files are missing or incomplete"}
    try:
        with warnings.catch_warnings(action="ignore"):  # they are for whoever loads it
            about["bytes"] = sum(file.stat().st_size for file in set(files_at(path)) if file.is_file())
            config = open_checkpoint(path).config
            about["family"] = family_of(config).model_type
            if isinstance(config, DraftConfig):
                return about | {"status": "a drafter"}
            footprint = loader.footprint(loader.open())
        plan = loader.plan(config, footprint)
    except CheckpointError as error:
        return about | {"status": f"cannot be loaded: {error}"}
    except OptionError:
        return about | {"status": "does not fit"}
    spilled = ", with experts in host memory" * bool(plan.host_experts)
    return about | {"context": plan.context, "status": f"fits, with a context of {plan.context:,}{spilled}"}


def _confirmed(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        raise OptionError("there is no terminal to ask on; give --yes to delete it")
    try:
        return input(sanitize(f"{question} [y/N] ")).strip().lower() in ("y", "yes")
    except EOFError:
        return False
