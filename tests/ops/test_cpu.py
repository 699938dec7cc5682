"""The native kernels against the reference ops, on every instruction set that this processor has."""

import warnings

import pytest
import torch
from ops.shapes import llama

from sfumato.errors import FallbackWarning
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import Heads, Ops, Pages, Reader, Routes
from sfumato.ops.cases import cases_for, run_case
from sfumato.ops.cpu import CpuOps, Interleaved
from sfumato.ops.cpu.extension import native
from sfumato.quant import FORMATS as TABLE
from sfumato.quant import Adapted, Blocks, Mixed, Scaled, concatenate, pack, recipe_named, unpack

CPU = torch.device("cpu")
REFERENCE = Ops(CPU, torch.float32, 1e-6)
FORMATS = [None, "q4_0", "q8_0"]  # for what does not depend on the format
PLAIN = [None, "bf16", "f16", "fp8"]
PACKED = [format for format in TABLE if format not in PLAIN]
CAP = 30.0


@pytest.fixture(params=native.INSTRUCTION_SETS)
def ops(request):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # one test compares thread counts; on a busy machine the rest are far quicker so
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        made = CpuOps(CPU, torch.float32, REFERENCE.eps, request.param)
    yield made
    torch.set_num_threads(threads)


def matrix(format, *shape):
    values = torch.randn(shape) * shape[-1] ** -0.5
    return pack(values, format) if format else values


def any_blocks(format, *shape):
    """Random bytes, so that every code and every multiple occurs, under scales from subnormal to large."""
    values, size, floats, *_ = TABLE[format]
    blocks = pack(torch.randn(*shape[:-1], shape[-1] * values) * torch.logspace(-5, 2, shape[-2])[:, None], format)
    data = torch.randint(256, (*shape, size), dtype=torch.uint8)
    data[..., floats] = blocks.data[..., floats]
    return Blocks(format, data, blocks.factors)


def same_but_for_rounding(ours, theirs):
    return ours.shape == theirs.shape and ((ours - theirs).abs() <= 3e-7 * theirs.abs().amax(-1, keepdim=True)).all()


def error(ours, theirs):
    """Of the worst row."""
    assert ours.shape == theirs.shape
    return ((ours - theirs).flatten(1).norm(dim=1) / theirs.flatten(1).norm(dim=1)).max().item()


def tolerance(format):
    return 1e-5 if format in PLAIN else 0.025


def exactness(format):
    """Of self-conditioning, whose matmul may be in int16 if the embedding is packed."""
    return 1e-5 if format in PLAIN else 2e-3 if format == "mxfp4" else 1e-3  # its few scales all round one way


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_the_op_table(ops, quantize):
    ops.cache_dtype = torch.float16 if quantize else torch.float32
    config = DiffusionGemmaConfig(
        vocab=777, hidden=160, mlp_width=96, experts=7, top_k=3, expert_width=64, canvas=11, is_sliding=(True, False),
        sliding=gemma_attention(8, 4, 12, 1e4, window=150), full=gemma_attention(4, 1, 40, 1e6, 0.25),
    )  # fmt: skip
    cases = cases_for(config, recipe_named(quantize), CPU, torch.float32, rows=[1, 11, 139], requests=2)
    assert [(case.op, problem) for case in cases if (problem := run_case(case, ops).problem)] == []


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("canvas", [0, 5])
def test_the_op_table_for_a_dense_model(ops, quantize, canvas):
    config = llama(96, 160, 7, 1, 20, windows=(None, 50), canvas=canvas, qkv_bias=True)
    cases = cases_for(config, recipe_named(quantize), CPU, torch.float32, rows=[1, 5, 70], requests=2)
    assert [(case.op, problem) for case in cases if (problem := run_case(case, ops).problem)] == []


# Layout


