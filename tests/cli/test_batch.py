import fcntl
import json
import signal
import subprocess
import sys
import time

import pytest
from denoiser import scripted_llm
from openai.types.chat import ChatCompletion

import sfumato
from sfumato.cli.options import ModelOptions

MINI = ["--model", "mini", "--threads", 1]


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


@pytest.fixture
def batch(invoke, monkeypatch, tmp_path):
    """On a model that repeats the conversation that it was given."""

    def repeated(prompt):
        return "|".join(turn.partition("\n")[2].partition("<turn|>")[0] for turn in prompt.split("<|turn>")[1:-1])

    def run(name, content, *flags, status=0):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        result = invoke("batch", tmp_path / name, "--mode", "diffusion", *flags)
        assert result.status == status, result.err
        return [json.loads(line) for line in result.out.splitlines()] or result.err

    run.llm = scripted_llm(repeated, context=512)
    monkeypatch.setattr(ModelOptions, "load", lambda *_: run.llm)
    return run


def texts(rows):
    return [(row["id"], row.get("text")) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "flags", "wanted"),
    [
        ("a.txt", "prompt\r\n\r\n[draft] b, c\r\n".encode("utf-16"), [], [(1, "prompt"), (2, "[draft] b, c")]),
        ("a", "One\n{two}\n", ["--template", "Say {it}"], [(1, "Say One"), (2, "Say {two}")]),
        ("a.csv", '\ufeffID;Text;Label\nx;"a;\nb";false\n;c;\n', [], [("x", "a;\nb"), (2, "c")]),
        (
            "a.csv",
            "Key,Mail Body,input\nk,{input},no\n",
            ["--template", '{"a": 1} {{x}} {mail body}', "--id-column", "key"],
            [("k", '{"a": 1} {x} {input}')],
        ),
        (
            "a.jsonl",
            lines({"q": "a", "prompt": "no", "s": "S"}),
            ["--prompt-column", "q", "--system-column", "s"],
            [(1, "S|a")],
        ),
        (
            "a.jsonl",
            lines({"id": 0, "prompt": "a"}, {"prompt": "b", "system": "own"}),
            ["--system", "S"],
            [(0, "S|a"), (2, "own|b")],
        ),
        (
            "a.json",
            json.dumps(
                [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}], indent=2
            ),
            [],
            [(1, "a")],
        ),
        ("a.json", '["a", "b"]', [], [(1, "a"), (2, "b")]),
    ],
)
def test_files_as_people_have_them(batch, name, content, flags, wanted):
    assert texts(batch(name, content, *flags)) == wanted


def test_a_bad_row_gets_an_error_and_the_rest_go_on(batch):
    rows = ['{"prompt": "cut', {"prompt": "a"}, {"id": "x", "prompt": " "}, "junk", '{"prompt":', {"prompt": "b"}]
    rows += [{"prompt": "w " * 900}, {"body": "c"}, {"prompt": "\ud800"}, '{\n "prompt": oops,\n "a": {\n }\n}', 7]
    found = batch("a.jsonl", lines(*rows, {"prompt": "z"}), status=1)
    assert [(row["id"], row["text"]) for row in found if "error" not in row] == [(2, "a"), (6, "b"), (12, "z")]
    causes = [
        "line 1: not valid JSON",
        "line 3: the column 'prompt' is empty",
        "line 4: not",
        "line 5: not",
        "context holds",
    ]
    causes += ["--prompt-column", "not valid Unicode", "line 10: not valid JSON", "line 15: the row must be"]
    errors = [row["error"] for row in found if "error" in row]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors


def test_a_schema_gives_parsed_or_an_error(batch, tmp_path):
    batch.llm = scripted_llm(lambda prompt: prompt.split("user\n")[1].partition("<")[0])
    (schema := tmp_path / "s.json").write_text('{"type": "array"}')
    whole, cut = batch("a.txt", "[1]\n[1,2,3,4,5]\n", "--schema", schema, "--max-tokens", 5, status=1)
    assert whole["parsed"] == [1] and "parsed" not in cut and "cut off" in cut["error"]


def test_a_reply_that_may_have_been_a_call_is_not_cut_off_in_silence(batch):
    tools = [{"type": "function", "function": {"name": "f"}}]
    (row,) = batch("a.jsonl", lines({"prompt": "Hello", "tools": tools}), "--max-tokens", 2, status=1)
    assert "cut off" in row["error"]


def test_a_seed_comes_from_the_id_and_rows_share_passes(batch):
    rows = [{"id": f"r{n}", "prompt": f"p{n}" * (1 + n % 20)} for n in range(40)]
    found, stats = batch("a.jsonl", lines(*rows)), batch.llm.engine.stats
    assert texts(found) == [(row["id"], row["prompt"]) for row in rows] and stats.served > 3 * stats.passes
    assert batch("a.jsonl", lines(*rows[::-1]))[::-1] == found and len({row["seed"] for row in found}) == 40
    assert batch("a.jsonl", lines(rows[0]), "--seed", 1)[0]["seed"] != found[0]["seed"]


