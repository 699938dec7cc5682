"""Sort a folder's tensors into the weights of an unquantised one. Every tensor is used, known or refused."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from sfumato.checkpoint.architecture import Architecture, Config
from sfumato.checkpoint.layouts import Layout, Piece
from sfumato.checkpoint.schemes import Scheme
from sfumato.checkpoint.shards import FLOATS, Entry
from sfumato.errors import OptionError
from sfumato.quant import STORED

# Scales for activations and for a cache in FP8, neither of which is rounded that way here; and a copy of the shape.
_UNUSED = {"input_scale", "input_global_scale", "k_scale", "v_scale", "weight_shape"}
_SIGNS_OF_PACKING = {"weight_packed", "weight_scale", "weight_scale_2", "weight_global_scale", "scales", "biases"}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(?:gate|up|down)_proj\.weight")
_MLX_STACKS = (".experts.gate_up_proj.weight", ".experts.down_proj.weight")


class Source(NamedTuple):
    pieces: list[Piece]
    shape: tuple[int, ...]


def sort_tensors(
    entries: dict[str, Entry], scheme: Scheme, architecture: Architecture[Config], config: Config
) -> dict[str, Source]:
    """Raises OptionError. Whether the result has the names and shapes that `config` implies is the model's to check."""
    integers = {name: Piece(entries[name]) for name in architecture.integer_tensors & entries.keys()}
    if odd := [name for name, piece in integers.items() if piece.format not in ("i32", "i64")]:
        raise OptionError(f"{odd[0]} is stored as {entries[odd[0]].dtype}; it must hold integers")
    pieces = integers | dict(_pieces({name: entries[name] for name in entries if name not in integers}, scheme))
    named = []
    for experts in sorted({found[1] for name in pieces if (found := _ONE_EXPERT.fullmatch(name))}):
        inward, outward = (config.expert_width, config.hidden), (config.hidden, config.expert_width)
        named.append((f"{experts}.gate_up_proj", _stack(pieces, experts, ("gate", "up"), config.experts, inward)))
        named.append((f"{experts}.down_proj", _stack(pieces, experts, ("down",), config.experts, outward)))
    for name, piece in pieces.items():
        named.append(
            (name.removesuffix(".weight") if name.endswith(_MLX_STACKS) else name, Source([piece], piece.shape))
        )
    sources: dict[str, Source] = {}
    for name, source in ((architecture.usual_name(name), source) for name, source in named):
        if not architecture.is_unused(config, name) and sources.setdefault(name, source) is not source:
            raise OptionError(f"{name} is there twice, in different layouts")
    # AutoRound unties what a model shares, and rounds each copy. Either stands for the same matrix.
    untied = [name for name, one in sources.items() if (own := one.pieces[0].layout) and own.zero_bias is not None]
    for name in (name for name in untied if architecture.tied_to(name) in sources):
        del sources[name]
    return sources


