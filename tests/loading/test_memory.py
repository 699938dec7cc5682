"""The plan for the real model's shape, on machines that are only described."""

import math
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from machines import Gpu, install
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.checkpoint import Stored
from sfumato.config import AttentionConfig
from sfumato.loading.loader import Loader
from sfumato.loading.memory import GIB, Footprint, FreeMemory, plan, planning
from sfumato.loading.memory.free import free_on_host
from sfumato.models import load_model, slots
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.llama import LlamaConfig
from sfumato.ops import Ops
from sfumato.quant import RECIPES, format_in_mix
from sfumato.runners.model_runner import ModelRunner

REAL, CPU, CARD = DiffusionGemmaConfig(), torch.device("cpu"), torch.device("cuda:0")
Q4_K_M = {
    name: Stored(shape, format_in_mix("q4_k_m", REAL, name, shape[-1]) if slot.role else "f32")
    for slot in slots(REAL)
    for name, shape in slot.parts.items()
}
OURS = {
    name: Stored(shape, RECIPES["q4_0"].get(slot.role, "f32"))
    for slot in slots(REAL)
    for name, shape in slot.parts.items()
}


@pytest.fixture
def card(monkeypatch):
    install(monkeypatch, Gpu())


def on_host(gib, context=None, tensors=Q4_K_M, recipe=None, **options):
    weights = Footprint.of(REAL, torch.float32, RECIPES.get(recipe, {}), tensors)
    return plan(REAL, weights, CPU, torch.float32, context, free=FreeMemory(gib * GIB), **options)


def on_card(gib, context=None, host=64, tensors=Q4_K_M):
    room = FreeMemory(host * GIB, (gib - 0.6) * GIB)  # the driver takes its share
    return plan(REAL, Footprint.of(REAL, torch.bfloat16, {}, tensors), CARD, torch.bfloat16, context, free=room)


def test_q4_k_m_takes_the_bytes_of_the_real_file():
    weights = Footprint.of(REAL, torch.float32, {}, Q4_K_M)
    assert 0 < 16_806_810_208 - weights.total < 17_000_000  # the header and the tokenizer
    assert weights.formats["experts"] == {"q4_k", "q5_0", "q8_0"} and weights.formats["embedding"] == {"q6_k"}
    assert Footprint.of(REAL, torch.float32, RECIPES["q8_0"], Q4_K_M) == weights  # nothing is packed twice


