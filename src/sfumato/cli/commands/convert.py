"""`sfumato convert`: turn pickled weights, such as SEDD's, into safetensors."""

import os
from pathlib import Path
from typing import Annotated

import typer

from sfumato.cli.render.terminal import note, sanitize
from sfumato.cli.signals import unwinding
from sfumato.errors import OptionError


def convert(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A folder or owner/name with a pytorch_model.bin.")],
    out: Annotated[Path, typer.Argument(metavar="NEW_FOLDER", help="Where to write the model.")],
) -> None:
    """Convert a model that is published only as a pickle, such as SEDD, to safetensors."""
    source, out = Path(os.path.expanduser(model)), out.expanduser()
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise OptionError(f"{out} exists; give a new folder")

    from sfumato.checkpoint import hub
    from sfumato.checkpoint.folder import read_config
    from sfumato.checkpoint.pickled import convert_pickle
    from sfumato.checkpoint.shards import PICKLE
    from sfumato.models import FAMILIES

    with unwinding():
        if not source.is_dir():
            if source.exists() or not (name := hub.Name.parse(model)):
                raise OptionError(f"{model} is neither a folder nor owner/name")
            read_config(hub.fetch_files(name.repository, ["config.json"]), FAMILIES)  # before the long download
            note(f"sfumato: fetching {PICKLE} of {name.repository}")
            source = hub.fetch_files(name.repository, ["config.json", PICKLE])
        convert_pickle(source, out.resolve(), FAMILIES)
    print(sanitize(f"Wrote {out}; run it with --model {out}"))
