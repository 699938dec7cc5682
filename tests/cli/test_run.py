import json
import os
import signal
import subprocess
import sys
from unittest.mock import ANY

import pytest

import sfumato
from sfumato.cli.options import ModelOptions

QUICK = ["--seed", 1, "--max-tokens", 20, "--steps", 3]


@pytest.fixture(scope="module")
def expected(tiny):
    return sfumato.load(tiny).generate("Hi", seed=1, max_tokens=20, steps=3)


def test_a_pipe_gets_the_librarys_answer(invoke, tiny, expected):
    result = invoke("run", "Hi", "--model", tiny, *QUICK)
    assert expected.text
    assert (result.status, result.out) == (0, expected.text.removesuffix("\n") + "\n")


def test_a_cut_off_reply_is_noted(invoke, tiny):
    run = ["run", "Hi", "--model", tiny, "--seed", 1, "--steps", 3]
    assert invoke(*run, "--max-tokens", 1).err.endswith(
        "\nsfumato: the reply was cut off after 1 token by --max-tokens\n"
    )
    assert invoke(*run, "--context", 20).err.endswith(": the reply was cut off after 2 tokens by the context of 20\n")


def test_the_plan_is_one_line_before_any_weight_is_read_and_mini_has_none(invoke, tiny, monkeypatch):
    assert "workspace" not in invoke("run", "Hi", "--model", "mini", *QUICK).err

    def unreadable(*_):
        raise sfumato.CheckpointError("unreadable")

    monkeypatch.setattr("sfumato.llm.load_model", unreadable)
    for command in (["run", "Hi"], ["chat"]):
        plan, error = invoke(*command, "--model", tiny, "--device", "cpu").err.splitlines()
        assert plan.startswith("sfumato: context 2,048 on cpu: weights") and error == "sfumato: unreadable"


def test_json_and_trace(invoke, tiny, expected, tmp_path):
    reply = json.loads(invoke("run", "Hi", "--model", tiny, *QUICK, "--json", "--trace", tmp_path / "t.jsonl").out)
    assert (reply["text"], reply["token_ids"], reply["seed"]) == (expected.text, expected.token_ids, 1)

    header, *events, last = map(json.loads, (tmp_path / "t.jsonl").read_text().splitlines())
    assert (header["format"], header["version"], header["backend"]) == ("sfumato-trace", 1, reply["backend"])
    assert len(header["prompt_ids"]) == reply["usage"]["prompt_tokens"]
    drafts = [event for event in events if event["event"] == "draft"]
    assert len(drafts) == reply["steps"]
    assert " ".join(drafts[0]) == "event canvas step input_ids token_ids entropy accepted text masked"
    assert "".join(event["text"] for event in events if event["event"] == "commit") == reply["text"]
    assert last["event"] == "finished"
    assert last["reply"].items() <= reply.items()


def test_every_option_reaches_the_library(invoke, tiny, monkeypatch):
    loading = {"model": str(tiny), "device": "cpu", "dtype": "float32", "backend": "reference", "context": 99}
    loading |= {"threads": 1, "quantize": "q8_0", "adapter": "tuned"}
    writing = {"max_tokens": 2, "seed": -5, "steps": 2, "entropy_bound": 0.5, "t_min": 0.1, "t_max": 0.2}
    writing |= {"stability_threshold": 0, "confidence_threshold": 0.25}
    writing |= {"mode": "verified", "temperature": 0.5, "think_budget": 7}
    llm, seen = sfumato.load(tiny), []
    stream = llm.stream
    monkeypatch.setattr(llm, "stream", lambda *args, **given: seen.append((*args, given)) or stream(*args, **given))
    monkeypatch.setattr("sfumato.loading.loader.Loader", lambda **given: seen.append(given))
    monkeypatch.setattr("sfumato.llm.load_with", lambda *_: llm)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (loading | writing).items()]
    flags += ["--think", "--allow-empty", "--stop", "a", "--stop", "b", "--system", "S"]
    assert invoke("run", "Hi", *flags).status == 0
    writing |= {"think": True, "allow_empty": True, "stop": ["a", "b"], "progress": ANY}
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert seen == [
        loading | {"slots": 1, "allow_other_base": False, "drafter": None, "loras": None},
        (messages, writing),
    ]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ([" \n"], 1, "the prompt is empty"),
        (["\udcff"], 1, "is not valid Unicode"),
        (["Hi", "--model", "/no/such/model"], 1, "/no/such/model"),
        (["Hi", "--context", 5], 1, "the prompt has 18 tokens"),
        (["Hi", "--t-min", "nan"], 2, "t_min"),
        (["Hi", "--stop", ""], 1, "stop"),
        (["Hi", "--backend", "fast"], 1, "backend"),
        (["Hi", "--sed", 1], 2, "--sed"),
        (["Hi", "--max-tokens", 0], 2, "--max-tokens"),
        (["Hi", "--steps", "many"], 2, "--steps"),
        (["Hi", "--seed"], 2, "--seed"),
        (["Hi", "there"], 2, "there"),
    ],
)
def test_a_mistake_gets_one_line(invoke, tiny, args, status, message):
    result = invoke("run", "--model", tiny, *args)
    lines = [line for line in result.err.splitlines() if not line.startswith("sfumato: context ")]  # the plan
    assert (result.status, result.out, len(lines)) == (status, "", 1)
    assert result.err.startswith("sfumato: ")
    assert message in result.err


def test_an_unwritable_trace_fails_before_the_model_loads(invoke, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelOptions, "load", lambda self: pytest.fail("loaded"))
    result = invoke("run", "Hi", "--trace", tmp_path)
    assert (result.status, result.err) == (1, f"sfumato: cannot write the trace {tmp_path}: Is a directory\n")


def test_version_and_bare_help(invoke):
    assert invoke("--version").out == f"sfumato {sfumato.__version__}\n"
    assert "Hold a conversation" in invoke().out


def test_help_imports_no_torch():
    """Every command's module is imported, whichever is asked about."""
    command = [sys.executable, "-X", "importtime", "-m", "sfumato", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "numpy", "triton", "huggingface_hub", "fastapi", "uvicorn"})


def test_a_pipe_gets_exact_utf8_whatever_the_environment(piped):
    result = piped("run", stdin="é\x1b[1m\n".encode("utf-16"), env={"FORCE_COLOR": "1", "PYTHONIOENCODING": "ascii"})
    assert (result.status, result.out, result.err) == (0, "é\x1b[1m\n", "")


def test_piped_input_beside_an_argument(invoke, echo):
    assert invoke("run", "Sum up", "--file", "-", stdin=b"text").out == "Sum up\n\ntext\n"
    result = invoke("run", "Sum up", stdin=b"text")
    assert (result.out, result.err.count("--file -")) == ("Sum up\n", 1)


def test_warnings_and_errors_are_one_harmless_line(invoke, echo):
    assert invoke("run", "warn").err == "sfumato: warning: slow path\n"
    assert invoke("run", "fail").err == "sfumato: [bold]NaN␛[2J\n"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(start, flags):
    process = start("run", "Hi", *flags)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_one_line(start):
    with open("/dev/full", "w") as full:
        process = start("run", "Hi", stdout=full)
    assert (process.stderr.read(), process.wait()) == (b"sfumato: [Errno 28] No space left on device\n", 1)


def test_ctrl_c_cannot_be_swallowed_while_loading(start):
    process = start("run", "Hi", "--model", "stuck")
    process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert (process.wait(10), process.stdout.read(), process.stderr.read()) == (130, b"", b"")
