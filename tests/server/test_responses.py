"""OpenAI's Responses API, through its own SDK and in the shapes that Codex sends."""

import json
import threading

import openai
import pydantic
import pytest
from denoiser import THOUGHT
from openai.types.responses import Response

RESPONSES = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": False} for name in ("weather", "time")]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
HIGH = {"effort": "high"}


def call(name, value, key="city"):
    return f'<|tool_call>call:{name}{{{key}:<|"|>{value}<|"|>}}<tool_call|>'


def echo(prompt):
    """The last user turn, in which [ and ] stand for a thought's markers and @ for a call."""
    text = prompt.rpartition("<|turn>user\n")[2].partition("<turn|>")[0]
    return text.replace("[", "<|channel>thought\n").replace("]", "<channel|>").replace("@", call("weather", "Ås"))


def gist(item):
    if "content" in item:
        return item["type"], item["content"][0]["text"]
    return item["name"], item.get("input") or json.loads(item["arguments"])


def both_ways(server, text, /, **body):
    """The output and the whole answer, once the deltas, the finished items and the unstreamed answer agree."""
    whole = server.post(RESPONSES, input=text, seed=1, **body).json()
    Response.model_validate(whole)
    events = server.events(RESPONSES, input=text, seed=1, stream=True, **body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", f"response.{whole['status']}")
    items, last = [e["item"] for e in events if e["type"] == "response.output_item.done"], events[-1]["response"]
    assert items == last["output"] and list(map(gist, items)) == list(map(gist, whole["output"]))
    assert last["usage"]["output_tokens"] == whole["usage"]["output_tokens"]
    for index, item in enumerate(items):
        own = [event for event in events if event.get("output_index") == index]
        assert own[0]["type"] == "response.output_item.added" and own[0]["item"]["id"] == item["id"]
        deltas, part = [event for event in own if "delta" in event], item.get("content", [item])[0]
        assert "".join(event["delta"] for event in deltas) == (
            part.get("text") or part.get("input") or part["arguments"]
        )
        assert [row for event in deltas for row in event.get("logprobs", ())] == part.get("logprobs", [])
    return list(map(gist, items)), whole


def test_the_sdk_gets_an_answer_with_true_usage(serve, sdk):
    server = serve(THOUGHT + "Grüße.")
    response = sdk(server).responses.create(model="m", instructions="Be brief.", input="Hi", top_p=0.9, temperature=0)
    prompt = len(server.llm.prompt_ids([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]))
    usage = response.usage
    assert (response.output_text, response.status, response.timings["predicted_n"]) == ("Grüße.", "completed", 18)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 18, prompt + 18)
    assert (usage.output_tokens_details.reasoning_tokens, response.sfumato["ignored"]) == (10, ["top_p"])


def test_the_joined_stream_is_the_reply_wherever_the_canvases_are_cut(serve):
    server = serve(echo, canvas=8)
    for shift in range(8):
        thought, text = "é" + "." * shift, "a\u2028🌍 ST b"
        options = {"tools": TOOLS, "reasoning": HIGH, "stop": "STOP", "top_logprobs": 2}
        output, whole = both_ways(server, f"[{thought}]{text}@@", **options)
        assert output == [("reasoning", thought), ("message", text), *[("weather", {"city": "Ås"})] * 2]
        rows = whole["output"][1]["content"][0]["logprobs"]
        assert bytes(byte for row in rows for byte in row["bytes"]).decode() == text
        assert len(rows[0]["top_logprobs"]) == 2
        assert both_ways(server, "." * shift + "aSTOPb", stop="STOP")[0] == [("message", "." * shift + "a")]


def test_a_cut_off_answer_is_incomplete_and_one_without_a_limit_is_whole(serve):
    server = serve("x" * 30, canvas=8)
    assert both_ways(server, "Hi")[0] == [("message", "x" * 30)]
    output, whole = both_ways(server, "Hi", max_output_tokens=9)
    assert (output, whole["incomplete_details"]) == ([("message", "x" * 9)], {"reason": "max_output_tokens"})
    assert whole["status"] == whole["output"][0]["status"] == "incomplete"


