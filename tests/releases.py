"""Tiny models in the layouts of the quantised releases, each with the values that its own program decodes.

compressed-tensors packs and unpacks its three layouts itself. ModelOpt's and MLX's are spelled out here, a value at a
time, since neither installs lightly; tests/checkpoint/test_releases.py holds MLX's to MLX where that is installed.
"""

import copy
import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import tiny_checkpoint

FP8 = torch.float8_e4m3fn
EXPERTS, MLP, ATTENTION = r"\.experts\.", r"\.mlp\.", r"\.self_attn\.._proj"
MLX_MODES = {"mlx5": ("affine", 5, 64), "mlx6": ("affine", 6, 64), "mlx-mxfp4": ("mxfp4", 4, 32)}
MLX_MODES |= {"mlx-mxfp8": ("mxfp8", 8, 32), "mlx-nvfp4": ("nvfp4", 4, 16)}
QUANTISED = {
    "nvidia": EXPERTS,
    "redhat": f"{EXPERTS}|{MLP}",
    "fp8": f"{EXPERTS}|{MLP}|{ATTENTION}",
    "awq": f"{EXPERTS}|{ATTENTION}",
    "mlx4": "_proj|embed_tokens|router.proj",
    "mlx8": "_proj|embed_tokens|router.proj",
    **dict.fromkeys(MLX_MODES, "_proj|embed_tokens|router.proj"),
    "autoround": f"{EXPERTS}|{MLP}|{ATTENTION}",
}
PRESETS = {"redhat": ("NVFP4", "nvfp4-pack-quantized"), "fp8": ("FP8_DYNAMIC", "float-quantized")}
PRESETS["awq"] = ("W4A16", "pack-quantized")
MODELOPT = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}


def scheme_of(kind):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(PRESETS[kind][0], ["Linear"])
    if kind == "awq":
        scheme.weights.group_size = 32
    return scheme


def by_compressed_tensors(kind, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, compressor = scheme_of(kind), BaseCompressor.get_value_from_registry(PRESETS[kind][1])
    weight = weight.to(torch.float16 if kind == "awq" else torch.bfloat16)
    groups, state = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1])), {"weight": weight}
    if kind == "redhat":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, state.get("weight_global_scale"))
    stored = compressor.compress(state | {"weight_scale": scales}, scheme)
    if kind != "redhat":  # it decodes to the scales' type
        return stored, compressor.decompress(stored | {"weight_scale": scales.float()}, scheme)["weight"]
    # Its NVFP4 compressor rounds the result to bfloat16, so that one's two steps are taken here in float32.
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    codes, scale = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape).float(), stored["weight_scale"].float()
    values = dequantize(codes, scale, args=scheme.weights, global_scale=stored["weight_global_scale"])
    torch.testing.assert_close(compressor.decompress(stored, scheme)["weight"].float(), values, rtol=2**-7, atol=0)
    return stored | {"input_global_scale": torch.tensor(torch.nan)}, values


def by_modelopt(weight):
    stored, _ = by_compressed_tensors("redhat", weight)
    codes, scales, factor = stored["weight_packed"], stored["weight_scale"], 1 / stored["weight_global_scale"][0]
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * (1 - 2 * (nibbles >> 3))
    stored = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.tensor(0.3)}
    return stored, values * (scales.float() * factor).repeat_interleave(16, -1)


