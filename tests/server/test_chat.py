import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import inceptionai
import openai
import pydantic
import pytest
from denoiser import THOUGHT
from hypothesis import given, settings
from hypothesis import strategies as st

import sfumato
from sfumato.checkpoint import MINI
from sfumato.server.apis.chat_input import ChatBody

CHAT = "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("weather", "time")]


def user(text="Hi"):
    return [{"role": "user", "content": text}]


def call(name, city):
    return f'<|tool_call>call:{name}{{city:<|"|>{city}<|"|>}}<tool_call|>'


def echo(prompt):
    """The last user turn, in which [ and ] stand for a thought's markers."""
    text = prompt.rpartition("<|turn>user\n")[2].partition("<turn|>")[0]
    return text.replace("[", "<|channel>thought\n").replace("]", "<channel|>")


def gist(parts, finish_reason, usage):
    calls = [one["function"] for message, _ in parts for one in message.get("tool_calls", ())]
    texts = ["".join(message.get(key) or "" for message, _ in parts) for key in ("content", "reasoning_content")]
    rows = [(row["token"], row["bytes"]) for _, logprobs in parts if logprobs for row in logprobs["content"]]
    del usage["prompt_tokens_details"]
    return *texts, calls, finish_reason, rows, usage


def both_ways(server, **body):
    """Content, thought, calls, finish reason, logprobs and usage, once they are known to be the same when streamed."""
    whole = server.post(CHAT, seed=1, **body).json()
    choice = whole["choices"][0]
    expected = gist([(choice["message"], choice["logprobs"])], choice["finish_reason"], whole["usage"])
    *chunks, last = server.events(CHAT, seed=1, stream=True, stream_options={"include_usage": True}, **body)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [one["finish_reason"] for one in choices[:-1]] == [None] * (len(choices) - 1) and last["choices"] == []
    joined = [(one["delta"], one["logprobs"]) for one in choices]
    assert gist(joined, choices[-1]["finish_reason"], last["usage"]) == expected
    return expected


def test_the_sdk_gets_an_answer_with_true_usage(serve, sdk):
    server = serve(THOUGHT + "Grüße.", name="owner/name")
    reply = sdk(server).chat.completions.create(model="any", messages=user())
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Grüße.", "stop")
    prompt = len(server.llm.prompt_ids("Hi"))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.model) == (prompt, 18, "owner/name")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 10
    assert (reply.timings["prompt_n"], reply.timings["predicted_n"]) == (prompt, 18)
    assert reply.timings["predicted_per_second"] == pytest.approx(18_000 / reply.timings["predicted_ms"])
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


def test_the_sdk_runs_a_tool_loop_whose_thoughts_stay_out_of_the_answer(serve, sdk):
    def script(prompt):
        rounds = prompt.count("<tool_response|>")
        action = "Sunny." if rounds == 3 else call("weather", "Oslo") + call("time", "Rome") * (not rounds)
        return f"<|channel>thought\nRound {rounds}.<channel|>{action}"

    client, messages, ids = sdk(serve(script)), user(), []
    for rounds in (0, 2, 3):
        options = {"tools": TOOLS, "reasoning_effort": "high", "logprobs": True}
        with client.chat.completions.stream(model="m", messages=messages, **options) as stream:
            choice = stream.get_final_completion().choices[0]
        calls = choice.message.tool_calls or []
        assert choice.message.reasoning_content == f"Round {rounds}."
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        ids += [one.id for one in calls]
        messages += [choice.message.to_dict(), *({"role": "tool", "tool_call_id": c.id, "content": "9"} for c in calls)]
    assert len(set(ids)) == 3
    assert choice.message.content == "".join(row.token for row in choice.logprobs.content) == "Sunny."


