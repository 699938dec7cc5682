"""The op table on every back end. Triton's kernels run on a GPU if there is one, else in its interpreter."""

import re
from dataclasses import replace

import pytest
import torch
from ops.shapes import AWKWARD, DENSE, DFLASH, E2B, TINY, llama

from sfumato.ops import has_half_cache
from sfumato.ops.cases import cases_for, run_case
from sfumato.ops.cpu import CpuOps
from sfumato.quant import recipe_named


def problems(ops, config, quantize, **sizes):
    cases = cases_for(config, recipe_named(quantize), ops.device, ops.dtype, **sizes)
    return [f"{case.op} {case.label}: {problem}" for case in cases if (problem := run_case(case, ops).problem)]


@pytest.mark.parametrize("config", [TINY, AWKWARD, E2B, DFLASH], ids=["tiny", "awkward", "e2b", "dflash"])
@pytest.mark.parametrize("quantize", [None, "q4_0", "q8_0"])
def test_cpu(config, quantize):
    ops = CpuOps(torch.device("cpu"), torch.float32, config.eps)
    assert problems(ops, config, quantize, rows=[1, config.lookahead, 70], requests=2) == []


@pytest.mark.parametrize(
    ("config", "dtype", "quantize"),
    [(AWKWARD, "float32", None), (TINY, "bfloat16", "q4_0"), (TINY, "bfloat16", "fp8"), (AWKWARD, "float16", "q4_0")],
    ids=lambda value: {TINY: "tiny", AWKWARD: "awkward"}.get(value),
)
def test_triton(triton_ops, config, dtype, quantize):
    assert problems(triton_ops(getattr(torch, dtype)), config, quantize, requests=2) == []


def test_triton_on_short_canvases(triton_ops):
    """Those of the cases at load whose kernels depend on the rows."""
    config, ops = replace(TINY, canvas=256, vocab=256, is_sliding=(True,)), triton_ops(torch.bfloat16)
    cases = [
        case
        for case in cases_for(config, {}, ops.device, ops.dtype)
        if case.op in ("attend", "predict", "accept")
        and re.search(r"\b(64|128) rows(?! after 0|, peaked$)", case.label)
    ]
    assert len(cases) == 8 and [case.label for case in cases if run_case(case, ops).problem] == []


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_cpu_on_dense_models(name, quantize):
    config = DENSE[name]
    half_cache = has_half_cache(config, bool(quantize))
    ops = CpuOps(torch.device("cpu"), torch.float32, config.eps, half_cache=half_cache)
    assert problems(ops, config, quantize, rows=[1, 5, 64], requests=3) == []


@pytest.mark.parametrize(
    ("config", "dtype", "quantize"),
    [
        (llama(192, 96, 9, 3, 64), "float32", None),
        (llama(96, 64, 7, 1, 128, windows=(30,), qkv_bias=True), "bfloat16", "fp8"),
        (llama(64, 64, 2, 2, 64, canvas=6, qk_norm=True), "float16", "q4_0"),  # `predict` with no soft cap
    ],
    ids=["llama", "qwen2", "qwen3 with a canvas"],
)
def test_triton_on_dense_models(triton_ops, config, dtype, quantize):
    assert problems(triton_ops(getattr(torch, dtype)), config, quantize, rows=[5], requests=2) == []


@pytest.mark.parametrize("config", [E2B, DFLASH], ids=["e2b", "dflash"])
def test_triton_on_what_gemma_4_and_dflash_add(triton_ops, config):
    ops = triton_ops(torch.bfloat16)
    cases = cases_for(config, recipe_named("fp8"), ops.device, ops.dtype, rows=[5], requests=2)
    new = [case for case in cases if case.op in ("store", "add_and_norm")]
    assert len(new) >= 6 and [case.label for case in new if run_case(case, ops).problem] == []


def test_a_dense_model_is_checked_on_the_ops_that_it_uses():
    cases = cases_for(DENSE["qwen3"], {}, torch.device("cpu"), torch.float32)
    assert {case.op for case in cases} == {
        "norm",
        "add_and_norm",
        "linear",
        "mlp",
        "store",
        "attend",
        "embed",
        "logits",
    }


def test_triton_with_one_row_and_with_every_height_of_tile(triton_ops):
    config = replace(TINY, is_sliding=(True,), canvas=2)
    assert problems(triton_ops(torch.float32), config, None, rows=[1, 90]) == []


def test_the_table_covers_each_format_of_a_file_where_it_occurs():
    config = replace(TINY, hidden=256, vocab=64, is_sliding=(True,))
    formats = {"dense": {"q4_k", "q6_k", "q5_0", "q8_0"}, "experts": ["q4_k", "q5_0", "q8_0"], "embedding": "q6_k"}
    cases = cases_for(config, formats, torch.device("cpu"), torch.float32, rows=[3])
    assert {f"{case.op} {case.label}" for case in cases} >= {
        "linear 3 x 256 -> 256, q4_k", "linear 3 x 128 -> 256, q5_0", "linear 3 rows, stacked, q4_k, q6_k",
        "mlp 3 rows, q4_k, q5_0", "mlp 3 rows, q6_k, q8_0", "experts 3 rows, q4_k, q5_0", "experts 3 rows, q4_k, q8_0",
        "embed 18 ids, q6_k", "predict 18 rows, peaked, q6_k",
    }  # fmt: skip


def test_fp8_weights_on_a_card_without_fp8(triton_ops):
    ops = triton_ops(torch.bfloat16)
    ops.card.capability = 86
    assert problems(ops, AWKWARD, "fp8") == []


@pytest.mark.parametrize("fault", [lambda x: x * 1.001, lambda x: x.index_fill(0, torch.tensor([3]), torch.nan)])
def test_the_table_notices_a_small_error_and_an_unwritten_row(fault):
    ops = CpuOps(torch.device("cpu"), torch.float32, TINY.eps)
    right = ops.mlp
    ops.mlp = lambda *inputs: fault(right(*inputs))
    assert [problem.split()[0] for problem in problems(ops, TINY, None)] == ["mlp"]
