"""MLX's ops against the reference ops, and its repacking against each format's own values."""

import pytest
import torch
from blocks import any_blocks

from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops.cases import cases_for, run_case
from sfumato.ops.mlx.formats import REPACKED
from sfumato.quant import FORMATS, pack, unpack

MlxOps = pytest.importorskip("sfumato.ops.mlx.ops", exc_type=ImportError).MlxOps
CONFIG = DiffusionGemmaConfig(
    vocab=320, hidden=256, mlp_width=256, experts=4, top_k=2, expert_width=256, canvas=16, is_sliding=(True, False),
    sliding=gemma_attention(4, 2, 64, 1e4, window=128), full=gemma_attention(4, 1, 128, 1e6, 0.25),
)  # fmt: skip


@pytest.mark.parametrize("format", REPACKED)
@pytest.mark.parametrize("shape", [(5, 512), (3, 5, 256)])
def test_repacking_is_exact_but_for_q6_k_and_takes_what_the_plan_says(format, shape):
    blocks = pack(torch.randn(shape), format) if format == "fp8" else any_blocks(format, *shape)
    matrix, wanted = MlxOps(torch.float32, 0).prepare(blocks, "dense"), unpack(blocks, torch.float32)
    error = (unpack(matrix, torch.float32) - wanted).norm() / wanted.norm()
    assert 1e-3 < error < 6e-3 if format == "q6_k" else error < 1e-7
    assert torch.equal(matrix.unpack(2), matrix.unpack(torch.tensor([0, 2]))[1])
    factors = 4 * wanted[..., 0].numel() * (format in ("fp8", "nvfp4"))
    assert matrix.nbytes == wanted.numel() * REPACKED[format].bytes_a_value(torch.float32) + factors


@pytest.mark.parametrize(
    ("format", "dtype"),
    [(format, torch.float32) for format in (None, *dict.fromkeys([*FORMATS, *REPACKED]))]
    + [(format, torch.bfloat16) for format in (None, "q4_k", "q8_0", "mxfp4")],
)
def test_every_op(format, dtype):
    formats = dict.fromkeys(("dense", "experts", "embedding"), format) if format else {}
    ops, rows = MlxOps(dtype, CONFIG.eps), (3, 33) if format in (None, "q4_k", "nvfp4") else (3,)
    for case in cases_for(CONFIG, formats, ops.device, dtype, rows, requests=2):
        if format is None or case.op not in ("store", "attend", "accept"):
            result = run_case(case, ops)
            assert not result.problem, f"{case.op} {result.problem}"
            assert result.error < 1e-3 or format == "q6_k" or dtype != torch.float32, case.label
