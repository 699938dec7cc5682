"""What the request bodies of all routes share: sfumato's own options, and the treatment of unknown fields."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, create_model, model_validator
from pydantic_core import CoreSchema

from sfumato.editing.infill import Strategy
from sfumato.params import MAX_SALT, Mode, Scope, options_of
from sfumato.server.settings import MAX_FIELDS

MAX_IGNORED = 64  # names in a report
# Fields that say what a reply may hold. Where a route does not serve one, to ignore it would let a client trust a
# promise that nothing keeps.
_UNENFORCED = {
    **dict.fromkeys(("guided_json", "json_schema", "structured_outputs"), "this API's own field for a schema"),
    **dict.fromkeys(("guided_regex", "guided_grammar", "grammar", "structural_tag"), "sfumato.regex or a schema"),
    **dict.fromkeys(("regex", "ebnf", "allowed_token_ids", "bad_words"), "sfumato.regex or .choices"),
    **dict.fromkeys(("guided_choice", "choices"), "sfumato.choices"),
    "stop_token_ids": "stop strings",
    **dict.fromkeys(("continue_final_message", "pins"), "sfumato.pins"),
    **dict.fromkeys(("functions", "function_call"), "tools and tool_choice"),
    "lora": "the name of one of the server's --lora adapters as the model",
    "vllm_xargs": "sfumato.pins and sfumato.steps, or /v1/systemone",
}
_BAN = 100  # a bias of this size bans or forces its token; a smaller one is a nudge, like a penalty
# What the APIs call one thing. Under another API's name it would be dropped, unless this route's own is there too.
_SYNONYMS = {
    "a limit on tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "max_new_tokens"),
    "stop strings": ("stop", "stop_sequences"),
    "a schema": ("response_format", "text", "output_config", "output_format", "format", "schema"),
    "a system message": ("system", "instructions"),
}
_BUDGETS = {"low": 1024, "medium": 4096}  # tokens of thought

Effort = Literal["none", "instant", "minimal", "low", "medium", "high", "xhigh", "max"]


def thinking(effort: str | None) -> tuple[bool, int | None]:
    """`think` and `think_budget`. The model has one switch, so an effort can only bound the thought's length."""
    return effort not in (None, "none", "instant", "minimal"), _BUDGETS.get(effort or "")


def _binds(biases: Any) -> bool:
    """llama.cpp also takes a list of pairs, in which false is a ban."""
    pairs = biases.items() if isinstance(biases, dict) else biases if isinstance(biases, list) else ()
    sizes = (pair[-1] for pair in pairs if isinstance(pair, list | tuple) and pair)
    return any(size is False or (isinstance(size, int | float) and abs(size) >= _BAN) for size in sizes)


def _fail_fast(schema: Any) -> None:
    """Pydantic would describe every bad item, and a megabyte of them takes seconds and most of a gigabyte."""
    if isinstance(schema, dict) and schema.get("type") in ("list", "dict"):
        schema["fail_fast"] = True
    for inner in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else ():
        _fail_fast(inner)


class Part(BaseModel):
    """An object inside a body. Clients add fields all the time, so unknown ones are accepted."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_too_many(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
            raise ValueError(f"at most {MAX_FIELDS:,} fields are allowed")
        return fields

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        _fail_fast(schema := handler(source))
        return schema


def _declared(scope: Scope) -> dict[str, Any]:
    """Fields for the options of one scope. `SamplingParams` checks their ranges."""
    options = options_of(scope).values()
    return {option.name: (option.type, Field(None, description=option.metadata["help"])) for option in options}


if TYPE_CHECKING:  # a base class that is made at run time cannot be checked

    class _CanvasOptions(Part): ...

    class _TokenOptions(Part): ...
else:
    _CanvasOptions = create_model("CanvasOptions", __base__=Part, **_declared("canvas"), **_declared("masks"))
    _TokenOptions = create_model("TokenOptions", __base__=Part, **_declared("tokens"))


class Extensions(_CanvasOptions):
    """sfumato's own options, as in `llm.generate`. A misspelt one is refused."""

    model_config = ConfigDict(extra="forbid", title="SfumatoOptions")

    mode: Mode | None = None
    lookup: bool | None = None
    # For chat:
    think_budget: int | None = None
    regex: str | None = None
    choices: list[str] | None = None
    pins: dict[int, int | str] | None = None
    allow_empty: bool | None = None
    image_tokens: int | None = None
    # For holes:
    strategy: Strategy | None = None
    length: int | None = None


class Body(Part):
    """A route declares the fields that it acts on. Any other is accepted, and reported as ignored."""

    model: str | None = Field(None, description="Any name will do, unless there are named adapters.")
    cache_salt: str | None = Field(
        None, min_length=1, max_length=MAX_SALT, repr=False, description="Only requests of one salt share the cache."
    )
    sfumato: Extensions | None = None

    @model_validator(mode="after")
    def _refuse_what_matters(self) -> Self:
        for name, instead in _UNENFORCED.items():
            if (self.model_extra or {}).get(name):
                raise ValueError(f"{name} is not supported; use {instead}")
        if _binds((self.model_extra or {}).get("logit_bias")):
            raise ValueError("logit_bias cannot ban or force a token; use sfumato.regex or .choices")
        return self

    @property
    def ignored(self) -> list[str]:
        extra: dict[str, Any] = self.model_extra or {}
        return [name[:64] for name, value in extra.items() if value is not None][:MAX_IGNORED]


class SamplingBody(Body, _TokenOptions):
    """The body of any route that writes text."""

    seed: int | None = Field(None, description="-1 draws one, as in llama.cpp.")
    repeat_penalty: float | None = Field(None, description="llama.cpp's name for repetition_penalty.")
    stream: bool | None = None

    @model_validator(mode="after")
    def _refuse_other_apis_names(self) -> Self:
        extra, declared = self.model_extra or {}, type(self).model_fields
        for meaning, names in _SYNONYMS.items():
            own = [name for name in names if name in declared]
            foreign = [name for name in names if extra.get(name) and extra[name] not in ("text", {"type": "text"})]
            if foreign and all(getattr(self, name) is None for name in own):
                instead = f"use {own[0]}" if own else f"it has no field for {meaning}"
                raise ValueError(f"{foreign[0]} is not supported on this route; {instead}")
        return self

    def token_options(self) -> dict[str, Any]:
        """Those that were sent, under the names that they were sent by."""
        names = ["repeat_penalty", *options_of("tokens")]
        return {name: value for name in names if (value := getattr(self, name)) is not None}
