"""What the readers and writers must be told about a kind of model. `models.Family` completes it, and hands it down."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from sfumato.checkpoint import sampling
from sfumato.checkpoint.settings import Json
from sfumato.config import ModelConfig
from sfumato.errors import OptionError
from sfumato.params import SamplingParams

Config = TypeVar("Config", bound=ModelConfig)
Shapes = Mapping[str, tuple[int, ...]]


class Architecture(ABC, Generic[Config]):
    """Methods raise OptionError, and the caller names the file.

    Whatever would change the arithmetic and is not implemented is refused by name, never ignored.
    """

    stop_ids: frozenset[int] = frozenset()  # for a file that names none
    may_see = False  # a vision tower can go with it

    @abstractmethod
    def tensor_shapes(self, config: Config) -> Shapes:
        """Every tensor that the model needs, under a folder's names."""

    def is_unused(self, config: Config, name: str) -> bool:
        """Whether it is a tensor that some files hold, and that no implementation reads."""
        return False

    # Hugging Face folders

    model_type: str
    aliases: tuple[str, ...] = ()  # other values of `model_type`
    architectures: tuple[str, ...] = ()  # the classes that config.json may name; none stands for any
    integer_tensors: frozenset[str] = frozenset()  # any other that is not of floats must be a packed weight's

    def describes(self, root: Json) -> bool:
        return root.get("model_type") in (self.model_type, *self.aliases)

    @abstractmethod
    def config_from_json(self, root: Json) -> Config: ...

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return sampling.from_json(generation)

    def defaults_for(self, name: str, defaults: SamplingParams) -> SamplingParams:
        """For releases that only the name of their folder or repository tells apart."""
        return defaults

    def tokenizer_repository(self, config: Config) -> str | None:
        """Where its tokenizer is, if it is published without one."""
        return None

    def ignores(self, name: str) -> bool:
        """Whether a folder's tensor or module is no part of the text model. Any other must have a slot."""
        return False

    def tied_to(self, name: str) -> str | None:
        """The tensor of which this one is a second use."""
        return None

    def usual_name(self, name: str) -> str:
        """transformers' name for a tensor that another program saved."""
        return name

    def with_tensors(self, config: Config, names: Collection[str]) -> Config:
        """Adds what only a folder's list of tensors shows."""
        return config

    # GGUF, for an architecture that has it

    gguf_architecture: str | None = None
    gguf_type = "model"
    gguf_skips: tuple[str, ...] = ("v.", "mm.")  # how the names of another part's tensors begin
    gguf_names: Mapping[str, str] = {}  # to a folder's names, with {} for the layer

    def gguf_stand_ins(self, names: Collection[str]) -> dict[str, str]:
        """For a file from another converter: each usual tensor that it lacks, and the one of `names` to read for it."""
        return {}

    def config_from_keys(self, keys: Json, shapes: Shapes) -> Config:
        """`shapes` goes by GGUF's names."""
        raise NotImplementedError

    def defaults_from_keys(self, keys: Json) -> SamplingParams:
        return sampling.from_keys(keys)

    def to_keys(self, config: Config, defaults: SamplingParams) -> Json:
        raise OptionError(f"a {self.model_type!r} model cannot be written as GGUF")

    def with_rope_divisors(self, config: Config, divisors: Tensor) -> Config:
        """Adds `rope_freqs.weight`, the one tensor that is a setting."""
        raise OptionError("rope_freqs.weight is not supported")

    def rope_divisors(self, config: Config) -> Tensor | None:
        return None

    def gguf_row_order(self, config: Config, name: str) -> Tensor | None:
        """Which row of a folder's tensor each row of the GGUF one is, where the two differ."""
        return None


Architectures = Sequence[Architecture[Any]]


def named_in_json(root: Json, known: Architectures) -> Architecture[Any]:
    """By `model_type`, as in transformers. The class then tells a causal model from an encoder or a classifier."""
    kind, classes = root.get("model_type"), root.get("architectures") or []
    if not isinstance(classes, list):
        raise OptionError(f"architectures must be a list, not {classes!r:.40}")
    typed = [one for one in known if one.describes(root)]
    if not typed:
        raise OptionError(f"model_type is {kind!r:.40}; sfumato runs {_listed([one.model_type for one in known])}")
    for one in typed:
        if not classes or not one.architectures or classes[0] in one.architectures:
            return one
    supported = _listed([one.architectures[0] for one in typed])
    raise OptionError(f"the architecture is {classes[0]!r:.60}; of model_type {kind!r}, sfumato runs {supported}")


def named_in_keys(keys: Json, known: Architectures) -> Architecture[Any]:
    name, kind = keys.get("general.architecture"), keys.get("general.type", "model")
    by_name = {one.gguf_architecture: one for one in known if one.gguf_architecture}
    if (name == "clip" or kind == "mmproj") and "clip" not in by_name:
        raise OptionError("a vision projector (mmproj), not the model; give the model's own GGUF file")
    if not isinstance(name, str) or name not in by_name:
        raise OptionError(f"the architecture is {name!r:.40}; sfumato runs {_listed(list(by_name))}")
    if kind not in ("model", by_name[name].gguf_type):
        raise OptionError(f"general.type is {kind!r:.40}, not {by_name[name].gguf_type!r}")
    return by_name[name]


def _listed(names: list[str]) -> str:
    *rest, last = map(repr, dict.fromkeys(names))
    return f"{', '.join(rest)} and {last}" if rest else last