def by_mlx(bits, weight):
    groups = weight.unflatten(-1, (-1, 64))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    flip = high.abs() > low.abs()  # MLX starts from the larger end, so half of its scales are negative
    biases, scales = high.where(flip, low).bfloat16(), ((high - low) / (2**bits - 1) * (1 - 2 * flip)).bfloat16()
    codes = ((groups - biases) / scales).round().clamp(0, 2**bits - 1)
    words = (codes.long().view(*weight.shape[:-1], -1, 32 // bits) << torch.arange(0, 32, bits)).sum(-1)
    stored = {"weight": words.to(torch.uint32), "scales": scales[..., 0], "biases": biases[..., 0]}
    return stored, (codes * scales.float() + biases.float()).flatten(-2)


def by_mlx_itself(kind, weight):
    mx, coding = (
        pytest.importorskip("mlx.core"),
        dict(zip(("mode", "bits", "group_size"), MLX_MODES[kind], strict=True)),
    )
    codes, *scales = mx.quantize(mx.array(weight.numpy()).astype(mx.bfloat16), **coding)
    scales = [one if one.dtype == mx.uint8 else one.astype(mx.float32) for one in scales]
    values = torch.tensor(mx.dequantize(codes, *scales, **coding, dtype=mx.float32).tolist())
    tensors = [torch.from_numpy(np.array(one)) for one in (codes, *scales)]
    tensors = [one.bfloat16() if one.is_floating_point() else one for one in tensors]
    return dict(zip(("weight", "scales", "biases"), tensors, strict=False)), values


def by_autoround(module, weight):
    """GPTQ's tensors. Attention has 8 bits here, and a group of 128 is longer than some rows."""
    (bits, group), (out, width) = (
        (8, 32) if "self_attn" in module else (4, 128 if "mlp" in module else 64),
        weight.shape,
    )
    middle, padded = 2 ** (bits - 1), torch.nn.functional.pad(weight, (0, -width % group))
    scales = (padded.view(out, -1, group).abs().amax(-1) / -middle).half()
    each = scales.float().repeat_interleave(group, 1)[:, :width]
    codes = (weight / each + middle).round().clamp(0, 2 * middle - 1)

    def words(fields):
        return (fields.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()

    zeros = words(torch.full(scales.T.shape, middle - 1))
    return {"qweight": words(codes).T, "scales": scales.T, "qzeros": zeros}, (codes - middle) * each


def mlx_bits(kind, module):
    return 4 if kind == "mlx4" and re.search("experts|self_conditioning", module) else 8


def matrices(kind, name, weight):
    """The modules that a release makes of one tensor, in the order of its rows."""
    if ".experts." not in name or kind.startswith("mlx"):
        return {name.removesuffix(".weight"): weight}
    stem, parts = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
    return {
        f"{stem}.{n}.{part}_proj": matrix
        for n, expert in enumerate(weight)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def is_quantised(kind, name):
    return name.startswith("model.decoder") and bool(re.search(QUANTISED[kind], name))


def settings_of(kind, modules):
    """What the release adds to config.json."""
    if kind == "nvidia":
        return {"quantization_config": {"quant_method": "modelopt"} | MODELOPT}
    if kind == "autoround":
        section = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "data_type": "int"}
        return {"quantization_config": section | {"bits": 4, "group_size": 64, "sym": True}}
    if kind in MLX_MODES:
        return {"quantization": dict(zip(("mode", "bits", "group_size"), MLX_MODES[kind], strict=True))}
    if kind in PRESETS:
        groups = {"group_0": scheme_of(kind).model_dump(mode="json")}
        section = {"quant_method": "compressed-tensors", "format": PRESETS[kind][1], "config_groups": groups}
        return {"quantization_config": section | {"sparsity_config": {}, "transform_config": {}}}
    section = {"group_size": 64, "bits": int(kind[-1]), "mode": "affine"}
    section |= {one: {"group_size": 64, "bits": 8} for one in modules if mlx_bits(kind, one) != section["bits"]}
    return {"quantization": section, "quantization_config": section}


def write_release(folder, kind, model):
    """Returns the decoded weights under the names of the bfloat16 release, and a transformers model that has them."""
    tiny_checkpoint(folder, model)
    stored, decoded, modules = {}, {}, []
    for name, weight in load_file(folder / "model.safetensors").items():
        if not is_quantised(kind, name):
            stored[name] = weight.to(torch.float16 if kind == "awq" else torch.bfloat16)
            decoded[name] = stored[name].float()
            continue
        pieces = []
        for module, matrix in matrices(kind, name, weight).items():
            if kind in MLX_MODES:
                fields, values = by_mlx_itself(kind, matrix)
            elif kind == "autoround":
                fields, values = by_autoround(module, matrix)
                if ".layers." in module:  # it unties the encoder
                    twin = module.replace("model.decoder", "model.encoder.language_model")
                    stored |= {f"{twin}.{field}": tensor.contiguous().clone() for field, tensor in fields.items()}
            elif kind.startswith("mlx"):
                fields, values = by_mlx(mlx_bits(kind, module), matrix)
            else:
                fields, values = by_modelopt(matrix) if kind == "nvidia" else by_compressed_tensors(kind, matrix)
            stored |= {f"{module}.{field}": tensor.contiguous() for field, tensor in fields.items()}
            pieces.append(values)
            modules.append(module)
        decoded[name] = torch.cat(pieces).view(weight.shape)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings_of(kind, modules)))
    oracle = copy.deepcopy(model)
    assert not oracle.load_state_dict(decoded, strict=False).unexpected_keys  # the rest are tied to these
    return decoded, oracle
