"""Shows a reply while it is written: as a live canvas on a terminal, and as plain text anywhere else."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console

from sfumato.cli.canvas import Painter
from sfumato.cli.meter import Meter
from sfumato.cli.options import ReplyOptions
from sfumato.cli.signals import interruptible
from sfumato.cli.terminal import LiveRegion, can_draw, complain, harmless, note
from sfumato.cli.trace import Trace
from sfumato.engine.events import Commit, Draft, Event, Finished, Reply

if TYPE_CHECKING:
    from sfumato.api import LLM, Messages

# The model waits while a frame is drawn. Frames are dropped to keep that to a share of the time, however fast the
# steps are and however slow the terminal is. The allowance covers the first frames, which fill the caches.
_FRAME_SECONDS = 1 / 60
_DRAWING_SHARE = 0.03
_ALLOWANCE_SECONDS = 0.02
_SLOW_STEP_SECONDS = 0.4
_LONG_PROMPT = 1024  # tokens to encode


def show_reply(
    llm: "LLM",
    messages: "Messages",
    options: ReplyOptions,
    trace: Trace | None = None,
    answer: bool = True,
    slow: bool = False,
) -> Reply:
    """Generates a reply and returns it. Ctrl-C raises KeyboardInterrupt, with the terminal put back in order."""
    console, meter = Console(), Meter("reading the prompt", _LONG_PROMPT, "tokens")

    def progress(done: int, total: int) -> None:
        meter(done, total)
        if done == total:
            view.begin()  # again, since the meter was drawn over it

    with interruptible(), closing(llm.stream(messages, progress=progress, **options.keywords)) as events:
        view = LiveView(console, Painter(llm.detokenize)) if answer and can_draw(console) else PlainView()
        with closing(view), closing(meter):
            view.begin()
            for event in _replayed(events) if slow and isinstance(view, LiveView) else events:
                if trace:
                    trace.add(event)
                if answer:
                    view.show(event)
    assert isinstance(event, Finished)
    _report(event.reply, llm, options, speed=answer and sys.stdout.isatty())
    return event.reply


def _replayed(events: Iterable[Event]) -> Iterator[Event]:
    """Slowly enough to follow. The reply is finished first, so that its timings stay true."""
    for event in list(events):
        yield event
        if isinstance(event, Draft):
            time.sleep(_SLOW_STEP_SECONDS)


class PlainView:
    """Only final text, as soon as it is final. A pipe gets it byte for byte."""

    def __init__(self) -> None:
        self._line_is_open = False

    def begin(self) -> None:
        pass

    def show(self, event: Event) -> None:
        if isinstance(event, Commit) and event.text:
            print(harmless(event.text) if sys.stdout.isatty() else event.text, end="", flush=True)
            self._line_is_open = not event.text.endswith("\n")

    def close(self) -> None:
        if self._line_is_open:
            print(flush=True)


class LiveView:
    """Finished lines scroll up and stay. The last, unfinished one is drawn with the canvas that continues it."""

    def __init__(self, console: Console, painter: Painter) -> None:
        self._console, self._painter, self._region = console, painter, LiveRegion(console)
        self._open_line = ""
        self._previous: Draft | None = None
        self._started, self._last_frame, self._drawing = time.perf_counter(), float("-inf"), 0.0

    def begin(self) -> None:
        self._draw(None)

    def show(self, event: Event) -> None:
        if isinstance(event, Draft):
            now = time.perf_counter()
            budget = _ALLOWANCE_SECONDS + _DRAWING_SHARE * (now - self._started)
            if now - self._last_frame >= _FRAME_SECONDS and self._drawing <= budget:
                self._draw(event)
                self._last_frame = now
                self._drawing += time.perf_counter() - now
            self._previous = event
        elif isinstance(event, Commit):
            lines, newline, self._open_line = (self._open_line + event.text).rpartition("\n")
            self._previous = None
            self._region.keep(lines + newline)
            self._draw(None)

    def close(self) -> None:
        self._region.keep(self._open_line and self._open_line + "\n")
        self._region.close()

    def _draw(self, draft: Draft | None) -> None:
        width, height = self._console.size
        self._region.draw(self._painter.rows(self._open_line, draft, self._previous, width, height))


def _report(reply: Reply, llm: "LLM", options: ReplyOptions, speed: bool) -> None:
    tokens = reply.usage.completion_tokens
    if reply.finish_reason == "length":
        limit = "--max-tokens" if tokens == options.max_tokens else f"the context of {llm.context:,}"
        complain(f"the reply was cut off after {_count(tokens, 'token')} by {limit}")
    elif not (reply.text or reply.tool_calls):
        complain("the answer is empty" + ("; the model wrote only a thought" if reply.thought else ""))
    if speed:
        rate = reply.timings.tokens_per_second
        figures = [
            _count(tokens, "token"),
            f"{rate:,.{0 if rate >= 100 else 1}f} tokens/s",
            _count(reply.steps, "step"),
        ]
        note(" · ".join([*figures, f"{llm.backend} back end"]))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
