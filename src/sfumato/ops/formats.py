"""The formats that a model's matrices will have, as a back end is told them before any is loaded."""

from collections.abc import Collection, Mapping

from sfumato.quant import STORED, Role, bytes_a_value

# One format for each role, as in a recipe, or several, as in most files. A role that is absent is unpacked.
Formats = Mapping[Role | None, str | Collection[str]]

UNPACKED = ("bf16", "f16", "f32", "f64")
_FOR_SHORT_ROWS = ("q5_0", "q5_1", "q8_0")  # what llama.cpp uses where a K format's block does not divide a row


def named(formats: Formats, role: Role | None) -> list[str]:
    """The smallest first."""
    names = formats.get(role, ())
    return sorted({names} if isinstance(names, str) else set(names), key=lambda name: (bytes_a_value(name), name))


def summary(formats: Formats) -> str:
    return " ".join(f"{role}:{name}" for role in sorted(formats, key=str) for name in named(formats, role))


def any_quantised(formats: Formats) -> bool:
    return any(name not in UNPACKED for role in formats for name in named(formats, role))


def block_of(format: str | None) -> int:
    return STORED[format].values if format in STORED else 1


def occurring(formats: Formats, role: Role, width: int, down: bool = False) -> list[str]:
    """Those of a role's formats that rows of `width` are likely to have. A down projection may have any."""
    fitting = [name for name in named(formats, role) if width % block_of(name) == 0]
    if role != "embedding" and not down and any(block_of(name) == 256 for name in fitting):
        return [name for name in fitting if name not in _FOR_SHORT_ROWS]
    return fitting