def test_words_before_a_call_stay_before_it_and_the_turn_stays_open(serve):
    server = serve(lambda prompt: "Sunny." if "<tool_response|>" in prompt else "I will look." + call("time", "Rome"))
    said = server.post(CHAT, messages=user(), tools=TOOLS).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "9"}
    for content in ("I will look.", [{"type": "text", "text": "I will look."}]):
        messages = [*user(), said | {"content": content}, result]
        assert both_ways(server, messages=messages, tools=TOOLS)[0] == "Sunny."
    assert len(server.prompts) == 2 and server.prompts[1].endswith("<tool_response|>")
    assert server.prompts[1].startswith(f"{server.prompts[0]}I will look.{call('time', 'Rome')}")
    assert "messages[3].role" in server.post(CHAT, messages=[*messages, {"role": "x"}]).json()["error"]["message"]


def test_the_joined_stream_is_the_reply_however_it_is_cut(serve):
    scripts, cities = [], st.sampled_from(["Ås", "a,b:{", "STOP"])
    servers = [serve(lambda _: scripts[-1], canvas=canvas) for canvas in (5, 16, 96)]
    pieces = st.sampled_from(["a", "é", "🌍", "x\u2028y", "x\n\ndata: y", "ST", "OP", "<", "<thi", "<|", "\\"])
    texts = st.lists(pieces, max_size=6).map("".join)
    markers = st.sampled_from([("<|channel>thought\n", "<channel|>"), ("<think>", "</think>")])

    @settings(max_examples=25, deadline=None, database=None, derandomize=True)
    @given(st.sampled_from(servers), markers, texts, texts.filter(bool), st.lists(cities, max_size=2), st.booleans())
    def check(server, around, thought, text, cities, stops):
        scripts.append(thought.join(around) + text + "".join(call("weather", city) for city in cities))
        stop = ["STOP", "é🌍", "aa"] * stops
        got = both_ways(server, messages=user(str(len(scripts))), tools=TOOLS, stop=stop, logprobs=True)
        cut = min((text.index(one) for one in stop if one in text), default=None)
        calls = [{"city": city} for city in cities if cut is None]
        assert got[:2] == (text[:cut], thought) and got[3] == ("tool_calls" if calls else "stop")
        assert [json.loads(one["arguments"]) for one in got[2]] == calls

    check()


def test_logprobs_spell_the_answer_alone(serve):
    server = serve(lambda prompt: echo(prompt) + call("time", "Rome"), canvas=8)
    got = both_ways(server, messages=user("[é]a🌍 b"), tools=TOOLS, logprobs=True)
    assert bytes(byte for _, data in got[4] for byte in data).decode() == got[0] == "a🌍 b"


def test_stop_cuts_the_answer_only(serve):
    server = serve(echo, canvas=8)
    for shift in range(8):
        got = both_ways(server, messages=user(f"[END]{'x' * shift}yEND z"), stop=["", "END"])
        assert got[:4] == ("x" * shift + "y", "END", [], "stop")


@pytest.mark.parametrize("mode", ["causal", "verified"])
def test_other_modes_stream_the_same_reply(serve, mode):
    server = serve(echo)
    assert both_ways(server, messages=user("<think>hm</think>ñu"), sfumato={"mode": mode})[:2] == ("ñu", "hm")
    report = server.post(CHAT, messages=user(), temperature=0, sfumato={"mode": mode}).json()["sfumato"]
    assert report["ignored"] == [] and (report["steps"] == 0) == (mode == "causal")


def test_confident_repeats_are_kept(serve):
    zeros = json.dumps({"a": [0] * 40})
    assert both_ways(serve(zeros), messages=user())[::3] == (zeros, "stop")


def test_max_tokens_is_exact_and_clamped(serve):
    server = serve("x" * 300, canvas=64, context=400)
    for most, count in ((1, 1), (63, 63), (64, 64), (65, 65), (None, 300), (-1, 300), (32_000, 300), (10**30, 300)):
        text, _, _, reason, _, usage = both_ways(server, messages=user(), max_tokens=most)
        assert (len(text), usage["completion_tokens"], reason) == (count, count, "stop" if count == 300 else "length")
    _, _, _, reason, _, usage = both_ways(server, messages=user("y" * 370), max_tokens=1, max_completion_tokens=32_000)
    assert (reason, usage["total_tokens"]) == ("length", 400)


