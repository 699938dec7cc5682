"""Every kernel and every format, at the real shapes, for cards that are not here.

They compile with the installed Triton. SFUMATO_TEST_TRITON may name a folder that holds another, as CI's does.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

SHARED_MEMORY = {86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
MATMULS = {"dense_matmul", "routed_matmul", "attend", "head_tiles", "expect_flat"}
OTHERS = {"router_scores", "choose_experts", "norm", "add_and_norm", "merge_and_norm", "store", "head_rows", "accept"}
# Cards other than Hopper share their tiles and most of their code, so they share out the formats too.
PASSES = {
    86: "fp8 experts_gated:q4_0:256 experts_down:q5_1:256 experts_gated:iq4_xs:256",
    89: "q4_k_m narrow:fp8:256 experts_gated:fp8:256 attend_256:block:64",
    90: "fp8 widen:q4_k:256 narrow:q6_k:4 gated:bf16:256 experts_gated:q8_0:256 experts_gated:q5_k:256 head:q6_k:256 "
    "experts_down:q4_0:256 experts_down:nvfp4:256",
    120: "experts_gated:fp8:4 attend_512:causal:256 gated:bf16:256 widen:q4_k:256 "
    "experts_gated:nvfp4:256 gated:affine8:256 gated:q5_k:256",
}
# The kernels whose registers and layouts depend most on the compiler.
HOT = "widen:q4_k:256 experts_down:q5_0:256 narrow:fp8:256 narrow:q8_0:4 attend_256::256 attend_512::256"
ROADS = {
    86: "gated:q4_k:256 down:q5_0:256 experts_down:q4_0:256 head:q8_0:256 fetch::44",
    89: "narrow:q6_k:4 widen:q5_k:256 experts_gated:q4_k:256 head:q6_k:256",
    90: "gated:q4_k:256 down:q8_0:256 experts_down:q5_0:256 head:q6_k:256 fetch::44",
    120: "down:q8_0:256 narrow:q4_0:256 experts_gated:q5_k:256 head:q6_k:256",
}
TRITONS = {"installed": None} | ({"other": folder} if (folder := os.environ.get("SFUMATO_TEST_TRITON")) else {})
BUILDS = [(triton, capability) for triton in TRITONS for capability in ((89, 90) if TRITONS[triton] else SHARED_MEMORY)]
every_build = pytest.mark.parametrize(("triton", "capability"), BUILDS)


@pytest.fixture(scope="module")
def reports():
    def compile_for(build):
        triton, capability = build
        work = f"{HOT if TRITONS[triton] else PASSES[capability]} roads {ROADS[capability]} attend_512::256"
        path = os.pathsep.join(filter(None, (TRITONS[triton], os.environ.get("PYTHONPATH"))))
        command = [sys.executable, Path(__file__).with_name("offline.py"), str(capability), *work.split()]
        environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": path}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr[-3000:]
        return [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(BUILDS, pool.map(compile_for, BUILDS), strict=True))


def test_every_kernel_is_compiled_and_by_each_triton(reports):
    assert all({k["kernel"] for k in reports["installed", card]} >= MATMULS | OTHERS for card in (86, 89, 90))
    assert len({kernel["triton"] for kernels in reports.values() for kernel in kernels}) == len(TRITONS)


@every_build
def test_kernels_fit_and_use_the_tensor_cores(reports, triton, capability):
    kernels = reports[triton, capability]
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[capability]] == []
    for kernel in (kernel for kernel in kernels if kernel["kernel"] in MATMULS | {"router_scores"}):
        few_rows = kernel["kernel"] == "router_scores" or "BM=16" in kernel["constants"]  # a warp group takes 64
        assert kernel["tensor_cores"] in (["mma"] if capability != 90 else ["wgmma", *["mma"] * few_rows]), kernel


@every_build
def test_no_kernel_spills(reports, triton, capability):
    assert [kernel for kernel in reports[triton, capability] if kernel["spilled"]] == []


@every_build
def test_weights_go_straight_from_their_registers_to_the_tensor_cores(reports, triton, capability):
    kernels = reports[triton, capability]
    assert [
        kernel for kernel in kernels if ("matmul" in kernel["kernel"] or kernel["int8"]) and kernel["detours"]
    ] == []
    assert any(kernel["detours"] for kernel in kernels if kernel["kernel"] == "attend")  # which proves the search


@every_build
def test_the_int8_road_takes_int8_instructions_and_few_others(reports, triton, capability):
    kernels = [kernel for kernel in reports[triton, capability] if kernel["int8"]]
    assert [kernel["kernel"] for kernel in kernels] == [*["dense_matmul"] * 2, "routed_matmul", "head_tiles"]
    # An RTX card takes 64 cycles for 4,096 products in bfloat16, and issues an instruction a cycle.
    for kernel in (kernel for kernel in kernels if capability != 90 and "BT=16" not in kernel["constants"]):
        assert 4096 * kernel["warps"] * kernel["loop"]["instructions"] < 40 * kernel["loop"]["products"], kernel


@every_build
def test_global_attention_has_a_road_that_computes_each_score_once(reports, triton, capability):
    *_, kernel = (kernel for kernel in reports[triton, capability] if kernel["kernel"] == "attend")
    sizes = dict(constant.split("=") for constant in kernel["constants"].split())
    assert sizes["BV"] == "512" and kernel["loop"]["products"] == 2 * 512 * int(sizes["BM"]) * int(sizes["BN"])


@pytest.mark.parametrize("triton", TRITONS)
def test_no_operand_is_overwritten_while_the_tensor_cores_read_it(reports, triton):
    assert [kernel for kernel in reports[triton, 90] if kernel["clobbered"]] == []
