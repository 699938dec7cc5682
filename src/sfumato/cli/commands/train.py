"""`sfumato train`: fine-tune on a file of examples."""

import functools
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from sfumato.cli import options
from sfumato.cli.columns import ExampleColumns
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import note
from sfumato.cli.signals import unwinding

_data = functools.partial(typer.Option, rich_help_panel="Data")
_what = functools.partial(typer.Option, rich_help_panel="What learns")
_how = functools.partial(typer.Option, rich_help_panel="Schedule", metavar="N")


@options.with_option_groups
def train(
    columns: ExampleColumns,
    data: Annotated[Path, _data(metavar="PATH", help="JSON Lines or CSV: messages, prompt and response, or text.")],
    out: Annotated[Path, _data(metavar="DIR", help="For the result, its loss plot and its checkpoints.")],
    validation: Annotated[Path | None, _data(metavar="PATH", help="Default: a twentieth of the data.")] = None,
    max_length: Annotated[int, _data(metavar="N", help="The most tokens in an example.")] = 4096,
    response_only: Annotated[bool, _data("--response-only", metavar="", help="Take no loss on prompts.")] = False,
    lora_rank: Annotated[int | None, _what(metavar="N", help="Default: 16. With 0, all weights learn.")] = None,
    adapter: Annotated[str | None, _what(metavar="DIR", help="Start from this adapter.")] = None,
    from_scratch: Annotated[
        bool, _what("--from-scratch", metavar="", help="Take only the model's shape and tokenizer.")
    ] = False,
    distill: Annotated[
        bool, _what("--distill", metavar="", help="Also learn from the sampler's own successful runs, to save steps.")
    ] = False,
    steps: Annotated[int, _how(help="In all.")] = 1000,
    batch: Annotated[int, _how(help="Examples a step, in each process; an even number.")] = 8,
    micro_batch: Annotated[int | None, _how(help="Examples in memory at once. Default: 1 for a large model.")] = None,
    learning_rate: Annotated[
        float | None, _how(metavar="X", help="At its peak. Default: by the model's width.")
    ] = None,
    gradient_checkpointing: Annotated[bool | None, _how(metavar="", help="Default: on for a large model.")] = None,
    seed: Annotated[int, _how(help="Of the order, the noise, the validation rows and new weights.")] = 0,
    save_seconds: Annotated[float, _how(help="Between checkpoints.")] = 60,
    resume: Annotated[bool, _how("--resume", metavar="", help="Go on from the last checkpoint in --out.")] = False,
    model: options.Model = None,
    allow_other_base: options.AllowOtherBase = False,
    quantize: options.Quantize = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    threads: options.Threads = None,
) -> None:
    """Fine-tune on your own examples, by LoRA or all weights. For several GPUs, start it with torchrun."""
    given = dict(locals())
    given["columns"] = columns.read()
    from sfumato.train.tune.run import tune
    from sfumato.train.tune.settings import Tuning

    with closing(ProgressBar("loading", options.BIG_MODEL)) as bar, unwinding():
        tune(Tuning(**given), functools.partial(note, style=None), bar)
