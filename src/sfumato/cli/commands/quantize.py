"""`sfumato quantize`: write a model as a GGUF file of 4-bit and 8-bit matrices."""

import json
import math
import os
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sfumato.cli import options
from sfumato.cli.model_files import files_at
from sfumato.cli.output_files import check_not_input
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import complain, file_size, sanitize
from sfumato.cli.signals import unwinding
from sfumato.errors import CheckpointError, OptionError

if TYPE_CHECKING:
    from sfumato.checkpoint import Checkpoint
    from sfumato.checkpoint.gguf import Rounding
    from sfumato.config import ModelConfig

_RECIPES = ("q4_0", "q8_0")  # GGUF has no type for the others


def quantize(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="MODEL OUT.gguf", help="What to read, and the file to write.")
    ] = None,
    model: options.Model = None,
    out: Annotated[str | None, typer.Option("--out", "-o", metavar="PATH", help="The file to write.")] = None,
    recipe: Annotated[
        str, typer.Option("--quantize", metavar="NAME", help="q4_0, or q8_0 for 8 bits throughout.")
    ] = "q4_0",
    threads: options.Threads = None,
    as_json: Annotated[bool, typer.Option("--json", metavar="", help="Print the report as one JSON object.")] = False,
) -> None:
    """Write a model as a GGUF file, with 4-bit experts (in a dense model, layers) and the rest at 8 bits."""
    source, path = _source_and_target(names or [], model, out)
    if (recipe := recipe.lower()) not in _RECIPES:
        raise OptionError(f"--quantize must be {' or '.join(_RECIPES)}, not {recipe!r:.40}")

    import torch

    from sfumato.checkpoint.gguf import convert
    from sfumato.checkpoint.write import check_room
    from sfumato.config import check_integer
    from sfumato.loading.find import find
    from sfumato.models import check_tensors, open_checkpoint
    from sfumato.quant import bytes_a_value

    def approve(config: "ModelConfig", _: int | None) -> None:  # before a download that would be in vain
        check_room(path, int(sum(count * bytes_a_value(format) for format, count in _plan(config, recipe).values())))

    if threads is not None:
        torch.set_num_threads(check_integer("threads", threads, 1, 1024))
    checkpoint = open_checkpoint(find(source, approve))
    check_not_input("the GGUF file", path, files_at(checkpoint.path))
    check_tensors(checkpoint)
    formats = {name: format for name, (format, _) in _plan(checkpoint.config, recipe).items()}
    done, bar = list["Rounding"](), ProgressBar("quantising", min_work=1)

    def report(one: "Rounding") -> None:
        done.append(one)
        if len(one.shape) > 1:  # a vector is never rounded
            bar.close()
            print(f"{len(done):4}/{len(formats)}  {_line(one)}", file=sys.stderr if as_json else None, flush=True)

    with unwinding(), closing(bar):
        convert(checkpoint, path, formats, bar, report)
        mmproj = _write_tower(checkpoint, path.with_name(f"mmproj-{path.name}"))
    size, worst = path.stat().st_size, max(done, key=lambda one: one.error)
    if as_json:
        files = {"path": str(path), "bytes": size, "mmproj": mmproj and str(mmproj)}
        print(json.dumps(files | {"tensors": [one._asdict() for one in done]}))
        return
    bits = 8 * sum(one.bytes for one in done) / sum(math.prod(one.shape) for one in done)
    print(sanitize(f"Wrote {path}: {file_size(size)}, {bits:.2f} bits a weight."))
    if mmproj:
        print(sanitize(f"Wrote {mmproj}: the vision tower, which has to stay beside it."))
    print(f"The largest error is {worst.error:.2%}, in {worst.name}." if worst.error else "No value changed.")


def _write_tower(checkpoint: "Checkpoint", path: Path) -> Path | None:
    from sfumato.loading.vision import VisionFile
    from sfumato.models.vision import write_mmproj

    if not checkpoint.architecture.may_see or (tower := VisionFile(checkpoint)).config is None:
        return None
    try:
        if not (path.exists() and path.samefile(tower.path)):
            write_mmproj(tower.checkpoint, path)
    except CheckpointError as error:
        complain(f"the new file will read text only: {error}")
        return None
    return path


def _source_and_target(names: list[str], model: str | None, out: str | None) -> tuple[str, Path]:
    given = [name for name in (model, *names, out) if name is not None]
    if len(given) != 2:
        raise OptionError("give one model and one file to write: sfumato quantize MODEL OUT.gguf")
    path = Path(os.path.expanduser(given[1]))
    if os.path.exists(path) and not os.path.isfile(path):
        raise OptionError(f"{path} is not an ordinary file; give the name of the .gguf file to write")
    if path.suffix.lower() != ".gguf":
        raise OptionError(f"the name of the file to write must end in .gguf, and {given[1]} does not")
    return given[0], path


def _plan(config: "ModelConfig", recipe: str) -> dict[str, tuple[str, int]]:
    """Each tensor's format and number of values. The router and the vectors are float32."""
    from sfumato.models import slots
    from sfumato.quant import RECIPES, recipe_for

    return {
        name: (recipe_for(RECIPES[recipe], config).get(slot.packed_as or slot.role, "f32"), math.prod(shape))
        for slot in slots(config)
        for name, shape in slot.parts.items()
    }


def _line(one: "Rounding") -> str:
    shape = "x".join(map(str, one.shape))
    return f"{one.name:32}{shape:>14}  {one.source.upper():>7} -> {one.format.upper():5} error {one.error:6.2%}"
