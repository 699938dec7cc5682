import json
import re
from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from denoiser import THOUGHT

from sfumato.evals.stats import wilson
from sfumato.evals.tasks import puzzles, sudoku
from sfumato.evals.tasks.catalogue import BUILT_IN, built_in

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def parrot(prompt):
    return re.findall(r"Say (.*?)<turn\|>", prompt, re.DOTALL)[-1] if "Say " in prompt else "Hi"


@pytest.fixture
def rows(tmp_path):
    def save(*rows):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" if row else "\n" for row in rows))
        return tmp_path / "rows.jsonl"

    return save


@pytest.fixture
def results(invoke):
    def run(*args, **streams):
        done = invoke("eval", "--json", *args, **streams)
        assert done.status == 0, done.err
        return json.loads(done.out)["results"]

    return run


def test_a_users_rows_in_every_mode(script, rows, results):
    script(parrot)
    chat = [{"role": "user", "content": "Say four"}, {"role": "assistant", "content": "four"}]
    path = rows({"prompt": "Say four", "response": "five"}, {"messages": chat}, {"prompt": "Say 1234", "answer": 1234})
    scores = {score["mode"]: score for score in results("--data", path, "--mode", "all")}
    assert list(scores) == ["diffusion", "causal", "verified", "one-step"]
    for score in scores.values():
        assert (score["task"], score["cases"], score["wrong"], score["valid"]) == ("data", 3, [0], None)
        assert (score["accuracy"], *score["accuracy_interval"]) == pytest.approx((2 / 3, *wilson(2, 3)))
        assert score["tokens_per_second"] > 0
    costs = {mode: (one["steps"], one["forward_passes"], one["tokens_per_forward"]) for mode, one in scores.items()}
    assert costs == {"diffusion": (2, 2, 2), "causal": (0, 5, 0.8), "verified": (1, 2, 2), "one-step": (1, 1, 4)}


def test_a_public_layout_is_scored_and_its_other_columns_are_named(script, rows, invoke):
    script(parrot)
    path = rows(
        {"text": "Say yes", "label": "yes", "id": 1},
        {"instruction": "Go.", "text": "Say no", "output": "<think>hm</think>no", "id": 2, "schema": {}},
    )
    done = invoke("eval", "data", "--data", path, "--json")
    assert [(one["cases"], one["accuracy"]) for one in json.loads(done.out)["results"]] == [(2, 1)]
    assert f"{path}: not used: 'id', 'reasoning of the response' (in 1 of 2 rows)\n" in done.err


def test_the_table(script, rows, invoke):
    script(parrot)
    path = rows({"prompt": "Say yes", "response": "yes"}, {"prompt": "Say no", "response": "yes"})
    lines = invoke("eval", "--data", path, "--mode", "causal,diffusion").out.splitlines()
    assert len(lines) == 4 and len(set(map(len, lines))) == 1
    assert re.split(r" *\| *", lines[3])[1:9] == [
        "data",
        "diffusion",
        "2",
        "50.0%",
        "9.5 to 90.5%",
        "2.0",
        "2.0",
        "1.2",
    ]


def test_a_reply_that_is_cut_off_is_wrong_and_is_reported(script, rows, invoke):
    script(parrot)
    done = invoke("eval", "--data", rows({"prompt": "Say yes!", "response": "yes"}), "--max-tokens", 3, "--json")
    (score,) = json.loads(done.out)["results"]
    assert (score["accuracy"], score["cut_off"]) == (0, 1) and "in 1 of 1 cases, the reply was cut off" in done.err


def test_validity_free_and_enforced(script, rows, results, tmp_path):
    script(parrot)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    path = rows(
        {"prompt": 'Say {"n":1}', "response": {"n": 1}},
        {"prompt": 'Say {"n":2}', "response": {"n": 1}},
        {"prompt": "Say maybe", "schema": {"type": "boolean"}},
    )
    free, enforced = results("--data", path, "--schema", tmp_path / "schema.json")
    assert (free["accuracy"], free["valid"], free["wrong"]) == (0.5, pytest.approx(2 / 3), [1, 2])
    assert (enforced["task"], enforced["accuracy"], enforced["valid"]) == ("data-schema", 0.5, 1)
    assert [score["cases"] for score in results("--data", path, "data-schema")] == [1]


def test_options_reach_the_model(script, rows, results, monkeypatch):
    llm, calls = script(parrot), []
    generate = llm.generate
    monkeypatch.setattr(llm, "generate", lambda *args, **rest: calls.append((*args, rest)) or generate(*args, **rest))
    path = rows(*[{"prompt": "Say yes", "response": "yes"}] * 3)
    results("--data", path, "--cases", 2, "--seed", 7, "--system", "Be brief", "--think", "--entropy-bound", 0.5)
    assert [keywords["seed"] for _, keywords in calls[1:]] == [7, 8]
    messages, keywords = calls[-1]
    assert (messages[0]["content"], keywords["think"], keywords["entropy_bound"]) == ("Be brief", True, 0.5)
    assert keywords["max_tokens"] > 4096


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Hi"}, "nothing to score"),
        ({"text": "Once upon a time"}, "plain text"),
        ({"prompt": "Hi", "schema": {"type": "text"}}, "not a valid schema"),
        ({"prompt": "Hi", "schema": [1]}, "schema must be an object"),
        (
            {"prompt": "Hi", "response": [{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}]},
            "tool call",
        ),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(refused, rows, row, cause):
    path = rows({"prompt": "Hi", "response": "Hi"}, None, row)
    assert re.match(f"{re.escape(str(path))}, line 3: .*{cause}", refused("eval", "--data", path, "--cases", 1))


