"""`sfumato models`, over the mock Hub."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from mock_hub import GGUFS, found

from sfumato.cli.app import execute


@pytest.fixture
def models(hub, capsys):
    def run(*args, status=0):
        capsys.readouterr()
        assert execute(["models", *map(str, args or ["--json", "--device", "cpu"])]) == status
        out, err = capsys.readouterr()
        return out + err if args else {one.pop("name"): one for one in json.loads(out)}

    for name in ("owner/tiny", f"{GGUFS}:Q8_0", f"{GGUFS}:Q4_K_M"):
        assert execute(["pull", name, "--no-vision"]) == 0
    other = hub.cache / "models--other--bert" / "snapshots" / ("2" * 40)
    other.mkdir(parents=True)
    (other / "config.json").write_text('{"model_type": "bert"}')
    (other / "model.safetensors").write_text("theirs")
    return run


def on_disk(hub):
    return sum(path.stat().st_size for path in hub.cache.glob("*/blobs/*"))


def test_list_default_and_remove(hub, models):
    listed, before = models(), on_disk(hub)
    _, tiny, q8, q4 = listed
    assert [one["default"] for one in listed.values()] == [False, True, False, False] and tiny == "owner/tiny"
    assert all(one["context"] and one["status"].startswith("fits") for one in listed.values())
    assert "several files" in models("rm", GGUFS, "--yes", status=1)
    assert "--yes" in models("rm", "Q8_0", status=1) and "not downloaded" in models("rm", "a/b", "-y", status=1)
    assert q8 in models("default", "q8_0") and str(found()) == listed[q8]["path"]
    assert "the default is now owner/tiny" in models("rm", q8, "--yes")
    assert list(models()) == ["mini", tiny, q4] and before - on_disk(hub) == listed[q8]["bytes"]
    models("rm", tiny, "-y")
    assert "the default is now mini" in models("rm", GGUFS, "-y") and list(models()) == ["mini"]
    assert on_disk(hub) == 0 and list(hub.cache.glob("*bert/snapshots/*/model.safetensors"))


def test_a_folder_of_ones_own(models, tiny, tmp_path):
    models("default", own := shutil.copytree(tiny, tmp_path / "my model"))
    assert found() == own and models()[str(own)]["default"]
    assert "as they were" in models("rm", own) and (own / "config.json").exists() and found() != own
    models("default", own)
    shutil.rmtree(own)
    assert "missing" in models()[str(own)]["status"]


def test_the_shell_completes_a_name_without_torch(hub, models):
    program = "import sys, atexit, sfumato.cli as c; atexit.register(lambda: print('torch' in sys.modules)); c.main()"
    asked = {"_SFUMATO_COMPLETE": "complete_bash", "COMP_WORDS": "sfumato run --model ow", "COMP_CWORD": "3"}
    environment = os.environ | asked | {"HF_HUB_CACHE": str(hub.cache)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["owner/tiny", "False"], result.stderr
