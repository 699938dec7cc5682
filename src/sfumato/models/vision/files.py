"""A tower in a model's folder, or in an `mmproj` file. Its tensors go by the second's names."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sfumato.checkpoint import Checkpoint, Stored
from sfumato.checkpoint.architecture import Architecture, Shapes
from sfumato.checkpoint.gguf import write_gguf
from sfumato.checkpoint.gguf.settings import OwnKeys, with_prefix
from sfumato.checkpoint.settings import Json, check_off, flag, section, size
from sfumato.config import check_integer, check_number
from sfumato.errors import OptionError
from sfumato.models.vision.config import POOL, ROPE_BASE, VisionConfig
from sfumato.params import Progress, SamplingParams
from sfumato.quant import Weight, unpack

PATCHES, POSITIONS, PROJECTION = "v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight"
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_ROOT = re.compile(r"(model\.)?(encoder\.)?(vision_tower|embed_vision|vision_embedder)\.")
_NAMES = {
    "patch_embedder.input_proj": "v.patch_embd", "patch_embedder.position_embedding_table": POSITIONS,
    "std_": "v.std_", "multimodal_embedder.": "", "embedding_projection": "mm.input_projection",
    "patch_dense": "v.patch_embd", "patch_ln1": "v.patch_norm.1", "patch_ln2": "v.patch_norm.2",
    "pos_norm": "v.patch_norm.3", "pos_embedding": POSITIONS,
    "encoder.layers.": "v.blk.", ".linear.": ".", "input_layernorm": "ln1", "pre_feedforward_layernorm": "ln2",
    "post_attention_layernorm": "attn_post_norm", "post_feedforward_layernorm": "ffn_post_norm",
    "self_attn.o_proj": "attn_out", "self_attn.": "attn_", "mlp.": "ffn_", "_proj.": ".",
}  # fmt: skip
_FIXED: dict[str, tuple[object, ...]] = {
    "pooling_kernel_size": (POOL,),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "attention_bias": (False,),
}


def _shapes(config: VisionConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, width, values = config.hidden, config.mlp_width, 3 * config.patch**2
    yield PATCHES, (hidden, 3, config.patch, config.patch) if config.in_gguf and config.depth else (hidden, values)
    yield POSITIONS, (2, config.positions, hidden) if config.in_gguf or config.depth else (config.positions, 2, hidden)
    yield PROJECTION, (config.output, hidden)
    yield from ((f"v.std_{name}", (hidden,)) for name in ("bias", "scale") if config.standardizes)
    if not config.depth:
        yield "v.patch_embd.bias", (hidden,)
        for n, columns in enumerate((values, hidden, hidden), 1):
            yield from ((f"v.patch_norm.{n}.{field}", (columns,)) for field in ("weight", "bias"))
    inner = config.heads * config.head_size
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v"), (inner, hidden)) | {"attn_out": (hidden, inner)}
    matrices |= {"ffn_gate": (width, hidden), "ffn_up": (width, hidden), "ffn_down": (hidden, width)}
    for block in (f"v.blk.{n}" for n in range(config.depth)):
        yield from ((f"{block}.{gain}.weight", (hidden,)) for gain in ("ln1", "ln2", "attn_post_norm", "ffn_post_norm"))
        yield from ((f"{block}.attn_{part}_norm.weight", (config.head_size,)) for part in "qk")
        for name, shape in matrices.items():
            yield f"{block}.{name}.weight", shape
            yield from ((f"{block}.{name}.{bound}", (1,) * config.in_gguf) for bound in BOUNDS if config.clips)


class _VisionFiles(Architecture[VisionConfig]):
    model_type, gguf_architecture, gguf_type, gguf_skips = "gemma4_vision", "clip", "mmproj", ("a.", "mm.a.")

    def __init__(self) -> None:
        every = (*_shapes(VisionConfig(depth=1, clips=True)), *_shapes(VisionConfig(depth=0)))
        self.gguf_names = {(pattern := re.sub(r"\.\d\.", ".{}.", name)): pattern for name, _ in every}

    def tensor_shapes(self, config: VisionConfig) -> Shapes:
        return dict(_shapes(config))

    def describes(self, root: Json) -> bool:
        return True

    def ignores(self, name: str) -> bool:
        return not _ROOT.match(name)

    def usual_name(self, name: str) -> str:
        name = _ROOT.sub("", name, count=1)
        for theirs, ours in _NAMES.items():
            name = name.replace(theirs, ours)
        return name

    def defaults_from_json(self, generation: Json) -> SamplingParams:
        return SamplingParams()

    def config_from_json(self, root: Json) -> VisionConfig:
        if not root.get("vision_config") or (own := section(root, "vision_config")).get("num_hidden_layers") == 0:
            raise OptionError("it has no vision tower")
        check_off(own, _FIXED, "vision_config.")
        output, eps = (
            size(section(root, "text_config"), "hidden_size"),
            check_number("eps", own.get("rms_norm_eps", 1e-6), 0, 1),
        )
        if "mm_embed_dim" in own:
            return VisionConfig(
                hidden=size(own, "mm_embed_dim"), depth=0, patch=POOL * size(own, "patch_size", 16), eps=eps,
                positions=size(own, "mm_posemb_size"), output=output, standardizes=False,
            )  # fmt: skip
        check_off(section(own, "rope_parameters"), {"rope_theta": (ROPE_BASE,)}, "vision_config.")
        check_off(own, {"num_key_value_heads": (heads := size(own, "num_attention_heads"),)}, "vision_config.")
        config = VisionConfig(
            hidden=size(own, "hidden_size"), mlp_width=size(own, "intermediate_size"), eps=eps, heads=heads,
            depth=check_integer("num_hidden_layers", own.get("num_hidden_layers"), 1, 1024),
            head_size=size(own, "head_dim"), patch=size(own, "patch_size", 16), output=output,
            positions=size(own, "position_embedding_size", 10_240), standardizes=flag(own, "standardize"),
            clips=flag(own, "use_clipped_linears"),
        )  # fmt: skip
        return _checked(config)

    def config_from_keys(self, keys: Json, shapes: Shapes) -> VisionConfig:
        own = OwnKeys(keys, "clip.vision")
        if (kind := own.values.get("projector_type", keys.get("clip.projector_type"))) not in ("gemma4v", "gemma4uv"):
            raise OptionError(f"its projector_type is {kind!r:.40}, not Gemma 4's")
        if lacking := [name for name in (PATCHES, POSITIONS, PROJECTION) if len(shapes.get(name, ())) < 2]:
            raise OptionError(f"it lacks tensor {lacking[0]}")
        config = VisionConfig(
            hidden=shapes[PATCHES][0], depth=0, patch=math.isqrt(math.prod(shapes[PATCHES][1:]) // 3), in_gguf=True,
            eps=own.number("attention.layer_norm_epsilon", 0, 1, 1e-6), positions=shapes[POSITIONS][1],
            output=shapes[PROJECTION][0], standardizes="v.std_bias" in shapes,
        )  # fmt: skip
        if kind == "gemma4uv":
            return config
        config = replace(
            config, mlp_width=own.integer("feed_forward_length"), depth=own.integer("block_count", most=1024),
            heads=own.integer("attention.head_count"), head_size=shapes.get("v.blk.0.attn_q_norm.weight", (4,))[0],
            clips="v.blk.0.attn_q.input_min" in shapes,
        )  # fmt: skip
        return _checked(config)

    def to_keys(self, config: VisionConfig, defaults: SamplingParams) -> Json:
        own = {
            "projector_type": "gemma4v" if config.depth else "gemma4uv", "projection_dim": config.output,
            "embedding_length": config.hidden, "feed_forward_length": config.mlp_width * bool(config.depth),
            "block_count": config.depth, "attention.head_count": config.heads * bool(config.depth),
            "attention.layer_norm_epsilon": float(config.eps), "patch_size": config.token_side // POOL,
            "image_size": 224, "image_mean": [0.0] * 3, "image_std": [1.0] * 3,  # llama.cpp wants them
        }  # fmt: skip
        keys = with_prefix({"has_vision_encoder": True, "use_gelu": True}, "clip") | {"general.type": "mmproj"}
        return keys | {f"clip.vision.{key}": value for key, value in own.items()}


VISION_FILES = _VisionFiles()


def _checked(config: VisionConfig) -> VisionConfig:
    if config.head_size % 4:
        raise OptionError(f"heads of size {config.head_size} cannot be turned along two axes")
    return config


def as_in_gguf(checkpoint: Checkpoint, name: str) -> Weight:
    """A tensor of either kind of file, with its values in the order that an `mmproj` has them."""
    config, weight = checkpoint.config, checkpoint.read(name)
    assert isinstance(config, VisionConfig)
    if not config.in_gguf and (name == PATCHES or name.startswith("v.patch_norm.1")):
        return unpack(weight, torch.float32).unflatten(-1, (-1, 3)).mT.flatten(-2)
    if not config.in_gguf and name == POSITIONS and not config.depth:
        return unpack(weight, torch.float32).transpose(0, 1)
    return weight.view(1) if isinstance(weight, Tensor) and not weight.ndim else weight


def write_mmproj(checkpoint: Checkpoint, path: Path, progress: Progress | None = None) -> None:
    """16-bit matrices stay as they are. The rest is float32, as llama.cpp expects."""
    assert isinstance(checkpoint.config, VisionConfig)
    config, table, done = replace(checkpoint.config, in_gguf=True), dict[str, Stored](), 0
    for name, shape in _shapes(config):
        narrow = len(shape) == 2 and (stored := checkpoint.tensors[name].format) in ("bf16", "f16")
        table[name] = Stored(shape, stored if narrow else "f32")
    total = sum(math.prod(one.shape) for one in table.values())

    def source(name: str) -> Iterator[Weight]:
        nonlocal done
        dtype = {"bf16": torch.bfloat16, "f16": torch.float16}.get(table[name].format, torch.float32)
        yield unpack(as_in_gguf(checkpoint, name), dtype).reshape(table[name].shape)
        if progress:
            progress(done := done + math.prod(table[name].shape), total)

    write_gguf(path, VISION_FILES, config, VISION_FILES.to_keys(config, SamplingParams()), table, source)