def test_tool_choice_is_enforced_on_a_model_that_prefers_something_else(serve):
    prose, calling = serve("No tools for me."), serve(call("weather", "Paris") + call("time", "Rome"))
    assert both_ways(prose, messages=user(), tools=TOOLS)[2:4] == ([], "stop")
    for choice, names in (("required", "weather time"), ({"type": "function", "function": {"name": "time"}}, "time")):
        calls, reason = both_ways(prose, messages=user(), tools=TOOLS, tool_choice=choice, max_tokens=300)[2:4]
        assert reason == "tool_calls" and calls[0]["name"] in names.split()
        assert json.loads(calls[0]["arguments"])["city"] in ("Oslo", "Rome")
    assert both_ways(calling, messages=user(), tools=TOOLS, tool_choice="none", max_tokens=80)[2] == []
    strict = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
    calls = both_ways(calling, messages=user(), tools=strict, max_tokens=300)[2]
    assert json.loads(calls[0]["arguments"])["city"] in ("Oslo", "Rome")


def test_one_call_when_parallel_calls_are_off_and_a_note_of_the_rest(serve):
    server, body = serve(call("weather", "Oslo") + call("time", "Rome")), {"messages": user(), "tools": TOOLS}
    assert [one["name"] for one in both_ways(server, parallel_tool_calls=False, **body)[2]] == ["weather"]
    assert "made 2 calls" in server.post(CHAT, parallel_tool_calls=False, **body).json()["sfumato"]["notes"][0]


def test_a_call_that_cannot_be_read_comes_back_as_text(serve):
    server = serve("<|tool_call>call:time(city='Rome')<tool_call|><|tool_call>call:{{<tool_call|>")
    text, _, calls, *_ = both_ways(server, messages=user(), tools=TOOLS)
    assert (text, calls) == ("call:{{", [{"name": "time", "arguments": '{"city": "Rome"}'}])


def test_no_empty_answer_after_an_unclosed_thought_or_an_early_end(serve):
    server = serve(echo)
    for script in ("[all in the thought", "[]"):
        assert both_ways(server, messages=user(script), max_tokens=60)[0]
    assert both_ways(server, messages=user("[]"), sfumato={"allow_empty": True})[0] == ""


def test_schemas_are_enforced_or_refused(serve, sdk):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    server = serve("I would rather not say.")
    parsed = sdk(server).chat.completions.parse(model="m", messages=user(), response_format=Verdict, max_tokens=400)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    fenced = serve('```json\n{"a": [1]}\n```')
    assert both_ways(fenced, messages=user(), response_format={"type": "json_object"})[0] == '{"a": [1]}'
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "unevaluatedItems": False}}}
    refused = server.post(CHAT, messages=user(), response_format=form, stream=True)
    assert refused.status_code == 400 and "unevaluatedItems" in refused.json()["error"]["message"]
    for name in ("guided_grammar", "vllm_xargs", "bad_words", "allowed_token_ids"):
        refused = server.post(CHAT, messages=user(), **{name: {"a": 1}})
        assert refused.status_code == 400 and f"{name} is not supported" in refused.text


def test_sfumatos_own_options_reach_the_engine(serve):
    server = serve("abcdef")

    def ask(**own):
        return server.post(CHAT, messages=user(), max_tokens=40, sfumato=own).json()

    assert ask(pins={"2": "XY"})["choices"][0]["message"]["content"] == "abXYef"
    assert ask(choices=["yes", "no"])["choices"][0]["message"]["content"] in ("yes", "no")
    assert ask(regex="[0-9]{3}")["choices"][0]["message"]["content"].isdigit()
    assert "had not settled after 1 steps" in ask(steps=1)["sfumato"]["notes"][0]
    assert ask(step=1)["error"]["param"] == "sfumato.step"
    assert "sfumato.length does not apply" in ask(length=3)["error"]["message"]


