"""Which of a user's own columns are the prompt, the response and the system message."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from sfumato.data.embedded import as_text
from sfumato.data.layouts import ANSWERING, ASKING, HEADERS
from sfumato.data.records import column_name
from sfumato.data.tool_use import Json
from sfumato.errors import OptionError, PromptError

_FIELD = re.compile(r"\{(\{\w[\w .-]*\})\}|\{(\w[\w .-]*)\}")  # any other brace is text, as in an example of JSON


def fields_in(template: str) -> list[str]:
    return [column_name(name) for _, name in _FIELD.findall(template) if name]


def filled(template: str, fields: Json, blank: Collection[str]) -> str:
    """In one pass, so that braces in a cell stay text."""
    for name in fields_in(template):
        _check(name, fields, blank)
    return _FIELD.sub(lambda found: found[1] or as_text(fields.get(column_name(found[2]), "")), template)


@dataclass(frozen=True)
class Columns:
    template: str | None = None  # makes the prompt, from columns named in braces
    prompt: str | None = None
    response: str | None = None
    system: str | None = None

    def __post_init__(self) -> None:
        if self.template is not None and self.prompt is not None:
            raise OptionError("--template and --prompt-column both make the prompt; give one")
        if self.template is not None and not fields_in(self.template):
            raise OptionError('--template names no column; put one in braces, as in "Summarise: {body}"')

    @property
    def of_prompt(self) -> list[str]:
        return fields_in(self.template) if self.template else [column_name(self.prompt)] if self.prompt else []

    @property
    def named(self) -> set[str]:
        return {*self.of_prompt, *map(column_name, filter(None, (self.response, self.system)))}

    @property
    def headers(self) -> set[str]:
        """Those by which a table's header is known."""
        return HEADERS | self.named

    def mapped(self, fields: Json, blank: Collection[str]) -> tuple[Json, Json]:
        """The row under the standard names; and the columns that would otherwise be taken for those that were named."""
        if not (named := self.named):
            return fields, {}
        for name in sorted(named):
            _check(name, fields, blank)
        own = Json()
        if self.of_prompt and fields.keys().isdisjoint(self.of_prompt):
            raise PromptError(f"the column {self.of_prompt[0]!r:.40} is empty")
        if self.template:
            own["prompt"] = [{"role": "user", "content": filled(self.template, fields, blank)}]
        if self.response and column_name(self.response) in blank:
            raise PromptError(f"the column {self.response!r:.40} is empty")
        given = {"prompt": self.prompt, "response": self.response, "system": self.system}
        own |= {role: fields[key] for role, name in given.items() if name and (key := column_name(name)) in fields}
        rivals = {*(ASKING if self.of_prompt else ()), *(ANSWERING if self.response else ())}
        rivals |= {"system", "system_prompt", "system_message"} if self.system else set()
        rest = {name: value for name, value in fields.items() if name not in named}
        aside = {name: rest.pop(name) for name in list(rest) if name in rivals}
        return rest | own, aside


STANDARD = Columns()


def _check(name: str, fields: Json, blank: Collection[str]) -> None:
    if name not in fields and name not in blank:
        others = ", ".join(f"{one!r:.30}" for one in [*fields, *blank][:12]) or "none"
        raise PromptError(f"there is no column {name!r:.40}; this row has {others}")
