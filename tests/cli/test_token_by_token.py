"""The command line with a model that has no canvas: SmolLM2's trained weights."""

import json
import re

import pytest

import sfumato
from sfumato.cli.options import ModelOptions

QUESTION, SHORT = "What is the capital of France?", ["--max-tokens", 8, "--temperature", 0]


@pytest.fixture(scope="module")
def llm(smollm2):
    return sfumato.load(smollm2, device="cpu", context=512)


@pytest.fixture(autouse=True)
def loaded(llm, monkeypatch):
    monkeypatch.setattr(ModelOptions, "load", lambda self: llm)


def test_a_terminal_shows_each_token_and_no_steps(watch):
    result = watch("run", QUESTION, *SHORT)
    answer, bodies = "The capital of France is Paris.", [frame.rpartition("\n")[0] for frame in result.frames]
    assert all(answer.startswith(body) for body in bodies) and len(set(bodies)) == 8
    assert re.fullmatch(rf"{answer}\n7 tokens · \S+ tokens/s · causal · \w+ back end", result.last)


def test_a_trace_names_the_mode_that_ran(invoke, tmp_path):
    assert "Paris" in invoke("run", QUESTION, *SHORT, "--trace", tmp_path / "t").out
    assert json.loads((tmp_path / "t").read_text().splitlines()[0])["mode"] == "causal"
    result = invoke("analyze", tmp_path / "t")
    assert result.status == 1 and "nothing to analyze" in result.err


@pytest.mark.parametrize("flags", [[], ["--mode", "all"]])
def test_eval_runs_what_the_model_can(invoke, tmp_path, flags):
    (tmp_path / "rows.csv").write_text(f"prompt,response\n{QUESTION},The capital of France is Paris.\n")
    result = invoke("eval", "edit", "think", "--cases", 1, "--data", tmp_path / "rows.csv", *flags)
    header, _, row = result.out.splitlines()
    assert "steps" not in header and re.match(r"\| data +\| causal +\| +1 \| +100.0%", row)
    assert result.err == "sfumato: this model has no canvas and no thinking, so it cannot run edit, think\n"


@pytest.mark.parametrize(
    "args",
    ["run Hi --steps 2", "fill - --hole a", "edit - x", "decide a --ask b", "eval other --mode diffusion", "eval edit"],
)
def test_what_needs_a_canvas_is_refused_in_one_line(invoke, args):
    result = invoke(*args.split(), stdin=b"a" * ("-" in args.split()))
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1) and "canvas" in result.err