def test_each_way_to_ask_for_thinking(serve):
    server = serve()
    on = [{"reasoning_effort": "low"}, {"reasoning": {"effort": "high"}}, {"reasoning": {"enabled": True}}]
    on += [{"think": True}, {"chat_template_kwargs": {"enable_thinking": True}}]
    off = [{}, {"reasoning_effort": "none"}, {"reasoning_effort": "instant"}, {"think": False}]
    off += [{"reasoning": {"enabled": False, "effort": "high"}}]
    for number, fields in enumerate(on + off):
        server.post(CHAT, messages=user(str(number)), **fields).raise_for_status()
        assert ("<|think|>" in server.prompts[number]) == (fields in on)
    long = serve(f"<|channel>thought\n{'x' * 100}<channel|>Done.")
    assert 0 < len(both_ways(long, messages=user(), reasoning={"max_tokens": 20}, max_tokens=200)[1]) <= 20


def test_harmless_fields_are_accepted_and_reported(serve):
    server = serve()
    fields = {"temperature": 1, "min_p": 0.1, "service_tier": "auto", "chat_template": "{{ 1 }}", "diffusing": True}
    whole = server.post(CHAT, messages=user(), seed=7, user=None, **fields).json()["sfumato"]
    assert (whole["ignored"], whole["seed"]) == (sorted(fields), 7)
    assert server.events(CHAT, messages=user(), stream=True, top_p=1)[-1]["sfumato"]["ignored"] == ["top_p"]


def test_the_fields_that_clients_send_by_default(serve):
    server = serve()
    for fields in [
        {"temperature": 0},  # aider
        {"max_tokens": 32_000, "tools": TOOLS, "tool_choice": "auto"},  # opencode
        {"min_p": 0.1, "samplers": ["min_p", "temperature"], "cache_prompt": True},  # llama.vim
        {"frequency_penalty": 0.5, "presence_penalty": 0.5, "logit_bias": {}, "stop": [], "tools": []},  # Open WebUI
        {"nextEdit": False, "tool_choice": "auto", "n": 1, "max_tokens": 150.0},
        dict.fromkeys(ChatBody.model_fields.keys() - {"messages", "seed", "stream", "stream_options"}),
    ]:
        assert both_ways(server, messages=user(), **fields)[::3] == ("Hello.", "stop"), fields


def test_a_checkpoints_own_limit_does_not_end_a_reply(serve, tmp_path):
    folder = shutil.copytree(MINI, tmp_path / "mini")
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_new_tokens": 8}))
    reply = serve(llm=sfumato.load(folder)).post(CHAT, messages=user("Count from 1 to 100"), seed=1).json()
    assert reply["usage"]["completion_tokens"] > 96 and reply["choices"][0]["finish_reason"] == "stop"


def test_a_seed_gives_the_same_reply_and_logprobs_alone_and_in_company(serve):
    server = serve(llm=sfumato.load("mini", backend="reference", dtype="float32"))
    engine, grid = server.service.engine, "Solve this sudoku: " + "0" * 81  # any of many grids would do
    owns = [{"steps": 2}, {"steps": 2}, {"steps": 3}, {"mode": "causal"}, {"mode": "causal"}]

    def ask(seed):
        body = {"seed": seed, "max_tokens": 8, "temperature": 1, "top_logprobs": 2, "sfumato": owns[seed]}
        choice = server.post(CHAT, messages=user(grid), **body).json()["choices"][0]
        rows = choice["logprobs"]["content"]
        assert all(len(row["top_logprobs"]) == 2 for row in rows)
        return choice["message"], [row["logprob"] for row in rows]

    alone, stats = [ask(seed) for seed in range(5)], engine.stats
    assert stats.served == stats.passes and len({str(one) for one in alone}) == 5
    server.wait_until_idle()

    def barrier():
        """It holds up the engine's step, so that all five start together."""
        yield server.wait_until(lambda: len(engine.sequences) == 6)

    with ThreadPoolExecutor(6) as pool:
        pool.submit(server.llm.loop.run, [barrier()])
        server.wait_until(lambda: server.llm.loop.stepping)
        for (message, values), together in zip(alone, pool.map(ask, range(5)), strict=True):
            assert together == (message, pytest.approx(values, abs=1e-3))
    assert stats.served > stats.passes


