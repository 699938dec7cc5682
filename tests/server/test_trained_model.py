"""SmolLM2's trained weights behind the server, through the official SDKs."""

import json

import pytest

import sfumato

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = "The capital of France is Paris."


@pytest.fixture(scope="module")
def llm(smollm2):
    return sfumato.load(smollm2, device="cpu", backend="cpu")


def test_the_openai_sdk(serve, sdk, llm):
    client = sdk(serve(llm=llm))
    whole = client.chat.completions.create(model="any", messages=FRANCE, logprobs=True).choices[0]
    assert (whole.message.content, whole.finish_reason) == (PARIS, "stop")
    assert "".join(row.token for row in whole.logprobs.content) == PARIS
    stream = client.chat.completions.create(model="any", messages=FRANCE, stream=True, temperature=2, top_p=0.01)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == PARIS
    assert client.responses.create(model="any", input=FRANCE).output_text == PARIS
    text = client.completions.create(model="any", prompt="Monday, Tuesday, Wednesday,", max_tokens=3)
    assert (text.choices[0].text, text.usage.prompt_tokens) == (" Thursday, Friday", 6)

    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    answer = client.chat.completions.create(model="any", messages=FRANCE, response_format=form)
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}
    assert client.models.list().data[0].modes == ["auto", "causal"]


def test_the_other_routes_answer_or_say_that_they_need_a_canvas(serve, llm):
    server = serve(llm=llm)
    assert server.post("/v1/messages", messages=FRANCE, max_tokens=20).json()["content"][0]["text"] == PARIS
    assert server.post("/tokenize", content="<|im_end|>", parse_special=True).json()["tokens"] == [2]
    assert server.events("/playground/run", task="write", text=FRANCE[0]["content"])[-1]["text"] == PARIS
    for route, body in {
        "/infill": {"input_prefix": "a", "input_suffix": "b"},
        "/v1/completions": {"prompt": "a", "suffix": "b"},
        "/v1/decisions": {"state": "a", "questions": {"q": "Is it?"}},
        "/v1/chat/completions": {"messages": FRANCE, "sfumato": {"mode": "diffusion"}},
    }.items():
        refused = server.post(route, **body)
        assert refused.status_code == 400 and "needs a canvas" in refused.text
