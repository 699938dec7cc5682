"""`sfumato chat`: a conversation. Each prompt extends the last, so the engine reuses its cache unasked."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from sfumato.cli.forms import form_is_unmet
from sfumato.cli.options import ModelOptions, ReplyOptions, System, with_option_groups
from sfumato.cli.prompts import stdin_is_terminal
from sfumato.cli.render.show import show_reply
from sfumato.cli.render.terminal import complain, note
from sfumato.cli.signals import interruptible
from sfumato.data.files import STANDARD_INPUT, read_lines
from sfumato.errors import ContextError, PromptError

_COMMAND = re.compile(r"/[a-z]+")
_COMMANDS = "/clear starts over; /exit or Ctrl-D leaves"


@with_option_groups
def chat(options: ReplyOptions, model: ModelOptions, system: System = None) -> None:
    """Hold a conversation. /clear starts over, /exit or Ctrl-D leaves, and Ctrl-C cancels a reply."""
    keywords, llm = options.keywords(), model.load()
    options.note_unused(llm)
    interactive = stdin_is_terminal()
    opening = [{"role": "system", "content": system}] if system else []
    history, failed = opening, False
    for line in filter(None, map(str.strip, _typed_lines() if interactive else read_lines(STANDARD_INPUT))):
        if line == "/exit":
            break
        if line == "/clear":
            history = opening
            if interactive:
                note("The conversation is cleared.")
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            if _COMMAND.fullmatch(line):
                raise PromptError(f"there is no command {line}: {_COMMANDS}")
            reply = show_reply(llm, asked, keywords)
            history = [*asked, {"role": "assistant", "content": reply.text}]
            failed |= form_is_unmet(reply, keywords)
        except PromptError as error:
            advice = "; this turn was left out (shorten it, or /clear)" if isinstance(error, ContextError) else ""
            complain(f"{error}{advice}")
            failed = True
        except KeyboardInterrupt:
            if not interactive:
                raise
            note("Cancelled. The conversation stands as it was before this turn.")
    if failed and not interactive:
        raise typer.Exit(1)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # Windows' console edits lines by itself
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines make one turn

    note(f"{_COMMANDS}; Ctrl-C cancels a reply.")
    warned = False
    while True:
        try:
            with interruptible():
                line = _ask()
        except EOFError:
            print(file=sys.stderr)
            return
        except KeyboardInterrupt:
            # The first one may have been meant for a reply that had just ended.
            print(file=sys.stderr)
            if warned:
                raise
            note("Ctrl-C again leaves.")
            warned = True
        else:
            warned = False
            yield line


def _ask() -> str:
    print(file=sys.stderr)
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)  # `input` would write it among the answers
    return input()
