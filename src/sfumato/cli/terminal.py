"""Writes to the terminal such that text from a model, a file or an error can never act as an escape code."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.segment import Segment, Segments

Row = Sequence[Segment]

_VISIBLE: dict[int, str | None] = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"},  # Unicode's control pictures
    **dict.fromkeys(range(0x7F, 0xA0), "\ufffd"),
    **dict.fromkeys([*range(0x202A, 0x202F), *range(0x2066, 0x206A)], "\ufffd"),  # these reorder the text around them
    ord("\r"): None,
}
_WIPE_BELOW, _WIPE_ROW = "\x1b[J", "\x1b[2K"
_HIDE_CURSOR, _SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"


def harmless(text: str) -> str:
    return text.translate(_VISIBLE)


def can_draw(console: Console) -> bool:
    """FORCE_COLOR makes rich take a pipe for a terminal, but a pipe must get only the answer."""
    return console.file.isatty() and not (console.is_dumb_terminal or console.legacy_windows)


def note(message: str, style: str = "") -> None:
    """One line on stderr."""
    console = Console(stderr=True)
    line = harmless(" ".join(part.strip() for part in message.splitlines()))
    if can_draw(console):
        console.out(line, style=style, highlight=False)
    else:
        print(line, file=sys.stderr, flush=True)


def complain(message: object) -> None:
    note(f"sfumato: {message}")


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Stands in for `warnings.showwarning`. A live region gives way, and its next frame lands below the warning."""
    if can_draw(console := Console()):
        LiveRegion(console).keep("")
    complain(f"warning: {message}")


class LiveRegion:
    """Rows at the bottom of the output that are drawn over and over, below text that stays.

    Between frames the cursor rests at the region's top left. Wiping the region then needs no count of its rows,
    which a resized window would make wrong.
    """

    def __init__(self, console: Console) -> None:
        self._console = console

    def draw(self, rows: Sequence[Row]) -> None:
        """There must be at least one row, and no more than the terminal has."""
        segments = []
        for row in rows:
            segments += [Segment(_WIPE_ROW), *row, Segment.line()]
        segments.insert(-1 - len(rows[-1]), Segment(_WIPE_BELOW))
        with self._console.capture() as frame:
            self._console.print(Segments(segments[:-1]), end="", crop=False)
        back = f"\x1b[{len(rows) - 1}A" if len(rows) > 1 else ""
        # Terminals disagree on the width of some characters. With wrapping off, a row is one row regardless.
        self._write(f"{_HIDE_CURSOR}{_WRAP_OFF}\r{frame.get()}\r{back}{_WRAP_ON}")

    def keep(self, lines: str) -> None:
        """Puts whole lines where the region was. The terminal wraps them, so they copy and reflow as one."""
        self._write(f"\r{_WIPE_BELOW}{harmless(lines)}")

    def close(self) -> None:
        self._write(f"\r{_WIPE_BELOW}{_WRAP_ON}{_SHOW_CURSOR}")

    def _write(self, text: str) -> None:
        self._console.file.write(text)
        self._console.file.flush()