@pytest.mark.parametrize("format", PACKED)
@pytest.mark.parametrize("shape", [(1, 1), (16, 2), (37, 3), (3, 21, 2)])
def test_interleaving_loses_nothing(ops, format, shape):
    blocks = any_blocks(format, *shape)
    ours = ops.prepare(blocks, "dense")
    assert isinstance(ours, Interleaved)
    assert (ours.shape, ours.format) == (blocks.shape, format)
    for index in (0, -1, slice(None), slice(1, 999, 2), torch.tensor([shape[0] - 1, 0, 0])):
        assert same_but_for_rounding(ours.unpack(index), blocks.unpack(index))
    with pytest.raises(IndexError):
        ours.unpack(torch.tensor([shape[0]]))


@pytest.mark.parametrize(("rows", "reused"), [(32, True), (33, False)])
def test_an_adopted_weight_keeps_its_memory(ops, rows, reused):
    blocks = matrix("q6_k", 3, rows, 512)
    copied, adopted = ops.prepare(blocks, "experts"), ops.adopt(blocks, "experts")
    assert torch.equal(adopted.bricks, copied.bricks)
    assert (adopted.bricks.data_ptr() == blocks.data.data_ptr()) == reused


# Matmuls


@pytest.mark.parametrize("format", PLAIN + PACKED)
def test_linear(ops, format):
    block = TABLE[format].values if format in TABLE else 32
    for rows, out, width in (1, 16, 32), (2, 17, 64), (3, 47, 96), (15, 801, 32), (64, 33, 8192), (131, 50, 800):
        x = torch.randn(rows, width + -width % block)
        weight = matrix(format, out, x.shape[1])
        assert error(ops.linear(x, ops.prepare(weight, "dense")), REFERENCE.linear(x, weight)) < tolerance(format)


@pytest.mark.parametrize("format", PLAIN + PACKED)
def test_the_mean_embedding(ops, format):
    p, weight = torch.rand(7, 300), matrix(format, 300, 512)
    assert error(ops.expect(p, ops.prepare(weight, "embedding")), REFERENCE.expect(p, weight)) < exactness(format)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float16, torch.bfloat16])
def test_every_narrow_number_is_widened_exactly(ops, dtype):
    values = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype.itemsize == 1 else torch.int16).view(dtype)
    values = values.float()[values.float().isfinite()].to(dtype)[None]
    weight = Scaled(values, torch.ones(1, 1)) if dtype.itemsize == 1 else values
    assert torch.equal(ops.expect(torch.ones(1, 1), weight), values.float())


def test_a_weight_in_two_formats(ops):
    x, parts, down = torch.randn(5, 256), [matrix(format, 32, 256) for format in ("q4_k", "q6_k")], matrix(None, 9, 32)
    ours = Mixed(tuple(ops.prepare(part, "dense") for part in parts))
    assert error(ops.mlp(x, ours, down, "gelu_tanh"), REFERENCE.mlp(x, concatenate(parts), down, "gelu_tanh")) < 0.05


@pytest.mark.parametrize("width", [1, 7, 9, 771])
def test_dense_rows_may_have_any_length(ops, width):
    x, weight, p = torch.randn(8, width), matrix(None, 135, width), torch.rand(11, 135)
    torch.testing.assert_close(ops.linear(x, weight), REFERENCE.linear(x, weight))
    torch.testing.assert_close(ops.expect(p, weight), REFERENCE.expect(p, weight))
    torch.testing.assert_close(ops.norm(x, Reader(x[0], weight)), REFERENCE.norm(x, Reader(x[0], weight)))


