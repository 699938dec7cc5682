"""Which type each matrix has in the GGUF files that llama.cpp's quantiser makes."""

import re

from sfumato.config import ModelConfig
from sfumato.quant.formats import FORMATS

# The usual type, and the one for the tensors that are held to matter most.
MIXES = {"q4_k_m": ("q4_k", "q6_k"), "q5_k_m": ("q5_k", "q6_k"), "q6_k": ("q6_k", "q6_k")}
_FOR_SHORT_ROWS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}


def format_in_mix(mix: str, config: ModelConfig, name: str, width: int) -> str:
    """`name` is a matrix's in a folder, and `width` the length of its rows."""
    usual, finer = MIXES[mix]
    if "per_layer_model_projection" in name:
        return "bf16"
    layer = int(found[1]) if (found := re.search(r"\.layers\.(\d+)", name)) else None
    if layer is None:
        favoured = "embed_tokens" in name or "lm_head" in name
    elif "v_proj" in name:  # counted among the layers that have one
        has_one = [not kind.keys_as_values for kind in config.layers]
        favoured = _favoured(sum(has_one[:layer]), sum(has_one))
    else:
        favoured = "down_proj" in name and _favoured(layer, len(config.layers))
    format = finer if favoured else usual
    return _FOR_SHORT_ROWS[format] if width % FORMATS[format].values else format


def _favoured(n: int, count: int) -> bool:
    """The first and the last eighth, and every third in between."""
    return n < count // 8 or n >= 7 * count // 8 or (n - count // 8) % 3 == 2