def test_a_row_that_does_not_fit_is_named_before_any_is_scored(script, rows, invoke):
    script(parrot, context=256)
    path = rows({"prompt": "Hi", "response": "Hi"}, {"prompt": "long " * 100, "response": "Hi"})
    done = invoke("eval", "other", "--cases", 2, "--data", path)
    assert (done.status, done.out) == (1, "") and "line 2: the prompt has" in done.err


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["sudok"], 1, "--list"),
        (["rows.jsonl"], 1, "use --data"),
        (["--mode", "fast"], 2, "one-step"),
        (["--shots", 1], 1, "--shots needs --harness"),
        (["--schema", "s.json"], 1, "--schema needs --data"),
        (["decide", "--mode", "causal"], 1, "no causal or verified mode for decide"),
        (["--puzzles", "-"], 1, "standard input holds no puzzles"),
        (["other", "--trace", "."], 1, "cannot write the trace"),
    ],
)
def test_mistakes(refused, args, status, cause):
    assert cause in refused("eval", *args, status=status)


def test_a_trace_never_overwrites_the_data(refused, rows):
    path = rows({"prompt": "Hi", "response": "Hi"})
    assert "would overwrite" in refused("eval", "--data", path, "--trace", path)
    assert path.read_text()


def test_the_harness_is_optional(refused, monkeypatch):
    monkeypatch.setattr("sfumato.cli.eval_selection.find_spec", lambda name: None)
    assert "pip install 'lm-eval" in refused("eval", "--harness", "gsm8k")


def test_piped_puzzles(script, results):
    puzzle = puzzles.vary(Random(0), puzzles.seed_puzzle(0), 30)
    script(sudoku.rows(puzzle.solution))
    scores = results("--puzzles", "-", stdin=puzzle.clues.encode("utf-16"))
    assert {one["task"]: one["accuracy"] for one in scores} == {"puzzles-36": 1, "puzzles-36-pinned": 1, "puzzles": 1}


def test_tasks_are_chosen_by_name_pattern_or_first_word(script, results, invoke):
    script("No")
    scores = results("counting", "*-size", "system", "counting", "--cases", 1)
    assert [score["task"] for score in scores] == ["counting", "sudoku-wrong-size", "system-prompt"]
    assert [line.split()[0] for line in invoke("eval", "--list").out.splitlines()] == list(BUILT_IN)


@pytest.mark.parametrize("name", ["sudoku-36-grid", "extraction-phrasings", "counting-short", "later-turns", "edit"])
def test_a_model_that_knows_one_answer_gets_one_case_right(script, results, name):
    first = built_in(name, 1).samples[0]
    if name == "edit":
        script(f"{THOUGHT}```\n{first.expected.splitlines()[first.arguments[2] - 1]}\n```")
    else:
        script(first.expected, canvas=96)
    assert results(name, "--cases", 2)[0]["wrong"] == [1]


def test_infill_is_scored_to_the_last_space(script, results, monkeypatch):
    llm, samples = script("Hi"), built_in("infill-slots", 2).samples
    middles = {samples[0].arguments: samples[0].expected, samples[1].arguments: samples[1].expected + " "}

    def infill(*sides, strategy, **_):
        assert strategy == "slots"
        return replace(llm.generate("Hi"), text=middles[sides])

    monkeypatch.setattr(llm, "infill", infill)
    assert results("infill-slots", "--cases", 2)[0]["wrong"] == [1]


def test_a_decision_is_right_only_if_every_answer_is(script, results, monkeypatch):
    llm, samples = script("Hi"), built_in("decide", 8).samples

    def decide(state, questions, seed):
        picks, answers = json.loads(samples[seed].expected), {}
        picks[-1] = int(not picks[-1]) if seed % 2 else picks[-1]
        for (name, question), pick in zip(questions.items(), picks, strict=True):
            odds = {option: float(at == pick) for at, option in enumerate(question.get("criteria", ()))}
            answers[name] = {"probabilities": odds} if odds else {"noul": 0.9 - 0.8 * pick}
        return SimpleNamespace(answers=answers, forward_passes=1)

    monkeypatch.setattr(llm, "decide", decide)
    assert results("decide", "--cases", 8)[0]["wrong"] == [1, 3, 5, 7]


def test_a_task_that_fails_keeps_the_results_before_it(script, invoke):
    script("Hi", context=100)
    done = invoke("eval", "counting-short", "sudoku-45", "--cases", 1, "--json")
    assert done.status == 1 and "sudoku-45, case 0: the prompt has" in done.err
    assert [score["task"] for score in json.loads(done.out)["results"]] == ["counting-short"]


def test_mini_with_the_model_options_of_run(results):
    scores = results("other", "infill", "--cases", 1, "--model", "mini", "--quantize", "q8_0", "--steps", 3)
    assert [score["task"] for score in scores] == ["other", "infill"] and scores[0]["accuracy"] == 1


def test_failed_cases_are_shown_and_columns_are_mapped(invoke, script, tmp_path):
    script("[red]no\x1b")
    (file := tmp_path / "a.csv").write_text("mail,team\nHelp,sales\n" + "Hi,x\n" * 3)
    flags = ["eval", "--data", file, "--template", "Route: {mail}", "--response-column", "team"]
    err = invoke(*flags).err
    assert "4 of 4 failed; the first 3" in err and ["line", "2", "sales", "[red]no␛"] in map(
        str.split, err.splitlines()
    )
    first = json.loads(invoke(*flags, "--json").out)["results"][0]["failures"][0]
    assert first == {"case": 0, "source": f"{file}, line 2", "expected": "sales", "got": "[red]no\x1b"}