@pytest.mark.parametrize("format", PACKED)
@pytest.mark.parametrize("rows", [1, 30])
def test_extreme_codes_do_not_overflow(ops, format, rows):
    weight = any_blocks(format, 40, 2)
    for row, byte in enumerate([0x00, 0xFF, 0x77, 0x7F, 0x80, 0x81, 0xF0]):
        scales = weight.data[row, :, TABLE[format].floats].clone()
        weight.data[row], weight.data[row, :, TABLE[format].floats] = byte, scales
    prepared, largest = ops.prepare(weight, "dense"), unpack(weight, torch.float32).abs().sum(1)
    for first in ([1, 1], [-1, -1], [1, -1]):
        x = torch.randn(rows, weight.shape[1]).sign()
        x[0] = torch.tensor(first).repeat(weight.shape[1] // 2)
        assert ((ops.linear(x, prepared) - REFERENCE.linear(x, weight)).abs() <= 0.009 * largest + 1e-9).all()


@pytest.mark.parametrize("format", PACKED)
def test_whole_numbers_come_out_exact(ops, format):
    weight = any_blocks(format, 35, 3)
    x = torch.randint(-60, 60, (7, weight.shape[1])).float()
    x[:, ::16], x[:, 1::16] = 127, 0  # makes each scale 1
    ours, theirs = ops.linear(x, ops.prepare(weight, "dense")), REFERENCE.linear(x, weight)
    bound = 2e-4 if format == "q4_k" else 2e-5  # its minimums meet sums that are rounded to int16
    assert ((ours - theirs).abs() <= bound * theirs.abs().amax(0)).all()


@pytest.mark.parametrize("format", PACKED)
def test_an_outlier_harms_only_its_own_block(ops, format):
    x, weight = torch.randn(4, 256), ops.prepare(matrix(format, 64, 256), "dense")
    outlier = torch.zeros_like(x)
    x[:, 32:64], outlier[:, 40] = 0, 1e3
    assert error(ops.linear(x + outlier, weight) - ops.linear(outlier, weight), REFERENCE.linear(x, weight)) < 0.015


@pytest.mark.parametrize("format", FORMATS)
def test_odd_rows_stay_apart(ops, format):
    x, weight = torch.randn(6, 64), matrix(format, 20, 64)
    x[0], x[1], x[2, 5], x[3, 63] = 0, 1e-42, torch.nan, torch.inf
    x[4] *= 1e15
    prepared = ops.prepare(weight, "dense")
    out = ops.linear(x, prepared)
    assert (out[0] == 0).all() and (out[1].abs() < 1e-30).all() and not out[2:4].isfinite().any()
    assert error(out[4:], REFERENCE.linear(x, weight)[4:]) < tolerance(format)
    assert ops.linear(x[:0], prepared).shape == (0, 20)


@pytest.mark.parametrize(
    ("first", "second", "width"),
    [(None, None, 21), ("q4_k", "q5_0", 800), ("q8_0", None, 21), ("bf16", "nvfp4", 32), ("affine4", "q6_k", 1024)],
)
def test_mlp_in_mixed_formats(ops, first, second, width):
    x, gate_up, down = torch.randn(67, 256), matrix(first, 2 * width, 256), matrix(second, 45, width)
    ours = ops.mlp(x, ops.prepare(gate_up, "dense"), ops.prepare(down, "dense"), "gelu_tanh")
    assert error(ours, REFERENCE.mlp(x, gate_up, down, "gelu_tanh")) < 2 * max(tolerance(first), tolerance(second))


@pytest.mark.parametrize("format", [*FORMATS, "nvfp4", "fp8"])
@pytest.mark.parametrize("rows", [1, 200])
def test_experts_under_skewed_routes(ops, format, rows):
    """Expert 7 takes every row, experts 0 and 11 none, and the rest a few."""
    x, gate_up, down = torch.randn(rows, 96), matrix(format, 12, 128, 96), matrix(format, 12, 96, 64)
    scores = torch.rand(rows, 12) - 0.15 * torch.arange(12) + torch.tensor([-9, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, -9])
    routes = Routes(scores.topk(3).indices.int(), torch.rand(rows, 3))
    ours = ops.experts(x, routes, ops.prepare(gate_up, "experts"), ops.prepare(down, "experts"), "gelu_tanh")
    assert error(ours, REFERENCE.experts(x, routes, gate_up, down, "gelu_tanh")) < 2 * tolerance(format)


def test_silu_over_the_whole_range(ops):
    gate = torch.cat([torch.linspace(-70, 70, 997), torch.tensor([-3e4, 3e4, 0, torch.nan])])
    both = torch.cat([gate, torch.ones_like(gate)])[None]
    torch.testing.assert_close(
        ops.gate(both, "silu"), REFERENCE.gate(both, "silu"), rtol=1e-6, atol=1e-20, equal_nan=True
    )


def test_a_nan_row_is_routed_within_range(ops):
    x = torch.randn(2, 32)
    x[0, 3] = torch.nan
    routes = ops.route(x, matrix(None, 9, 32), torch.ones(9), 4)
    assert routes.experts.min() >= 0 and routes.experts.max() < 9
    assert routes.weights[0].isnan().all() and routes.weights[1].sum() == pytest.approx(1)


# Attention


def cache(tokens, length, window=None, size=32, dtype=torch.float32):
    """A float16 one lies heads first, as in the engine."""
    count = -(-(length + tokens) // 16)
    keys, values = torch.randn(2, count, 2, 16, size).to(dtype).transpose(2, 3)
    if dtype == torch.float32:
        keys, values = keys.contiguous(), values.contiguous()
    return Pages(keys, values, torch.randperm(count).int()[None], torch.tensor([length], dtype=torch.int32), window)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 200])
