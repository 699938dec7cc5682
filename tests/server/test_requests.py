"""Histories and fields that clients really send: what the model is shown, and what comes back, streamed and not."""

import json
import socket

import openai
import pytest
from chat_formats import chat_format
from denoiser import THOUGHT, scripted_llm

from sfumato.engine import InputProcessor
from sfumato.params import SamplingParams
from sfumato.server.apis import anthropic_input, chat_input, responses_input
from sfumato.server.request import GenerationRequest
from sfumato.text.history import NO_RESULT

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
HI = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("lend", "renew")]
CALL = '<|tool_call>call:shell{input:<|"|>ls -l<|"|>}<tool_call|>'
PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}


def answer(server, path=CHAT, **body):
    """The whole answer, once the stream's texts and endings are known to be the same."""
    body = ({"messages": [HI]} if path == CHAT else {}) | {"seed": 1} | body
    response = server.post(path, **body)
    assert response.status_code == 200, response.text
    whole = response.json()
    *chunks, last = server.events(path, stream=True, stream_options={"include_usage": True}, **body)
    for choice in whole["choices"]:
        own = [one for chunk in chunks for one in chunk["choices"] if one["index"] == choice["index"]]
        choice["text"] = choice["message"]["content"] or "" if path == CHAT else choice["text"]
        assert "".join(one.get("text") or one.get("delta", {}).get("content") or "" for one in own) == choice["text"]
        assert own[-1]["finish_reason"] == choice["finish_reason"]
        choice["deltas"] = [one.get("delta") for one in own]
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    return whole


def text(server, path=CHAT, **body):
    return answer(server, path, **body)["choices"][0]["text"]


def chat_call(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "lend", "arguments": arguments}}]}


def item_call(arguments):
    return {"type": "function_call", "call_id": "a", "name": "lend", "arguments": arguments}


def blocks(role, *content):
    return {"role": role, "content": list(content)}


