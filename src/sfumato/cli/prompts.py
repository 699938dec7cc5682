"""Puts a prompt together from an argument, a file and standard input."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sfumato.cli.render.terminal import complain
from sfumato.data.files import STANDARD_INPUT, name_of, read_text
from sfumato.errors import PromptError
from sfumato.images import BUDGETS, Picture


def read_prompt(argument: str | None, file: Path | None, what: str = "prompt") -> str:
    """The argument, then the file; with neither, what is piped in."""
    parts = [argument] if argument and argument.strip() else []
    if file is None and argument is None and not stdin_is_terminal():
        file = STANDARD_INPUT
    if file is not None:
        parts.append(read_text(file))
        if not parts[-1].strip():
            raise PromptError(f"the {what} is empty: {name_of(file)} holds no text")
    if not parts:
        raise PromptError(f"the {what} is empty: give it as an argument, with --file, or through a pipe")
    return "\n\n".join(parts)


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def note_unread_input(what: str) -> None:
    """Says if a pipe or file on standard input holds unread bytes. It takes none, as they may be a script's own."""
    with suppress(ImportError, OSError):  # Windows has no such call
        import fcntl
        import termios

        if not stdin_is_terminal() and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            complain(f"standard input was not read; add `--file -` to make it part of the {what}")


def read_images(paths: Iterable[Path]) -> list[dict[str, Any]]:
    """As content parts. They are read and checked now, since a model takes long to load and a pipe is read once."""
    from sfumato.text.images import Located

    parts = list[dict[str, Any]]()
    for path in paths:
        picture = Picture(path.expanduser(), where := str(path), min(BUDGETS), 1)
        picture.resized()
        parts.append(Located({"type": "image", "image": picture.source}, where))
    return parts
