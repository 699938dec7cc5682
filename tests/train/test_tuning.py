"""`sfumato train`, on a tiny random model."""

import copy
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sfumato
from sfumato.checkpoint import write
from sfumato.errors import DataError
from sfumato.train.frozen import frozen_linear
from sfumato.train.ops import TrainingOps
from sfumato.train.tune.run import tune
from sfumato.train.tune.settings import Tuning

STATE = "training/state.safetensors"
LONG = "the quick brown foxy"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    rows = [{"prompt": "q" * (1 + n % 7) + str(n), "response": "ab"[n % 2] * (1 + n % 13)} for n in range(40)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def train(tiny, data, tmp_path):
    def run(name="out", **options):
        run.lines = []
        defaults = {"data": data, "model": str(tiny), "device": "cpu", "steps": 3, "batch": 4, "learning_rate": 1e-3}
        tune(Tuning(out=tmp_path / name, **defaults | options), run.lines.append)
        return tmp_path / name

    return run


def assert_same_state(one, two, exactly=False):
    """Adam divides by a gradient's size, so where that is nearly zero, rounding decides a weight's step."""
    one, two = load_file(one / STATE), load_file(two / STATE)
    assert one.keys() == two.keys()
    for name in one:
        if exactly:
            torch.testing.assert_close(one[name], two[name], atol=0, rtol=0, equal_nan=True)
        else:
            apart = (one[name] - two[name]).nan_to_num().norm()
            assert apart <= 2e-3 * one[name].nan_to_num().norm(), name


def test_our_adapter_loads_in_peft_with_the_same_logits(train, tiny, oracle):
    from peft import PeftModel

    out, prompt, canvas = train(learning_rate=0.01), list(range(130, 160)), list(range(200, 208))
    inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([canvas])}
    with warnings.catch_warnings(action="error", category=UserWarning):
        theirs = PeftModel.from_pretrained(copy.deepcopy(oracle), out)(**inputs).logits[0]
    ours = sfumato.load(tiny, device="cpu", adapter=out).logits(prompt, canvas)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
    assert (theirs - oracle(**inputs).logits[0]).abs().max() > 0.1

    table = [line.split(",") for line in (out / "loss.csv").read_text().splitlines()]
    assert [(row[0], bool(row[2])) for row in table[1:]] == [("1", False), ("2", False), ("3", True)]
    labels = set(ElementTree.parse(out / "loss.svg").getroot().itertext())
    assert {f"training {float(table[-1][1]):.3g}", f"validation {float(table[-1][2]):.3g}"} <= labels
    assert "38 examples, and 2 to validate" in train.lines[0] and "validation" in train.lines[-2]


def test_without_matplotlib_training_goes_on_and_says_so_once(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    out = train(save_seconds=0)
    assert sum("left out loss.svg, which needs matplotlib" in line for line in train.lines) == 1
    assert len((out / "loss.csv").read_text().splitlines()) == 4 and not (out / "loss.svg").exists()


def test_a_reply_of_several_canvases_is_learned_and_then_distilled(train, tmp_path):
    (path := tmp_path / "one.csv").write_text(f"prompt,response\ngo,{LONG}\n")
    out = train(data=path, from_scratch=True, steps=100, batch=8, learning_rate=0.004, response_only=True)
    for mode in ("diffusion", "causal"):
        reply = sfumato.load(out, device="cpu").generate("go", 60, seed=0, mode=mode, temperature=0)
        assert (reply.text, reply.finish_reason) == (LONG, "stop")
    train("distilled", data=path, model=str(out), distill=True, steps=1, learning_rate=1e-9)
    assert "100% of runs kept" in train.lines[-2]
    train("random", distill=True, steps=1)
    assert " 0% of runs kept" in train.lines[-2]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 0}, {"distill": True, "steps": 1}])
def test_micro_batches_and_recomputation_change_nothing(train, options):
    assert_same_state(train("one", **options), train("two", micro_batch=1, gradient_checkpointing=True, **options))


def test_a_packed_base_learns_as_its_unpacked_values_would(train, tiny, tmp_path, monkeypatch):
    from sfumato.models import open_checkpoint, slots
    from sfumato.models.diffusion_gemma import write_checkpoint
    from sfumato.quant import RECIPES, pack, unpack

    source, recipe = open_checkpoint(tiny), RECIPES["q4_0"]
    tensors = {
        name: unpack(pack(source.read(name), recipe[slot.role]), torch.float32) if slot.role else source.read(name)
        for slot in slots(source.config)
        for name in slot.parts
    }
    write_checkpoint(tmp_path / "rounded", source.config, source.defaults.sampler, tensors, torch.float32)
    (tmp_path / "rounded/tokenizer.json").write_bytes((tiny / "tokenizer.json").read_bytes())
    plain = train("plain", model=str(tmp_path / "rounded"))
    monkeypatch.setattr(TrainingOps, "head_rows", lambda *_: 5)  # the loss in chunks
    assert_same_state(plain, train("packed", quantize="q4_0"))


