"""Which layouts a folder's settings declare. Any other kind of quantisation is refused by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sfumato.checkpoint.files import read_json
from sfumato.checkpoint.layouts import AUTOROUND, INT4, MLX, NVIDIA_FP4, REDHAT_FP4, ROW_FP8, Layout
from sfumato.checkpoint.settings import Json
from sfumato.errors import OptionError

MODELOPT_FILE = "hf_quant_config.json"

# compressed-tensors' type, bits, strategy and group size.
_COMPRESSED = [
    (("float", 4, "tensor_group", 16), REDHAT_FP4),
    (("float", 8, "channel", None), ROW_FP8),
    (("int", 4, "group", 32), INT4),
]
_ZERO_BIAS = {"auto_round:auto_gptq": 1, "auto_round:gptq": 1, "auto_round": 0, "auto_round:gptqmodel": 0}
_CONTAINERS = ("nvfp4-pack-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision")


class Scheme(NamedTuple):
    usual: tuple[Layout, ...]  # empty for an unquantised model
    by_module: dict[str, tuple[Layout, ...]]

    def layouts(self, module: str) -> tuple[Layout, ...]:
        """What a module may be packed as. Whether it is packed at all, its tensors show."""
        return self.by_module.get(module, self.usual)


def read_scheme(folder: Path, ignores: Callable[[str], bool]) -> Scheme:
    declared = read_json(folder / "config.json", lambda root: _from_config(root, ignores))
    if (folder / MODELOPT_FILE).exists():  # older versions of ModelOpt write only this
        beside = read_json(folder / MODELOPT_FILE, lambda root: _modelopt(_object(root.get("quantization"))))
        return declared if declared.usual else beside
    return declared


def _from_config(root: Json, ignores: Callable[[str], bool]) -> Scheme:
    if root.get("quantization"):
        return _mlx(_object(root["quantization"]), ignores)
    if not root.get("quantization_config"):
        return Scheme((), {})
    section = _object(root["quantization_config"])
    method = section.get("quant_method")
    if method == "compressed-tensors":
        return _compressed_tensors(section)
    if method in ("modelopt", "modelopt_fp4") or (method is None and "quant_algo" in section):
        return _modelopt(_object(section.get("quantization", section)))
    if method in ("auto-round", "intel/auto-round"):
        return _autoround(section)
    if method is None and "bits" in section:
        return _mlx(section, ignores)
    detail = " in blocks" if section.get("weight_block_size") else ""
    raise _refusal(f"quant_method {method!r:.40}{detail}", "compressed-tensors, modelopt, AutoRound and MLX")


def _autoround(section: Json) -> Scheme:
    packing = section.get("packing_format", section.get("backend", "auto_round:auto_gptq"))
    if not (isinstance(packing, str) and packing in _ZERO_BIAS):
        raise _refusal(f"AutoRound's packing_format {packing!r:.40}", "its GPTQ packings")
    if not section.get("sym", True) or section.get("data_type", "int") != "int" or section.get("bits") not in (4, 8):
        found = ", ".join(f"{key} {section.get(key)!r:.20}" for key in ("bits", "data_type", "sym"))
        raise _refusal(f"AutoRound with {found}", "its symmetric integers of 4 and 8 bits")
    if rotated := [key for key in section if section[key] and ("rotation" in key or "hadamard" in key)]:
        raise _refusal(f"AutoRound's {rotated[0]:.40}", "weights that need no rotation")
    return Scheme((AUTOROUND._replace(zero_bias=_ZERO_BIAS[packing]),), {})


def _modelopt(section: Json) -> Scheme:
    algorithm, group = section.get("quant_algo"), section.get("group_size", 16)
    if algorithm not in ("NVFP4", "W4A16_NVFP4") or group != 16:
        raise _refusal(f"ModelOpt's {algorithm!r:.40} with group_size {group!r:.20}", "its NVFP4 in groups of 16")
    return Scheme((NVIDIA_FP4,), {})


def _compressed_tensors(section: Json) -> Scheme:
    if section.get("transform_config"):
        raise _refusal("transform_config", "weights that need no rotation")
    if _object(section.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _refusal("sparsity_config", "weights that are stored densely")
    groups = [_object(group) for group in _object(section.get("config_groups")).values()]
    layouts = tuple(_group_layout(_object(group["weights"])) for group in groups if group.get("weights"))
    if section.get("format") not in _CONTAINERS:
        raise _refusal(f"compressed-tensors' format {section.get('format')!r:.40}", ", ".join(_CONTAINERS))
    return Scheme(layouts, {})


def _group_layout(weights: Json) -> Layout:
    kind, bits, strategy, size = key = tuple(map(weights.get, ("type", "num_bits", "strategy", "group_size")))
    if not weights.get("symmetric", True):
        raise _refusal("asymmetric quantisation, with zero points,", "symmetric weights")
    # "weight" and "static" order the columns only during calibration; the others leave them shuffled in the file.
    if weights.get("actorder") not in (None, False, "weight", "static"):
        raise _refusal(f"activation ordering (actorder {weights['actorder']!r:.20})", "columns in their own order")
    for known, layout in _COMPRESSED:
        if key == known or (layout is ROW_FP8 and key[:3] == known[:3]):
            return layout
    raise _refusal(
        f"{bits!r:.20}-bit {kind!r:.20} with strategy {strategy!r:.20} and group_size {size!r:.20}",
        "NVFP4, FP8 with one scale a row, and int4 in groups of 32",
    )


def _mlx(section: Json, ignores: Callable[[str], bool]) -> Scheme:
    own = {name: value for name, value in section.items() if isinstance(value, dict) and not ignores(name)}
    return Scheme(_mlx_layouts(section), {name: _mlx_layouts(value) for name, value in own.items()})


def _mlx_layouts(settings: Json) -> tuple[Layout, ...]:
    """The defaults are MLX's own. A module's entry does not inherit from the model's."""
    mode = settings.get("mode", "affine")
    _, bits, group = next((key for key in MLX if key[0] == mode), (mode, 4, 64))
    bits, group = settings.get("bits", bits), settings.get("group_size", group)
    if not (layouts := tuple(layout for key, layout in MLX.items() if key == (mode, bits, group))):
        found = f"MLX's {bits!r:.20}-bit {mode!r:.20} with group_size {group!r:.20}"
        raise _refusal(found, "its 'affine' of 4, 5, 6 and 8 bits in groups of 64, mxfp4, mxfp8 and nvfp4")
    return layouts


def _object(section: Any) -> Json:
    if not isinstance(section, dict):
        raise OptionError(f"the quantisation settings hold {section!r:.40} where an object belongs")
    return section


def _refusal(found: str, supported: str) -> OptionError:
    return OptionError(f"{found} is not supported; sfumato reads {supported}")