def test_attention_with_large_scores_and_evicted_pages(ops, causal, window):
    queries, pages = 8 * torch.randn(70, 4, 32), cache(70, 500, window)
    theirs = REFERENCE.attend(queries, pages, causal, queries)
    if window:
        pages.table[:, : (500 - window + 1) // 16] = -1
    assert error(ops.attend(queries, pages, causal, queries), theirs) < 1e-4


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("tokens", "window", "size"), [(1, None, 256), (3, 200, 512), (70, 1, 256), (70, None, 32)])
def test_attention_on_a_half_cache_is_about_as_exact_as_the_cache(ops, causal, tokens, window, size):
    queries, pages = 4 * size**-0.5 * torch.randn(tokens, 4, size), cache(tokens, 501, window, size)
    exact, half = REFERENCE.attend(queries, pages, causal, queries), pages._replace(keys=pages.keys.half())
    half = half._replace(values=pages.values.half())
    rounding = error(REFERENCE.attend(queries, half, causal, queries), exact)
    assert error(ops.attend(queries, half, causal, queries), exact) < 2 * rounding


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("scale", [1e-4, 1, 6e4])
def test_equal_keys_and_values_overflow_no_sum(ops, tokens, scale):
    pages, queries = cache(tokens, 400, size=512, dtype=torch.float16), torch.full((tokens, 4, 512), -1.0)
    pages.keys.fill_(-scale), pages.values.fill_(-scale)
    pages.keys[pages.table[0, 0]], pages.values[pages.table[0, 0]] = 0, 0
    assert error(ops.attend(queries, pages, True, queries), REFERENCE.attend(queries, pages, True, queries)) < 5e-4


def test_the_half_cache_holds_what_torch_would_round_to(ops):
    projected, wide = torch.randn(9, 6 * 32), cache(9, 40)
    heads = Heads(
        2, 2, torch.ones(9, 16), torch.zeros(9, 16), torch.ones(32), torch.logspace(-9, 5, 32), value_norm=True
    )
    half = wide._replace(keys=wide.keys.half(), values=wide.values.half())
    ops.store(projected, heads, wide), ops.store(projected, heads, half)
    assert torch.equal(half.keys, wide.keys.half()) and torch.equal(half.values, wide.values.half())


CACHES = [(32, torch.float32), (32, torch.float16), (256, torch.float16)]  # head sizes and types


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_key_or_value_that_is_not_finite_reaches_a_lone_row(ops, kind, part, bad):
    queries, pages = torch.ones(1, 4, kind[0]), cache(1, 300, None, *kind)
    pages[part][pages.table[0, 3], 5, :, 7] = bad
    assert not ops.attend(queries, pages, True, queries).isfinite().all()