def _pieces(entries: dict[str, Entry], scheme: Scheme) -> Iterator[tuple[str, Piece]]:
    modules: dict[str, dict[str, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        module, _, field = name.rpartition(".")
        if not (scheme.usual and field in _UNUSED):
            modules[module][field] = entry
    for module, fields in modules.items():
        odd = [entry for field, entry in fields.items() if field in _SIGNS_OF_PACKING or entry.dtype not in FLOATS]
        if not odd:
            yield from ((entry.name, Piece(entry)) for entry in fields.values())
        elif layouts := scheme.layouts(module):
            if "bias" in fields and fields["bias"].dtype in FLOATS:  # the layer's own, which is never packed
                yield f"{module}.bias", Piece(fields.pop("bias"))
            yield f"{module}.weight", _packed(module, fields, layouts)
        else:
            raise OptionError(f"{odd[0].name} is stored as {odd[0].dtype}, but config.json declares no quantisation")


def _packed(module: str, fields: dict[str, Entry], layouts: tuple[Layout, ...]) -> Piece:
    fitting = (one for one in layouts if one.codes in fields and fields[one.codes].dtype == one.dtype)
    layout = next(fitting, layouts[0])

    def take(field: str, dtypes: tuple[str, ...]) -> Entry:
        if field not in fields:
            raise OptionError(f"{layout.title} needs the tensor {module}.{field}, which is missing")
        entry = fields.pop(field)
        if entry.dtype not in dtypes:
            raise OptionError(f"{entry.name} is stored as {entry.dtype}; {layout.title} needs {' or '.join(dtypes)}")
        return entry

    codes = take(layout.codes, (layout.dtype,))
    scales = tuple(take(field, ("I32",) if field == "qzeros" else layout.scale_types) for field in layout.scales)
    factor = take(layout.factor, tuple(FLOATS)) if layout.factor else None
    if fields:  # zero points or a column order, say: to pass over them would give wrong weights
        raise OptionError(f"{fields[min(fields)].name} is no part of {layout.title} as sfumato reads it")
    if layout.zero_bias is not None:
        return _transposed(codes, layout, scales)
    piece = Piece(codes, layout, scales, factor)
    _check_shapes(piece, layout)
    return piece


def _transposed(codes: Entry, layout: Layout, scales: tuple[Entry, ...]) -> Piece:
    """Codes are [in * bits / 32, out], scales [groups, out] and zeros [groups, out * bits / 32]."""
    shapes = [one.shape for one in (codes, *scales)]
    for bits, group in product((4, 8), (32 << n for n in range(12))):
        piece = Piece(codes, layout._replace(format=f"q{bits}_0", bits=bits, group=group), scales)
        if len(codes.shape) == 2 and all(codes.shape) and piece.shape[1] % 32 == 0:
            out, groups = piece.shape[0], -(-piece.shape[1] // group)
            if shapes[1:] == [(groups, out), (groups, out * bits // 32)]:
                return piece
    given = ", ".join(str(list(shape)) for shape in shapes)
    raise OptionError(f"{codes.name}, its scales and its zeros ({given}) are not 4 or 8 bits in groups of 32 or more")


def _check_shapes(piece: Piece, layout: Layout) -> None:
    block = STORED[layout.format].values if layout.group else 1
    if len(piece.codes.shape) < 2 or 0 in piece.shape or piece.shape[-1] % block:
        given = list(piece.codes.shape)
        raise OptionError(
            f"{piece.codes.name} has shape {given}; {layout.title} needs rows of whole {block}-value blocks"
        )
    *outer, width = piece.shape
    wanted = [*outer, width // (layout.group or width)]
    for entry in piece.scales:
        if list(entry.shape) != wanted:
            groups = f"in groups of {layout.group}" if layout.group else "with one scale a row"
            raise OptionError(f"{entry.name} has shape {list(entry.shape)}; {layout.title} {groups} implies {wanted}")
    if piece.factor and math.prod(piece.factor.shape) != 1:
        raise OptionError(f"{piece.factor.name} has shape {list(piece.factor.shape)}; it must be one number")


def _stack(
    pieces: dict[str, Piece], experts: str, parts: tuple[str, ...], count: int, shape: tuple[int, int]
) -> Source:
    """Takes split experts out of `pieces`, in the order of the fused stack: each expert's gate, then its up."""
    taken: list[Piece] = []
    for name in (f"{experts}.{expert}.{part}_proj" for expert in range(count) for part in parts):
        if (piece := pieces.pop(f"{name}.weight", None)) is None:
            raise OptionError(f"the expert matrix {name} is missing")
        if piece.shape != shape:
            raise OptionError(f"{name} has shape {list(piece.shape)}; the settings imply {list(shape)}")
        if taken and piece.format != taken[0].format:
            raise OptionError(f"{name} is {piece.format}, but the experts before it are {taken[0].format}")
        taken.append(piece)
    return Source(taken, (count, len(parts) * shape[0], shape[1]))
