"""Turns a draft into rows of styled text: haze where the model has no idea yet, and plain ink where it is sure.

Haze takes the shape of the model's best guess. The noise that really fills those positions is random tokens of every
width and script, which would make the text around them jump at each step.
"""

import functools
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style

from sfumato.cli.render.terminal import FAINT, Row, sanitize
from sfumato.outputs import Draft
from sfumato.text.formats.gemma4.markers import THOUGHT_LABEL, Marker

# Entropies in nats at which the colour changes. The colours are of middle lightness, to read on black and on white.
_BANDS = (0.02, 0.15, 0.5, 1.2)
_INKS = (Style(), *(Style(color=f"color({number})") for number in (30, 136, 168, 103)))  # teal, ochre, rose, violet
_HAZE = len(_BANDS)
_REJECTED, _REVISED = Style(italic=True), Style(bold=True, underline=True)

_ENDS = frozenset({"<eos>", "<pad>", Marker.TURN_END.value, Marker.RESULT.value})
_MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:bos|unk|mask)>")
_WORD = re.compile(r"\S")
MASK = "▒"
_BAR_CELLS, _TAB_CELLS = 12, 8


class Painter:
    def __init__(self, detokenize: Callable[[Sequence[int]], str]) -> None:
        self._decode = functools.lru_cache(maxsize=16_384)(lambda *ids: detokenize(ids))

    def rows(
        self, lead: str, draft: Draft | None, previous: Draft | None, width: int, height: int, aside: Sequence[int] = ()
    ) -> list[Row]:
        """`lead`, which is final, runs on into the draft; a status row follows. It all fits in width by height.

        `aside` comes between the two, in grey: tokens that are final too, but no part of the answer.
        """
        body_rows, pieces = height - 1, self._visible_pieces(aside, draft)
        faint = [Segment(part.text, FAINT) for piece in pieces[: len(aside)] for part in _paint(piece, 0, True, False)]
        rows = _wrap([Segment(sanitize(lead)), *faint], width, [[]])
        start = len(rows) - 1
        if draft:
            rows = _wrap(self._tokens(pieces[len(aside) :], draft, previous), width, rows)
        if not rows[-1]:
            rows.pop()
        start = max(0, min(start, len(rows) - body_rows))  # where not everything fits, the draft comes before the lead
        below = max(0, len(rows) - start - body_rows)
        return [*rows[start : start + body_rows], _status(draft, below, width)]

    def _tokens(self, pieces: list[str], draft: Draft, previous: Draft | None) -> Iterator[Segment]:
        for position, piece in enumerate(pieces):
            band, accepted = bisect(_BANDS, draft.entropy[position]), draft.accepted[position]
            revised = previous is not None and previous.token_ids[position] != draft.token_ids[position]
            if draft.masked and not accepted:
                yield Segment(MASK, _INKS[max(band, 1)])
            else:  # a token that replaces a mask revises nothing
                was_mask = previous is not None and previous.masked and not previous.accepted[position]
                yield from _paint(piece, band, accepted, revised and not was_mask)

    def _visible_pieces(self, aside: Sequence[int], draft: Draft | None) -> list[str]:
        """Each position's text, up to where the reply seems to end."""
        ids, accepted = (draft.token_ids, draft.accepted) if draft else ([], [])
        pieces, accepted = self._pieces([*aside, *ids]), [True] * len(aside) + accepted
        sure_ends = (at for at, piece in enumerate(pieces) if piece in _ENDS and accepted[at])
        del pieces[next(sure_ends, len(pieces)) :]
        while pieces and (pieces[-1] in _ENDS or pieces[-1] == "\ufffd"):  # the rest of a character is yet to come
            pieces.pop()
        for at in [at for at, piece in enumerate(pieces) if piece == Marker.CHANNEL.value]:
            _hide_label(pieces, at + 1)
        return pieces

    def _pieces(self, ids: list[int]) -> list[str]:
        """A character that is spread over several byte tokens shows at the last of them."""
        pieces = [self._decode(token_id) for token_id in ids]
        for start in [at for at, piece in enumerate(pieces) if piece == "\ufffd"]:
            for end in range(start + 2, min(start + 4, len(ids)) + 1):
                if "\ufffd" not in (character := self._decode(*ids[start:end])):
                    pieces[start:end] = [""] * (end - start - 1) + [character]
                    break
        return pieces


