"""`sfumato pull` and loading by repository name, with the real client against a small hub on loopback."""

import io
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import gguf as gguf_py
import huggingface_hub
import numpy as np
import pytest
import seeing
import torch
from gemmas import assistant, gemma, write_gemma_gguf
from ggufs import Type, as_in_pr_24427, finish, set_keys, tensors_for, writer_for
from huggingface_hub import constants
from llamas import named_model
from masked import saved, twin
from mock_hub import GGUFS, files_of, found, refusal
from safetensors.torch import load, load_file, save

import sfumato
from sfumato.checkpoint.hub import REAL_MODEL, RELEASES, Name, cached, default_model, look_up
from sfumato.checkpoint.hub.cache import COMPANIONS
from sfumato.cli.app import execute
from sfumato.loading.find import find
from sfumato.models import FAMILIES, open_checkpoint
from sfumato.models.diffusion_gemma.folder import VISION


def logits(model):
    return sfumato.load(model, device="cpu", backend="reference").logits([5, 6, 7], list(range(8)))


def test_a_repository_is_downloaded_once_into_the_standard_cache(hub, tiny):
    assert torch.equal(logits("owner/tiny"), logits(tiny))
    assert not any(path.endswith((".bin", "old.safetensors")) for path, _, _ in hub.asked)
    hub.asked.clear()
    assert torch.equal(logits("owner/tiny"), logits(tiny)) and not hub.asked
    theirs = huggingface_hub.hf_hub_download("owner/tiny", "config.json", local_files_only=True)
    assert theirs == str(found("owner/tiny") / "config.json") and os.path.islink(theirs)
    assert not huggingface_hub.scan_cache_dir().warnings


def test_one_gguf_is_chosen_by_its_tag(hub):
    assert "with one of Q4_K_M, Q8_0" in refusal(found, GGUFS)
    assert "has no Q6_K file" in refusal(found, f"{GGUFS}:Q6_K")
    assert "has no GGUF files" in refusal(found, "owner/tiny:Q8_0")
    assert "sfumato pull Q4_K_M" in refusal(found, "q4_k_m") and not hub.cache.exists()
    assert logits(f"{GGUFS}:q4_k_m").isfinite().all()
    assert [path.name for path in hub.cache.glob("*/snapshots/*/*")] == ["m-Q4_K_M.gguf"]
    hub.asked.clear()
    assert found(GGUFS) == found(f"{GGUFS}:Q4_K_M") == found("Q4_K_M") and not hub.asked


