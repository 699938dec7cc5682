"""From an image's pixels to the rows that take its tokens' place in the text model's stream.

A layer is Gemma 4's dense one, with no mask. RoPE turns half of each head with a patch's column, and half with its row.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sfumato.cache import PAGE, PagedKVView
from sfumato.checkpoint import Checkpoint
from sfumato.models.layers import plain
from sfumato.models.vision.config import POOL, ROPE_BASE, VisionConfig
from sfumato.models.vision.files import BOUNDS, PATCHES, POSITIONS, PROJECTION, as_in_gguf
from sfumato.ops import Heads, Operand, Ops, Pages, Reader
from sfumato.ops.reference import rms_norm
from sfumato.quant import Blocks, Weight, pack, unpack

MLP_ROWS = 1024  # at a time, since an image may have 10,080 patches


class _Weights:
    """Reads a tower's tensors onto a back end."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, packed: bool) -> None:
        self._checkpoint, self._ops, self._packed = checkpoint, ops, packed

    def values(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """As they are stored, unless that is in blocks."""
        weight = as_in_gguf(self._checkpoint, name)
        values = weight if isinstance(weight, Tensor) else unpack(weight, torch.float32)
        return values.to(self._ops.device, dtype or values.dtype)

    def vector(self, name: str) -> Tensor:
        return self.values(name, self._ops.dtype)

    def matrix(self, values: Tensor, exact: bool = False) -> Weight:
        weight: Weight
        if self._packed and not exact and values.shape[1] % 32 == 0:
            weight = pack(values, "q8_0")
        elif values.itemsize == 2 < self._ops.dtype.itemsize:  # widening it would double the tower
            weight = Blocks.viewing(values.clone())
        else:
            weight = values.to(self._ops.dtype).contiguous()
        return self._ops.prepare(weight, "dense")


class _Linear:
    """Matrices that read one input. They cost one matmul, unless each clips that to bounds of its own."""

    def __init__(self, weights: _Weights, names: Sequence[str], parts: Sequence[Tensor], clips: bool) -> None:
        self.parts = [weights.matrix(part) for part in (parts if clips else [torch.cat(list(parts))])]
        self.bounds = [[weights.values(f"{name}.{one}").item() for one in BOUNDS] for name in names if clips]

    def __call__(self, ops: Ops, x: Operand) -> Tensor:
        if not self.bounds:
            return ops.linear(x, self.parts[0])
        each = zip(self.parts, self.bounds, strict=True)
        return torch.cat([ops.linear(plain(x).clamp(*own[:2]), part).clamp_(*own[2:]) for part, own in each], 1)


class _Layer:
    def __init__(self, config: VisionConfig, weights: _Weights, block: str) -> None:
        self.config, padding = config, config.mlp_widths[0] - config.mlp_width

        def turned(values: Tensor) -> Tensor:
            """Each half of a head has its own pairs. The ops turn (i, i + D / 2), so the middle quarters swap."""
            return values.unflatten(0, (-1, 2, 2, config.head_size // 4)).transpose(1, 2).flatten(0, 3)

        def linear(*names: str) -> _Linear:
            parts = [weights.values(f"{block}.{name}.weight") for name in names]
            parts = [
                turned(one) if name in ("attn_q", "attn_k") else one for name, one in zip(names, parts, strict=True)
            ]
            zeros = {"ffn_gate": (0, 0, 0, padding), "ffn_down": (0, padding)}.get(names[0], (0, 0))
            return _Linear(
                weights, [f"{block}.{name}" for name in names], [F.pad(one, zeros) for one in parts], config.clips
            )

        self.qkv, self.output = linear("attn_q", "attn_k", "attn_v"), linear("attn_out")
        self.gate_up, self.down = linear("ffn_gate", "ffn_up"), linear("ffn_down")
        self.head_gains = [turned(weights.vector(f"{block}.attn_{part}_norm.weight")) for part in "qk"]
        gains = (weights.vector(f"{block}.{name}.weight") for name in ("ln1", "attn_post_norm", "ln2", "ffn_post_norm"))
        self.attention_in, self.attention_out, self.mlp_in, self.mlp_out = gains

    def __call__(self, ops: Ops, x: Tensor, cos: Tensor, sin: Tensor, kv: PagedKVView) -> Tensor:
        heads, reader = Heads.of(self.config.attention, cos, sin, *self.head_gains), self.output.parts[0]
        mixed = kv.attend(ops, self.qkv(ops, ops.norm(x, Reader(self.attention_in, self.qkv.parts[0]))), heads, reader)
        return torch.cat(
            [self._rest(ops, *some) for some in zip(x.split(MLP_ROWS), plain(mixed).split(MLP_ROWS), strict=True)]
        )

    def _rest(self, ops: Ops, x: Tensor, mixed: Tensor) -> Tensor:
        reader, activation = Reader(self.mlp_in, self.gate_up.parts[0]), self.config.activation
        x, (normed,) = ops.add_and_norm(x, self.output(ops, mixed), self.attention_out, (reader,))
        if self.config.clips:
            branch = self.down(ops, ops.gate(self.gate_up(ops, normed), activation))
        else:
            branch = ops.mlp(normed, self.gate_up.parts[0], self.down.parts[0], activation)
        return ops.add_and_norm(x, branch, self.mlp_out, ())[0]


class Tower:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, packed: bool) -> None:
        """With `packed`, the layers' matrices are rounded to Q8_0."""
        assert isinstance(checkpoint.config, VisionConfig)
        self.config, self.ops, weights = checkpoint.config, ops, _Weights(checkpoint, ops, packed)
        self._patches = weights.matrix(weights.values(PATCHES).flatten(1), exact=True)
        self._projection = weights.matrix(weights.values(PROJECTION), exact=True)
        self._positions = weights.values(POSITIONS)
        small = (name for name in checkpoint.tensors if name.startswith(("v.std_", "v.patch_norm.", "v.patch_embd.b")))
        self._vectors = {name: weights.values(name, torch.float32) for name in small}
        self._layers = [_Layer(self.config, weights, f"v.blk.{n}") for n in range(self.config.depth)]

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] -> [tokens, the text model's width], row by row."""
        config, ops = self.config, self.ops
        grid = pixels.to(ops.device).unfold(0, config.patch, config.patch).unfold(1, config.patch, config.patch)
        rows, columns = torch.meshgrid(*(torch.arange(n, device=ops.device) for n in grid.shape[:2]), indexing="ij")
        places, patches = torch.stack([columns.flatten(), rows.flatten()], 1), grid.flatten(2).flatten(0, 1) / 255
        placed = self._positions[0, places[:, 0]].float() + self._positions[1, places[:, 1]]
        if config.depth:
            x = self._encoded(
                (ops.linear((2 * patches - 1).to(ops.dtype), self._patches) + placed).to(ops.dtype), places
            )
            squares = x.float().view(len(grid) // POOL, POOL, -1, POOL, config.hidden)
            x = squares.mean((1, 3)).flatten(0, 1) * config.hidden**0.5
        else:
            x = ops.linear(self._normed(patches, 1).to(ops.dtype), self._patches) + self._vectors["v.patch_embd.bias"]
            x = self._normed(self._normed(x, 2) + placed, 3)
        if config.standardizes:
            x = (x - self._vectors["v.std_bias"]) * self._vectors["v.std_scale"]
        return ops.linear(rms_norm(x, config.eps).to(ops.dtype), self._projection)

    def _encoded(self, x: Tensor, places: Tensor) -> Tensor:
        """Attention goes through one layer's worth of cache, so that its scores are never all in memory."""
        config, ops, count = self.config, self.ops, -(-len(x) // PAGE)
        exponents = torch.arange(quarter := config.head_size // 4, device=ops.device) / quarter
        angles = (places[:, :, None] * ROPE_BASE**-exponents).flatten(1)
        page = (config.heads, PAGE) if ops.heads_first else (PAGE, config.heads)
        pool = torch.zeros(2, count, *page, config.head_size, device=ops.device, dtype=ops.cache_dtype)
        keys, values = pool.transpose(2, 3) if ops.heads_first else pool
        table = torch.arange(count, device=ops.device, dtype=torch.int32)[None]
        kv, cos, sin = (
            PagedKVView(Pages(keys, values, table, table.new_zeros(1), None), False),
            angles.cos(),
            angles.sin(),
        )
        for layer in self._layers:
            x = layer(ops, x, cos, sin, kv)
        return x

    def _normed(self, x: Tensor, n: int) -> Tensor:
        gain, bias = (self._vectors[f"v.patch_norm.{n}.{field}"] for field in ("weight", "bias"))
        return F.layer_norm(x, gain.shape, gain, bias)
