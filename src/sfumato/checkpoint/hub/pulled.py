"""The record of what `sfumato pull` has fetched. Its first model is the default, and stays so until the user asks."""

import os
import warnings
from pathlib import Path

from huggingface_hub import constants

from sfumato.checkpoint.files import read_text
from sfumato.checkpoint.hub.layout import Copy, cache_root
from sfumato.checkpoint.hub.names import Name
from sfumato.checkpoint.write import write_whole
from sfumato.errors import CheckpointError, FallbackWarning

_HEADING = "# The first is sfumato's default model."
_MAX_BYTES = 1 << 20


def default_model() -> Path | None:
    """None if nothing was pulled. No other model answers for one whose files are gone."""
    listed, gone = _read()
    if not listed:
        return None
    if not (default := listed[0]).is_whole and not default.is_cached:
        advice = "`sfumato models default NAME` or --model chooses another"
        raise CheckpointError(f"the default model, {default.name}, is missing or incomplete; {advice}")
    if not default.is_whole:
        raise CheckpointError(
            f"the default model, {default.name}, is missing or incomplete in {cache_root()}; "
            f"`sfumato pull {default.name}` restores it, and `sfumato pull NAME --default` or --model chooses another"
        )
    if gone:
        warnings.warn(f"{gone.name} is no longer in the cache; using {default.name}", FallbackWarning, stacklevel=2)
    return default.path


def pulled() -> list[Copy]:
    return _read()[0]


def remember(path: Path, as_default: bool) -> Copy:
    """Returns the default. An update takes the place of the copy that it updates."""
    new = Copy.at(path)
    listed = [new if (one.name, one.file) == (new.name, new.file) else one for one in pulled()]
    listed = list(dict.fromkeys([new, *listed] if as_default else [*listed, new]))
    _write(listed)
    return listed[0]


def forget(name: Name) -> None:
    """The next that is still whole becomes the default."""
    if name in [one.name for one in pulled()]:
        _write([one for one in pulled() if one.name != name and one.is_whole])


def _write(listed: list[Copy]) -> None:
    write_whole(_record(), "".join(f"{line}\n" for line in (_HEADING, *(one.place for one in listed))).encode())


def _record() -> Path:
    return Path(constants.HF_ASSETS_CACHE) / "sfumato" / "pulled.txt"


def _read() -> tuple[list[Copy], Copy | None]:
    """A record without the heading is from 0.1.0, where deleted models were passed over. Also returns such a first."""
    try:
        text = read_text(_record(), _MAX_BYTES) if os.path.lexists(_record()) else ""
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        listed = [Copy(line) for line in lines if line != _HEADING]
        if not all(Copy.PLACE.fullmatch(one.place) for one in listed):  # the next line would become the default
            raise CheckpointError(f"{_record()} is damaged")
    except CheckpointError as error:
        raise CheckpointError(f"{error}; delete it, then `sfumato pull` the model that is to be the default") from None
    if _HEADING in lines or not listed:
        return listed, None
    return [one for one in listed if one.is_whole], None if listed[0].is_whole else listed[0]
