"""`sfumato chat`: a conversation. Each prompt extends the last, so the engine reuses its cache unasked."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from sfumato.cli.forms import form_is_unmet
from sfumato.cli.options import ModelOptions, ReplyOptions, System, with_option_groups
from sfumato.cli.prompts import read_images, stdin_is_terminal
from sfumato.cli.render.show import show_reply
from sfumato.cli.render.terminal import complain, note
from sfumato.cli.signals import interruptible
from sfumato.data.files import STANDARD_INPUT, read_lines
from sfumato.errors import ContextError, PromptError

if TYPE_CHECKING:
    from sfumato.llm import LLM

_COMMAND = re.compile(r"/[a-z]+")
_COMMANDS = "/image PATH shows an image with the next message; /clear starts over; /exit or Ctrl-D leaves"


@with_option_groups
def chat(options: ReplyOptions, model: ModelOptions, system: System = None) -> None:
    """Hold a conversation. /image PATH adds an image, /clear starts over, /exit leaves, Ctrl-C cancels a reply."""
    keywords, llm = options.keywords(), model.load()
    options.note_unused(llm)
    interactive = stdin_is_terminal()
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, Any]] = list(opening)
    images, failed = list[dict[str, Any]](), False
    for line in filter(None, map(str.strip, _typed_lines() if interactive else read_lines(STANDARD_INPUT))):
        if line == "/exit":
            break
        if line == "/clear":
            history, images = list(opening), []
            if interactive:
                note("The conversation is cleared.")
            continue
        asked = [*history, {"role": "user", "content": line} | ({"images": images} if images else {})]
        try:
            if (words := line.split(maxsplit=1))[0] == "/image":
                images = images + _images_named(llm, "".join(words[1:]))
                continue
            if _COMMAND.fullmatch(line):
                raise PromptError(f"there is no command {line}: {_COMMANDS}")
            reply = show_reply(llm, asked, keywords)
            history, images = [*asked, {"role": "assistant", "content": reply.text}], []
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


def _images_named(llm: "LLM", text: str) -> list[dict[str, Any]]:
    """A terminal quotes or escapes the paths of files that are dropped on it."""
    if not text:
        raise PromptError("/image needs the path of an image")
    names = [text]
    if not os.path.exists(os.path.expanduser(text)):
        with suppress(ValueError):
            names = shlex.split(text)
    images = read_images(map(Path, names))
    llm.prompt_ids([{"role": "user", "content": images}])  # a model that cannot see says so now
    return images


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