def test_llama_vims_warming_fills_the_cache_and_writes_nothing(serve):
    server = serve()
    assert both_ways(server, messages=user("x" * 200), n_predict=0)[0] == ""
    assert server.service.engine.stats.passes == 0
    reply = server.post(CHAT, messages=user("x" * 200 + "y"), n_predict=2).json()
    assert reply["choices"][0]["message"]["content"] == "He" and reply["timings"]["cache_n"] == 192  # whole pages


def test_turn_two_is_cached_despite_a_changing_billing_line(serve):
    server, rules = serve(), "Be brief. " * 60
    for shape in (lambda line: f"{line}\n{rules}", lambda line: [{"type": "text", "text": t} for t in (line, rules)]):
        first, second = ({"role": "system", "content": shape(f"x-anthropic-billing-header: cch={n};")} for n in (1, 2))
        one = server.post(CHAT, messages=[first, *user()]).json()
        later = [one["choices"][0]["message"], {"role": "system", "content": "Later."}, *user("More")]
        two = server.post(CHAT, messages=[second, *user(), *later]).json()
        assert two["usage"]["prompt_tokens_details"]["cached_tokens"] >= one["usage"]["prompt_tokens"] > 600
    assert not any("billing" in prompt for prompt in server.prompts)
    assert server.prompts[-1].index("Later.") > server.prompts[-1].index("Hello.")


def test_overflow_is_a_400_with_both_numbers(serve, sdk):
    server = serve(context=100)
    with pytest.raises(openai.BadRequestError) as caught:
        sdk(server).chat.completions.create(model="m", messages=user("x" * 200), stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert "maximum context length is 100 tokens" in caught.value.message
    assert f"resulted in {len(server.llm.prompt_ids('x' * 200))} tokens" in caught.value.message
    assert server.post(CHAT, messages=user("x" * 600_000)).json()["error"]["code"] == "context_length_exceeded"


def test_mercurys_sdk_gets_drafts_only_when_it_asks(serve):
    server = serve("abcdefghijklmnopqrst", canvas=8)
    with inceptionai.Inception(
        base_url=server.url, api_key="dummy", http_client=httpx.Client(trust_env=False, verify=False)
    ) as client:
        ask = {"model": "mercury", "messages": user(), "reasoning_effort": "instant"}
        assert client.chat.completions.create(**ask).choices[0].message.content == "abcdefghijklmnopqrst"
        plain, drafts = (
            [c.choices[0].delta.content for c in client.chat.completions.create(**ask, stream=True, diffusing=on)]
            for on in (False, True)
        )
        inceptionai.types.ModelList.model_validate(client.models.list().to_dict())
    assert plain == ["", "abcdefgh", "ijklmnop", "qrst", None]
    assert list(dict.fromkeys(drafts)) == ["", "abcdefgh", "abcdefghijklmnop", "abcdefghijklmnopqrst", None]


def test_a_draft_that_is_revised_is_replaced(serve):
    body = {"stream": True, "diffusing": True, "sfumato": {"choices": ["yes", "no"]}}
    chunks = serve("Perhaps").events(CHAT, messages=user(), **body)
    texts = [chunk["choices"][0]["delta"].get("content") for chunk in chunks]
    assert texts[1] == "Perhaps" and texts[-2] in ("yes", "no")
