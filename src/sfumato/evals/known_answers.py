"""Questions whose answers any sound copy of a model knows, for `sfumato doctor --deep`."""

from typing import TYPE_CHECKING, NamedTuple

from sfumato.evals.tasks.catalogue import built_in

if TYPE_CHECKING:
    from sfumato.llm import LLM

_SENTENCE = "The ferry left Ostend at 6:45 with 312 passengers, nine lorries and a crate of blue parrots."
_MINI_TASKS = ("extraction", "extraction", "counting-short", "counting-short", "other")


class Question(NamedTuple):
    prompt: str
    answer: str  # a whole reply
    words: str  # what any right reply holds
    most_surprise: float = 0  # in nats a token, for an answer that has only one right wording

    def is_right(self, reply: str) -> bool:
        return self.words.lower() in reply.lower()


GENERAL = (
    Question("What is the capital of France?", "The capital of France is Paris.", "Paris"),
    Question("Who wrote Romeo and Juliet?", "William Shakespeare wrote Romeo and Juliet.", "Shakespeare"),
    Question("What is the largest planet in the solar system?", "The largest planet is Jupiter.", "Jupiter"),
    Question("My name is Ottoline and I live in Ghent. Where do I live?", "You live in Ghent.", "Ghent"),
    Question(f"Repeat this sentence exactly:\n{_SENTENCE}", _SENTENCE, "312 passengers", 0.5),
)
# For a model with no chat format. Each ends where its answer begins.
OPENINGS = (
    Question("Monday, Tuesday, Wednesday, Thursday,", " Friday, Saturday, Sunday", "Friday"),
    Question("1, 2, 3, 4, 5, 6,", " 7, 8, 9", "7"),
    Question("January, February, March, April,", " May, June, July", "May"),
)


def questions_for(llm: "LLM") -> tuple[Question, ...]:
    """`mini`, its copies and its fine-tunes are told by their shape. They know only their own tasks."""
    from sfumato.checkpoint import MINI
    from sfumato.models import open_checkpoint
    from sfumato.text.formats.base import Plain

    if llm.processor.config == open_checkpoint(MINI).config:
        samples = (built_in(name, at + 1).samples[at] for at, name in enumerate(_MINI_TASKS))
        return tuple(
            Question(one.arguments[0][0]["content"], one.expected or "", one.expected or "", 0.002) for one in samples
        )
    return OPENINGS if isinstance(llm.processor.chat_format, Plain) else GENERAL
