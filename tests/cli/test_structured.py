"""Schemas, tools, pins and modes through `run` and `chat`, on the real engine around a scripted denoiser."""

import json
import re

import pytest

from sfumato.cli.render import show

SCHEMA = {"type": "object", "properties": {"cité": {"enum": ["Porto"]}}, "required": ["cité"]}
TOOL = {"type": "function", "function": {"name": "go", "parameters": SCHEMA}}
CALL = '<|tool_call>call:go{cité:<|"|>Porto<|"|>}<tool_call|><|tool_response>'
POEM = "The quick brown fox\njumps over the lazy dog,\nand then goes to sleep."


@pytest.fixture
def saved(tmp_path):
    def save(data, encoding="utf-8"):
        text = data if isinstance(data, str) else json.dumps(data, indent=1, ensure_ascii=False)
        (tmp_path / "a.json").write_text(text, encoding, newline="\r\n")
        return tmp_path / "a.json"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_schema_holds_however_it_was_saved(invoke, script, saved, encoding):
    script('```json\n{"cité": "Pxrto"}\n```')
    result = invoke("run", "Hi", "--schema", saved(SCHEMA, encoding))
    assert (result.status, json.loads(result.out)) == (0, {"cité": "Porto"})


@pytest.mark.parametrize(
    "flags", [["--regex", "y[a-e]s|no"], ["--choice", "yas", "--choices", "n, o"], ["--choices", "no, yas"]]
)
def test_regex_and_choices_in_run_and_chat(invoke, script, flags):
    script("yas, of course")
    assert invoke("run", "Hi", *flags).out == "yas\n"
    assert invoke("chat", *flags, stdin=b"a\nb\n").out == "yas\nyas\n"


@pytest.mark.parametrize("tools", [[TOOL], TOOL, {"model": "m", "tools": [TOOL]}])
def test_a_tool_call_is_a_line_of_json_after_the_text(invoke, script, saved, tools):
    script(lambda prompt: "Going." + CALL * ("declaration:go" in prompt))
    result = invoke("run", "Hi", "--tools", saved(tools))
    assert (result.out, result.err) == ('Going.\n{"name": "go", "arguments": {"cité": "Porto"}}\n', "")


def test_a_named_tool_is_enforced(invoke, script, saved):
    script(CALL.replace("go", "gx"))
    reply = json.loads(invoke("run", "Hi", "--tools", saved([TOOL]), "--tool-choice", "go", "--json").out)
    assert [(call["name"], call["arguments"]) for call in reply["tool_calls"]] == [("go", {"cité": "Porto"})]


@pytest.mark.parametrize(
    "wrapped",
    [{"name": "go", "schema": SCHEMA}, {"type": "json_schema", "json_schema": {"name": "go", "schema": SCHEMA}}],
)
def test_a_schema_in_openais_wrapper_is_enforced(invoke, script, saved, wrapped):
    script('{"cité": "Pxrto"}')
    assert json.loads(invoke("run", "Hi", "--schema", saved(wrapped)).out) == {"cité": "Porto"}


def test_the_status_says_whether_the_promised_form_was_met(invoke, script, saved):
    script('{"cité": "Porto"}')
    for flags in (["--schema", saved(SCHEMA)], ["--regex", ".{9,}"], ["--choices", "north,south"]):
        assert invoke("run", "Hi", *flags).status == invoke("chat", *flags, stdin=b"a\n").status == 0
        flags += ["--max-tokens", 3]
        assert invoke("run", "Hi", *flags).status == invoke("run", "Hi", *flags, "--json").status == 1
        assert invoke("chat", *flags, stdin=b"a\n").status == 1
    assert invoke("run", "Hi", "--max-tokens", 3).status == 0
    assert invoke("run", "Hi", "--tools", saved([TOOL]), "--tool-choice", "go", "--max-tokens", 3).status == 1
    result = invoke("run", "Hi", "--schema", saved(SCHEMA | {"not": {"required": ["cité"]}}))
    assert result.status == 1 and "does not fit its schema" in result.err


def test_pins(invoke, script):
    script("one two three")
    assert invoke("run", "Hi", "--pin", "0=a=b", "--pin", "8=\n").out == "a=b two \nhree\n"


def test_logprobs_have_named_keys_in_json_and_traces(invoke, script, tmp_path):
    script("ab")
    reply = json.loads(invoke("run", "Hi", "--logprobs", 2, "--json", "--trace", tmp_path / "t").out)
    first = {"token_id": reply["token_ids"][0], "token": "a", "logprob": pytest.approx(0, abs=1e-6)}
    assert reply["logprobs"][0] == first | {"top": [first, reply["logprobs"][0]["top"][1]]}
    assert (len(reply["confidence"]), reply["stop_string"], reply["repairs"], reply["notes"]) == (2, None, 0, [])
    *_, commit, finished = map(json.loads, (tmp_path / "t").read_text().splitlines())
    assert commit["logprobs"] == finished["reply"]["logprobs"] == reply["logprobs"]


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_a_trace_has_the_prompt_that_the_model_read(invoke, script, saved, tmp_path, mode):
    read = []
    llm = script(lambda prompt: read.append(prompt) or '{"cité": "Porto"}')
    invoke("run", "Hi", "--schema", saved(SCHEMA), "--mode", mode, "--trace", tmp_path / "t")
    header = json.loads((tmp_path / "t").read_text().splitlines()[0])
    assert [llm.detokenize(header["prompt_ids"])] == read and "cité" in read[0]
    assert (header["version"], header["mode"]) == (1, mode)


