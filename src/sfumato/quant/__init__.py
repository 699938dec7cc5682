"""Weights that stay packed in memory, and the block formats they are packed in."""

from sfumato.quant.formats import BLOCK, FP8, FP8_MAX, Blocks, Scaled, pack, take
from sfumato.quant.packed import Index, Packed, Weight, unpack
from sfumato.quant.recipes import RECIPES, Recipe, Role, recipe_named

__all__ = [
    "BLOCK",
    "FP8",
    "FP8_MAX",
    "RECIPES",
    "Blocks",
    "Index",
    "Packed",
    "Recipe",
    "Role",
    "Scaled",
    "Weight",
    "pack",
    "recipe_named",
    "take",
    "unpack",
]