@pytest.mark.parametrize("kind", CACHES)
def test_a_nan_key_reaches_the_rows_that_see_it(ops, kind):
    queries, pages = torch.randn(8, 4, kind[0]), cache(8, 300, None, *kind)
    pages.keys[pages.table[0, 304 // 16], 304 % 16] = torch.nan
    assert ops.attend(queries, pages, True, queries).isnan().any(1).tolist() == [False] * 4 + [True] * 4


# The head and the sampler


def predict_from(ops, logits, temperature=1.0, uniform=0.5, cap=1e4):
    """Row r of `hidden` picks column r of the embedding, which holds that row's logits. The last column is ones."""
    rows, vocab = logits.shape
    embedding, hidden = torch.cat([logits.T, torch.ones(vocab, 1)], 1).contiguous(), torch.eye(rows, rows + 1)
    return ops.predict(hidden, embedding, cap, torch.full((rows,), temperature), torch.as_tensor(uniform).expand(rows))


@pytest.mark.parametrize("format", FORMATS)
def test_predict_on_peaked_medium_and_flat_rows(ops, format):
    rows, vocab = 24, 9001
    weight = matrix(format, vocab, 64)
    values, embedding = unpack(weight, torch.float32), ops.prepare(weight, "embedding")
    hidden = values[torch.randint(vocab, (rows,))] * 40 * torch.linspace(0, 1, rows)[:, None] ** 2
    temperature, uniform = 0.4 + 0.4 * torch.rand(rows), torch.rand(rows)
    best, sample, entropy, expected = ops.predict(hidden, embedding, CAP, temperature, uniform)

    logits = ops.logits(hidden, embedding, CAP)
    assert error(logits[1:], REFERENCE.logits(hidden, weight, CAP)[1:]) < tolerance(format)
    log_p = (logits.double() / temperature[:, None]).log_softmax(-1)
    p = log_p.exp()
    assert torch.equal(best, logits.argmax(-1))
    torch.testing.assert_close(entropy, -(p * log_p).sum(-1).float(), rtol=1e-4, atol=1e-9)
    above, own = (t.gather(1, sample[:, None])[:, 0] for t in (p.cumsum(1), p))
    assert ((above - own - 1e-5 < uniform) & (uniform < above + 1e-5)).all()

    near = log_p >= log_p.amax(1, keepdim=True) - 10
    dense = (near.sum(1) > 8192) | ((p * near).sum(1) < 0.95)
    assert dense.any() and (near.sum(1) == 1).any() and (~dense & (near.sum(1) > 500)).any()
    assert error(expected, ((p * (near | dense[:, None])) @ values.double()).float()) < max(2e-4, exactness(format))
    assert error(ops.expect(p, embedding), (p @ values.double()).float()) < exactness(format)


def test_predict_in_several_rounds_at_the_real_vocabulary(ops):
    embedding, hidden = matrix(None, 262_144, 8), 9 * torch.randn(67, 8)
    inputs = hidden, torch.linspace(0.4, 0.8, 67), torch.rand(67)
    whole = ops.predict(inputs[0], embedding, CAP, *inputs[1:])
    hidden, temperature, uniform = (t[62:] for t in inputs)
    assert all(map(torch.equal, (t[62:] for t in whole), ops.predict(hidden, embedding, CAP, temperature, uniform)))
    theirs = REFERENCE.predict(hidden, embedding, CAP, temperature, uniform)
    assert torch.equal(whole.best[62:], theirs.best)
    assert error(whole.expected[62:], theirs.expected) < 0.05


def test_when_self_conditioning_is_dense(ops):
    logits = torch.full((4, 200_000), -40.0)
    logits[0, :8192], logits[1, :8193] = 0, 0
    logits[:2, 10_000:] = -10.5
    logits[2, :1000], logits[3, :2500] = -10.5, -10.5  # 2.7% and 6.4% of the mass
    logits[2:, -1] = 0
    dropped = 1 - predict_from(ops, logits).expected[:, -1]
    assert dropped.tolist() == pytest.approx([6.4e-4, 0, 0.0268, 0], abs=1e-4)


def test_entropy_is_accurate_near_zero(ops):
    logits = torch.zeros(4, 3000)
    logits[:, 1700] = torch.tensor([14.0, 20, 28, 40])
    capped = torch.tanh(logits[:, 1700].double() / 1e4) * 1e4
    others = 2999 * (-capped).exp()
    exact = others.log1p() + capped * others / (1 + others)
    torch.testing.assert_close(predict_from(ops, logits).entropy.double(), exact, rtol=1e-4, atol=0)


def test_the_first_of_equal_tokens_is_the_best(ops):
    logits = torch.zeros(3, 2000)
    logits[1, [1999, 700, 701]] = 5
    logits[2, 900], logits[2, 1500] = 1e3, 1e4  # equal once capped
    assert predict_from(ops, logits, cap=CAP).best.tolist() == [0, 700, 900]


def test_the_sample_at_the_edges(ops):
    logits = torch.full((5, 1500), -200.0)
    logits[:, [3, 511, 512, 1400]] = 0
    uniform = [0.0, 0.25, 0.5, 0.74, 1 - 2**-24]
    assert predict_from(ops, logits, uniform=uniform).sample.tolist() == [3, 511, 512, 512, 1400]


@pytest.mark.parametrize("format", FORMATS)
def test_nan_comes_out_as_nan_entropy(ops, format):
    hidden, embedding = torch.randn(3, 32), ops.prepare(matrix(format, 700, 32), "embedding")
    hidden[1, 7] = torch.nan
    best, sample, entropy, expected = ops.predict(hidden, embedding, CAP, torch.ones(3), torch.rand(3))
    assert entropy.isnan().tolist() == expected.isnan().any(1).tolist() == [False, True, False]
    assert all(0 <= token < 700 for token in [*best, *sample])


# Batches and threads


@pytest.mark.parametrize("format", [*PLAIN, "q4_0", "q8_0", "q4_k", "q6_k", "adapted"])
def test_a_row_does_not_depend_on_its_batch(ops, format):
    width = 1283 if format is None else 1280  # more than one stretch, and a part of a vector

    def prepared(*shape):
        if format == "adapted":
            return Adapted(matrix("bf16", *shape), matrix(None, 4, shape[1]), matrix(None, shape[0], 4))
        return ops.prepare(matrix(format, *shape), "dense")

    x, gate_up, down, head = torch.randn(70, width), prepared(512, width), prepared(45, 256), prepared(37, width)

    def results(rows):
        return torch.cat([ops.mlp(rows, gate_up, down, "silu"), ops.linear(rows, head)], dim=1)

    together = results(x)
    for size in (1, 2, 5, 16):
        assert torch.equal(torch.cat([results(rows) for rows in x[:32].split(size)]), together[:32])


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("window", [None, 150])
def test_tokens_attend_alike_one_by_one_and_in_a_prompt(ops, kind, window):
    projected, angles = torch.randn(300, 10 * kind[0]), torch.randn(300, kind[0] // 2)
    pages = cache(300, 0, window, *kind)

    def attended(size):
        for first in range(0, 300, size):
            rows, seen = slice(first, first + size), pages._replace(lengths=pages.lengths + first)
            heads = Heads(6, 2, angles[rows].cos(), angles[rows].sin(), scale=0.2)
            yield ops.attend(ops.store(projected[rows], heads, seen), seen, True, projected)

    alone = torch.cat(list(attended(1)))
    assert all(torch.equal(torch.cat(list(attended(size))), alone) for size in (2, 7, 300))


@pytest.mark.parametrize("format", FORMATS)
def test_results_do_not_depend_on_the_thread_count(ops, format):
    x, routes = torch.randn(70, 160), Routes(torch.rand(70, 5).topk(2).indices, torch.rand(70, 2))
    shapes = (9000, 160), (5, 192, 160), (5, 160, 96)
    embedding, gate_up, down = (ops.prepare(matrix(format, *shape), "dense") for shape in shapes)
    pages, uniform = cache(70, 200), torch.rand(70)
    heads = Heads(2, 2, *torch.rand(2, 70, 16), *torch.rand(2, 32), value_norm=True)

    def results(threads):
        torch.set_num_threads(threads)
        return [
            ops.experts(x, routes, gate_up, down, "gelu_tanh"),
            ops.attend(ops.store(x[:, :128], heads, pages), pages, True, x),
            *ops.predict(x * torch.linspace(0, 9, 70)[:, None], embedding, CAP, uniform + 0.4, uniform),
        ]

    alone = results(1)
    assert all(all(map(torch.equal, alone, results(threads))) for threads in (2, 5))