def _hide_label(pieces: list[str], start: int) -> None:
    """Blanks the "thought" that opens a channel, and the end of a channel that holds nothing else."""
    rest = THOUGHT_LABEL + Marker.CHANNEL_END.value
    for at in range(start, len(pieces)):
        if not rest.startswith(pieces[at]):
            break
        rest, pieces[at] = rest.removeprefix(pieces[at]), ""


@functools.lru_cache(maxsize=16_384)
def _paint(piece: str, band: int, accepted: bool, revised: bool) -> tuple[Segment, ...]:
    if piece in _ENDS:
        return (Segment("░", _INKS[_HAZE]),)
    if piece in (Marker.CHANNEL_END.value, Marker.CALL_END.value):
        return (Segment("\n"),)
    if _MARKER.fullmatch(piece):
        return ()
    text = sanitize('"' if piece == Marker.QUOTE.value else piece)
    if band == _HAZE and not accepted:
        return (Segment(_WORD.sub(lambda found: "░" * cell_len(found[0]), text), _INKS[_HAZE]),)
    style = _INKS[band] if accepted else _INKS[max(band, 1)] + _REJECTED
    if not revised:
        return (Segment(text, style),)
    word = text.lstrip()
    return Segment(text.removesuffix(word), style), Segment(word, style + _REVISED)


def _status(draft: Draft | None, rows_below: int, width: int) -> Row:
    """In a narrow window the bar goes first, then the facts, from the last."""
    if draft is None:
        return [Segment("…", FAINT)]
    accepted, size = sum(draft.accepted), len(draft.accepted)
    unit, done = ("block", "revealed") if draft.masked else ("canvas", "accepted")
    facts = [f"{unit} {draft.canvas + 1}", f"step {draft.step + 1}", f"{accepted}/{size} {done}"]
    if rows_below:
        facts.append(f"{rows_below} more below")
    filled = _BAR_CELLS * accepted // size
    bar = [Segment("━" * filled, _INKS[1]), Segment("─" * (_BAR_CELLS - filled) + " ", FAINT)]
    if _BAR_CELLS + len(" · ".join(facts)) >= width:
        bar = []
    while len(" · ".join(facts)) > width:
        facts.pop()
    return [*bar, Segment(" · ".join(facts), FAINT)]


def _wrap(segments: Iterable[Segment], width: int, rows: list[list[Segment]]) -> list[list[Segment]]:
    """Adds to `rows`, breaking them where the terminal will break the final text, so that nothing moves then."""
    column = sum(segment.cell_length for segment in rows[-1])
    for style, run in groupby(segments, lambda segment: segment.style):
        for text in re.split(r"([\n\t])", "".join(segment.text for segment in run)):
            if text == "\t":
                text = " " * max(0, min(_TAB_CELLS - column % _TAB_CELLS, width - column - 1))
            while text:
                length = 0 if text == "\n" else _fitting(text, max(0, width - column)) or int(column == 0)
                if length:
                    rows[-1].append(Segment(text[:length], style))
                    column += cell_len(text[:length])
                    text = text[length:]
                else:
                    rows.append([])
                    column, text = 0, text.removeprefix("\n")
    return rows


def _fitting(text: str, cells: int) -> int:
    """How many characters from the start of `text` fit in `cells`."""
    if text.isascii():
        return min(len(text), cells)
    longest = min(len(text), 4 * cells + 4)  # combining marks take no cell
    return bisect(range(1, longest + 1), cells, key=lambda length: cell_len(text[:length]))
