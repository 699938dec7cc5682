"""What the native back end refuses, what it says when it is slow, and how it lives with threads and forks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sfumato.errors import FallbackWarning, OptionError
from sfumato.ops import Heads, Pages, Reader, Routes
from sfumato.ops.cpu import CpuOps
from sfumato.quant import Mixed, pack

CPU = torch.device("cpu")


@pytest.fixture
def ops():
    return CpuOps(CPU, torch.float32, 1e-6)


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_it_refuses_what_it_cannot_run():
    with pytest.raises(OptionError, match="not on meta"):
        CpuOps(torch.device("meta"), torch.float32, 1e-6)
    with pytest.raises(OptionError, match="float32, not bfloat16"):
        CpuOps(CPU, torch.bfloat16, 1e-6)
    with pytest.raises(OptionError, match="portable, not 'mmx'"):
        CpuOps(CPU, torch.float32, 1e-6, "mmx")


def test_the_portable_kernels_announce_themselves():
    with pytest.warns(FallbackWarning, match="portable"):
        CpuOps(CPU, torch.float32, 1e-6, "portable")


def test_without_the_extension_the_slow_path_runs_and_says_why():
    done = python("""
import sys, torch
sys.modules["sfumato.ops.cpu._native"] = None
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.config import ModelConfig
from sfumato.ops import choose_ops
print(choose_ops(None, torch.device("cpu"), torch.float32, DiffusionGemmaConfig(), {}).name)
""")
    assert done.stdout == "reference\n"
    assert "slow path" in done.stderr and "not built; install a C++ compiler" in done.stderr


X, WEIGHT, STACKS = torch.ones(2, 32), torch.ones(8, 32), (torch.ones(3, 64, 32), torch.ones(3, 32, 32))
HEADS = Heads(2, 1, torch.ones(2, 4), torch.ones(2, 4), torch.ones(8), torch.ones(8), value_norm=True)


def pages(table=(0, 1), length=3, **changes):
    table, lengths = torch.tensor([table], dtype=torch.int32), torch.tensor([length], dtype=torch.int32)
    return Pages(*torch.zeros(2, 2, 4, 1, 8), table, lengths, None)._replace(**changes)


MISTAKES = {
    "x must have the shape": lambda ops: ops.linear(X[:, :16], WEIGHT),
    "x must be float32": lambda ops: ops.linear(X.double(), WEIGHT),
    "no kernels for f64": lambda ops: ops.linear(X, WEIGHT.double()),
    "not a stack": lambda ops: ops.linear(X, STACKS[0]),
    "do not fit each other": lambda ops: ops.mlp(X, WEIGHT, WEIGHT, "gelu_tanh"),
    "equally wide": lambda ops: ops.linear(X, Mixed((WEIGHT, WEIGHT[:, :16]))),
    "silu or gelu_tanh": lambda ops: ops.gate(X, "relu"),
    "cap must be positive": lambda ops: ops.logits(X, WEIGHT, 0),
    "bias must": lambda ops: ops.store(X, HEADS._replace(bias=torch.ones(31)), pages()),
    "top_k": lambda ops: ops.route(X, WEIGHT, torch.ones(8), 9),
    "expert 3 is out": lambda ops: ops.experts(
        X, Routes(torch.tensor([[0], [3]]), torch.ones(2, 1)), *STACKS, "gelu_tanh"
    ),
    "expert -2 is out": lambda ops: ops.experts(
        X, Routes(torch.tensor([[0], [-2]]), torch.ones(2, 1)), *STACKS, "gelu_tanh"
    ),
    "a gain must": lambda ops: ops.norm(X, Reader(torch.ones(31), WEIGHT)),
    "page 2 is out": lambda ops: ops.store(X, HEADS, pages(table=(0, 2))),
    "page -1 is out": lambda ops: ops.attend(X.view(2, 4, 8), pages(table=(-1, 1)), True, WEIGHT),
    "does not fit in its page table": lambda ops: ops.store(X, HEADS, pages(length=7)),
    "keys must be contiguous": lambda ops: ops.store(X, HEADS, pages(keys=torch.zeros(2, 4, 1, 16)[..., ::2])),
    "does not fit the heads": lambda ops: ops.store(X[:, :8], HEADS, pages()),
    "temperature must": lambda ops: ops.predict(X, WEIGHT, 30, torch.ones(1), torch.ones(2)),
    "probabilities must": lambda ops: ops.expect(X, WEIGHT),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments_are_refused(ops, message):
    with pytest.raises((ValueError, IndexError), match=message):
        MISTAKES[message](ops)


def test_strided_inputs(ops):
    x, weight = torch.randn(64, 10).T[::2], torch.randn(64, 9).T
    torch.testing.assert_close(ops.linear(x, weight), x @ weight.T, atol=1e-4, rtol=0)


def test_several_python_threads_at_once(ops):
    inputs, weight = torch.randn(16, 40, 256), ops.prepare(pack(torch.randn(512, 256), "q8_0"), "dense")
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: ops.linear(x, weight), inputs))
    assert all(torch.equal(out, ops.linear(x, weight)) for x, out in zip(inputs, together, strict=True))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_threads_still_work_after_a_fork():
    done = python("""
import os, signal, torch
from sfumato.ops.cpu import CpuOps
torch.set_num_threads(2)
ops, x = CpuOps(torch.device("cpu"), torch.float32, 1e-6), torch.randn(256, 256)
before = ops.linear(x, x).numpy()
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if (ops.linear(x, x).numpy() == before).all() else 1)
print(os.wait()[1])
""")
    assert done.stdout == "0\n"
