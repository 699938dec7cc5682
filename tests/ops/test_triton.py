"""The Triton back end as a whole. Without a GPU it runs in Triton's interpreter."""

import sys

import pytest
import torch
from ops.shapes import TINY
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.ops import Heads, Ops, Pages, Routes
from sfumato.ops.cases import attention as attention_cases
from sfumato.ops.cases import run_case
from sfumato.ops.cases.inputs import Inputs
from sfumato.ops.reference import rms_norm
from sfumato.quant import unpack

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("quick_interpreter")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPT, CANVAS = list(range(100, 170)), list(range(8))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    oracle = tiny_model(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], num_experts=3)
    return oracle, tiny_checkpoint(tmp_path_factory.mktemp("small"), oracle)


@pytest.fixture(scope="module")
def llm(small):
    return sfumato.load(small[1], device=DEVICE, backend="triton", dtype="float32")


def test_a_whole_model_matches_transformers(small, llm):
    previous = 3 * torch.randn(1, 8, 512, generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": torch.tensor([PROMPT]), "decoder_input_ids": torch.tensor([CANVAS])}
    theirs = small[0](**inputs, self_conditioning_logits=previous).logits[0]
    assert (llm.backend, llm.fallbacks) == ("triton", [])
    assert (llm.logits(PROMPT, CANVAS, previous).cpu() - theirs).abs().max() < 1e-4 * theirs.abs().max()


def test_generation_matches_the_reference(small, llm):
    reference = sfumato.load(small[1], device="cpu", backend="reference")
    ours, theirs = (list(model.stream(PROMPT, max_tokens=12, steps=2, seed=0)) for model in (llm, reference))
    assert ours[-1].reply.token_ids == theirs[-1].reply.token_ids and ours[-1].reply.forward_passes == 5
    for a, b in zip(ours, theirs, strict=True):
        if isinstance(a, sfumato.Draft):
            assert (a.input_ids, a.accepted) == (b.input_ids, b.accepted)
            assert a.entropy == pytest.approx(b.entropy, abs=1e-3)


def test_nan_is_reported_and_does_not_spoil_the_next_request(llm):
    before, gain = llm.logits([5, 6], CANVAS), llm.engine.runner.model.layers[0].attention_in
    right = gain.clone()
    gain[0] = torch.nan
    with pytest.raises(sfumato.NumericalError):
        llm.generate(list(range(20)))
    gain.copy_(right)
    assert torch.equal(llm.logits([5, 6], CANVAS), before)


@pytest.mark.parametrize("waves", [1, 8], ids=["whole", "some splits empty"])
def test_staggered_attention(triton_ops, waves):
    from sfumato.ops.triton.tiles import Tile

    ops = triton_ops(torch.float32)
    ops.card.processors, tile = waves, Tile(512, 16, 32, 4, 2, waves, stagger=True)
    ops.card.tuned = {("attend_256", mask, "token"): tile for mask in ("", "causal")}
    make = Inputs(TINY, {}, ops.device, ops.dtype)
    cases = [case for case in attention_cases.cases(make, TINY.sliding, 5, 2) if case.op == "attend"]
    assert [run_case(case, ops).problem for case in cases] == [
        None
    ] * 4 and ops.card.asked.keys() == ops.card.tuned.keys()


def test_a_kernel_that_fails_or_disagrees_is_replaced_and_named(small, monkeypatch):
    from sfumato.ops.triton import attention, matmul

    def refuse(*_):
        raise RuntimeError("out of shared memory")

    right = attention.attend
    monkeypatch.setattr(matmul, "route", refuse)
    monkeypatch.setattr(attention, "attend", lambda *inputs: right(*inputs) * 2)
    with pytest.warns(sfumato.FallbackWarning) as caught:
        llm = sfumato.load(small[1], device=DEVICE, backend="triton", dtype="float32", quantize="q4_0")
    route, attend = (str(warning.message) for warning in caught if warning.category is sfumato.FallbackWarning)
    assert llm.fallbacks == ["route", "attend"]
    assert "route" in route and "out of shared memory" in route and "attend" in attend and "off by" in attend
    reference = sfumato.load(small[1], device="cpu", backend="reference", quantize="q4_0")
    torch.testing.assert_close(
        llm.logits(PROMPT[:9], CANVAS).cpu(), reference.logits(PROMPT[:9], CANVAS), atol=1e-3, rtol=0
    )


def test_without_triton_a_gpu_gets_the_reference_ops_and_a_warning(monkeypatch):
    from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
    from sfumato.ops import choose_ops

    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    for device, cause in (("cuda:0", "Triton is not installed"), ("mps", "NVIDIA")):
        with pytest.warns(sfumato.FallbackWarning, match=cause):
            ops = choose_ops(None, torch.device(device), torch.bfloat16, DiffusionGemmaConfig(), {})
        assert (ops.name, ops.device) == ("reference", torch.device(device))


# The next two reach past 2^31 elements. Only the last few are touched, so on a CPU the rest takes no memory.


def test_pages_past_2_to_the_31(triton_ops):
    ops, reference = triton_ops(torch.float16), Ops(torch.device(DEVICE), torch.float16, 1e-6)
    count, options = 2**31 // (64 * 32) + 1, {"dtype": torch.float16, "device": DEVICE}
    keys, values = (torch.empty(count, 64, 1, 32, **options) for _ in range(2))
    keys[-1], values[-1] = rms_norm(torch.randn(2, 64, 1, 32, **options), 0)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([[count - 1]], [20]))
    pages, angles, gain = (
        Pages(keys, values, table, lengths, None),
        torch.randn(4, 16, device=DEVICE),
        keys.new_full((32,), 0.4),
    )
    projected, heads = (
        torch.randn(4, 96, **options),
        Heads(2, 1, angles.cos(), angles.sin(), gain, gain, value_norm=True),
    )
    ours, theirs = (o.attend(o.store(projected, heads, pages), pages, False, gain) for o in (ops, reference))
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=0)


def test_experts_past_2_to_the_31(triton_ops):
    ops, options = triton_ops(torch.float16), {"dtype": torch.float16, "device": DEVICE}
    memory = torch.empty(2**31 + 2**20, **options)
    gate_up = memory.as_strided((3, 128, 64), (2**30, 64, 1)).normal_(std=0.12)
    down = memory.as_strided((3, 64, 64), (2**30, 64, 1), 2**16).normal_(std=0.12)
    x, routes = (
        torch.randn(2, 64, **options),
        Routes(torch.tensor([[2], [0]], device=DEVICE), torch.ones(2, 1, device=DEVICE)),
    )
    ours, theirs = (
        unpack(o.experts(x, routes, gate_up, down, "gelu_tanh"), torch.float32)
        for o in (ops, Ops(x.device, x.dtype, 0))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=0)
