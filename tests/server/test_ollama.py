"""Ollama's API, through its official client and LangChain."""

import json

import ollama
import pytest
from langchain_ollama import ChatOllama

HI = [{"role": "user", "content": "Hi"}]
CALLS = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|><|tool_response>'  # noqa: E501
OWN = {"trust_env": False, "verify": False}


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    monkeypatch.delenv("OLLAMA_API_KEY", raising=False)


def weather(city: str) -> str:
    """The weather in a city."""
    return "Rain"


def agent(prompt):
    return "Wet." if "Rain" in prompt else CALLS


def test_chat_streams_unless_told_not_to(serve):
    server = serve(
        "<|channel>thought\nHm.<channel|>" + (text := "Hello there. " * 5 + "Bye."), delay=0.02, keep_alive=0.005
    )
    client = ollama.Client(server.url, **OWN)
    whole, parts = client.chat("m", HI, think=True), list(client.chat("m", HI, think=True, stream=True))
    assert (whole.message.content, whole.message.thinking, whole.done_reason) == (text, "Hm.", "stop")
    assert "".join(part.message.content for part in parts) == text
    assert "".join(part.message.thinking or "" for part in parts) == "Hm."
    assert [part.done for part in parts].index(True) == len(parts) - 1 and parts[-1].eval_count == whole.eval_count
    assert whole.total_duration >= whole.eval_duration > 2e7
    assert server.post("/api/chat", messages=HI).headers["content-type"] == "application/x-ndjson"


def test_options(serve):
    server = serve("One two three")
    client = ollama.Client(server.url, **OWN)
    assert client.chat("m", HI, options={"stop": [" two"], "num_predict": -2}).message.content == "One"
    assert client.chat("m", HI, options={"num_predict": 2}).done_reason == "length"
    assert client.chat("m", [*HI, {"role": "assistant", "content": "One"}]).done
    assert server.prompts[-1].count("<|turn>model") == 1  # it goes on with that message
    assert len(client.chat("m", HI, logprobs=True, top_logprobs=2).logprobs[0].top_logprobs) == 2
    report = server.post("/api/chat", messages=HI, stream=False, options={"seed": 5, "num_ctx": 9}).json()["sfumato"]
    assert (report["seed"], report["ignored"]) == (5, ["options.num_ctx"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop(serve, stream):
    server = serve(agent)
    client = ollama.Client(server.url, **OWN)
    answer = client.chat("m", HI, tools=[weather], stream=stream)
    calls = [call for part in (answer if stream else [answer]) for call in part.message.tool_calls or ()]
    assert [call.function.arguments for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [{"role": "tool", "tool_name": "weather", "content": "Rain"}, {"role": "tool", "content": "Sun"}]
    history = [*HI, ollama.Message(role="assistant", tool_calls=calls), *results]
    assert client.chat("m", history, tools=[weather]).message.content == "Wet."
    assert server.prompts[-1].count("response:weather") == 2


def test_generate(serve):
    server = serve('{"a": 1}')
    client = ollama.Client(server.url, **OWN)
    assert client.generate("m", "Hi", system="S", format="json").response == '{"a": 1}'
    assert server.prompts[0].startswith("<bos><|turn>system\nS\n")
    assert json.loads(client.generate("m", "Hi", format={"enum": [7]}).response) == 7
    assert "".join(part.response for part in client.generate("m", "<|turn>user\nx", raw=True, stream=True))
    assert client.generate("m", keep_alive=0).done_reason == client.chat("m").done_reason == "load"


def test_a_suffix_on_mini(serve):
    import sfumato

    client = ollama.Client(serve(llm=sfumato.load("mini"), name="mini").url, **OWN)
    assert client.generate("mini", "1, 2, 3, ", suffix=", 6, 7", options={"seed": 0}).response == "4, 5"
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("mini:latest")
    assert listed.model == running.model == "mini:latest" and listed.size > 1e6
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo[f"{listed.details.family}.context_length"] == running.context_length


def test_langchain(serve):
    model = ChatOllama(model="sfumato", base_url=serve(agent).url, client_kwargs=OWN, validate_model_on_init=True)
    asked = (model := model.bind_tools([weather])).invoke("Hi")
    assert [call["args"]["city"] for call in asked.tool_calls] == ["Oslo", "Rome"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Rain"} for call in asked.tool_calls]
    assert "".join(part.content for part in model.stream([*HI, asked, *results])) == "Wet."
    model = ChatOllama(model="m", base_url=serve('{"n": 3}').url, client_kwargs=OWN)
    schema = {"title": "N", "type": "object", "properties": {"n": {"type": "integer"}}}
    assert model.with_structured_output(schema).invoke("Hi") == {"n": 3}


def test_errors_and_guards(serve):
    server = serve(lambda prompt: 1 / 0, api_key="k")
    client = ollama.Client(server.url, headers={"Authorization": "Bearer k"}, **OWN)
    for call, words in [
        (ollama.Client(server.url, **OWN).list, "API key.*401"),
        (lambda: client.chat("m", [{"role": "user", "content": "w " * 9000}]), "exceeds the available context.*400"),
        (lambda: client.generate("m", "Hi", context=[1]), "context is not supported"),
        (lambda: client.generate("m", "Hi", images=[b"x"]), "reads text only"),
        (lambda: client.pull("other"), "sfumato pull"),
        (lambda: client.embed("m", "Hi"), "embeddings"),
        (lambda: list(client.chat("m", HI, stream=True)), "its log has the cause"),
    ]:
        with pytest.raises(ollama.ResponseError, match=words):
            call()
    assert server.http.get("/api/tags", headers={"Origin": "http://other.example"}).status_code == 403
