"""Block formats on the int8 tensor cores. Without a GPU the kernels run in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch
from blocks import any_blocks
from ops.shapes import AWKWARD, TINY
from ops.test_triton_formats import SHAPED

from sfumato.ops.cases import cases_for, run_case
from sfumato.quant import moved, pack

pytest.importorskip("triton")
from sfumato.ops.triton import layout, matmul
from sfumato.ops.triton.candidates import INT8_FORMATS, new_roads


@pytest.fixture
def int8_ops(triton_ops):
    def make(dtype):
        ops = triton_ops(dtype)
        ops.card.tuned = new_roads(ops.card, {"dense": INT8_FORMATS})
        return ops

    return make


def rounded(ops, x):
    values, scales = matmul.as_int8(
        ops.card, x.contiguous().to(ops.device), matmul.Stored((), ("halves", 8, 2), "q8_0", 64)
    )
    return (values.unflatten(1, (-1, 32)) * scales[..., None]).flatten(1).cpu()


@pytest.mark.parametrize(("format", "width"), [each for each in SHAPED if each[0] in INT8_FORMATS])
def test_only_the_activations_are_rounded(int8_ops, format, width):
    """Against the rounded activations, so that one wrong bit of one weight would show."""
    ops, blocks, x = int8_ops(torch.float32), any_blocks(format, 37, width), torch.randn(3, width)
    x = (1024 * x).round().unflatten(1, (-1, 16))
    x = torch.cat([x, -x.roll(1, -1)], -1).flatten(1)[:, :width]  # each block sums to nothing, rounded or not
    expected = rounded(ops, x)[:, :width] @ blocks.unpack(slice(None)).T
    for span in (2, 16) if format.startswith("q5") else (2,):
        ours = ops.linear(x.to(ops.device), layout.Panels.of(moved(blocks, ops.device), span)).cpu()
        assert (ours - expected).abs().max() < 2e-4 * expected.abs().max()
    assert (ours - x @ blocks.unpack(slice(None)).T).abs().max() > 1e-3 * expected.abs().max()  # it was int8


@pytest.mark.parametrize(("format", "width"), [("q5_0", 96), ("q5_0", 256)])
def test_hoppers_order_of_columns(int8_ops, format, width, monkeypatch):
    monkeypatch.setattr("triton.language.extra.cuda.gdc_wait", lambda: None)
    monkeypatch.setattr("triton.language.extra.cuda.gdc_launch_dependents", lambda: None)
    ops, blocks, x = int8_ops(torch.float32), any_blocks(format, 20, width), torch.randn(2, width)
    if ops.device.type == "cpu":
        ops.card.capability = 90
    ours = ops.linear(x.to(ops.device), ops.prepare(moved(blocks, ops.device), "dense")).cpu()
    assert (ours - (expected := x @ blocks.unpack(slice(None)).T)).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("format", ["q4_k", "q5_k", "q5_1", "affine4", "affine8"])
def test_offsets_meet_each_blocks_sum(int8_ops, format):
    ops, blocks, x = int8_ops(torch.float32), any_blocks(format, 20, 256), 1 + torch.randn(2, 256)
    ours, expected = (
        ops.linear(x.to(ops.device), ops.prepare(moved(blocks, ops.device), "dense")),
        x @ blocks.unpack(slice(None)).T,
    )
    assert (ours.cpu() - expected).norm() < 0.01 * expected.norm()


def test_an_outlier_coarsens_only_its_block_and_padding_is_zero(triton_ops):
    x = torch.randn(3, 96) * torch.tensor([[1], [1e-12], [0]])
    x[0, 40] = 1e4
    back = rounded(triton_ops(torch.float32), x)
    steps = x.unflatten(1, (3, 32)).abs().amax(-1).repeat_interleave(32, 1) / 127
    assert ((back[:, :96] - x).abs() <= 0.51 * steps).all() and not back[:, 96:].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row(int8_ops, bad):
    ops, x = int8_ops(torch.float32), torch.randn(3, 64)
    x[1, 50] = bad
    ours = ops.linear(x.to(ops.device), ops.prepare(pack(torch.randn(8, 64, device=ops.device), "q4_0"), "dense"))
    assert ours.isnan().all(1).tolist() == ours.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("config", "formats"),
    [
        (AWKWARD, {"dense": "q8_0", "experts": "q4_0"}),
        (
            replace(TINY, hidden=256, vocab=300),
            {"dense": ["q4_k", "q6_k", "q5_0"], "experts": ["q5_k", "q8_0"], "embedding": "q6_k"},
        ),
    ],
    ids=["awkward", "k formats"],
)
def test_the_op_table(int8_ops, config, formats):
    ops, config = int8_ops(torch.bfloat16), replace(config, is_sliding=(True,))
    cases = cases_for(config, formats, ops.device, ops.dtype)
    cases = [case for case in cases if case.op in ("linear", "mlp", "experts", "logits", "predict")]
    assert [f"{case.op}: {problem}" for case in cases if (problem := run_case(case, ops).problem)] == []
    taken = {job for job, *_ in ops.card.asked.keys() & ops.card.tuned.keys()}
    assert taken >= {"gated", "down", "experts_gated", "experts_down", *["head", "logits"] * ("embedding" in formats)}