def test_the_sdk_runs_a_loop_with_every_kind_of_tool_and_stays_in_the_cache(serve, sdk):
    actions = [call("weather", "Oslo"), call("patch", "*** Begin\n+é", "input"), call("mcp__clock__time", "Rome"), ""]

    def script(prompt):
        rounds = prompt.count("<tool_response|>")
        return f"<|channel>thought\nRound {rounds}.<channel|>Step {rounds}.{actions[rounds]}"

    server, items, calls, before = serve(script), [{"role": "user", "content": "Hi"}], [], 0
    clock = {"type": "namespace", "name": "mcp__clock", "description": "Clocks.", "tools": [TOOLS[1]]}
    codex = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "reasoning": HIGH}
    tools, client = [TOOLS[0], PATCH, clock, {"type": "web_search"}], sdk(server)
    for rounds in range(4):
        with client.responses.stream(model="m", input=items, tools=tools, **codex) as stream:
            response = stream.get_final_response()
        assert (response.output[0].content[0].text, response.output_text) == (f"Round {rounds}.", f"Step {rounds}.")
        assert response.usage.output_tokens_details.reasoning_tokens >= len("Round 0.")
        assert response.usage.input_tokens_details.cached_tokens >= before
        before, items = response.usage.input_tokens, items + [item.to_dict() for item in response.output]
        for one in response.output[2:]:
            calls.append(one)
            output = [
                {"type": "input_text", "text": f"Result {rounds}"},
                {"type": "input_image", "image_url": "data:,"},
            ]
            items.append({"type": f"{one.type}_output", "call_id": one.call_id, "output": output})
    assert [(one.type, one.namespace, *gist(one.to_dict())) for one in calls] == [
        ("function_call", None, "weather", {"city": "Oslo"}),
        ("custom_tool_call", None, "patch", "*** Begin\n+é"),
        ("function_call", "mcp__clock", "time", {"city": "Rome"}),
    ]
    assert len({one.call_id for one in calls}) == 3 and "left out" in response.sfumato["notes"][0]
    assert response.sfumato["ignored"] == ["include", "prompt_cache_key", "store", "tools.format", "tools.web_search"]
    for rounds, action in enumerate(actions[:3]):
        assert (
            f"Step {rounds}.{action}<|tool_response>" in server.prompts[-1] and f"Result {rounds}" in server.prompts[-1]
        )
    assert "start: /.+/" in server.prompts[0]


def test_tool_choice_is_enforced(serve):
    server = serve(echo)
    only_time = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]}
    for choice, names in [("required", {"weather", "time"}), (only_time["tools"][0], {"time"}), (only_time, {"time"})]:
        name, arguments = both_ways(server, "Prose.", tools=TOOLS, tool_choice=choice)[0][0]
        assert name in names and arguments["city"] in ("Oslo", "Rome")
    assert [kind for kind, _ in both_ways(server, "a@", tools=TOOLS, tool_choice="none")[0]] == ["message"]
    output, whole = both_ways(server, "@@", tools=TOOLS, parallel_tool_calls=False)
    assert len(output) == 1 and "first of 2" in whole["sfumato"]["notes"][0]


def test_a_format_is_enforced(serve, sdk):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    server = serve('Sure! {"guilty": maybe}')
    response = sdk(server).responses.parse(model="m", input="Hi", text_format=Verdict, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, Verdict)
    [(_, text)], _ = both_ways(serve('{"a": 1} and more'), "Hi", text={"format": {"type": "json_object"}})
    assert json.loads(text) == {"a": 1}


def test_a_stream_is_kept_alive_with_events_and_a_failure_ends_it(serve):
    """Codex gives up on a stream that has only comments."""

    def script(prompt):
        release.wait(30)
        raise RuntimeError("/home/me/model.py")

    release, server = threading.Event(), serve(script, keep_alive=0.01)
    with server.http.stream("POST", RESPONSES, json={"input": "Hi", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        seen = [next(lines) for _ in range(8)]
        release.set()
        seen += lines
    assert seen[:8:2] == ["event: response.created", *["event: response.in_progress"] * 3]
    events = [json.loads(line[6:]) for line in seen[1::2]]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["type"] == "response.failed" and "model.py" not in seen[-1]
    assert Response.model_validate(events[-1]["response"]).error.code == "server_error"


def test_what_cannot_be_done_is_refused_by_name(serve, sdk):
    server = serve(context=600)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 600") as caught:
        sdk(server).responses.create(model="m", input="x" * 600)
    assert caught.value.code == "context_length_exceeded"
    for body, words in [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ({"input": " "}, "input is empty"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "not images"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role"),
        ({"tools": [PATCH, PATCH | {"type": "function"}]}, "both be called 'patch'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "not among the tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "no tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
    ]:
        response = server.post(RESPONSES, **{"input": "Hi", "stream": True} | body)
        assert response.status_code == 400 and words in response.json()["error"]["message"], body
