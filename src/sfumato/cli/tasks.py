"""What commands need and `LLM` does not offer: the events of infill and edits, and a checked request for a trace."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from sfumato.params import SamplingParams

if TYPE_CHECKING:
    from sfumato.decoding import Request
    from sfumato.editing.infill import Strategy
    from sfumato.engine import Prompt
    from sfumato.llm import LLM
    from sfumato.outputs import Event

Events = Generator["Event", None, None]


def fill(
    llm: "LLM", text: str, hole: str, strategy: "Strategy | None" = None, length: int | None = None, **options: Any
) -> Events:
    from sfumato.editing.infill import fill

    return llm.loop.stream(fill(llm.processor, text, hole, SamplingParams(**options), strategy, length, drafts=True))


def edit(llm: "LLM", text: str, instruction: str, lines: tuple[int, int] | None, **options: Any) -> Events:
    from sfumato.editing.edit import edit

    return llm.loop.stream(edit(llm.processor, text, instruction, lines, SamplingParams(**options), drafts=True))


def request_of(llm: "LLM", prompt: "Prompt", **options: Any) -> "Request":
    """After every check: the ids that the model will read, and the mode that it will write in."""
    return llm.processor.request(prompt, SamplingParams(**options))