def test_a_llamas_gguf_is_chosen_by_its_tag(hub, tmp_path):
    writer, rng = gguf_py.GGUFWriter(tmp_path / "llama.gguf", "llama"), np.random.default_rng(0)
    sizes = {"block_count": 1, "context_length": 512, "embedding_length": 64, "feed_forward_length": 64}
    for key, size in (sizes | {"attention.head_count": 1, "attention.head_count_kv": 1}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name in ("token_embd", *(f"blk.0.{one}" for one in matrices)):
        kind = gguf_py.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", gguf_py.quantize(rng.random((64, 64), "f"), kind), raw_dtype=kind)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(64, "f"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    content = (tmp_path / "llama.gguf").read_bytes()
    hub.repositories["owner/llama"] = {"Llama-1B.Q4_K_M.gguf": content, "Llama-1B.Q4_K_S.gguf": b"another"}
    path = found("owner/llama:Q4_K_M")
    assert list(hub.cache.glob("*/snapshots/*/*")) == [path] and path.read_bytes() == content
    assert open_checkpoint(path).config.hidden == 64


def test_of_a_llamas_repository_only_what_is_needed_is_fetched(hub, run, tiny, tmp_path):
    named_model("qwen2").save_pretrained(tmp_path / "qwen")
    needed = dict.fromkeys(COMPANIONS, b"{}") | files_of(tmp_path / "qwen")
    needed["tokenizer.json"] = (tiny / "tokenizer.json").read_bytes()
    others = ("onnx/model.onnx", "onnx/config.json", "runs/events.out", "training_args.bin", "vocab.json", "README.md")
    hub.repositories["owner/llama"] = needed | dict.fromkeys(others, b"{}")
    run("owner/llama")
    assert files_of(found()) == needed and not any(path.endswith(others) for path, _, _ in hub.asked)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_cached_copy_gets_its_template_from_its_own_commit(hub, monkeypatch, file):
    content = b'{"chat_template": "Hi"}'
    hub.repositories["owner/tiny"][file] = content
    snapshot, sent = found("owner/tiny"), hub.sent
    (snapshot / file).resolve().unlink()
    shutil.rmtree(snapshot.parents[1] / ".no_exist")  # as another program would have left it
    hub.commit = "2" * 40
    with monkeypatch.context() as patch, pytest.warns(sfumato.FallbackWarning, match=f"{file}.*HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert found("owner/tiny") == snapshot
    assert found("owner/tiny") == snapshot and (snapshot / file).read_bytes() == content and hub.sent == sent
    hub.asked.clear()
    assert found("owner/tiny") == snapshot and not hub.asked


def test_every_part_of_a_split_gguf_is_needed(hub):
    content, names = hub.repositories[GGUFS]["m-Q8_0.gguf"], [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.repositories["owner/split"] = {names[0]: content}
    assert f"has no {names[1]}" in refusal(found, "owner/split")
    hub.repositories["owner/split"][names[1]] = content + bytes(32)
    second = found("owner/split").parents[1] / names[1]
    second.unlink()
    assert found("owner/split:Q8_0").read_bytes() == content and second.exists()


def test_a_model_is_seen_before_its_weights_are_fetched(hub, tiny, tmp_path):
    def refuse(*seen):
        raise sfumato.OptionError(seen)

    (tmp_path / "mlx").write_bytes(hub.repositories["owner/mlx"]["model.safetensors"])
    text = sum(tensor.nbytes for name, tensor in load_file(tmp_path / "mlx").items() if not name.startswith(VISION))
    sizes = {"owner/tiny": None, "owner/mlx": text, f"{GGUFS}:Q8_0": len(hub.repositories[GGUFS]["m-Q8_0.gguf"])}
    for name, size in sizes.items():
        with pytest.raises(sfumato.OptionError) as caught:
            find(name, refuse)
        config, packed_bytes = caught.value.args[0]
        assert (config.hidden, config.experts, packed_bytes) == (64, 6, size)
    assert not hub.cache.exists()


@pytest.mark.parametrize(
    ("repository", "file", "change", "cause"),
    [
        ("owner/mlx", "config.json", lambda b: b.replace(b'"bits": 4', b'"bits": 3'), "owner/mlx/config.json: MLX's 3"),
        ("owner/mlx", "config.json", None, "owner/mlx has no config.json"),
        ("owner/mlx", "model.safetensors", lambda b: b[: len(b) // 2], "model.safetensors is damaged"),
        ("owner/mlx", "model.safetensors", None, "has no model.safetensors"),
        ("owner/tiny", "model.safetensors.index.json", lambda b: b.replace(b'"model-', b'"../model-'), "same folder"),
        (
            f"{GGUFS}:Q8_0",
            "m-Q8_0.gguf",
            lambda b: b.replace(b"diffusion-gemma", b"another-network"),
            "another-network",
        ),
        (f"{GGUFS}:Q8_0", "m-Q8_0.gguf", lambda b: b[:-100], "truncated"),
    ],
)
def test_a_wrong_repository_is_refused_before_anything_is_kept(hub, repository, file, change, cause):
    files = hub.repositories[Name.parse(repository).repository]
    content = files.pop(file)
    files |= {file: change(content)} if change else {}
    assert cause in refusal(found, repository) and not hub.cache.exists()


def test_a_listed_name_cannot_leave_the_cache(hub, tmp_path):
    hub.repositories["owner/out"] = {"../../../../m-Q8_0.gguf": hub.repositories[GGUFS]["m-Q8_0.gguf"]}
    assert "no GGUF files" in refusal(found, "owner/out:Q8_0")
    hub.commit = "..%2F.."
    assert "malformed" in refusal(found, "owner/tiny") and not list(tmp_path.iterdir())


def test_the_token_goes_to_the_hub_and_no_further(hub, monkeypatch):
    hub.token = "secret"
    assert "hf auth login" in refusal(found, "owner/tiny")
    assert "no such repository" in refusal(found, "owner/absent")
    monkeypatch.setenv("HF_TOKEN", "secret")
    found("owner/tiny")
    assert {token for path, _, token in hub.asked if path.startswith("/blob/")} == {None}


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(hub, ranges):
    shards = {name: content for name, content in hub.repositories["owner/tiny"].items() if "-of-" in name}
    hub.ranges = ranges
    download = look_up(Name("owner/tiny"), FAMILIES)
    hub.sent, hub.budget = 0, len(shards[min(shards)]) + 1000
    assert "try again" in refusal(download.fetch) and cached(download.name) is None
    hub.budget = None
    assert all((download.fetch() / name).read_bytes() == content for name, content in shards.items())
    assert hub.sent == sum(map(len, shards.values())) + 1000 * (not ranges)


def test_a_large_file_comes_in_windows(hub):
    look_up(Name(GGUFS, "Q8_0"), FAMILIES).files[0].fetch(window=100_000)
    assert found(f"{GGUFS}:Q8_0").read_bytes() == hub.repositories[GGUFS]["m-Q8_0.gguf"]
    assert "bytes=100000-199999" in [span for _, span, _ in hub.asked]


def test_a_damaged_download_is_discarded(hub):
    hub.tamper = lambda content: content[:-1] + bytes([content[-1] ^ 1])
    assert "checksum" in refusal(found, f"{GGUFS}:Q8_0") and not list(hub.cache.glob("*/blobs/*"))


def test_without_symlinks_the_cache_holds_the_files(hub, monkeypatch, tiny):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True, raising=False)
    assert torch.equal(logits("owner/tiny"), logits(tiny)) and not list(hub.cache.glob("*/blobs/*"))


def test_pull_says_what_it_will_do_first(hub, run, monkeypatch):
    said = run("--dry-run").out
    assert said.startswith("Q4_K_M, 16.8 GB") and "4-bit attention" in said and "sfumato quantize" in said
    assert all(release.short in run("--list").out for release in RELEASES[:1] + RELEASES[-1:])
    assert "there is no release" in refusal(run, "Q9")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "HF_HOME" in refusal(run) and not hub.cache.exists()


def test_pull_asks_only_on_a_terminal(hub, run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\nn\n"))
    assert "100%" in run("Q8_0").err
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert "Nothing was downloaded" in run("owner/tiny").out and found().name == "m-Q8_0.gguf"
    assert "Ready" in run("owner/tiny", "--yes").out


def test_pull_works_offline_with_what_is_cached(hub, run, monkeypatch):
    found(f"{GGUFS}:Q8_0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.asked.clear()
    assert "HF_HUB_OFFLINE" in run("Q8_0").err and found().name == "m-Q8_0.gguf"
    assert "HF_HUB_OFFLINE" in refusal(run, "owner/tiny") and not hub.asked and not hub.waits
    assert "16.5 GB" in run("mlx-4bit", "--dry-run").out


def test_an_update_is_for_pull_to_fetch(hub, run):
    run("owner/tiny")
    old = found()
    hub.commit = "2" * 40
    hub.repositories["owner/tiny"]["generation_config.json"] = b'{"t_max": 0.7}'
    assert found("owner/tiny") == old
    assert look_up(Name("owner/tiny"), FAMILIES).missing == 14
    run("owner/tiny")
    assert open_checkpoint(found("owner/tiny")).defaults.sampler.t_max == 0.7 and found() == found("owner/tiny") != old


def test_a_file_of_llama_cpps_second_branch_is_fetched(hub, oracle, tmp_path):
    path = finish(writer_for(tmp_path / "a.gguf", oracle), as_in_pr_24427(tensors_for(oracle)))
    hub.repositories["owner/second"] = {"m-F32.gguf": path.read_bytes()}
    assert found("owner/second").read_bytes() == path.read_bytes()


QUERY, GAIN = "blk.0.attn_q.weight", "model.decoder.norm.weight"


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({}, {QUERY: None}, f"lacks tensor {QUERY}"),
        ({}, {QUERY: [1]}, f"{QUERY} has shape"),
        ({}, {"blk.0.attn_sinks.weight": [1]}, "unexpected tensor blk.0.attn_sinks"),
        ({}, {"rope_freqs.weight": [1] * 8 + [8] * 24}, "other scaling"),
        ({"tokenizer.ggml.model": "llama"}, {}, "only 'gemma4' and 'gpt2'"),
        ({"tokenizer.ggml.eos_token_id": 512}, {}, "eos_token_id must be"),
        ({"diffusion.eb_t_min": 0.9}, {}, "t_min"),
        ({"split.count": 2}, {}, "one of 2 parts"),
    ],
)
def test_a_gguf_gets_the_same_refusal_on_the_hub_as_on_disk(hub, oracle, tmp_path, keys, tensors, cause):
    changed = tensors_for(oracle) | {name: one and (np.float32(one), Type.F32) for name, one in tensors.items()}
    writer = set_keys(writer_for(tmp_path / "m.gguf", oracle), keys)
    path = finish(writer, {name: one for name, one in changed.items() if one})
    hub.repositories["owner/wrong"] = {"m.gguf": path.read_bytes()}
    on_disk = refusal(logits, path).replace(str(tmp_path), "owner/wrong")
    assert cause in on_disk and refusal(found, "owner/wrong") == on_disk and not hub.cache.exists()


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda b: save({n: t for n, t in load(b).items() if n != GAIN}), f"lacks tensor {GAIN}"),
        ("model.safetensors", lambda b: save(load(b) | {GAIN: torch.ones(3)}), "has shape [3]"),
        ("model.safetensors", lambda b: save(load(b) | {"extra": torch.ones(3)}), "unexpected tensor extra"),
        ("model.safetensors", lambda b: save(load(b) | {GAIN: torch.ones(64, dtype=torch.int8)}), "stored as I8"),
        ("model.safetensors", lambda b: b"\xff" * 64, "runs past"),
        ("generation_config.json", lambda b: b'{"t_min": 0.9}', "t_min"),
        ("tokenizer_config.json", lambda b: b"{", "tokenizer_config.json is damaged"),
    ],
)
def test_so_does_a_folder(hub, tiny, tmp_path, file, change, cause):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / file).write_bytes(change(files_of(folder).get(file)))
    hub.repositories["owner/wrong"] = files_of(folder)
    on_disk = refusal(logits, folder).replace(str(folder), "owner/wrong")
    assert cause in on_disk and refusal(found, "owner/wrong") == on_disk and not hub.cache.exists()


