import json
import lzma
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from tiny import tiny_checkpoint, tiny_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

HUB_VARIABLES = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "HUGGING"))}
OWN_HUB_VARIABLES = json.loads(os.environ.setdefault("TESTS_OWN_HUB", json.dumps(HUB_VARIABLES)))  # workers inherit it
# No test may find a model that the developer has pulled, use their token, or reach the Hub.
for name in HUB_VARIABLES:
    del os.environ[name]
EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": EMPTY_CACHE.name, "HF_HUB_OFFLINE": "1"}

RELEASE = Path(__file__).resolve().parents[2] / "shared"
NO_RELEASE = "the released model's metadata is not beside the checkout"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks something it could have had")


def _failed_if_skipped(report, config):
    """The release's metadata is no part of the project, and no installation supplies it."""
    if report.skipped and config.getoption("--no-skips") and NO_RELEASE not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a small trained Llama, downloaded once (270 MB) to the developer's own Hugging Face cache."""
    program = "import sys, huggingface_hub as h\nfor name in sys.argv[2:]: print(h.hf_hub_download(sys.argv[1], name))"
    files = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | OWN_HUB_VARIABLES
    result = subprocess.run([sys.executable, "-c", program, SMOLLM2, *files], env=own, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {result.stderr.strip().splitlines()[-1]}")
    return Path(result.stdout.strip().splitlines()[-1]).parent


@pytest.fixture(scope="session")
def release():
    """The folder with the released model's metadata (`checkpoint/`) and recordings of it (`traces/`)."""
    if not (RELEASE / "checkpoint").is_dir():
        pytest.skip(NO_RELEASE)
    return RELEASE


@pytest.fixture(scope="session")
def real_tokenizer_file(release, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_bytes(lzma.decompress((release / "checkpoint" / "tokenizer.json.xz").read_bytes()))
    return path


@pytest.fixture(scope="session")
def oracle():
    """A tiny random model in transformers."""
    return tiny_model()


@pytest.fixture(scope="session")
def tiny(oracle, tmp_path_factory):
    """The folder that holds `oracle`. Copy it before changing it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), oracle)


@pytest.fixture(scope="module")
def quick_interpreter():
    """Triton's interpreter patches its language anew at each call within a kernel. Once a launch is enough."""
    if not pytest.importorskip("triton").__version__.startswith("3.6."):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", once)
        patch.setattr(interpreter.GridExecutor, "__call__", lambda *a, **k: patched.clear() or launch(*a, **k))
        yield
