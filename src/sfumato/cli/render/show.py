"""Runs a request, shows it while it is written, and then says on stderr what the user should know about it."""

import functools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console

from sfumato.cli.render.canvas import Painter
from sfumato.cli.render.progress import ProgressBar
from sfumato.cli.render.terminal import can_draw, complain, note, sanitize
from sfumato.cli.render.views import LiveView, PlainView
from sfumato.cli.signals import interruptible
from sfumato.cli.tasks import Events
from sfumato.cli.trace import Trace
from sfumato.outputs import UNMET, UNSETTLED, UNSOLVED, Commit, Draft, Event, Finished, Reply

if TYPE_CHECKING:
    from sfumato.llm import LLM
    from sfumato.params import Messages

_SLOW_STEP_SECONDS, _SLOW_TOKEN_SECONDS = 0.4, 0.05
_LONG_PROMPT = 1024  # tokens to encode


def show_reply(
    llm: "LLM",
    messages: "Messages",
    keywords: dict[str, Any],
    trace: Trace | None = None,
    answer: bool = True,
    slow: bool = False,
) -> Reply:
    """Generates a reply and returns it."""
    with _watched(llm, functools.partial(llm.stream, messages), keywords, draw=answer) as (events, view):
        replay = slow and isinstance(view, LiveView)
        for event in _replayed(events, keywords.get("mode") == "verified") if replay else events:
            if trace:
                trace.add(event)
            if answer:
                view.show(event)
    assert isinstance(event, Finished)
    reply = event.reply
    for call in reply.tool_calls if answer else ():
        line = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        print(sanitize(line) if sys.stdout.isatty() else line, flush=True)
    _report_notes(reply.notes, keywords)
    if cut_off := _cut_off(reply, llm, keywords):
        complain(cut_off)
    elif not (reply.text or reply.tool_calls):
        complain("the answer is empty" + ("; the model wrote only a thought" if reply.thought else ""))
    if answer:
        _report_speed(reply, llm)
    return reply


def show_work(llm: "LLM", start: Callable[..., Events], keywords: dict[str, Any]) -> tuple[Reply, str]:
    """Draws a task's canvases and prints none of its text. Returns its reply, and any reason not to trust that."""
    with _watched(llm, start, keywords, draw=True) as (events, view):
        for event in events:
            if isinstance(event, Draft):
                view.show(event)
    assert isinstance(event, Finished)
    reply = event.reply
    unsolved, unsettled = ([one for one in reply.notes if words in one] for words in (UNSOLVED, UNSETTLED))
    doubts = unsolved or [*filter(None, [_cut_off(reply, llm, keywords)])] or unsettled
    _report_notes([one for one in reply.notes if one not in doubts and "was cut off" not in one], keywords)
    _report_speed(reply, llm)
    return reply, "; ".join(doubts)


@contextmanager
def _watched(
    llm: "LLM", start: Callable[..., Events], keywords: dict[str, Any], draw: bool
) -> Iterator[tuple[Events, LiveView | PlainView]]:
    """Within it, Ctrl-C raises KeyboardInterrupt, with the terminal put back in order."""
    console, bar = Console(), ProgressBar("reading the prompt", _LONG_PROMPT, "tokens")

    def progress(done: int, total: int) -> None:
        bar(done, total)
        if done == total:
            view.begin()  # again, since the progress bar was drawn over it

    with interruptible(), closing(start(progress=progress, **keywords)) as events:
        verified = keywords.get("mode") == "verified"
        view = LiveView(console, Painter(llm.detokenize), verified) if draw and can_draw(console) else PlainView()
        with closing(view), closing(bar):
            view.begin()
            yield events, view


def _replayed(events: Iterable[Event], verified: bool = False) -> Iterator[Event]:
    """Slowly enough to follow. The reply is finished first, so that its timings stay true."""
    drafted = False
    for event in list(events):
        yield event
        if isinstance(event, Draft) or (verified and drafted):  # the second shows how much of a draft was kept
            time.sleep(_SLOW_STEP_SECONDS)
        elif isinstance(event, Commit) and not drafted:
            time.sleep(_SLOW_TOKEN_SECONDS)
        drafted = isinstance(event, Draft)


def _report_notes(notes: list[str], keywords: dict[str, Any]) -> None:
    for one in notes:
        if not ("steps" in keywords and UNSETTLED in one):  # that is what a cap on the steps asks for
            complain(one)


def _cut_off(reply: Reply, llm: "LLM", keywords: dict[str, Any]) -> str:
    if reply.finish_reason != "length" or any(UNMET in one for one in reply.notes):
        return ""
    tokens = reply.usage.completion_tokens
    if tokens < min(keywords.get("max_tokens", llm.context), llm.context - reply.usage.prompt_tokens) and reply.notes:
        return f"the reply was cut off after {_count(tokens, 'token')}"  # a note has said why
    limit = "--max-tokens" if tokens >= keywords.get("max_tokens", llm.context) else f"the context of {llm.context:,}"
    return f"the reply was cut off after {_count(tokens, 'token')} by {limit}"


def _report_speed(reply: Reply, llm: "LLM") -> None:
    if not sys.stdout.isatty():
        return
    rate = reply.timings.tokens_per_second
    figures = [_count(reply.usage.completion_tokens, "token"), f"{rate:,.{0 if rate >= 100 else 1}f} tokens/s"]
    if reply.mode == "diffusion":
        figures += [_count(reply.steps, "step"), *[_count(reply.repairs, "repair")] * bool(reply.repairs)]
    elif llm.processor.config.canvas or reply.accepted_tokens:  # or the passes are just the tokens again
        figures.append(_count(reply.forward_passes, "pass", "es"))
    if reply.drafted_tokens and llm.processor.has_drafter:
        figures.append(f"{reply.accepted_tokens:,} of {reply.drafted_tokens:,} drafted tokens held")
    note(" · ".join([*figures, reply.mode, f"{llm.backend} back end"]))


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number:,} {noun}{'' if number == 1 else plural}"