@pytest.mark.parametrize("quantize", [None, "q4_0", "fp8"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.filterwarnings("ignore::sfumato.FallbackWarning")
def test_the_planned_weights_and_cache_are_those_that_get_loaded(backend, quantize):
    loader = Loader("mini", backend=backend, quantize=quantize)
    checkpoint = loader.open()
    ops, planned = loader.start(checkpoint)
    runner = ModelRunner(load_model(checkpoint, ops, loader.recipe), planned.context)
    places = [slot.name.rpartition(".") for slot in slots(checkpoint.config)]
    held = sum(getattr(runner.model.get_submodule(owner), name).nbytes for owner, _, name in places)
    assert planned.weights == pytest.approx(held, rel=0.01)
    assert planned.cache == sum(layer.nbytes for layer in runner.storage.layers)


def test_the_two_promises_for_18_gib():
    assert on_host(18, 32_768).on_host < 17.7 * GIB
    assert on_host(18, 65_536, tensors=OURS).on_host < 17.7 * GIB


@pytest.mark.parametrize("gib", [18, 20, 21.5])
def test_the_default_is_the_largest_that_fits_and_a_refusal_names_it(gib):
    context = on_host(gib).context
    assert 32_768 < context < REAL.max_context and on_host(gib, context).on_host <= gib * GIB
    with pytest.raises(sfumato.OptionError, match=f"the largest context that fits is {context:,}$"):
        on_host(gib, context + 1024)


@pytest.mark.parametrize("gib", [24, 64, math.inf])
def test_a_large_host_gets_the_whole_context(gib):
    assert on_host(gib).context == REAL.max_context and "inf" not in on_host(gib).lines()[0]


def test_a_16_gib_host_refuses_q4_k_m_and_takes_our_mix_with_less_context():
    with pytest.raises(sfumato.OptionError, match=r"weights 15\.64.*cpu has 16\.0 GiB free.*quantize.*14\.4 GiB"):
        on_host(16)
    assert 8192 < on_host(16, tensors=OURS).context < 65_536
    with pytest.raises(sfumato.OptionError):  # packing as it loads, it would have to hold a tensor of 16-bit experts
        on_host(16, tensors=None, recipe="q4_0")


def test_unpacked_weights_are_counted_at_16_bits_and_told_to_pack():
    with pytest.raises(sfumato.OptionError, match=r"weights 47\.0.*24\.0 GiB free.*quantize q4_0"):
        on_host(24, tensors=None)


def test_the_reference_back_end_needs_more():
    reference = on_host(24, 32_768, ops=Ops(CPU, torch.float32, REAL.eps))
    assert reference.cache == 2 * on_host(24, 32_768).cache and reference.workspace > 1.5 * GIB


def test_an_estimate_from_the_size_is_close():
    exact = Footprint.of(REAL, torch.bfloat16, {}, Q4_K_M)
    guess = Footprint.estimate(REAL, exact.total)
    assert guess.total == exact.total and guess.quantised and guess.rest == pytest.approx(exact.rest, rel=0.1)


@pytest.mark.parametrize(("gib", "fewest", "most"), [(8, 110, 128), (12, 75, 90), (16, 38, 52), (24, 0, 0), (80, 0, 0)])
def test_a_card_keeps_as_many_experts_as_leave_room_for_65536_tokens(card, gib, fewest, most):
    planned, sizes = on_card(gib), Footprint.of(REAL, torch.bfloat16, {}, Q4_K_M).experts
    assert fewest <= planned.host_experts <= most and planned.context >= 65_536
    assert planned.on_device <= planned.free.card and planned.host_weights == sum(sizes) * planned.host_experts // 128
    if planned.host_experts:
        assert on_card(gib, 65_536).on_device + sum(sizes) / 128 > planned.free.card and planned.host_layers == 30
        assert int(re.search(r"estimated (\d+) ms", planned.lines()[1])[1]) == round(
            planned.host_weights * 84 / 128 / 25e6
        )
        assert on_card(gib, 4096).host_experts < planned.host_experts


def test_a_small_host_costs_context_before_it_is_refused(card):
    roomy, tight = on_card(12), on_card(12, host=10.8)
    assert tight.host_experts < roomy.host_experts and tight.context < 65_536 and tight.on_host <= 10.8 * GIB
    with pytest.raises(sfumato.OptionError, match=r"of host memory.*for experts.*the host has 8\.0 GiB free"):
        on_card(12, host=8)


def test_the_cpus_copy_of_the_experts_gets_only_spare_memory(card):
    footprint = Footprint.of(REAL, torch.bfloat16, {}, Q4_K_M)
    ops = SimpleNamespace(name="triton", fallbacks=[], cache_dtype=torch.bfloat16, uses_cpu_experts=True)
    roomy, tight = (
        plan(REAL, footprint, CARD, torch.bfloat16, ops=ops, free=FreeMemory(host * GIB, 15.4 * GIB))
        for host in (30, 14)
    )
    assert (roomy.cpu_weights, tight.cpu_weights) == (sum(footprint.experts), 0) and roomy.context == tight.context
    assert "no room" in tight.cost and "no room" not in roomy.cost and not on_card(16).cpu_weights


def test_a_card_too_small_for_the_rest(card):
    with pytest.raises(sfumato.OptionError, match=r"even with all experts in host memory.*2\.4 GiB free.*device cpu"):
        on_card(3)


def test_load_refuses_before_reading_and_warns_of_a_short_default(tmp_path, monkeypatch):
    tiny = tiny_checkpoint(tmp_path, tiny_model(max_position_embeddings=4096))
    loader = Loader(tiny, device="cpu")
    whole = loader.start(loader.open())[1]
    monkeypatch.setattr(planning, "free_memory", lambda device: FreeMemory(whole.on_host - 1))
    with pytest.warns(sfumato.FallbackWarning, match="only 3,072 tokens, not 4,096"):
        assert sfumato.load(tiny, device="cpu").context == 3072
    monkeypatch.setattr("sfumato.llm.load_model", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(sfumato.OptionError, match="the largest context that fits is 3,072"):
        sfumato.load(tiny, device="cpu", context=4096)


def test_the_plan_of_a_dense_model(card):
    attention = AttentionConfig(32, 8, 128, 5e5)  # Llama 3.1 8B
    config = LlamaConfig(128_256, 4096, 14_336, max_context=131_072, attention=attention, windows=(None,) * 32)
    footprint = Footprint.of(config, torch.bfloat16, {})
    assert footprint.total == 2 * 8_030_261_248

    def on(gib):
        return plan(config, footprint, CARD, torch.bfloat16, free=FreeMemory(64 * GIB, gib * GIB))

    assert on(80).context == 32_768 and on(80).cache == pytest.approx(32_768 * 128 * 1024, rel=0.02)
    assert on(20).wanted_context == 8192 <= on(20).context < 32_768 and not on(20).host_experts
    with pytest.raises(sfumato.OptionError, match=r"[0-9]\), but cuda:0 has 12.0 .*\(quantize q4_0 .* at 4.7 GiB"):
        on(12)


def test_a_download_is_refused_by_its_size(monkeypatch):
    monkeypatch.setattr(planning, "free_memory", lambda device: FreeMemory(18 * GIB))
    for size, outcome in ((16_800_000_000, "downloaded"), (26_800_000_000, "18.0 GiB free"), (None, "weights 47.0")):

        def find(model, approve, size=size):
            approve(REAL, size)
            raise sfumato.CheckpointError("downloaded")

        monkeypatch.setattr("sfumato.loading.loader.find", find)
        with pytest.raises(sfumato.SfumatoError, match=outcome):
            sfumato.load("owner/name", device="cpu")


def test_mini_goes_to_the_cpu_by_what_was_found(tiny, monkeypatch):
    monkeypatch.setattr("sfumato.loading.loader.choose_device", lambda name, backend: CARD)
    for found, device in ((sfumato.checkpoint.MINI, CPU), (tiny, CARD)):
        monkeypatch.setattr("sfumato.loading.loader.find", lambda model, approve, found=found: found)
        loader = Loader()
        loader.open()
        assert loader.device == device


V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/", {}, 10_240),
        ("0::/a/b", {f"{V2}/a/b/memory.max": "max\n", f"{V2}/a/b/memory.current": "5\n"}, 10_240),
        ("0::/a/b", {f"{V2}/a/memory.max": "900\n", f"{V2}/a/memory.current": "500\n",
                     f"{V2}/a/memory.stat": "anon 380\nactive_file 20\ninactive_file 100\n"}, 520),
        ("4:cpu,memory:/docker/x\n0::/", {f"{V1}/memory.limit_in_bytes": "800", f"{V1}/memory.usage_in_bytes": "300",
                                          f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n"}, 550),
        ("4:memory:/", {f"{V1}/memory.limit_in_bytes": str(2**63), f"{V1}/memory.usage_in_bytes": "300"}, 10_240),
    ],
)  # fmt: skip
def test_free_memory_on_linux(tmp_path, own, files, free):
    system = {"proc/meminfo": "MemTotal: 99 kB\nMemFree: 1 kB\nMemAvailable: 10 kB\n", "proc/self/cgroup": own}
    for name, content in (system | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_on_host(tmp_path) == free


@pytest.mark.parametrize(("platform", "free"), [("darwin", 750), ("win32", 300)])
def test_free_memory_elsewhere(tmp_path, monkeypatch, platform, free):
    psutil = SimpleNamespace(virtual_memory=lambda: SimpleNamespace(total=1000, available=300))
    monkeypatch.setitem(sys.modules, "psutil", psutil)
    monkeypatch.setattr("sfumato.loading.memory.free.sys", SimpleNamespace(platform=platform))
    assert free_on_host(tmp_path) == free
    monkeypatch.setitem(sys.modules, "psutil", None)
    assert free_on_host(tmp_path) > GIB


def test_a_ulimit_binds(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 100 kB\n")
    (tmp_path / "proc/self/status").write_text("VmSize:\t 20 kB\nVmData:\t 5 kB\n")
    limits = "Max data size    unlimited    unlimited    bytes\nMax address space    51200    unlimited    bytes\n"
    (tmp_path / "proc/self/limits").write_text(limits)
    assert free_on_host(tmp_path) == 30 << 10


def test_the_user_may_state_the_free_memory(monkeypatch, tiny):
    for stated, message in (("0.01", "has 0.0 GiB free"), ("lots", "SFUMATO_MEMORY_GIB"), ("nan", "positive")):
        monkeypatch.setenv("SFUMATO_MEMORY_GIB", stated)
        with pytest.raises(sfumato.OptionError, match=message):
            sfumato.load(tiny, device="cpu")
