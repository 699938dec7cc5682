"""The options that commands share, each defined once. None leaves the choice to the library or the checkpoint."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sfumato.cli.meter import Meter
from sfumato.cli.terminal import note

if TYPE_CHECKING:
    from sfumato.api import LLM
    from sfumato.checkpoint import Checkpoint
    from sfumato.engine.memory import Plan

_BIG_MODEL = 200_000_000  # weights; a smaller one loads before a meter could be read

_model = functools.partial(typer.Option, rich_help_panel="Model")
_reply = functools.partial(typer.Option, rich_help_panel="Reply")
_sampler = functools.partial(typer.Option, rich_help_panel="Sampler (the checkpoint sets the defaults)", metavar="X")

Model = Annotated[
    str | None, _model(metavar="NAME", help="A folder, a .gguf file, owner/name, owner/name:Q4_K_M, or mini.")
]
Device = Annotated[str | None, _model(metavar="NAME", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Dtype = Annotated[str | None, _model(metavar="NAME", help="The number type, such as float32 or bfloat16.")]
Backend = Annotated[str | None, _model(metavar="NAME", help="reference, cpu or triton. Default: the fastest.")]
Context = Annotated[int | None, _model(metavar="N", help="Tokens of prompt and reply. Default: all that fit.")]
Threads = Annotated[int | None, _model(metavar="N", help="CPU threads.")]
Quantize = Annotated[str | None, _model(metavar="NAME", help="Pack the weights while loading, as in q4_0 or q8_0.")]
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

    def load(self, slots: int = 1) -> "LLM":
        """The cache gets room for `slots` long requests at once."""
        from sfumato.api import load_with
        from sfumato.engine.loader import Loader

        with closing(Meter("loading", _BIG_MODEL)) as meter:
            return load_with(Loader(**dataclasses.asdict(self), slots=slots), _announce, meter)


def _announce(checkpoint: "Checkpoint", plan: "Plan") -> None:
    from sfumato.checkpoint import is_mini

    if not is_mini(checkpoint.path):
        note(f"sfumato: {'; '.join(plan.lines())}")


@dataclass(frozen=True)
class ReplyOptions:
    """The keywords of `LLM.stream`."""

    max_tokens: Annotated[int | None, _reply(metavar="N", min=1, help="Cut the reply after this many tokens.")] = None
    seed: Annotated[int | None, _reply(metavar="N", help="Makes the reply repeatable.")] = None
    stop: Annotated[list[str] | None, _reply(metavar="TEXT", help="End the answer before this. Repeatable.")] = None
    think: Annotated[bool, _reply("--think", metavar="", help="Let the model think before it answers.")] = False
    steps: Annotated[int | None, _sampler(metavar="N", min=1, help="The most steps for one canvas.")] = None
    entropy_bound: Annotated[float | None, _sampler(help="How much doubt one step may accept, in nats.")] = None
    t_min: Annotated[float | None, _sampler(help="The temperature that the steps fall towards.")] = None
    t_max: Annotated[float | None, _sampler(help="The temperature of the first step.")] = None
    stability_threshold: Annotated[int | None, _sampler(metavar="N", help="Unchanged steps before a commit.")] = None
    confidence_threshold: Annotated[float | None, _sampler(help="The mean entropy to get below for a commit.")] = None

    @property
    def keywords(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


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
