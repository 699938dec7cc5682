"""Images on every route, in its own shape."""

import threading

import pytest
from seeing import data_url, encoded, picture, saved

import sfumato
from sfumato.images import Picture

URL = data_url(picture())
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return sfumato.load(saved("diffusion", tmp_path_factory.mktemp("seeing")), "cpu")


def chat(server, url, detail="low"):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": detail}}, {"type": "text", "text": "What?"}]
    return server.post("/v1/chat/completions", messages=[{"role": "user", "content": content}], max_tokens=4, seed=0)


def test_each_api_shows_the_model_the_same_prompt(serve, llm):
    server, common = serve(llm=llm), {"seed": 0, "sfumato": {"image_tokens": 70}}
    wanted = llm.generate("What?", images=[picture()], image_tokens=70, max_tokens=4, seed=0)
    count, reply = wanted.usage.prompt_tokens, chat(server, URL).json()
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (wanted.text, count)
    assert chat(server, URL, "auto").json()["usage"]["prompt_tokens"] == count + 266 - 63
    content = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
    reply = server.post("/v1/responses", input=[{"role": "user", "content": content}], max_output_tokens=4, **common)
    assert reply.json()["usage"]["input_tokens"] == count
    messages = [{"role": "user", "content": [ANTHROPIC, {"type": "text", "text": "What?"}]}]
    assert (
        server.post("/v1/messages", messages=messages, max_tokens=4, **common).json()["content"][0]["text"]
        == wanted.text
    )
    assert server.post("/v1/messages/count_tokens", messages=messages).json() == {"input_tokens": count + 266 - 63}
    questions = {"pet": {"type": "choice", "instructions": "Which?", "criteria": ["cat", "dog"]}}
    answers = server.post("/v1/decisions", state="", questions=questions, images=[URL], **common).json()["answers"]
    assert answers == llm.decide("", questions, images=[picture()], image_tokens=70).answers
    assert server.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def test_a_tools_screenshot_is_shown(serve, llm):
    server, common = serve(llm=llm), {"sfumato": {"image_tokens": 70}}

    def anthropic(*content):
        use = {"type": "tool_use", "id": "1", "name": "shoot", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Ok"}, *content]}
        turns = zip(("user", "assistant", "user"), ("Go", [use], [result]), strict=True)
        messages = [{"role": role, "content": said} for role, said in turns]
        usage = server.post("/v1/messages", messages=messages, max_tokens=1, **common).json()["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"]

    def responses(*content):
        call = {"type": "function_call", "call_id": "1", "name": "shoot", "arguments": "{}"}
        result = {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_text", "text": "Ok"}, *content],
        }
        items = [{"role": "user", "content": "Go"}, call, result]
        return server.post("/v1/responses", input=items, max_output_tokens=1, **common).json()["usage"]["input_tokens"]

    assert (
        anthropic(ANTHROPIC) - anthropic() == responses({"type": "input_image", "image_url": URL}) - responses() == 65
    )


def test_no_url_is_fetched_and_no_path_opened(serve, llm, tmp_path):
    server, path = serve(llm=llm), tmp_path / "a.png"
    path.write_bytes(encoded(picture()))
    for name in (str(path), path.as_uri(), f"{server.url}/playground/icon.svg"):
        parts = [{"type": "image", key: name} for key in ("image", "path", "url", "image_url", "data")]
        messages = [{"content": [part]} for part in parts] + [{"content": "Hi", "images": [name]}]
        replies = [server.post("/v1/chat/completions", messages=[one | {"role": "user"}]) for one in messages]
        replies.append(server.post("/v1/decisions", state="", questions={"a": "Is it?"}, images=[name]))
        replies.append(server.post("/playground/run", task="write", text="Hi", images=[name]))
        assert [reply.status_code for reply in replies] == [400] * 8
    assert "messages[0].content[0] must be a data URL" in chat(server, str(path)).text


def test_other_requests_go_on_while_an_image_is_decoded(serve, llm, monkeypatch):
    server, began, may_end, resized = serve(llm=llm), threading.Event(), threading.Event(), Picture.resized
    monkeypatch.setattr(Picture, "resized", lambda self: (began.set(), may_end.wait(30), resized(self))[-1])
    slow = threading.Thread(target=chat, args=(server, data_url(picture(1, 1))))
    slow.start()
    assert began.wait(30)
    other = server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
    assert other.status_code == 200 and slow.is_alive()
    may_end.set()
    slow.join()


def test_ollama(serve, llm):
    import ollama

    client, image = ollama.Client(serve(llm=llm).url, trust_env=False, verify=False), encoded(picture())
    wanted, options = llm.generate("What?", images=[image], max_tokens=4, seed=0), {"num_predict": 4, "seed": 0}
    chatted = client.chat("m", [{"role": "user", "content": "What?", "images": [image]}], options=options)
    assert (chatted.message.content, chatted.prompt_eval_count) == (wanted.text, wanted.usage.prompt_tokens)
    assert client.generate("m", "What?", images=[image], options=options).response == wanted.text
    assert "vision" in client.show("m").capabilities