def test_a_trace_does_not_tokenise_a_prompt_that_is_far_too_long(invoke, script, tmp_path):
    script("")
    assert "the prompt has over" in invoke("run", "x" * 70_000, "--trace", tmp_path / "t").err


def test_notes_go_to_stderr_but_not_one_that_steps_asked_for(invoke, script):
    script("ab")
    assert "sfumato: a canvas had not settled" in invoke("run", "Hi", "--stability-threshold", 60).err
    assert invoke("run", "Hi", "--steps", 1).err == ""
    assert "token by token" in invoke("run", "Hi", "--steps", 1, "--regex", "[c-e]{9}").err
    assert "--temperature does not act on a canvas" in invoke("run", "Hi", "--temperature", 0.5).err


@pytest.mark.parametrize(
    ("flag", "content", "message"),
    [
        ("--schema", '{\n "a": 1,\n "b" 2\n}', ", line 3, column 6: not valid JSON: expecting ':' delimiter"),
        ("--tools", '["a', ", line 1, column 2: not valid JSON: unterminated string"),
        ("--schema", "\n", " is empty"),
        ("--schema", '{"reader": "Ada", "days": 7}', ": schema constrains nothing: 'reader'"),
        ("--schema", "null", ": the schema must be an object"),
        ("--schema", '{"type": "string", "type": "null"}', ": an object has the key 'type' twice"),
        ("--schema", '{"maximum": NaN}', ": NaN is not a JSON number"),
        ("--schema", "[" * 5000, " is nested too deeply"),
        ("--schema", "9" * 5000, " holds too large a number"),
        ("--tools", "[]", ": there are no tools in it"),
        ("--tools", '[{"function": {}}]', ": tools[0].function.name must be a string"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_json_file_is_named(refused, saved, flag, content, message):
    assert refused("run", "Hi", flag, path := saved(content)).startswith(f"{path}{message}")


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["run", "Hi", "--regex", "a", "--choice", "b"], 1, "only one of --regex and --choices"),
        (["run", "Hi", "--tool-choice", "required"], 1, "needs --tools"),
        (["run", "Hi", "--logprobs", 1], 1, "needs --json or --trace"),
        (["run", "Hi", "--pin", "Dear"], 2, "is not POSITION=TEXT"),
        (["run", "Hi", "--pin", "1=a", "--pin", "1=b"], 2, "two different texts"),
        (["run", "Hi", "--mode", "fast"], 2, "verified"),
        (["chat", "--schema", "-"], 1, "must be in a file"),
        (["chat", "--schema", "missing.json"], 1, "cannot read missing.json"),
    ],
)
def test_a_mistake_is_found_before_the_model_loads(refused, args, status, message):
    assert message in refused(*args, status=status)


def bodies(result):
    """Each frame without its status row."""
    return [frame.rpartition("\n")[0] for frame in result.frames]


@pytest.mark.parametrize("mode", ["causal", "verified"])
def test_every_frame_shows_a_start_of_the_answer(watch, script, mode):
    script(POEM, canvas=16)
    result = watch("run", "Hi", "--mode", mode)
    assert all(POEM.startswith(body) for body in bodies(result)) and len(set(bodies(result))) > 4
    assert re.fullmatch(rf"{POEM}\n68 tokens · \S+ tokens/s · \d+ passes · {mode} · reference back end", result.last)


def test_the_rejected_part_of_a_verified_draft_goes(watch, script):
    script("abcXefgh")
    seen = list(dict.fromkeys(bodies(watch("run", "Hi", "--mode", "verified", "--regex", "abcd[a-z]*"))))
    assert seen == ["", "abcXefgh", "abcd", "abcdefgh"]


def test_a_repair_replaces_the_wrong_token(watch, script):
    script("abcXefgh")
    result = watch("run", "Hi", "--regex", "abcd[a-z]*")
    assert list(dict.fromkeys(bodies(result))) == ["", "abcXefgh", "abcdefgh"]
    assert result.last.startswith("abcdefgh\n") and "1 repair ·" in result.last


def test_a_causal_thought_shows_until_the_answer_starts(watch, script):
    script("<|channel>thought\nHm, é.<channel|>Yes")
    result = watch("run", "Hi", "--mode", "causal", "--think")
    assert "Hm, é." in bodies(result) and bodies(result)[-1] == "Yes" and "Hm" not in result.last
    assert not any(re.search("[<\ufffd]|th", body) for body in bodies(result))


@pytest.mark.parametrize(("mode", "pauses"), [("causal", [0.05] * 3), ("verified", [0.4] * 2)])
def test_slow_paces_commits_too(watch, script, monkeypatch, mode, pauses):
    script("ab")
    slept = []
    monkeypatch.setattr(show.time, "sleep", slept.append)
    assert watch("run", "Hi", "--mode", mode, "--slow").last.startswith("ab\n")
    assert [seconds for seconds in slept if seconds] == pauses