def test_a_frozen_matrix_too_large_to_unpack_at_once():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(70_000, 64, generator=generator), torch.randn(3, 64, generator=generator).requires_grad_()
    ours, theirs = frozen_linear(x, weight), x @ weight.T
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(out.square().mean(), x) for out in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("options", "writes"), [({}, (1, 2, 4, 8, 14)), ({"lora_rank": 0}, (11,))])
def test_a_run_killed_at_any_write_resumes_to_the_same_result(train, monkeypatch, options, writes):
    whole, replace = train("whole", **options), Path.replace
    for last in writes:
        count = iter(range(1, 100))

        def dying(partial, target, last=last, count=count):
            if next(count) == last:
                partial.with_name(f"{target.name}.0123abcd.partial").write_bytes(b"half")
                raise KeyboardInterrupt
            return replace(partial, target)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(write.Path, "replace", dying)
            train(str(last), save_seconds=0, **options)
        out = train(str(last), resume=True, **options)
        assert_same_state(whole, out, exactly=True)
        assert {p.name: p.read_bytes() for p in out.glob("*.*")} == {p.name: p.read_bytes() for p in whole.glob("*.*")}


@pytest.mark.parametrize("options", [{}, {"lora_rank": 0, "micro_batch": 1, "distill": True, "steps": 2}])
def test_two_processes_give_what_one_gives_with_the_doubled_batch(train, tiny, data, tmp_path, options):
    given = {"data": data, "out": tmp_path / "two", "model": tiny, "device": "cpu", "batch": 2, "learning_rate": 1e-3}
    flags = [
        f"--{k.replace('_', '-')}" + ("" if v is True else f"={v}") for k, v in (given | {"steps": 3} | options).items()
    ]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*torchrun, "-m", "sfumato", "train", "--gradient-checkpointing", *flags]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and done.stderr.count("on 2 processes") == 1, done.stderr
    assert_same_state(train("one", **options), tmp_path / "two")
    train("two", resume=True, **options | {"steps": 4})  # whatever the number of processes
    assert "resuming after step" in train.lines[1]


def test_an_adapter_can_be_trained_further(train):
    first = train("first", lora_rank=2)
    second = train("second", adapter=str(first), steps=1, learning_rate=1e-9)
    torch.testing.assert_close(*(load_file(out / "adapter_model.safetensors") for out in (first, second)))
    with pytest.raises(sfumato.OptionError, match="has rank 2, not"):
        train("third", adapter=str(first), lora_rank=4)


def test_nothing_is_overwritten_or_resumed_with_other_settings(train, tiny, tmp_path):
    before = (train() / STATE).read_bytes()
    (other := tmp_path / "other.jsonl").write_text('{"text": "plain words"}')
    for options, message in [
        ({}, "holds a run already"),
        ({"resume": True, "seed": 1}, "from a run with"),
        ({"resume": True, "batch": 8}, "whole batch of 4, not 8"),
        ({"resume": True, "data": other}, "examples of digest"),
        ({"resume": True, "lora_rank": 4}, "trained weights"),
        ({"resume": True, "steps": 2}, "more than --steps"),
        ({"name": tiny, "resume": True}, "holds other files"),
        ({"name": other}, "is a file"),
        ({"name": "new", "batch": 3}, "must be even"),
        ({"name": "new", "lora_rank": 0, "quantize": "q4_0"}, "is for LoRA"),
    ]:
        with pytest.raises(sfumato.SfumatoError, match=message):
            train(**options)
    assert (tmp_path / "out" / STATE).read_bytes() == before and not (tmp_path / "new").exists()


def test_a_row_that_is_too_long_is_named_before_training(train, tmp_path):
    with pytest.raises(DataError, match=r"rows.jsonl, line 7: it has 32 tokens"):
        train(max_length=31)
    assert not (tmp_path / "out").exists()


def test_unused_columns_are_named_before_the_model_is_opened(train, tmp_path):
    (path := tmp_path / "more.csv").write_text("prompt,response,schema,source\na,b,{},web\nc,d,,web\n")
    (held := tmp_path / "held.jsonl").write_text('{"text": "a", "url": "b"}')
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(sfumato.CheckpointError):
        train(data=path, validation=held, model=str(empty))
    assert train.lines == [f"{path}: not used: 'source', 'schema' (in 1 of 2 rows)", f"{held}: not used: 'url'"]


def test_a_run_that_read_its_rows_literally_resumes_on_the_same_examples(train, tmp_path):
    """Such a state has no version of the layouts."""
    (path := tmp_path / "labelled.jsonl").write_text('{"text": "torn spine"}')
    out = train(data=path, steps=1)
    with safe_open(out / STATE, "pt") as state:
        header = state.metadata()
    run = {key: value for key, value in json.loads(header["run"]).items() if key != "layouts of version"}
    save_file(load_file(out / STATE), tmp_path / "state", header | {"run": json.dumps(run)})
    path.write_text('{"text": "torn spine", "label": "damage"}')
    with pytest.raises(sfumato.CheckpointError, match="examples of digest"):
        train(data=path, steps=2, resume=True)
    (tmp_path / "state").replace(out / STATE)
    for steps in (2, 3):
        train(data=path, steps=steps, resume=True)
        assert "not used: 'label'" in train.lines[0] and f"resuming after step {steps - 1}" in train.lines


def test_too_little_memory_is_found_before_loading(train, monkeypatch):
    monkeypatch.setenv("SFUMATO_MEMORY_GIB", "0.001")
    with pytest.raises(sfumato.OptionError, match="use LoRA, or more GPUs"):
        train(lora_rank=0)
