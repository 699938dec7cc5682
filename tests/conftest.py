import lzma
import os
import tempfile
from pathlib import Path

import pytest
import torch
from tiny import tiny_checkpoint, tiny_model

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

# No test may find a model that the developer has pulled, use their token, or reach the Hub.
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_"))]:
    del os.environ[name]
EMPTY_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": EMPTY_CACHE.name, "HF_HUB_OFFLINE": "1"}

RELEASE = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def release():
    """The folder with the released model's metadata (`checkpoint/`) and recordings of it (`traces/`)."""
    if not (RELEASE / "checkpoint").is_dir():
        pytest.skip("the released model's metadata is not beside the checkout")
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
