"""A conversation as the released template writes it, with a sign for each marker."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto

from sfumato.text.formats.gemma4.markers import MODEL_LABEL, THOUGHT_LABEL, Marker
from sfumato.text.formats.gemma4.notation import literal
from sfumato.text.images import trimmed
from sfumato.text.messages import Turn, joined

_OPEN_MODEL_TURN = Marker.TURN.sign + MODEL_LABEL
_OPEN_THOUGHT = Marker.CHANNEL.sign + THOUGHT_LABEL
_CLOSE_TURN = Marker.TURN_END.sign + "\n"


class Dialect(Enum):
    """The releases have three templates."""

    DIFFUSION = auto()  # the model writes its own empty thought, and a message after a tool's gets a new heading
    SMALL = auto()  # E2B and E4B, which write none
    LARGE = auto()  # the other sizes, whose prompt ends with one


def prompt(turns: list[Turn], think: bool, declarations: str, dialect: Dialect) -> Iterator[str]:
    yield Marker.BOS.sign
    final = turns[-1]
    system = turns[0] if turns[0].is_system else None
    if system or think or declarations:
        yield _preamble(system, think, declarations)
    yield from _dialogue(turns[1:] if system else turns, dialect)

    # Calls and their results sit inside the model's turn, so it goes on without a new heading.
    if not (final.calls or final.results):
        yield _OPEN_MODEL_TURN
        if dialect is Dialect.LARGE and not think:
            yield _OPEN_THOUGHT + Marker.CHANNEL_END.sign
    elif final.results and think:
        yield _OPEN_THOUGHT


def reply(turn: Turn, after_results: bool) -> str:
    """What the model writes for `turn`."""
    opening = "" if after_results else _OPEN_THOUGHT  # after a tool's result the prompt has opened it
    thought = f"{opening}{turn.thought}\n{Marker.CHANNEL_END.sign}" if turn.thought else ""
    *words, last = words_first([turn])
    parts = [thought, *(part for one in words for part in _model_turn(one, "assistant")), *_model_turn(last, None)]
    return "".join(parts).removesuffix("\n")


def as_written(turns: list[Turn]) -> list[Turn]:
    """For a prompt to generate from."""
    return words_first([whole(turn) for turn in turns])


def words_first(turns: list[Turn]) -> list[Turn]:
    """The template puts a message's text after its calls' results, and ends the turn, so the model cannot go on.

    In OpenAI's messages that text came before the calls. Only beside `tool_responses` is it the answer to them.
    """
    ordered = []
    for turn in turns:
        if turn.calls and "".join(turn.texts).strip() and (turn.tool_messages or not turn.results):
            words = replace(turn, calls=(), results=(), tool_messages=False)
            ordered += [words, replace(turn, texts=(), thought="")]
        else:
            ordered.append(turn)
    return ordered


def whole(turn: Turn) -> Turn:
    """The template runs parts together, and drops all that follows a thought's marker, even if nothing closes it."""
    if turn.is_system:
        return replace(turn, role="system")
    text = joined(turn.texts)
    return replace(turn, texts=(_without_closed_thoughts(text) if turn.role == "assistant" else text,), verbatim=True)


def _preamble(system: Turn | None, think: bool, declarations: str) -> str:
    switch = f"{Marker.THINK.sign}\n" if think else ""
    instructions = "".join(text.strip() + " " * system.in_parts for text in system.texts) if system else ""
    return f"{Marker.TURN.sign}system\n{switch}{instructions}{declarations}{_CLOSE_TURN}"


def _dialogue(turns: list[Turn], dialect: Dialect) -> Iterator[str]:
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        if turn.role != "assistant":
            yield f"{Marker.TURN.sign}{turn.role}\n{''.join(map(trimmed, turn.texts))}{_CLOSE_TURN}"
            continue
        goes_on = index > 0 and turns[index - 1].role == "assistant"
        if not goes_on or (turns[index - 1].tool_messages and dialect is Dialect.DIFFUSION):
            yield _OPEN_MODEL_TURN
        if turn.thought and index > last_question:
            yield f"{_OPEN_THOUGHT}{turn.thought}\n{Marker.CHANNEL_END.sign}"
        yield from _model_turn(turn, next_role=turns[index + 1].role if index + 1 < len(turns) else None)


def _model_turn(turn: Turn, next_role: str | None) -> Iterator[str]:
    for call in turn.calls:
        yield f"{Marker.CALL.sign}call:{call.name}{literal(call.arguments)}{Marker.CALL_END.sign}"
    for result in turn.results:
        fields = result.value if isinstance(result.value, dict) else {"value": result.value}
        yield f"{Marker.RESULT.sign}response:{result.name}{literal(fields)}{Marker.RESULT_END.sign}{result.images}"
    answer = "".join(text.strip() if turn.verbatim else _without_thoughts(text) for text in turn.texts)
    yield answer

    awaits_answer = turn.results and not answer and next_role is None
    if turn.calls and not turn.results:
        yield Marker.RESULT.sign
    elif next_role != "assistant" and not awaits_answer:
        yield _CLOSE_TURN


def _without_thoughts(text: str) -> str:
    """Clients of other engines send back replies with the thought still spelled out in them."""
    stretches = text.split(Marker.CHANNEL_END.value)
    return "".join(stretch.partition(Marker.CHANNEL.value)[0] for stretch in stretches).strip()


def _without_closed_thoughts(text: str) -> str:
    """A thought opens the text or has its label. Markers anywhere else are what the text is about."""
    *stretches, last = text.split(Marker.CHANNEL_END.value)
    kept = []
    for at, stretch in enumerate(stretches):
        opens_text = at == 0 and stretch.lstrip().startswith(Marker.CHANNEL.value)
        before, opening, _ = stretch.partition(Marker.CHANNEL.value + ("" if opens_text else THOUGHT_LABEL))
        kept.append(before if opening else stretch + Marker.CHANNEL_END.value)
    return "".join([*kept, last])