def test_a_wrong_tokenizer_is_refused_before_the_weights(hub):
    hub.repositories["owner/tiny"]["tokenizer.json"] = b"{}"
    assert "cannot read the tokenizer" in refusal(found, "owner/tiny")
    assert not list(hub.cache.glob("*/snapshots/*/*.safetensors"))


def test_the_command_is_killed_resumes_and_then_runs_offline(hub, tmp_path):
    """In processes of their own, which have only the standard variables to go by."""
    environment = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
    environment |= {"HOME": str(tmp_path / "home"), "PATH": os.defpath, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.path.dirname(sfumato.__path__[0])
    command = [sys.executable, "-m", "sfumato"]
    look_up(Name("owner/tiny"), FAMILIES)  # the command will read the same headers first
    hub.budget, hub.stall = 2 * hub.sent + 300_000, threading.Event()
    with subprocess.Popen([*command, "pull", "owner/tiny"], env=environment, stdin=subprocess.DEVNULL) as process:
        deadline = time.monotonic() + 50
        while not any(path.stat().st_size > 100_000 for path in hub.cache.glob("*/blobs/*.incomplete")):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    hub.stall.set()
    (partial,), hub.budget = hub.cache.glob("*/blobs/*.incomplete"), None
    kept = partial.stat().st_size
    subprocess.run([*command, "pull", "owner/tiny"], env=environment, stdin=subprocess.DEVNULL, check=True)
    assert any(span.startswith(f"bytes={kept}-") for _, span, _ in hub.asked if span)

    hub.asked.clear()
    arguments = [*command, "run", "Hi", "--max-tokens", "3", "--steps", "1", "--device", "cpu"]
    done = subprocess.run(arguments, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0 and "mini" not in done.stderr and not hub.asked


def test_a_model_and_its_drafter_in_one_repository(hub, tmp_path, capsys):
    write_gemma_gguf(tmp_path / "m-Q8_0.gguf", gemma("dense"), "q8_0")
    write_gemma_gguf(tmp_path / "mtp-m-Q8_0.gguf", assistant("dense"), "q8_0")
    hub.repositories["owner/both"] = {
        name: (tmp_path / name).read_bytes() for name in ("m-Q8_0.gguf", "mtp-m-Q8_0.gguf")
    }
    assert execute(["pull", "owner/both:mtp-m-Q8_0"]) == 0 and "It is a drafter" in capsys.readouterr().out
    assert default_model() is None and found("owner/both").name == "m-Q8_0.gguf"
    hub.asked.clear()
    with pytest.warns(sfumato.FallbackWarning, match="no tokenizer"):
        llm = sfumato.load("owner/both:Q8_0", "cpu", drafter="owner/both:Q8_0")
    assert llm.generate([5, 6], max_tokens=2).mode == "verified" and not hub.asked


def test_a_model_is_not_downloaded_as_a_drafter_nor_for_one_that_does_not_fit(hub, tmp_path):
    assert "is a model, not a drafter" in refusal(lambda: sfumato.load("mini", drafter="owner/tiny"))
    assistant("dense").save_pretrained(tmp_path / "drafter")
    assert "does not fit" in refusal(lambda: sfumato.load("owner/tiny", drafter=tmp_path / "drafter"))
    assert cached(Name("owner/tiny")) is None


def test_a_pickle_is_refused_before_it_is_downloaded_and_convert_fetches_it(hub, tmp_path):
    files = files_of(saved("sedd", tmp_path / "sedd"))
    torch.save(twin("sedd").tensors, pickle := io.BytesIO())
    hub.repositories["owner/sedd"] = {"config.json": files["config.json"], "pytorch_model.bin": pickle.getvalue()}
    assert "`sfumato convert owner/sedd NEW_FOLDER`" in refusal(found, "owner/sedd") and not hub.cache.exists()
    assert execute(["convert", "owner/sedd", str(tmp_path / "out")]) == 0
    assert open_checkpoint(tmp_path / "out").tensors == open_checkpoint(tmp_path / "sedd").tensors


def test_a_vocabulary_and_merges_are_fetched_where_there_is_no_tokenizer(hub, tmp_path):
    folder = saved("dream", tmp_path / "dream", chat=True)
    open_checkpoint(folder).tokenizer().model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "DreamTokenizer"}')
    hub.repositories["owner/dream"] = files_of(folder)
    assert open_checkpoint(found("owner/dream")).tokenizer().encode("the").tokens == ["the"]
    hub.asked.clear()
    assert found("owner/dream") and not hub.asked


def test_mdlm_borrows_gpt_2s_tokenizer(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("sfumato.models.masked.dit._GPT2_TOKENS", 300)
    folder = saved("mdlm", tmp_path / "mdlm", chat=True)
    tokenizer = (folder / "tokenizer.json").read_bytes()
    (folder / "tokenizer.json").unlink()
    assert f"or put its tokenizer.json in {folder}" in refusal(sfumato.load, folder)
    hub.repositories["openai-community/gpt2"] = {"tokenizer.json": tokenizer, "model.safetensors": b"not wanted"}
    assert sfumato.load(folder).prompt_ids("the") == [259]
    hub.asked.clear()
    assert sfumato.load(folder).tokenize("the") == [259] and not hub.asked


def test_pull_gives_a_gguf_its_tower(hub, run, tmp_path):
    folder = seeing.saved("diffusion", tmp_path / "original")
    assert execute(["quantize", str(folder), str(tmp_path / "m-Q8_0.gguf")]) == 0
    model, tower = ((tmp_path / name).read_bytes() for name in ("m-Q8_0.gguf", "mmproj-m-Q8_0.gguf"))
    hub.repositories |= {GGUFS: {"m-Q8_0.gguf": model}, "owner/own": {"m-Q8_0.gguf": model, "mmproj-F16.gguf": tower}}
    assert "will read text only" in run("Q8_0").err
    hub.repositories[REAL_MODEL] = files_of(folder)
    for name in ("Q8_0", "owner/own"):
        run(name, "--no-vision")
        assert not sfumato.load(name).processor.sees
        run(name)
        assert next(found(name).parent.glob("mmproj*")).read_bytes() == tower and sfumato.load(name).processor.sees
    assert not list(hub.cache.glob("models--google*/blobs/*")) and not huggingface_hub.scan_cache_dir().warnings
