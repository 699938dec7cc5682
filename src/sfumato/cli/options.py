"""The options that commands share, each defined once. None leaves the choice to the library or the checkpoint."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args

import typer

from sfumato.cli.completion import model_names
from sfumato.cli.json_files import read_schema
from sfumato.cli.model_files import model_files
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import complain, note
from sfumato.errors import OptionError
from sfumato.params import OPTIONS, SamplingParams

if TYPE_CHECKING:
    from sfumato.checkpoint import Checkpoint
    from sfumato.llm import LLM
    from sfumato.loading.memory import Plan

BIG_MODEL = 200_000_000  # weights; a smaller one loads before a progress bar could be read

_model = functools.partial(typer.Option, rich_help_panel="Model")
_reply = functools.partial(typer.Option, rich_help_panel="Reply")
form_option = functools.partial(typer.Option, rich_help_panel="Form of the reply")
_PANELS = {
    "tokens": "Token by token (the checkpoint sets the defaults)",
    "canvas": "Canvas (the checkpoint sets the defaults)",
    "masks": "Masked models (each family sets the defaults)",
}
Group = TypeVar("Group")

_MODEL_HELP = "A folder, a .gguf file, owner/name, owner/name:Q4_K_M, or mini."
Model = Annotated[str | None, _model(metavar="NAME", help=_MODEL_HELP, autocompletion=model_names)]
Device = Annotated[str | None, _model(metavar="NAME", help="cpu, cuda, cuda:N or mps. Default: a CUDA card, if any.")]
Dtype = Annotated[str | None, _model(metavar="NAME", help="The number type, such as float32 or bfloat16.")]
Backend = Annotated[str | None, _model(metavar="NAME", help="reference, cpu, triton or mlx. Default: the fastest.")]
Context = Annotated[int | None, _model(metavar="N", help="Tokens of prompt and reply. Default: all that fit.")]
Threads = Annotated[int | None, _model(metavar="N", help="CPU threads.")]
Quantize = Annotated[str | None, _model(metavar="NAME", help="Pack the weights while loading, as in q4_0 or q8_0.")]
Adapter = Annotated[str | None, _model(metavar="DIR", help="A LoRA adapter, from `sfumato train`, TRL or NeMo.")]
Drafter = Annotated[
    str | None, _model(metavar="NAME", help="A Gemma 4 assistant or DFlash, named as a model is; or lookup.")
]
AllowOtherBase = Annotated[
    bool, _model("--allow-other-base", metavar="", help="Apply an adapter that was trained on other weights.")
]
Images = Annotated[list[Path] | None, _reply("--image", metavar="PATH", help="An image to show. Repeatable.")]
ImageTokens = Annotated[int | None, _reply(metavar="N", help="For an image: 70, 140, 280 (the default), 560 or 1120.")]
System = Annotated[str | None, _reply(metavar="TEXT", help="A system message.")]


@dataclass(frozen=True)
class ModelOptions:
    """The keywords of `sfumato.load`."""

    model: Model = None
    device: Device = None
    dtype: Dtype = None
    backend: Backend = None
    context: Context = None
    threads: Threads = None
    quantize: Quantize = None
    adapter: Adapter = None
    allow_other_base: AllowOtherBase = False
    drafter: Drafter = None

    def files(self) -> Iterator[Path]:
        """Those that loading reads, which no output may overwrite."""
        return model_files(self.model, self.adapter, self.drafter)

    def load(self, slots: int = 1, loras: dict[str, str] | None = None) -> "LLM":
        """The cache gets room for `slots` long requests at once."""
        from sfumato.llm import load_with
        from sfumato.loading.loader import Loader

        with closing(ProgressBar("loading", BIG_MODEL)) as bar:
            return load_with(Loader(**dataclasses.asdict(self), slots=slots, loras=loras), _announce, bar)


def _announce(checkpoint: "Checkpoint", plan: "Plan") -> None:
    from sfumato.checkpoint import is_mini

    if not is_mini(checkpoint.path):
        note(f"sfumato: {'; '.join(plan.lines())}")


def _with_sampling_flags(group: type[Group]) -> type[Group]:
    """Gives a class a field for each sampling option of `SamplingParams`, which also checks them."""
    for name, option in OPTIONS.items():
        if panel := _PANELS.get(option.metadata["scope"]):
            kinds = get_args(option.type)
            metavar = "N" if int in kinds else "X" if float in kinds else "NAME"
            flag = typer.Option(metavar=metavar, help=option.metadata["help"], rich_help_panel=panel)
            declared = str | None if metavar == "NAME" else option.type
            group.__annotations__[name] = Annotated[declared, flag]
            setattr(group, name, None)
    return group


@dataclass(frozen=True)
@_with_sampling_flags
class WritingOptions:
    """The keywords that replies, infill and edits share."""

    max_tokens: Annotated[int | None, _reply(metavar="N", min=1, help=OPTIONS["max_tokens"].metadata["help"])] = None
    seed: Annotated[int | None, _reply(metavar="N", help=OPTIONS["seed"].metadata["help"])] = None
    mode: Annotated[str | None, _reply(metavar="NAME", help=OPTIONS["mode"].metadata["help"])] = None
    lookup: Annotated[bool | None, _reply("--lookup/--no-lookup", help=OPTIONS["lookup"].metadata["help"])] = None

    def keywords(self) -> dict[str, Any]:
        """Those that were given. Call it before the model loads, since it reads and checks any files."""
        try:
            SamplingParams(**self._own())
        except OptionError as error:
            raise typer.BadParameter(str(error), param_hint="--" + str(error).split()[0].replace("_", "-")) from None
        return {name: value for name, value in vars(self).items() if value is not None}

    def note_unused(self, llm: "LLM") -> None:
        """A reply's notes name the filters and penalties that it had no use for."""
        params = SamplingParams(**self._own())
        if params.temperature and not llm.processor.may_sample_tokens(params.mode):  # 0 acts, by fixing the seed
            complain("--temperature does not act on a canvas: use --t-min and --t-max, or another --mode")

    def _own(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(WritingOptions)}


