"""What `eval` writes: a trace of many replies, with their scores."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sfumato.cli.tasks import request_of
from sfumato.cli.trace import Trace

if TYPE_CHECKING:
    from sfumato.llm import LLM
    from sfumato.outputs import Event


# A trace names each event after its class.
@dataclass(frozen=True)
class Case:
    task: str
    mode: str
    case: int


@dataclass(frozen=True)
class Score:
    case: int
    correct: bool
    expected: str


@dataclass(frozen=True)
class TraceRecorder:
    """Each reply is a whole trace, as `run` writes it, with two more events."""

    trace: Trace
    llm: "LLM"
    task: str
    mode: str

    def reply(self, case: int, prompt: Any, keywords: dict[str, Any], events: "list[Event]") -> None:
        self.trace.begin(self.llm, request_of(self.llm, prompt, **keywords))
        self._add(Case(self.task, self.mode, case), *events)

    def score(self, case: int, correct: bool, expected: str) -> None:
        self._add(Score(case, correct, expected))

    def _add(self, *events: Any) -> None:
        for event in events:
            self.trace.add(event)
