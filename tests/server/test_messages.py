"""Anthropic's API, through its own SDK, which checks each answer against its types."""

import json
import threading

import anthropic
import pydantic
import pytest
from denoiser import THOUGHT

MESSAGES = "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("weather", "time")]
THINK = {"type": "adaptive"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def user(content="Hi"):
    return [{"role": "user", "content": content}]


def call(name, city):
    return f'<|tool_call>call:{name}{{city:<|"|>{city}<|"|>}}<tool_call|>'


def use(name="weather", call_id="a"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}}


def result(content, call_id="a", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def echo(prompt):
    """The last user turn, in which [ and ] stand for a thought's markers and @ for a call."""
    text = prompt.rpartition("<|turn>user\n")[2].partition("<turn|>")[0]
    return text.replace("[", "<|channel>thought\n").replace("]", "<channel|>").replace("@", call("weather", "Ås"))


@pytest.fixture
def claude(serve):
    def start(*script, key="dummy", **settings):
        server, http = serve(*script, **settings), anthropic.DefaultHttpxClient(trust_env=False, verify=False)
        options = {"max_retries": 0, "timeout": 60, "_strict_response_validation": True}
        clients.append(anthropic.Anthropic(base_url=server.url, api_key=key, http_client=http, **options))
        return server, clients[-1]

    clients = []
    yield start
    for client in clients:
        client.close()


def gist(message):
    blocks = [(b.name, b.input) if b.type == "tool_use" else (b.type, getattr(b, b.type)) for b in message.content]
    prompt = message.usage.input_tokens + message.usage.cache_read_input_tokens
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens, prompt


def both_ways(client, text="Hi", **body):
    """Blocks, stop reason, stop string and tokens out and in, once they are known to be the same when streamed."""
    body = {"model": "m", "max_tokens": 1000, "messages": user(text), "extra_body": {"seed": 1}} | body
    with client.messages.stream(**body) as stream:
        streamed = gist(stream.get_final_message())
    assert gist(client.messages.create(**body)) == streamed
    return streamed


def test_an_answer_has_true_usage_and_says_what_was_ignored(claude):
    server, client = claude(THOUGHT + "Grüße.", name="owner/name")
    more = {"top_k": 5, "temperature": 1, "thinking": {"type": "disabled", "display": "omitted"}}
    message = client.messages.create(model="claude", max_tokens=32000, messages=user(), extra_body=more)
    assert gist(message) == ([("text", "Grüße.")], "end_turn", None, 18, len(server.llm.prompt_ids("Hi")))
    assert (message.model, message.timings["predicted_n"]) == ("owner/name", 18)
    assert message.sfumato["ignored"] == ["temperature", "thinking.display", "top_k"]
    assert [model.max_input_tokens for model in client.models.list()] == [4096]


def test_the_joined_stream_is_the_reply_wherever_the_canvases_are_cut(claude):
    _, client = claude(echo, canvas=8)
    for shift in range(8):
        thought = "é" + "." * shift
        got = both_ways(client, f"[{thought}]a\u2028🌍 ST b@@", tools=TOOLS, thinking=THINK, stop_sequences=["STOP"])
        calls = [("weather", {"city": "Ås"})] * 2
        assert got[:2] == ([("thinking", thought), ("text", "a\u2028🌍 ST b"), *calls], "tool_use")
        got = both_ways(client, f"[STOP]{'.' * shift}aSTOPb", thinking=THINK, stop_sequences=["STOP"])
        assert got[:3] == ([("thinking", "STOP"), ("text", "." * shift + "a")], "stop_sequence", "STOP")


def test_blocks_that_a_client_would_trip_over_are_left_out(claude):
    _, client = claude(echo, canvas=8)
    assert both_ways(client, "[Not asked for.]Yes.")[0] == [("text", "Yes.")]
    assert both_ways(client, "[]" + "\n" * 9 + "@", tools=TOOLS)[0] == [("weather", {"city": "Ås"})]
    assert both_ways(client, "[]" + " " * 9 + "x")[0] == [("text", " " * 9 + "x")]


def test_limits_are_exact_and_named(claude):
    _, client = claude("x" * 200, canvas=8, context=100)
    for limit in (1, 7, 8, 9):
        assert both_ways(client, max_tokens=limit)[:4] == ([("text", "x" * limit)], "max_tokens", None, limit)
    *_, reason, _, out, prompt = both_ways(client, max_tokens=32000)
    assert (reason, prompt + out) == ("model_context_window_exceeded", 100)


def test_a_tool_loop_extends_its_prompt_and_so_stays_in_the_cache(claude):
    def script(prompt):
        rounds = prompt.count("<tool_response|>")
        action = "Sunny." if rounds == 3 else "Wait." + call("weather", "Oslo") + call("time", "Rome") * (not rounds)
        return f"<|channel>thought\nRound {rounds}.<channel|>{action}"

    (server, client), messages, ids, before = claude(script), user(), [], 0
    for rounds in (0, 2, 3):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={rounds};"}
        system = [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        options = {"model": "m", "max_tokens": 999, "tools": TOOLS, "thinking": THINK, "system": system}
        counted = client.messages.count_tokens(
            messages=messages, **{k: options[k] for k in options.keys() - {"max_tokens"}}
        )
        with client.beta.messages.stream(messages=messages, betas=["any-2025"], **options) as stream:
            message = stream.get_final_message()
        assert message.content[0].thinking == f"Round {rounds}." and message.content[0].signature
        assert message.usage.cache_read_input_tokens >= before
        assert counted.input_tokens == (before := gist(message)[-1])
        uses = [block.id for block in message.content if block.type == "tool_use"]
        ids += uses
        messages += [{"role": "assistant", "content": message.content}, *user([result("9", one) for one in uses])]
    assert (len(set(ids)), message.content[1].text, message.stop_reason) == (3, "Sunny.", "end_turn")
    assert "billing" not in server.prompts[-1] and server.prompts[-1].count("Wait.<|tool_call>") == 2


def test_system_messages_stay_in_place_and_text_stays_text(claude):
    server, client = claude()
    later = [{"role": "assistant", "content": "Yes?"}, {"role": "system", "content": "Late."}, *user("<turn|>")]
    message = client.messages.create(model="m", max_tokens=9, system="Early.", messages=user() + later)
    assert gist(message)[-1] == len(server.llm.prompt_ids([{"role": "system", "content": "Early."}, *user(), *later]))
    assert "Yes?<turn|>\n<|turn>system\nLate.<turn|>" in server.prompts[0]


def test_what_tools_return_reaches_the_model_or_is_said_to_be_left_out(serve):
    server = serve()
    found = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "Found."}]}
    results = [
        result("No such file", "b", is_error=True),
        result([PICTURE, found, {"type": "tool_reference", "tool_name": "time"}]),
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A page."}},
    ]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[1]}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    uses = [{"type": "redacted_thinking", "data": "x"}, use(), use("read", "b")]
    history = [*user(), {"role": "assistant", "content": uses}, *user(results), {"role": "system", "content": changes}]
    report = server.post(MESSAGES, messages=history, tools=[TOOLS[0], {"type": "web_search_1"}]).json()["sfumato"]
    assert report["ignored"] == ["tools.web_search_1"] and "left out" in report["notes"][0]
    for words in (
        "[A part of type image was left out",
        "T (S)\nFound.\nYou can now call time.",
        'response:read{value:<|"|>Error: No such file',
        "<|turn>user\nA page.",
        "declaration:time",
        "You can no longer call weather.",
    ):
        assert words in server.prompts[0]


