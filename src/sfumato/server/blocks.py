"""A reply as a row of blocks, each of which opens, grows and closes. Streamed or not, an answer is built from these."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace
from typing import Literal

from sfumato.engine.events import Commit, Finished
from sfumato.server.service import Ticket
from sfumato.text import ToolCall

Kind = Literal["thought", "text"]


@dataclass(frozen=True)
class Opened:
    kind: Kind


@dataclass(frozen=True)
class Grown:
    kind: Kind
    text: str  # what is new


@dataclass(frozen=True)
class Closed:
    kind: Kind
    text: str  # the whole
    cut_off: bool = False


async def blocks(
    ticket: Ticket, thoughts: bool, parallel: bool
) -> AsyncGenerator[Opened | Grown | Closed | ToolCall | Finished, None]:
    """Calls come last and whole. Without `parallel` only the first does."""
    current: Kind | None = None
    written: list[str] = []
    space = ""  # alone, it is worth no block beside a call
    async for event in ticket:
        if isinstance(event, Commit):
            text, space = space + event.text, ""
            if text.isspace() and (current != "text" or event.thought):
                text, space = "", text
            news: dict[Kind, str] = {"thought": event.thought * thoughts, "text": text}
        else:
            reply = event.reply
            news = {"text": "" if reply.tool_calls and not reply.text.strip() else space}
        for kind, new in news.items():
            if new and kind != current:
                if current:
                    yield Closed(current, "".join(written))
                current, written = kind, []
                yield Opened(kind)
            if new:
                written.append(new)
                yield Grown(kind, new)
    if current:
        yield Closed(current, "".join(written), reply.finish_reason == "length" and not reply.tool_calls)
    if not parallel and len(reply.tool_calls) > 1:
        note = f"parallel calls are off, so only the first of {len(reply.tool_calls)} was kept"
        reply = replace(reply, tool_calls=reply.tool_calls[:1], notes=[*reply.notes, note])
    for call in reply.tool_calls:
        yield call
    yield Finished(reply)
