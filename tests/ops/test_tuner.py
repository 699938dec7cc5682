"""`sfumato tune`, end to end in Triton's interpreter. A script stands in for the clock, to fix the winners."""

import json

import pytest
import torch
from tiny import tiny_checkpoint, tiny_model

import sfumato
from sfumato.cli.app import execute
from sfumato.loading.memory import planning

pytest.importorskip("triton")
import triton

from sfumato.bench import timers, tuner
from sfumato.ops.triton import candidates, matmul, tuning
from sfumato.ops.triton.card import Card

pytestmark = [
    pytest.mark.usefixtures("quick_interpreter"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="on a card, benchmarks/gpu.py runs the tuner"),
]
INT8 = candidates.INT8_MATMULS["dense", "token"][0]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_experts": 3}
    return tiny_checkpoint(tmp_path_factory.mktemp("small"), tiny_model(**shape))


@pytest.fixture
def tune(model, tmp_path, monkeypatch, capsys):
    """The last candidate is the quickest, then the first. Most tests need only the first two cases."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        timers.Timer, "compare", lambda self, calls, _: [*[4, 3, *[5] * len(calls)][: len(calls) - 1], 2]
    )
    cases = tuner.Tuner._cases

    def run(*options, count=2):
        monkeypatch.setattr(tuner.Tuner, "_cases", lambda self: list(cases(self))[:count])
        status = execute(["tune", "--model", str(model), "--device", "cpu", "--quantize", "q4_0", *options])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def load(model, monkeypatch):
    from sfumato.ops import triton as backend

    every = backend.cases_for
    monkeypatch.setattr(backend, "cases_for", lambda *given: [case for case in every(*given) if case.op == "linear"])
    return lambda **options: sfumato.load(model, "cpu", backend="triton", quantize="q4_0", **options)


def tuned(llm):
    return llm.engine.runner.model.ops.card.tuned


def test_the_winners_are_stored_and_loading_uses_them(tune, load, model):
    assert not tuned(load())
    status, out, _ = tune(count=None)
    llm = load()
    assert status == 0 and f"{len(tuned(llm))} of {len(tuned(llm))} kernels" in out and "int8" in out
    assert {job for job, *_ in tuned(llm)} >= {"widen", "gated", "down", "experts_gated", "logits", "attend_256"}
    assert tuned(llm)["widen", "q8_0", "token"] == INT8
    exact = sfumato.load(model, "cpu", backend="reference", quantize="q4_0").logits([5, 6, 7], list(range(8)))
    assert 1e-4 < (llm.logits([5, 6, 7], list(range(8))) - exact).norm() / exact.norm() < 0.1


def test_another_compiler_number_type_or_source_does_not_use_them(tune, load, monkeypatch, tmp_path):
    tune()
    assert tuned(load()) and not tuned(load(dtype="bfloat16"))
    with monkeypatch.context() as patch:
        patch.setattr(triton, "__version__", "9.0.0")
        assert not tuned(load())
    monkeypatch.setattr(tuning, "__file__", str(tmp_path / "tuning.py"))
    assert not tuned(load())


def test_a_small_gain_keeps_the_default(tune, load, monkeypatch):
    monkeypatch.setattr(timers.Timer, "compare", lambda self, calls, _: [1.02] + [1] * (len(calls) - 1))
    assert "stays" in tune()[1] and not tuned(load())


def test_a_winner_that_is_wrong_gives_way_to_the_next(tune, load, monkeypatch):
    right = matmul.as_int8
    monkeypatch.setattr(matmul, "as_int8", lambda card, x, reader: right(card, 1.1 * x, reader))
    assert "int8" in (err := tune()[2]) and "disagrees" in err
    assert set(tuned(load()).values()) == {candidates.MATMULS["dense", "token"][0]}


def test_a_candidate_that_does_not_compile_is_left_out(tune, load, monkeypatch):
    monkeypatch.setattr(matmul, "as_int8", lambda *_: 1 / 0)
    assert tune(count=1)[0] == 0 and [tile.int8 for tile in tuned(load()).values()] == [False]


def test_a_tuned_kernel_that_fails_at_load_gives_way_to_the_default(tune, load, monkeypatch):
    tune()
    monkeypatch.setattr(matmul, "as_int8", lambda *_: 1 / 0)
    with pytest.warns(sfumato.FallbackWarning, match="linear runs untuned"):
        llm = load()
    assert (tuned(llm), llm.fallbacks) == ({}, [])


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (RuntimeError("illegal address"), 1)])
def test_it_goes_on_from_an_interruption_and_past_a_crash(tune, load, monkeypatch, failure, status):
    launch = Card.launch

    def failing(card, *inputs, **options):
        if card.tuned.get(("gated", "q8_0", "token")) == INT8 and not card.compile_only:
            raise failure
        launch(card, *inputs, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Card, "launch", failing)
        patch.setattr(tuner.Tuner, "_still_works", lambda self: False)
        assert tune(count=5)[0] == status
    assert ("widen", "q8_0", "token") in tuned(load())
    status_after, out, _ = tune(count=5)
    assert status_after == 0 and "widen" not in out
    assert tuned(load())["gated", "q8_0", "token"].int8 == (status == 130)
    assert "widen" in tune("--again")[1]


def test_ctrl_c_while_timing_blames_no_candidate(tune, monkeypatch, tmp_path):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(timers.Timer, "compare", interrupted)
    assert tune(count=1)[0] == 130
    assert json.loads(next(tmp_path.glob("sfumato/*")).read_text())["started"] == []


def test_it_stops_in_time_and_says_so(tune, monkeypatch):
    monkeypatch.setattr("sfumato.cli.commands.tune._SECONDS", 0)
    first, second = (tune(count=5)[1] for _ in range(2))
    assert "run it again" in first and "1 of 1 kernels" in first and "2 of 2 kernels" in second


@pytest.mark.parametrize("content", ["", "[]", "\udcff", json.dumps({"choices": {"widen/q8_0/token": [7] * 7}})])
def test_a_damaged_file_is_named_and_written_anew(tune, load, tmp_path, content):
    tune(count=1)
    (file,) = tmp_path.glob("sfumato/*")
    file.write_text(content, errors="surrogateescape")
    with pytest.warns(sfumato.FallbackWarning, match=f"{file.name} is damaged"):
        assert not tuned(load())
    assert tune(count=1)[0] == 0 and tuned(load())


def test_a_small_card_tunes_its_copies_first(tune, monkeypatch):
    real = planning._plan
    monkeypatch.setattr(planning, "_plan", lambda *given: real(*given[:-2], 1, given[-1]))
    lines = tune(count=1)[1].splitlines()
    assert "fetch" in lines[1] and "cpu_experts" in lines[2]


def test_without_a_gpu_it_says_so(capsys):
    assert execute(["tune"]) == 1 and "no NVIDIA GPU" in capsys.readouterr().err
    assert execute(["tune", "--device", "cpu"]) == 1 and "too large" in capsys.readouterr().err
