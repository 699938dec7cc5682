import json
import weakref

import pytest
from gemmas import gemma
from tiny import tiny_checkpoint

from sfumato.cli.options import ModelOptions


def test_two_modes_on_one_prompt_share_one_load(invoke, monkeypatch):
    loads, load = [], ModelOptions.load
    monkeypatch.setattr(ModelOptions, "load", lambda self: loads.append(self) or load(self))
    done = invoke("compare", "diffusion", "causal", "--model", "mini", stdin=b"Count from 1 to 9")
    lines = done.out.splitlines()
    assert done.status == 0 and len(loads) == 1 and "The texts are the same." in lines
    assert any(line.count("1, 2, 3, 4, 5, 6, 7, 8, 9") == 2 for line in lines)
    assert [cell.strip() for cell in lines[-4].split("|")[1:-1]] == [
        "side",
        "mode",
        "first token, s",
        "tokens/s",
        "tokens/pass",
    ]
    diffusion, causal = (float(line.split("|")[-2]) for line in lines[-2:])
    assert diffusion > 3 > 1 >= causal


def test_two_models_on_rows_are_loaded_in_turn(invoke, monkeypatch, tmp_path):
    rows = [{"prompt": "Count from 1 to 3", "response": "1, 2, 3"}, {"prompt": "Count from 2 to 4"}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    other, loaded, load = tiny_checkpoint(tmp_path / "a,b=c", gemma("dense")), [], ModelOptions.load

    def alone(options):
        assert not any(model() for model in loaded)
        loaded.append(weakref.ref((llm := load(options)).engine.runner.model))
        return llm

    monkeypatch.setattr(ModelOptions, "load", alone)
    done = invoke(
        "compare", "mini", other, "--data", tmp_path / "rows.jsonl", "--max-tokens=30", "--drafter=lookup", "--json"
    )
    mini, random = (report := json.loads(done.out))["sides"]
    assert len(loaded) == 2 and report["prompts"][1] == [{"role": "user", "content": "Count from 2 to 4"}]
    assert [(one["text"], one["correct"]) for one in mini["answers"]] == [("1, 2, 3", True), ("2, 3, 4", None)]
    assert (mini["accuracy"], random["accuracy"], random["mode"], random["model"]) == (1, 0, "verified", str(other))
    assert 0 < random["accepted_tokens"] <= random["drafted_tokens"] and 0 < mini["first_token"] < 60


def test_texts_stay_text_and_rows_that_differ_come_first(invoke, script, tmp_path):
    replies = iter(["Same", "[bold]\x1b[2Jone", "Same", "two"])
    llm = script(lambda prompt: "Hi" if "Hello" in prompt else next(replies))
    generate = llm.generate
    llm.generate = lambda *args, **options: llm.engine.runner.model.replies.clear() or generate(*args, **options)
    (tmp_path / "rows.csv").write_text("prompt\nfirst\nsecond [red]\n")
    out = invoke("compare", "causal", "diffusion", "--data", tmp_path / "rows.csv", "--show=1").out
    assert out.startswith("2. second [red]\n") and "[bold]␛[2Jone" in out and "Same" not in out
    assert "the same in 1 of 2 rows; 1 are not shown" in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["mini", "colour=red", "Hi"], "has 'colour=red'; a side is a model, a mode, or KEY=VALUE"),
        (["mini", "causal,diffusion", "Hi"], "gives mode twice"),
        (["mini", "mode=fast", "Hi"], "must be one of auto"),
        (["mini", "mini,", "Hi"], "gives model twice"),
        (["mini", "nowhere", "Hi"], "no such model folder or GGUF file: nowhere"),
        (["mini", "mini", "Hi", "--data", "rows.jsonl"], "a prompt or --data, not both"),
        (["mini", "mini"], "the prompt is empty"),
    ],
)
def test_a_mistake_on_either_side_is_found_before_anything_runs(refused, args, cause):
    assert cause in refused("compare", *args)


def test_a_mode_that_a_side_lacks(refused, tmp_path):
    folder = tiny_checkpoint(tmp_path, gemma("dense"))
    assert "needs a canvas or a drafter" in refused("compare", "mini", f"{folder},verified", "Hi")
