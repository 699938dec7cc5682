"""The device, the plan and the release, on machines that are only described."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from machines import CUDA_13, GIB, Gpu, install
from releases import write_release

import sfumato
from sfumato.cli.commands.pull import best_release, pull
from sfumato.loading.loader import Loader
from sfumato.models import load_model, open_checkpoint
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.ops import Ops, choose_device, choose_ops
from sfumato.runners.cuda_graph import Graphed

REAL, CPU, CARD, MPS = DiffusionGemmaConfig(), torch.device("cpu"), torch.device("cuda:0"), torch.device("mps")
ROCM = {"hip": "7.2", "built": "gfx90a gfx942 gfx1100"}


def planned(gigabytes=16.8, **options):
    loader = Loader(**options)
    return loader.plan(REAL, loader.estimate(REAL, int(gigabytes * 1e9)))


@pytest.mark.parametrize(
    ("capability", "built", "works"),
    [
        ((8, 9), CUDA_13, True),  # on sm_86's binaries
        ((12, 1), "sm_90 sm_120", True),
        ((6, 1), CUDA_13, False),
        ((8, 0), "sm_86 compute_86", False),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 sm_90 compute_90", True),
        ((12, 0), "sm_90a compute_90a", False),
        ((9, 0), "sm_90a", True),
        ((10, 3), "sm_100a", False),
        ((10, 3), "sm_100f", True),
        ((12, 0), "compute_100f", False),
        ((8, 7), "sm_80 sm_86 sm_90", False),  # Jetson Orin
        ((8, 7), "sm_87", True),
        ((8, 9), "sm_87", False),
        ((8, 9), "", True),
    ],
)
def test_a_card_is_used_only_if_pytorch_has_kernels_for_it(monkeypatch, capability, built, works):
    install(monkeypatch, Gpu(*capability), built=built)
    if works:
        assert choose_device(None) == choose_device("cuda") == CARD
        return
    with pytest.warns(sfumato.FallbackWarning, match="running on cpu: this PyTorch has no kernels for cuda:0"):
        assert choose_device(None) == CPU
    with pytest.raises(sfumato.OptionError, match=f"sm_{capability[0]}{capability[1]}.*pytorch.org"):
        choose_device("cuda")


def test_binaries_are_judged_as_pytorch_judges_them(monkeypatch):
    table = torch.cuda.DEVICE_REQUIREMENT
    for built, runs_on in table.items():
        for capability in table:
            install(monkeypatch, Gpu(*divmod(capability, 10)), built=f"sm_{built}")
            try:
                works = choose_device("cuda") == CARD
            except sfumato.OptionError:
                works = False
            renumbered = (built, capability) == (110, 101)  # one card; PyTorch's table has this only from 2.14
            assert works == (renumbered or capability in runs_on), (built, capability)


@pytest.mark.parametrize(
    ("first", "second", "machine"),
    [(Gpu(6, 1), Gpu(), {}), (Gpu(gcnArchName="gfx1036"), Gpu(gcnArchName="gfx942:sramecc+:xnack-"), ROCM)],
)
def test_a_card_without_kernels_gives_way_to_the_next(monkeypatch, first, second, machine):
    install(monkeypatch, first, second, **machine)
    with pytest.warns(sfumato.FallbackWarning, match="running on cuda:1"):
        assert choose_device(None) == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("gpu", "machine"),
    [
        (Gpu(9, 4, 79, gcnArchName="gfx942"), ROCM),
        (Gpu(7, 5, 47), {}),
        (Gpu(8, 9, 47), {"triton": None}),  # Windows
        (Gpu(8, 9, 47), {"triton": "3.3.1"}),
        (Gpu(8, 9, 47), {"interpreted": True}),
    ],
)
def test_where_triton_will_not_run_the_plan_and_the_release_are_for_the_reference_ops(monkeypatch, gpu, machine):
    install(monkeypatch, gpu, host_gib=64, **machine)
    loader = Loader()
    with pytest.warns(sfumato.FallbackWarning, match="slow path"):
        ops = choose_ops(None, loader.device, loader.dtype, REAL, {})
    assert planned() == loader.plan(REAL, loader.estimate(REAL, int(16.8e9)), ops)
    assert best_release(CARD).short == "Q8_0"
    slow = planned().workspace
    install(monkeypatch, Gpu(8, 9, 47))
    assert planned().workspace < slow and best_release(CARD).short == "fp8"


@pytest.mark.parametrize(
    ("host", "gpus", "short"),
    [(64, [], "Q8_0"), (22, [], "Q4_K_M"), (64, [Gpu(9, 0, 79)], "fp8"), (64, [Gpu(8, 6, 47)], "Q8_0"),
     (64, [Gpu(8, 9, 23)], "nvfp4"), (32, [Gpu(8, 9, 15)], "Q4_K_M"), (32, [Gpu(8, 6, 12)], "Q4_K_M"),
     (64, [Gpu(7, 5, 23)], "Q4_K_M"), (110, [Gpu(12, 1, 3, is_integrated=1)], "fp8")],
)  # fmt: skip
def test_the_release_that_fits(monkeypatch, host, gpus, short):
    install(monkeypatch, *gpus, host_gib=host)
    assert best_release(choose_device(None)).short == short


def test_when_nothing_fits_the_numbers_are_given(monkeypatch):
    install(monkeypatch, host_gib=8)
    with pytest.raises(sfumato.OptionError, match=r"no release fits.*8\.0 GiB"):
        best_release(CPU)


def test_an_integrated_gpu_and_its_host_have_one_pool(monkeypatch):
    install(monkeypatch, Gpu(8, 7, 14, is_integrated=1), built="sm_87", host_gib=14)
    with pytest.raises(sfumato.OptionError, match=r"\+ program .*cuda:0 has 14\.0 GiB free"):
        planned()
    install(monkeypatch, Gpu(8, 7, 14), built="sm_87", host_gib=14)
    assert planned().host_experts


def test_cached_files_do_not_count_against_an_integrated_gpu(monkeypatch):
    install(monkeypatch, Gpu(12, 1, 3, is_integrated=1), host_gib=110)
    plan = planned()
    assert (plan.context, plan.host_layers, plan.free.host) == (262_144, 0, 110 * GIB)


def test_a_mac_runs_the_native_kernels_by_default(monkeypatch, tiny):
    install(monkeypatch, mps=True)
    assert sfumato.load(tiny).backend == "cpu" and choose_device("mps") == MPS


def test_mps_refuses_what_it_has_no_type_for(monkeypatch, tiny, oracle, tmp_path, capsys):
    install(monkeypatch, mps=True, host_gib=64)
    write_release(tmp_path, "nvidia", oracle)
    for model, options in ((tiny, {"quantize": "fp8"}), (tmp_path, {}), (tiny, {"dtype": "float64"})):
        with pytest.raises(sfumato.OptionError, match=r"mps .*(FP8|NVFP4|float64).*use device cpu"):
            sfumato.load(model, device="mps", **options)
    with pytest.raises(sfumato.OptionError, match="NVFP4"):  # as training loads it
        load_model(open_checkpoint(tmp_path), Ops(MPS, torch.bfloat16, 1e-6), {})
    pull(show_list=True, device="mps")
    fits = {line.split()[0] for line in capsys.readouterr().out.splitlines() if "fits with" in line}
    assert {"Q8_0", "mlx-4bit"} <= fits and not {"fp8", "nvfp4", "nvfp4-redhat"} & fits


def test_each_card_captures_on_its_own_stream_and_one_at_a_time(monkeypatch):
    """Two kinds of device that exist everywhere stand for two cards."""
    underway, seen = [], {}

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        underway.append(stream)
        time.sleep(0.05)
        yield
        underway.remove(stream)

    def double(x):
        seen[x.device] = [stream.device for stream in underway]  # the capture is the last call
        return (2 * x,)

    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    cards = [CPU, torch.device("meta")]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda card: Graphed(double)(torch.ones(1, device=card)), cards))
    assert seen == {card: [card] for card in cards}