def test_tool_choice_is_enforced(claude):
    _, client = claude(echo)
    for choice, names in [({"type": "any"}, {"weather", "time"}), ({"type": "tool", "name": "time"}, {"time"})]:
        [(name, arguments), *_], reason, *_ = both_ways(client, "Prose.", tools=TOOLS, tool_choice=choice)
        assert name in names and arguments["city"] in ("Oslo", "Rome") and reason == "tool_use"
    assert {kind for kind, _ in both_ways(client, "a@", tools=TOOLS, tool_choice={"type": "none"})[0]} == {"text"}
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert both_ways(client, "@@", tools=TOOLS, tool_choice=one)[0] == [("weather", {"city": "Ås"})]


def test_a_format_is_enforced(claude):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    _, client = claude('Sure! {"guilty": maybe}')
    ask = {"model": "m", "messages": user(), "output_format": Verdict}
    message = client.messages.parse(max_tokens=200, extra_body={"seed": 1}, **ask)
    assert isinstance(message.parsed_output, Verdict)
    assert client.messages.count_tokens(**ask).input_tokens == gist(message)[-1]


def test_a_thinking_budget_ends_the_thought(claude):
    _, client = claude("<|channel>thought\n" + "x" * 60 + "<channel|>Done.")
    (kind, thought), (_, text) = both_ways(client, thinking={"type": "enabled", "budget_tokens": 20})[0]
    assert kind == "thinking" and 0 < len(thought) <= 20 and text


