import pytest
from denoiser import THOUGHT

from sfumato.server.apis.completions import marked_hole
from sfumato.server.request import Infill

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on this whole route
TEXT = "/v1/completions"
FILLED = THOUGHT + "```\nx = 1 + 2\nprint(x, x, x)\n```"
PREFIX, SUFFIX = "x = ", "\nprint(x, x, x)\n"


def test_a_bare_prompt_is_continued_as_the_models_own_reply(serve, sdk):
    client = sdk(serve(THOUGHT + "Once upon a time, é.", canvas=8))
    whole = client.completions.create(model="m", prompt="Once upon", logprobs=1).choices[0]
    assert (whole.text, whole.finish_reason) == (" a time, é.", "stop")
    assert whole.logprobs.tokens[-3:] == ["\\xc3", "\\xa9", "."] and whole.logprobs.text_offset[-1] == 10
    chunks = [c.choices[0] for c in client.completions.create(model="m", prompt=["Once upon"], logprobs=1, stream=True)]
    assert [chunk.text for chunk in chunks] == ["", " a time,", " é.", ""]
    assert [at for c in chunks if c.logprobs for at in c.logprobs.text_offset] == whole.logprobs.text_offset


def test_token_ids_are_used_as_they_are(serve):
    server = serve("Hello.")
    ids = server.llm.prompt_ids("Hi")
    for prompt in (ids, [ids]):
        reply = server.post(TEXT, prompt=prompt, stop="o").json()
        assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("Hell", len(ids))


def test_a_suffix_or_markers_make_a_hole(serve, sdk):
    server = serve(FILLED, canvas=128)
    client = sdk(server)
    assert client.completions.create(model="m", prompt=PREFIX, suffix=SUFFIX).choices[0].text == "1 + 2"
    marked = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    chunks = list(client.completions.create(model="m", prompt=marked, max_tokens=3, stream=True))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (
        "1 +",
        "length",
    )
    assert len(server.prompts) == 1
    assert client.completions.create(model="m", prompt=PREFIX, suffix="<|endoftext|>", stop="\n").choices[0].text
    assert "endoftext" not in server.prompts[-1]


def test_the_next_keystroke_encodes_little_of_the_file_again(serve):
    server = serve(FILLED, canvas=128, context=8192)
    above, below = ("".join(f"{name}{number} = {number}\n" for number in range(120)) for name in "ab")
    first, second = (
        server.post(TEXT, prompt=above + typed, suffix=SUFFIX + below, max_tokens=4).json()["timings"]
        for typed in ("x =", "x = 1")
    )
    assert first["prompt_n"] > 2000 and second["prompt_n"] < 200


@pytest.mark.parametrize(
    ("prompt", "hole"),
    [
        ("<fim_prefix>a<fim_suffix>b<fim_middle>", Infill("a", "b", [])),
        ("<fim_prefix><fim_suffix>b<fim_middle>a", Infill("a", "b", [])),
        ("<\uff5cfim▁begin\uff5c>a<\uff5cfim▁hole\uff5c>b<\uff5cfim▁end\uff5c>", Infill("a", "b", [])),
        ("<PRE> a <SUF>b <MID>", Infill("a", "b", [])),
        ("[SUFFIX]b[PREFIX]a", Infill("a", "b")),
        ("<|file_sep|>c<|file_sep|>d<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", Infill("a", "b", ["c", "d"])),
        ("What does <|fim_prefix|> mean, and <|fim_middle|>?", None),
    ],
)
def test_other_models_markers(prompt, hole):
    assert marked_hole(prompt) == hole


def test_what_cannot_be_done_is_refused_by_name(serve):
    server = serve(context=100)
    for body, words in [
        ({"prompt": " "}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": [-1]}, "not a token id"),
        ({"prompt": ["a", "b"], "n": 9}, "at most 16 replies"),
        ({"prompt": [2], "suffix": "b"}, "suffix needs"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        ({"prompt": "a" * 90}, "maximum context length is 100"),
    ]:
        response = server.post(TEXT, **body)
        assert response.status_code == 400 and words in response.json()["error"]["message"], body
