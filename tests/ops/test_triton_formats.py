"""Every packed format on the Triton back end. Without a GPU the kernels run in Triton's interpreter."""

import itertools
import re
from dataclasses import fields

import pytest
import torch
from blocks import any_blocks

from sfumato.ops import Ops, Routes
from sfumato.quant import FORMATS, Adapted, Blocks, Mixed, concatenate, moved, pack, unpack

pytest.importorskip("triton")
from sfumato.ops.triton import layout

PACKED = sorted(FORMATS.keys() - {"bf16", "f16"})
# Rows that take a narrow and a padded panel where the block allows it, and an odd number of the longest blocks.
WIDTHS = {32: (96, 256), 64: (192, 256), 256: (768,)}
SHAPED = [(format, width) for format in PACKED for width in WIDTHS[FORMATS[format].values]]


def ready(ops, weight):
    if isinstance(weight, Mixed):
        return Mixed(tuple(ready(ops, part) for part in weight.parts))
    return ops.prepare(moved(weight, ops.device), "dense")


def error(ours, theirs):
    return ((ours.cpu().float() - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize(("format", "width"), SHAPED)
@pytest.mark.parametrize("rows", [(5,), (3, 5)])
def test_panels_unpack_to_the_same_values_however_they_were_sliced(format, width, rows, monkeypatch):
    monkeypatch.setattr(layout, "MAX_SLICE", 2 * width)
    blocks = any_blocks(format, *rows, width)
    panels = layout.Panels.of(blocks, span=2 if len(rows) == 1 else 16)
    assert panels.shape == blocks.shape
    for index in (slice(None), 1, torch.tensor([2, 0])):
        assert torch.equal(panels.unpack(index), blocks.unpack(index))
    tensors = [value for field in fields(panels) if isinstance(value := getattr(panels, field.name), torch.Tensor)]
    assert all(tensor.is_contiguous() for tensor in tensors) and sum(t.nbytes for t in tensors) == panels.nbytes


@pytest.mark.parametrize("format", PACKED)
def test_panels_take_the_size_of_the_file_at_the_real_widths(format):
    for width in (width for width in (704, 2112, 2816, 4096) if width % FORMATS[format].values == 0):
        blocks = any_blocks(format, 2, width)
        assert (
            layout.Panels.of(blocks, 2).nbytes
            <= {"q6_k": 1.01, "mxfp4": 1.06 if width % 128 else 1}.get(format, 1) * blocks.nbytes
        )


@pytest.mark.parametrize(("format", "width"), SHAPED)
def test_the_kernels_decode_every_value(triton_ops, format, width):
    ops, blocks, ids = triton_ops(torch.float32), any_blocks(format, 7, width), torch.tensor([6, 0, 3, 3])
    for span in (2, 16) if format.startswith("q5") else (2,):
        panels = layout.Panels.of(moved(blocks, ops.device), span)
        ours, theirs = ops.embed(ids.to(ops.device), panels).cpu(), blocks.unpack(ids)
        assert ((ours - theirs).abs() <= 1e-6 * theirs.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("format", PACKED)
def test_decoding_to_bfloat16_costs_little_more_than_rounding(triton_ops, format):
    """Rounding a weight costs 0.0017. Scale x code - minimum, with both rounded, would cost over 0.005."""
    ops, weight = triton_ops(torch.bfloat16), pack(torch.randn(64, 256), format)
    x = torch.eye(256, dtype=torch.bfloat16, device=ops.device)[::17]
    assert error(ops.linear(x, ready(ops, weight)), weight.unpack(slice(None)).T[::17]) < 0.0032


def matrices(formats, *shape):
    """One above the other, each of another size, so that a factor taken from the wrong row or expert shows."""
    sizes = torch.arange(1.0, 1 + shape[0])[:, None, None] if len(shape) == 3 else 1
    each = (torch.randn(shape) * sizes * (n / shape[-1]) ** 0.5 for n in range(1, 1 + len(formats)))
    return concatenate([pack(values, f) if f else values for values, f in zip(each, formats, strict=True)])


@pytest.mark.parametrize("formats", [("q4_k", "q4_k", "q6_k"), ("fp8", None, "f16", "bf16")])
def test_a_stack_of_formats_is_one_product(triton_ops, formats):
    ops, weight, x = triton_ops(torch.float32), matrices(formats, 24, 256), torch.randn(3, 256)
    prepared = ready(ops, weight)
    assert prepared.nbytes <= 1.01 * weight.nbytes
    assert error(ops.linear(x.to(ops.device), prepared), x @ unpack(weight, torch.float32).T) < 1e-5


@pytest.mark.parametrize(
    ("gate", "up", "down"), [("q5_k", "q5_k", "q5_1"), ("nvfp4", "nvfp4", "nvfp4"), ("q4_k", "affine8", "bf16")]
)
def test_gate_up_and_down_each_have_their_own_format(triton_ops, gate, up, down):
    ops, reference, x = triton_ops(torch.float32), Ops(torch.device("cpu"), torch.float32, 0), torch.randn(2, 256)
    weights = matrices((gate, up), 32, 256), matrices((down,), 32, 32)
    assert (
        error(
            ops.mlp(x.to(ops.device), *(ready(ops, w) for w in weights), "gelu_tanh"),
            reference.mlp(x, *weights, "gelu_tanh"),
        )
        < 1e-5
    )
    weights = matrices((gate, up), 3, 32, 256), matrices((down,), 3, 256, 32)
    routes = torch.tensor([[2, 0], [0, 2]]), torch.rand(2, 2)
    ours = ops.experts(
        x.to(ops.device), Routes(*(t.to(ops.device) for t in routes)), *(ready(ops, w) for w in weights), "gelu_tanh"
    )
    assert error(ours.sum(1), reference.experts(x, Routes(*routes), *weights, "gelu_tanh").sum(1)) < 1e-5


@pytest.mark.parametrize("format", ["q6_k", "q5_k", "nvfp4", "fp8", "f16"])
def test_the_head_and_self_conditioning(triton_ops, format):
    ops, reference = triton_ops(torch.float32), Ops(torch.device("cpu"), torch.float32, 0)
    ops.card.processors = 1
    embedding = matrices((format, format), 20, 256)
    hidden, half = unpack(embedding, torch.float32, torch.tensor([3, 33])), torch.full((2,), 0.5)
    theirs = reference.predict(hidden, embedding, 30.0, half, half)
    for max_listed in (1024, 16):  # few enough tokens to gather them; too many
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("sfumato.ops.triton.sampler.MAX_LISTED", max_listed)
            ours = ops.predict(hidden.to(ops.device), ready(ops, embedding), 30.0, *[half.to(ops.device)] * 2)
        assert ours.best.tolist() == theirs.best.tolist()
        assert error(ours.entropy, theirs.entropy) < 1e-4 and error(ours.expected, theirs.expected) < 1e-4


def test_float16_blocks_become_the_dtype(triton_ops):
    ops, values = triton_ops(torch.bfloat16), torch.randn(4, 64).half()
    assert torch.equal(ready(ops, Blocks.viewing(values)).cpu(), values.bfloat16())


@pytest.mark.parametrize("format", ["q4_0", "fp8"])
def test_an_adapter_beside_packed_weights(triton_ops, format):
    ops, generator = triton_ops(torch.float32), torch.Generator().manual_seed(0)

    def adapted(rows, width):
        base, down, up = (
            torch.randn(shape, generator=generator) / 8 for shape in ((rows, width), (2, width), (rows, 2))
        )
        base = pack(base, format)
        return Adapted(ready(ops, base), down.to(ops.device), up.to(ops.device)), unpack(
            base, torch.float32
        ) + up @ down

    (gate_up, down), merged = zip(adapted(128, 64), adapted(64, 64), strict=True)
    x = torch.randn(3, 64, generator=generator)
    assert (
        error(
            ops.mlp(x.to(ops.device), gate_up, down, "gelu_tanh"),
            Ops(x.device, x.dtype, 1e-6).mlp(x, *merged, "gelu_tanh"),
        )
        < 2e-3
    )


def test_the_ptx_of_iq4s_table():
    """The interpreter runs no PTX, so its few instructions are followed here."""
    from sfumato.ops.triton.kernels.pairs import _look_up
    from sfumato.quant.decode import IQ4_VALUES

    def prmt(a, b, picks):
        assert not picks & 0x8888  # that bit would spread a sign
        return sum(((b << 32 | a) >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n for n in range(4))

    does = {
        "prmt": prmt,
        "and": int.__and__,
        "shr": int.__rshift__,
        "lop3": lambda a, b, c, lut: {0xEA: a & b | c}[lut],
    }
    for word, byte in itertools.product((0x01234567, 0x89ABCDEF, 0xF0E1D2C3), (0, 1)):
        registers = {"$1": word}
        for op, target, operands in re.findall(r"(\w+)\.[bu]32 (\S+), ([^;]+);", _look_up(byte).partition(";")[2]):
            registers[target] = does[op](*(registers[x] if x in registers else int(x, 0) for x in operands.split(", ")))
        codes = [word >> 8 * byte + shift & 15 for shift in (0, 4, 16, 20)]
        assert list(registers["$0"].to_bytes(4, "little")) == [IQ4_VALUES[code] + 128 for code in codes]