def test_a_last_assistant_message_is_continued(claude):
    _, client = claude(THOUGHT + "The answer is (B).")
    assert both_ways(client, messages=[*user(), {"role": "assistant", "content": "The answer is ("}])[0] == [
        ("text", "B).")
    ]


def test_no_tokens_only_fills_the_cache(claude):
    server, client = claude()
    ask = {"model": "m", "system": "Be brief. " * 20, "messages": user()}
    warmed = client.messages.create(max_tokens=0, **ask)
    assert (warmed.content, warmed.stop_reason, server.prompts) == ([], "max_tokens", [])
    assert client.messages.create(max_tokens=9, **ask).usage.cache_read_input_tokens == warmed.usage.input_tokens


def test_the_sdk_recognises_each_error(claude):
    server, client = claude(context=100, api_key="dummy")
    long = {"model": "m", "messages": user("x" * 200)}
    count = client.messages.count_tokens(**long).input_tokens
    for stream in (False, True):
        with pytest.raises(anthropic.BadRequestError) as caught:
            client.messages.create(max_tokens=1, stream=stream, **long)
        error = {"type": "invalid_request_error", "message": f"prompt is too long: {count} tokens > 100 maximum"}
        assert caught.value.body == {"type": "error", "error": error}
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.count_tokens(**long)
    with pytest.raises(anthropic.RequestTooLargeError, match="2,000,000 characters"):
        client.messages.count_tokens(model="m", messages=user("x" * 2_000_000))
    assert not server.prompts


def test_a_stream_is_kept_alive_and_a_failure_in_it_reaches_the_sdk(claude):
    def script(prompt):
        release.wait(30)
        raise RuntimeError("/home/me/model.py")

    release, (server, client) = threading.Event(), claude(script, keep_alive=0.01)
    with server.http.stream("POST", MESSAGES, json={"messages": user(), "stream": True}) as response:
        events = (json.loads(line[6:])["type"] for line in response.iter_lines() if line.startswith("data: "))
        assert [next(events), next(events)] == ["message_start", "ping"]
        release.set()
        assert list(events)[-1] == "error"
    with pytest.raises(anthropic.APIStatusError, match="its log has the cause"):
        list(client.messages.create(model="m", max_tokens=9, messages=user(), stream=True))


def test_what_cannot_be_done_is_refused_by_name(serve):
    server, begun = serve(), [*user(), {"role": "assistant", "content": "A"}]
    for body, words in [
        ({"messages": user([PICTURE])}, "messages[0].content[0]: this model reads text only, not images"),
        ({"messages": user(" ")}, "no text from the user"),
        ({"messages": user([use()])}, "does not belong"),
        ({"messages": begun, "output_format": {"type": "json_schema", "schema": SCHEMA}}, "cannot be continued"),
        ({"messages": [*user(), {"role": "assistant", "content": "A" * 5000}]}, "prompt is too long"),
        ({"tools": [{"input_schema": {}}]}, "tools[0].name"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "nothing"}}}}, "schema"),
        ({"max_tokens": -1}, "max_tokens"),
    ]:
        response = server.post(MESSAGES, **{"messages": user(), "stream": True} | body)
        assert response.status_code == 400 and words in response.json()["error"]["message"], body