FAILED = {"role": "tool", "tool_call_id": "a", "content": "Bad JSON"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Bad JSON"}
USE, RESULT = {"type": "tool_use", "id": "a", "name": "lend", "input": {}}, {"type": "tool_result", "tool_use_id": "a"}
PATCH = {"type": "apply_patch_call", "call_id": "a", "operation": {"type": "delete_file", "path": "old.py"}}
PATCHED = {"type": "apply_patch_call_output", "call_id": "a", "status": "failed", "output": "Locked"}
FOUND = [{"type": "web_search_result", "title": "Ferns", "url": "u", "encrypted_content": "SECRET"}]
SEARCH = [USE | {"type": "server_tool_use"}, RESULT | {"type": "web_search_tool_result", "content": FOUND}]


@pytest.mark.parametrize(
    ("path", "history", "words", "report"),
    [
        (CHAT, [chat_call('{"title": "Mo'), FAILED], ['{"title": "Mo', "Bad JSON"], "not a JSON object"),
        (CHAT, [chat_call('{"n": ' + "7" * 401), FAILED], ["7" * 401], "not a JSON object"),
        (CHAT, [chat_call("{}"), FAILED | {"content": [PICTURE]}], ["image_url was left out"], "not text"),
        (CHAT, [chat_call("{}"), HI], [NO_RESULT], "no result"),
        (RESPONSES, [item_call('{"title": "Mo'), OUTPUT], ['{"title": "Mo', "Bad JSON"], "not a JSON object"),
        (RESPONSES, [item_call("[7]"), OUTPUT], ["[7]"], "not a JSON object"),
        (RESPONSES, [item_call("{}"), HI], [f'{NO_RESULT}<|"|>}}<tool_response|><turn|>'], "no result"),
        (RESPONSES, [OUTPUT], ["Bad JSON"], "answers no call"),
        (RESPONSES, [{"type": "compaction", "encrypted_content": "SECRET"}, HI], ["Hi"], "input.compaction"),
        (RESPONSES, [PATCH, PATCHED], ["call:apply_patch", "old.py", "Locked", "failed"], ""),
        (MESSAGES, [blocks("assistant", USE), HI], [NO_RESULT], "no result"),
        (MESSAGES, [blocks("user", RESULT | {"content": "Late"})], ["Late"], "answers no call"),
        (MESSAGES, [blocks("assistant", *SEARCH), HI], ["Ferns"], "not text"),
        (
            MESSAGES,
            [
                blocks("user", {"type": "text", "text": "SECRET"}),
                blocks("assistant", {"type": "compaction", "content": "Gist"}),
                HI,
            ],
            ["Gist"],
            "",
        ),
    ],
)
def test_a_history_goes_on_and_what_was_left_out_is_reported(serve, path, history, words, report):
    server, body = serve(), {"input" if path == RESPONSES else "messages": [HI, *history]}
    whole = server.post(path, **body)
    assert whole.status_code == 200 and report in json.dumps(whole.json()["sfumato"])
    assert report in json.dumps(server.events(path, stream=True, **body)[-2 if path == MESSAGES else -1])
    assert all(word in server.prompts[0] for word in words) and "SECRET" not in server.prompts[0]


def test_a_templated_prompt_has_real_markers_and_one_bos(serve):
    server = serve(THOUGHT + "Bracken.")
    ids = server.llm.prompt_ids("Name a <|fim_prefix|>fern<|fim_suffix|><|fim_middle|>.")
    prompt = server.llm.detokenize(ids)
    for spelled in (prompt, prompt.removeprefix("<bos>")):
        whole = answer(server, TEXT, prompt=spelled)
        assert (whole["choices"][0]["text"], whole["usage"]["prompt_tokens"]) == ("Bracken.", len(ids))
        assert server.post("/tokenize", content=spelled, add_special=True).json()["tokens"] == ids
    assert server.prompts == [prompt] and text(server, TEXT, prompt="<bos>Brack") == "en."
    assert text(serve("Wait." + CALL), TEXT, prompt=prompt) == "Wait." + CALL
    assert server.post(TEXT, prompt="<|turn>" * 99_999).json()["error"]["code"] == "context_length_exceeded"


def test_a_custom_tool_goes_round(serve):
    server = serve(lambda prompt: "Done." if "<tool_response|>" in prompt else CALL)
    tools = [{"type": "custom", "custom": {"name": "shell"}}, {"type": "web_search"}]
    whole = answer(server, tools=tools, tool_choice={"type": "custom", "custom": {"name": "shell"}})
    openai.types.chat.ChatCompletion.model_validate(whole)
    said, expected = whole["choices"][0], {"name": "shell", "input": "ls -l"}
    [call], [streamed] = said["message"]["tool_calls"], said["deltas"][-2]["tool_calls"]
    assert (call["type"], call["custom"], streamed["custom"]) == ("custom", expected, expected)
    assert whole["sfumato"]["ignored"] == ["tools.web_search"]
    history = [HI, said["message"], {"role": "tool", "tool_call_id": call["id"], "content": "a.py"}]
    assert text(server, messages=history, tools=tools) == "Done." and CALL in server.prompts[-1]


def test_allowed_tools_and_the_earlier_form_of_tools(serve):
    server = serve("<|tool_call>call:lend{}<tool_call|>")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    calls = answer(server, tools=TOOLS, tool_choice=allowed)["choices"][0]["message"]["tool_calls"]
    assert {call["function"]["name"] for call in calls} == {"renew"}
    [choice] = answer(server, functions=[tool["function"] for tool in TOOLS], function_call="auto")["choices"]
    assert (
        choice["message"]["function_call"]
        == choice["deltas"][-2]["function_call"]
        == {"name": "lend", "arguments": "{}"}
    )
    assert choice["finish_reason"] == "function_call"


def test_a_configuration_update_holds_for_the_rest_of_the_conversation(serve):
    server, tools = serve(), [{"type": "function", "name": name} for name in ("lend", "renew")]
    change = {"remove": tools[:1], "add": [{"definition": tools[1]}]}
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}, "tools": change}
    server.post(RESPONSES, input=[HI, update, HI], tools=tools[:1]).raise_for_status()
    assert [word in server.prompts[0] for word in ("<|think|>", "renew", "lend")] == [True, True, False]


def test_a_full_context_is_truncated_or_fails_the_stream(serve, sdk):
    server = serve(context=400)
    history = [{"role": role, "content": f"{role} {n}." * 9} for n in range(9) for role in ("assistant", "user")]
    client, ask = sdk(server), {"model": "m", "instructions": "Rules", "input": history}
    response = client.responses.create(truncation="auto", **ask)
    assert (response.output_text, response.status) == ("Hello.", "completed")
    assert "were dropped" in response.sfumato["notes"][0]
    assert [word in server.prompts[0] for word in ("Rules", "user 8", "user 0")] == [True, True, False]
    assert answer(server, messages=history, truncate_prompt_tokens=200)["usage"]["prompt_tokens"] <= 200
    for body in (ask, ask | {"input": "x" * 400, "truncation": "auto"}):
        *_, last = client.responses.create(stream=True, **body)
        assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
        assert server.post(RESPONSES, **body).json()["error"]["code"] == "context_length_exceeded"


