"""The fields that vLLM adds to both chat and text completions, and the ways to ask for a form that they share."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from sfumato.errors import OptionError
from sfumato.outputs import Reply
from sfumato.server.apis.history import unknown
from sfumato.server.apis.openai import OpenAIBody
from sfumato.server.bodies import Part
from sfumato.server.settings import MAX_CHOICES, MAX_STOPS


class NamedSchema(Part):
    schema_: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """llama.cpp's clients put the schema here, beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def read(self) -> dict[str, Any] | None:
        schema = (self.json_schema or self).schema_
        if schema is None and self.type == "json_schema":
            raise OptionError("response_format.json_schema.schema is missing")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class StructuredOutputs(Part):
    json_: dict[str, Any] | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class VllmBody(OpenAIBody):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    json_schema: dict[str, Any] | None = Field(None, description="llama.cpp's.")
    stop_token_ids: Annotated[list[StrictInt], Field(max_length=MAX_STOPS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None

    def options(self) -> dict[str, Any]:
        """As `SamplingParams` names them."""
        ends = {"stop_token_ids": self.stop_token_ids, "ignore_eos": self.ignore_eos}
        return self._form() | {name: value for name, value in ends.items() if value}

    def unused(self) -> list[str]:
        return unknown(self.structured_outputs or StructuredOutputs(), "structured_outputs")

    def last_words(self, reply: Reply) -> str:
        """What follows the reply's own text."""
        return (reply.stop_string or "") if self.include_stop_str_in_output else ""

    def _form(self) -> dict[str, Any]:
        outputs = self.structured_outputs or StructuredOutputs()
        for name in ("grammar", "structural_tag"):
            if (outputs.model_extra or {}).get(name):
                raise OptionError(f"structured_outputs.{name} is not supported; use json, regex or choice")
        forms = {
            "response_format": ("schema", self.response_format and self.response_format.read()),
            "json_schema": ("schema", self.json_schema or None),
            "guided_json": ("schema", self.guided_json or None),
            "guided_regex": ("regex", self.guided_regex or None),
            "guided_choice": ("choices", self.guided_choice or None),
            "structured_outputs.json": ("schema", outputs.json_),
            "structured_outputs.json_object": ("schema", {"type": "object"} if outputs.json_object else None),
            "structured_outputs.regex": ("regex", outputs.regex),
            "structured_outputs.choice": ("choices", outputs.choice),
        }
        given = {name: form for name, form in forms.items() if form[1] is not None}
        if len(schemas := [name for name, form in given.items() if form[0] == "schema"]) > 1:
            # Clients ask for any object in one field, and say which in another.
            given = {name: form for name, form in given.items() if form[1] != {"type": "object"} or name == schemas[-1]}
        if len(given) > 1:
            raise OptionError(f"{' and '.join(given)} cannot go together: give only one of them")
        return dict(given.values())
