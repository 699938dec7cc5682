"""The prompt of `sfumato chat`, on prompt_toolkit."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from sfumato.cli.render.terminal import note
from sfumato.cli.signals import interruptible

QUOTES = '"""'


def typed_turns(commands: Iterable[str], history: Path | None) -> Iterator[str]:
    """Until Ctrl-D. Nothing is kept on disk unless `history` names a file."""
    if history:
        os.close(os.open(history, os.O_CREAT | os.O_APPEND | os.O_WRONLY, 0o600))
    output = create_output(sys.stderr)  # stdout may be a file of answers
    output.enable_cpr = False  # type: ignore[attr-defined]  # the answer to that query could be typed into a reply
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=_keys(),
        history=FileHistory(history) if history else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=output,
    )
    warned = False
    while True:
        print(file=sys.stderr)
        try:
            with interruptible():
                text = session.prompt().strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            # The first one may have been meant for a reply that had just ended.
            if warned:
                raise
            note("Ctrl-C again leaves.")
            warned = True
        else:
            warned = False
            yield text[3:-3] if text.startswith(QUOTES) and text[3:].endswith(QUOTES) else text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter")
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.lstrip().startswith(QUOTES) and buffer.text.count(QUOTES) == 1:
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys
