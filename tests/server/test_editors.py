"""llama.cpp's and Mercury's routes, with the bodies that editors send."""

import httpx
import inceptionai
import pytest
from denoiser import THOUGHT

from sfumato.server.apis.next_edit import read_next_edit

MIDDLE, SUFFIX = "1 + 2\n  y = 3\nz = 4", "\nprint(x, x, x)\n"
FILLED = f"{THOUGHT}```\nif a:\n  x = {MIDDLE}{SUFFIX}```"
HOLE = {"input_prefix": "if a:\n", "prompt": "  x = ", "input_suffix": SUFFIX}
EXTRA = [{"filename": "/no/such/util.py", "text": "def helper():\n  pass\n" * 9, "time": [1, 2]}]
EDIT = """<|recently_viewed_code_snippets|>
<|recently_viewed_code_snippet|>
code_snippet_file_path: util.py
def helper(): ...
<|/recently_viewed_code_snippet|>
<|/recently_viewed_code_snippets|>

<|current_file_content|>
current_file_path: main.py
import util
<|code_to_edit|>
total = 1
print(to<|cursor|>tl)
<|/code_to_edit|>
exit()
<|/current_file_content|>

<|edit_diff_history|>
-totl = 1
+total = 1
<|/edit_diff_history|>"""
EDITED = "```\ntotal = 1\nprint(total)\n```"


@pytest.fixture
def mercury(serve):
    def start(script):
        server = serve(script, canvas=128)
        options = {"api_key": "dummy", "max_retries": 0, "_strict_response_validation": True}
        return server, inceptionai.Inception(base_url=server.url, http_client=http, **options)

    with httpx.Client(trust_env=False, verify=False) as http:
        yield start


def test_llama_vim_gets_the_flat_keys_that_it_asks_for(serve):
    server = serve(FILLED, canvas=128)
    rates = [f"timings/{a}_{b}" for a in ("prompt", "predicted") for b in ("n", "ms", "per_token_ms", "per_second")]
    fields = ["content", *rates, "truncated", "tokens_cached"]
    idle = {"id_slot": 0, "top_k": 40, "samplers": ["infill"], "cache_prompt": True, "t_max_predict_ms": 250}
    body = HOLE | idle | {"n_predict": 128, "n_indent": 2, "stop": [], "stream": False, "input_extra": EXTRA}
    response = server.post("/infill", response_fields=[*fields, "content/none", "none"], **body)
    assert list(response.json()) == fields
    assert '"content":"1 + 2\\n  y = 3"' in response.text  # it looks for this before it parses, with no space
    assert "/no/such/util.py\ndef helper" in server.prompts[0]
    assert server.post("/infill", **body).json()["sfumato"]["ignored"] == sorted(idle)


def test_a_hole_says_why_it_ended_streamed_or_not(serve):
    server = serve(FILLED, canvas=128)
    for body, expected in [
        ({"n_predict": -1, "seed": -1}, (MIDDLE, "eos", "")),
        ({"n_predict": 3}, ("1 +", "limit", "")),
        ({"n_indent": 3}, ("1 + 2", "limit", "")),
        ({"stop": ["y"]}, ("1 + 2\n  ", "word", "y")),
    ]:
        whole, events = (
            server.post("/infill", **HOLE, **body).json(),
            server.events("/infill", stream=True, **HOLE, **body),
        )
        assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == expected and not whole["truncated"]
        assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == expected[:2]
        assert [event["stop"] for event in events] == [False, True]


def test_warming_and_the_last_keystroke_leave_the_next_one_little_to_encode(serve):
    server = serve(FILLED, canvas=128)
    empty = {"input_prefix": "", "input_suffix": "", "prompt": "", "input_extra": EXTRA}
    assert server.post("/infill", n_predict=0, response_fields=[""], **empty).json() == {}
    assert (server.prompts, server.service.engine.stats.passes) == ([], 0)
    first = server.post("/infill", input_extra=EXTRA, **HOLE).json()
    assert first["tokens_cached"] > len(EXTRA[0]["text"])
    typed = server.post("/infill", input_extra=EXTRA, **HOLE | {"prompt": "  x = 1"}).json()
    assert typed["content"] == MIDDLE[1:] and typed["timings"]["prompt_n"] < 60 < typed["tokens_cached"]


def test_tokenize(serve):
    server = serve()

    def tokens(content, **body):
        return server.post("/tokenize", content=content, **body).json()["tokens"]

    assert tokens("a<turn|>", parse_special=False) == server.llm.tokenize("a<turn|>")
    assert tokens("<|turn>") == [105] and tokens("a<turn|>", add_special=True) == [2, *tokens("a"), 106]
    assert [one["piece"] for one in tokens("a é", with_pieces=True)] == ["a", " ", [0xC3], [0xA9]]
    assert tokens("") == []


def test_llama_cpps_errors_have_its_shape(serve):
    server = serve(context=100)
    for path, body, kind, words in [
        ("/infill", {"input_prefix": "a"}, "invalid_request_error", "input_suffix"),
        ("/infill", HOLE | {"n_predict": -2}, "invalid_request_error", "n_predict"),
        ("/infill", HOLE, "exceed_context_size_error", "(100 tokens)"),
        ("/tokenize", {"content": "x" * 2_000_001}, "invalid_request_error", "2000000 characters"),
    ]:
        error = server.post(path, **body).json()["error"]
        assert (error["code"], error["type"]) == (400, kind) and words in error["message"]


def test_mercurys_sdk_fills_a_hole(mercury):
    _, client = mercury(FILLED)
    ask = {"model": "mercury-edit", "prompt": "if a:\n  x = ", "suffix": SUFFIX, "presence_penalty": 1.5}
    whole = client.fim.completions.create(**ask)
    assert (whole.choices[0].text, whole.usage.completion_tokens) == (MIDDLE, len(MIDDLE))
    chunks = list(client.fim.completions.create(stream=True, stream_options={"include_usage": True}, **ask))
    assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == MIDDLE
    assert client.fim.completions.create(stop=["\n"], **ask).choices[0].text == "1 + 2"
    at_the_end = client.fim.completions.create(model="mercury-edit", prompt=ask["prompt"])
    assert at_the_end.choices[0].text == MIDDLE + SUFFIX.rstrip()


def test_mercurys_sdk_gets_the_next_edit_and_continue_gets_it_streamed(mercury):
    server, client = mercury(f"{THOUGHT}{EDITED}\nI fixed the name.")
    messages = [{"role": "user", "content": EDIT}]
    assert client.edit.completions.create(model="mercury-edit", messages=messages).choices[0].message.content == EDITED
    for words in ("util.py\ndef helper", "import util", "exit()", "+total = 1", "main.py", "after this text: print(to"):
        assert words in server.prompts[0]
    assert "<|cursor|>" not in server.prompts[0]
    chunks = server.events("/v1/edit/completions", messages=[{"role": "system"}, *messages], stop=["\n"], stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == EDITED
    assert chunks[-1]["sfumato"]["ignored"] == ["messages[:-1]", "stop"]


def test_an_edit_that_is_cut_off_deletes_nothing(mercury):
    _, client = mercury(THOUGHT + EDITED)
    edit = client.edit.completions.create(model="m", messages=[{"role": "user", "content": EDIT}], max_tokens=5)
    assert (edit.choices[0].message.content, edit.choices[0].finish_reason) == (
        "```\ntotal = 1\nprint(totl)\n```",
        "length",
    )
    assert "cut off" in edit.warning
    with pytest.raises(inceptionai.BadRequestError, match="code_to_edit"):
        client.edit.completions.create(model="m", messages=[{"role": "user", "content": "Fix it."}])


@pytest.mark.parametrize(
    ("prompt", "parts"),
    [
        (EDIT, ("import util\n", "total = 1\nprint(totl)\n", "exit()\n", ["util.py\ndef helper(): ..."])),
        (
            EDIT.replace("\n", "\r\n"),
            ("import util\r\n", "total = 1\r\nprint(totl)\r\n", "exit()\r\n", ["util.py\r\ndef helper(): ..."]),
        ),
        ("a<|code_to_edit|>b<|cursor|><|/code_to_edit|>c", ("a", "b\n", "c", [])),
        ('<|code_to_edit|>\nx = "<|/code_to_edit|>"\n<|/code_to_edit|>', ("", 'x = "<|/code_to_edit|>"\n', "", [])),
        (
            "<|recently_viewed_code_snippets|>\ncode_snippet_file_path: a\n1\ncode_snippet_file_path: b\n2\n"
            "<|/recently_viewed_code_snippets|>\n<|code_to_edit|>\n\n<|/code_to_edit|>",
            ("", "\n", "", ["a\n1", "b\n2"]),
        ),
    ],
)
def test_tagged_prompts_as_editors_write_them(prompt, parts):
    task = read_next_edit(prompt, 4096)
    assert (task.before, task.region, task.after, task.others) == parts