def test_resume_after_a_cut_at_any_byte(batch, tmp_path):
    out, rows = tmp_path / "out.jsonl", lines(*({"id": n % 2, "prompt": f"é\u2028{n}"} for n in range(3)))
    assert "3 rows in" in batch("a.jsonl", rows, "--out", out, "--resume")
    whole = out.read_bytes()
    assert len(whole.decode().splitlines()) == 3
    ends = [at + near for at, byte in enumerate(whole) if byte == 10 for near in (0, 1, 2)]
    for cut in {*range(0, len(whole), 19), *ends}:
        out.write_bytes(whole[:cut])
        batch("a.jsonl", rows, "--out", out, "--resume")
        assert out.read_bytes() == whole


def test_nothing_is_lost_to_a_mistake(batch, tmp_path):
    (out := tmp_path / "out.jsonl").write_text(kept := '{"id": "other"}\nnotes')
    for content, flags, words in [
        ("a\n", [], "give --resume"),
        ("a\n", ["--resume"], "line 1, is not the result of"),
        ('{"id": "other", "prompt": "a"}\n{"prompt": "b"}', ["--resume"], "line 2, is not the result of"),
        ('{"a": 1}', ["--template", "{b}"], "there is no column 'b'; this row has 'a'"),
        ("a\n", ["--template", "none"], "names no column"),
        (b"a\n" * 70_000 + b"\xe9\n", [], "line 70001: not UTF-8"),
    ]:
        assert words in batch("a", content, "--out", out, *flags, status=1)
    with out.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in batch("a", "a\n", "--out", out, "--resume", status=1)
    assert "is an input" in batch("a", "a\n", "--out", tmp_path / "a", "--resume", status=1)
    assert out.read_text() == kept


def test_openai_format(invoke, monkeypatch, tmp_path):
    monkeypatch.setattr(ModelOptions, "load", lambda *_: scripted_llm("Yes."))
    chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    bodies = [("chat/completions", chat), ("responses", {"input": "Hi"}), ("chat/completions", {}), ("files", {})]
    rows = [
        {"custom_id": f"r{n}", "method": "POST", "url": f"/v1/{url}", "body": body}
        for n, (url, body) in enumerate(bodies)
    ]
    (file := tmp_path / "in.jsonl").write_text(lines(*rows))
    for _ in range(2):
        result = invoke("batch", file, "--out", out := tmp_path / "out.jsonl", "--resume")
        assert result.status == 1 and "4 rows" in result.err and "2 failed" in result.err
    first, second, third, fourth = found = [json.loads(line) for line in out.read_text().splitlines()]
    assert [row["custom_id"] for row in found] == ["r0", "r1", "r2", "r3"] and first["error"] is None
    assert ChatCompletion.model_validate(first["response"]["body"]).choices[0].message.content == "Yes."
    assert second["response"]["body"]["output"][0]["content"][0]["text"] == "Yes."
    assert third["response"]["status_code"] == 400 and "url must be" in fourth["error"]["message"]
    assert "--max-tokens does not apply" in invoke("batch", file, "--max-tokens", 3).err
    assert "--temperature does not apply" in invoke("batch", file, "--temperature", 0).err


def test_a_killed_run_on_mini_resumes_to_the_rows_of_generate(invoke, tmp_path):
    prompts = [f"Count from {n} to {n + 4}." for n in range(100)]
    (file := tmp_path / "in.txt").write_text(lines(*prompts))
    out = tmp_path / "out.jsonl"
    args = [str(one) for one in ("batch", file, "--out", out, "--max-tokens", 32, *MINI)]
    with subprocess.Popen([sys.executable, "-m", "sfumato", *args]) as process:
        while not (out.exists() and out.stat().st_size) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert invoke(*args, "--resume").status == 0
    rows, llm = [json.loads(line) for line in out.read_text().splitlines()], sfumato.load("mini")
    assert [row["id"] for row in rows] == list(range(1, 101))
    for at in (0, 57, 99):
        assert rows[at]["text"] == llm.generate(prompts[at], max_tokens=32, seed=rows[at]["seed"]).text


def test_images_in_a_batch_and_in_a_saved_chat(invoke, tmp_path):
    from seeing import picture, saved

    flags = ["--model", saved("diffusion", tmp_path / "model"), "--max-tokens", 2, "--steps", 1, "--image-tokens", 70]
    picture().save(tmp_path / "a b.png")
    (file := tmp_path / "in.csv").write_text("prompt,file\nWhat?,a b.png\nWhat?,none.png\n")
    seen, lost = map(json.loads, invoke("batch", file, "--image", tmp_path / "{file}", *flags).out.splitlines())
    assert seen["usage"]["prompt_tokens"] > 63 and "none.png" in lost["error"]
    typed = f"/image {tmp_path}/a b.png\nWhat?\n/save {tmp_path}/chat\n/clear\n/load {tmp_path}/chat\n/retry\n"
    assert invoke("chat", *flags, stdin=typed.encode()).status == 0 and "base64" in (tmp_path / "chat").read_text()
