"""What running a model takes besides its weights and its cache, in bytes. These are estimates from the shapes."""

import torch

from sfumato.config import ModelConfig
from sfumato.loading.memory.free import INTERPRETER
from sfumato.models import DraftConfig
from sfumato.models.gemma4 import Gemma4Config
from sfumato.runners.draft_runner import HEAD_ROWS
from sfumato.runners.model_runner import FEW_ROWS, chunk_for, graph_rows
from sfumato.runners.outputs import LOGIT_ROWS

_TILE = (
    1 << 24
)  # float32 values that the cpu back end's head holds at once, and the reference ops unpack or score at once
_GPU_SLACK = 1.5  # PyTorch keeps freed blocks, which seldom suit the next request exactly
_GPU_FIXED = 256 << 20  # compiled kernels, graphs and library handles
_CUDA_ON_HOST = 1 << 30  # CUDA's libraries and Triton's compiler
_TOKENIZER_AN_ENTRY = 1536
_PROMPT_A_TOKEN = 512  # the text, the tokenizer's working copy of it, and lists of ids


def workspace_bytes(
    config: ModelConfig,
    context: int,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    slots: int = 1,
    drafter: DraftConfig | None = None,
) -> int:
    """Only a chunk of a prompt is worked on at a time, so this grows with the context only in a two-way model."""
    chunk, logits = max(config.lookahead, min(chunk_for(device), context)), config.lookahead * config.vocab
    chunk = max(chunk, context) if config.is_two_way else chunk
    if backend == "cpu":
        total = 4 * (chunk * _values_a_row(config) + min(logits, _TILE))
    elif backend == "triton":
        # A step and a commit each have a graph with memory of its own, and run once outside it first.
        # Batches of 2, 4 and 8 have theirs too. So have short canvases and a step that takes in its commit, for a
        # graph cannot work in what a smaller one has left.
        largest, short = graph_rows(config, device, slots), sum(config.short_canvases)
        graphed = 2 * largest + short * largest // config.lookahead + 2 * config.canvas
        total = dtype.itemsize * ((chunk + graphed) * _values_a_row(config) + 2 * logits + short * config.vocab)
        total += 4 * 2 * FEW_ROWS * config.vocab  # the logits that the graphs of 1, 2, 4, 8 and 16 rows hold
    elif backend == "mlx":  # a canvas of logits a few times over; scores, and one layer's cache gathered
        gathered = 2 * context * max(kind.kv_heads * kind.head_size for kind in config.layers)
        scores = min(1 << 26, chunk * context * max(kind.heads for kind in config.layers))
        total = dtype.itemsize * (2 * chunk * _values_a_row(config) + gathered) + 4 * (5 * logits + 2 * scores)
    else:
        # The reference ops hold a canvas of logits six times over, and a few copies of a slice of weights or of scores.
        scores = chunk * (context + config.lookahead) * max(kind.heads for kind in config.layers)
        tile = min(_TILE, max(scores, config.vocab * config.hidden))
        total = max(4, dtype.itemsize) * (chunk * _values_a_row(config) + 6 * logits + 4 * tile)
    if config.masking:  # the sampler's working copies of a few rows of logits
        total += 4 * 6 * LOGIT_ROWS * config.vocab
    if drafter:  # its logits, in graphs and outside them, and the taps before and after they are joined
        total += 4 * 3 * HEAD_ROWS * config.vocab + 2 * chunk * len(drafter.taps) * config.hidden * dtype.itemsize
    return total if device.type == "cpu" else int(_GPU_SLACK * total) + _GPU_FIXED


def program_bytes(config: ModelConfig, context: int, device: torch.device) -> int:
    """Always in the host's memory."""
    libraries = INTERPRETER + (_CUDA_ON_HOST if device.type == "cuda" else 0)
    return libraries + _TOKENIZER_AN_ENTRY * config.vocab + _PROMPT_A_TOKEN * context


def _values_a_row(config: ModelConfig) -> int:
    """As if all of one layer's activations were alive together."""
    attention = max(sum(kind.widths) + 2 * kind.widths[0] for kind in config.layers)
    experts = config.top_k * (config.hidden + 2 * config.expert_width)
    per_layer = 4 * len(config.layers) * config.per_layer_width if isinstance(config, Gemma4Config) else 0
    return attention + experts + per_layer + 3 * max(config.mlp_widths) + 8 * config.hidden
