import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from sfumato.checkpoint import MINI
from sfumato.ops.cpu import CpuOps


@pytest.fixture
def deep(invoke):
    def run(model):
        result = invoke("doctor", "--deep", "--json", "--device", "cpu", "--model", model)
        report = json.loads(result.out)
        assert result.status == (not report["ok"]) == bool(report["deep"]["failures"])
        return report["deep"]

    return run


def swapped(source, folder, pattern, one, other):
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    one, other = (next(name for name in tensors if name.endswith(pattern.format(n))) for n in (one, other))
    save_file(tensors | {one: tensors[other], other: tensors[one]}, folder / "model.safetensors")
    return folder


def test_mini(invoke, deep, tmp_path):
    result = invoke("doctor", "--deep", "--model", "mini")
    assert result.status == 0 and result.out.count("5 of 5 answers are right") == 3
    assert all(words in result.out for words in ("ms a step", "on a denoising pass", "deep check  passed"))
    assert deep(swapped(MINI, tmp_path / "copy", "layers.{}.experts.down_proj", 3, 4))["failures"]


def test_smollm2(deep, smollm2, tmp_path):
    sound = deep(smollm2)
    assert not sound["failures"] and sound["summed_files"] == 1
    assert deep(swapped(smollm2, tmp_path / "copy", "layers.{}.mlp.down_proj.weight", 5, 21))["failures"]


def test_a_kernel_that_is_wrong_only_on_the_real_weights(deep, monkeypatch):
    logits, vocab = CpuOps.logits, json.loads((MINI / "config.json").read_text())["text_config"]["vocab_size"]

    def flat(self, *args):
        right = logits(self, *args)
        return right * 0.1 if right.shape[1] == vocab and len(right) > 20 else right

    monkeypatch.setattr(CpuOps, "logits", flat)
    assert "cpu and reference differ" in " ".join(deep("mini")["failures"])