def test_a_last_message_is_continued(serve):
    server = serve(THOUGHT + "The answer is (B).")
    ask = {"messages": [HI, {"role": "assistant", "content": "The answer is ("}], "continue_final_message": True}
    whole = answer(server, add_generation_prompt=False, **ask)
    assert (whole["choices"][0]["text"], whole["sfumato"]["ignored"]) == ("B).", [])
    assert text(server, echo=True, **ask) == "The answer is (B)."
    assert text(server, guided_choice=["A", "B"], **ask) == "B"
    claude = {"messages": ask["messages"], "thinking": {"type": "adaptive"}}
    message = server.post(MESSAGES, **claude).json()
    assert message["content"][0]["text"] == "B)." and "did not think" in message["sfumato"]["notes"][0]
    assert server.post(f"{MESSAGES}/count_tokens", **claude).json()["input_tokens"] == whole["usage"]["prompt_tokens"]


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_vllms_fields_are_served_or_reported(serve, path):
    server = serve("one, two")
    base = {"max_tokens": 40} | ({"prompt": server.llm.prompt_ids("Hi")} if path == TEXT else {"messages": [HI]})
    for fields, expected in [
        ({"stop_token_ids": server.llm.tokenize(",")}, "one"),
        ({"stop": ", t", "include_stop_str_in_output": True}, "one, t"),
        ({"guided_regex": "[0-9]x"}, "0x"),
        ({"structured_outputs": {"choice": ["only"]}}, "only"),
        ({"guided_json": {"const": 7}, "response_format": {"type": "json_object"}}, "7"),
        ({"structured_outputs": {"json": '{"const": 7}'}}, "7"),
    ]:
        assert text(server, path, **base, **fields) == expected
    assert answer(server, path, ignore_eos=True, **base)["usage"]["completion_tokens"] == 40
    skipped = {"logit_bias": {"5": -2}, "min_tokens": 3, "add_generation_prompt": False, "skip_special_tokens": False}
    assert answer(server, path, **base, **skipped)["sfumato"]["ignored"] == sorted(skipped)
    for fields, words in [
        ({"logit_bias": {"5": -100}}, "cannot ban or force"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "grammar is not supported"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "cannot go together"),
        ({"stop_token_ids": [512]}, "not a token id"),
        ({"n": 17}, "16"),
    ]:
        refused = server.post(path, **base, **fields)
        assert refused.status_code == 400 and words in refused.text


def test_several_replies_and_prompts(serve):
    server = serve(THOUGHT + "abcdefghijkl")
    whole = answer(server, TEXT, prompt=["ab", "abcd"], n=8)
    assert [choice["text"] for choice in whole["choices"]] == ["cdefghijkl"] * 8 + ["efghijkl"] * 8
    assert [choice["index"] for choice in whole["choices"]] == list(range(16))
    assert text(server, TEXT, prompt="ab", echo=True) == "abcdefghijkl"
    assert text(server, TEXT, prompt="ab", echo=True, max_tokens=0) == "ab"
    one, three = answer(server)["usage"], answer(server, n=3)["usage"]
    assert (three["prompt_tokens"], three["completion_tokens"]) == (one["prompt_tokens"], 3 * one["completion_tokens"])
    ends = [chunk for chunk in server.events(CHAT, messages=[HI], n=3, seed=5, stream=True) if "sfumato" in chunk]
    assert sorted(chunk["sfumato"]["seed"] for chunk in ends) == [5, 6, 7]


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_ends_every_reply(serve, stream):
    server, data = serve("x" * 3000, delay=0.02), json.dumps({"messages": [HI], "n": 3, "stream": stream})
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        server.wait_until(lambda: len(server.service.engine.sequences) == 3)
    server.wait_until_idle()
    assert server.service.engine.stats.passes < 3000 / 32


def test_one_replys_failure_ends_the_request(serve):
    server = serve(lambda prompt: 1 / 0)
    assert server.post(CHAT, messages=[HI], n=3).status_code == 500
    assert "error" in server.events(CHAT, messages=[HI], n=3, stream=True)[-1]


def test_a_model_that_cannot_think_answers_and_says_so():
    processor = InputProcessor(
        scripted_llm("a").processor.runner, chat_format("smollm2"), SamplingParams(), frozenset()
    )
    for module, kind, field, fields in [
        (chat_input, chat_input.ChatBody, "reasoning_effort", {"messages": [HI], "reasoning_effort": "low"}),
        (responses_input, responses_input.ResponsesBody, "reasoning", {"input": "Hi", "reasoning": {"effort": "low"}}),
        (
            anthropic_input,
            anthropic_input.MessagesBody,
            "thinking",
            {"messages": [HI], "thinking": {"type": "adaptive"}},
        ),
    ]:
        body = kind.model_validate(fields)
        request = GenerationRequest(module.read(body).chat, body)
        assert request.task(processor) and request.ignored(processor) == [field]


def test_a_stop_string_does_not_cut_json(serve):
    whole = answer(serve('{"a": "User:"}'), stop=["User:"], response_format={"type": "json_object"})
    assert whole["choices"][0]["text"] == '{"a": "User:"}' and "stop was ignored" in whole["sfumato"]["notes"][0]


def test_a_tool_that_is_not_allowed_is_not_called(serve):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    [choice] = answer(serve("<|tool_call>call:lend{}<tool_call|>"), tools=TOOLS, tool_choice=allowed)["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["renew"]
