"""Weights that stay packed in memory, and the block formats they are packed in."""

from sfumato.quant.adapted import Adapted
from sfumato.quant.decode import FP8
from sfumato.quant.formats import FORMATS, NARROW, STORED, bytes_a_value
from sfumato.quant.memory import CACHE_LINE, aligned, allocate
from sfumato.quant.mixes import MIXES, format_in_mix
from sfumato.quant.packed import Index, Packed, Weight, unpack
from sfumato.quant.recipes import RECIPES, Recipe, Role, recipe_for, recipe_named
from sfumato.quant.weights import (
    FP8_MAX,
    Blocks,
    Mixed,
    Scaled,
    concatenate,
    format_of,
    is_finite,
    moved,
    pack,
    stack,
    take,
    widened,
)

__all__ = [
    "CACHE_LINE",
    "FORMATS",
    "FP8",
    "FP8_MAX",
    "MIXES",
    "NARROW",
    "RECIPES",
    "STORED",
    "Adapted",
    "Blocks",
    "Index",
    "Mixed",
    "Packed",
    "Recipe",
    "Role",
    "Scaled",
    "Weight",
    "aligned",
    "allocate",
    "bytes_a_value",
    "concatenate",
    "format_in_mix",
    "format_of",
    "is_finite",
    "moved",
    "pack",
    "recipe_for",
    "recipe_named",
    "stack",
    "take",
    "unpack",
    "widened",
]