@dataclass(frozen=True)
class ReplyOptions(WritingOptions):
    """The keywords of `LLM.stream`."""

    stop: Annotated[list[str] | None, _reply(metavar="TEXT", help="End the answer before this. Repeatable.")] = None
    think: Annotated[bool, _reply("--think", metavar="", help="Let the model think before it answers.")] = False
    think_budget: Annotated[int | None, _reply(metavar="N", min=0, help="End a thought after N tokens.")] = None
    allow_empty: Annotated[bool | None, _reply("--allow-empty", metavar="", help="Let the answer be empty.")] = None
    image_tokens: ImageTokens = None
    schema: Annotated[Path | None, form_option(metavar="PATH", help="A JSON Schema for the answer.")] = None
    regex: Annotated[str | None, form_option(metavar="PATTERN", help="What the whole answer must match.")] = None
    choices: Annotated[
        list[str] | None, form_option("--choice", "--choices", metavar="TEXT", help="An allowed answer. Repeatable.")
    ] = None

    def keywords(self) -> dict[str, Any]:
        keywords = super().keywords()
        if len(given := [f"--{name}" for name in ("schema", "regex", "choices") if name in keywords]) > 1:
            raise OptionError(f"give only one of {' and '.join(given)}")
        SamplingParams(image_tokens=self.image_tokens)
        if self.schema:
            keywords["schema"] = read_schema(self.schema)
        if self.choices and len(self.choices) == 1:  # that would be no choice, so it must be a list
            keywords["choices"] = [choice.strip() for choice in self.choices[0].split(",")]
        return keywords


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each dataclass parameter as options, and hands `command` the dataclass."""
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {one.name: one.annotation for one in declared if dataclasses.is_dataclass(one.annotation)}

    def gather(**values: Any) -> None:
        gathered = {
            name: group(**{field: values.pop(field) for field in inspect.signature(group).parameters})
            for name, group in groups.items()
        }
        command(**gathered, **values)

    flat = [one for one in declared if one.name not in groups]
    flat += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]
    functools.update_wrapper(gather, command)
    gather.__annotations__ = {one.name: one.annotation for one in flat}
    gather.__dict__["__signature__"] = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in flat])
    return gather
