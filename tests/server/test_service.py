"""Admission, hang-ups, failures and what the server says about itself."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack

import openai
import pytest
import torch
from denoiser import scripted_llm
from fastapi import APIRouter, Request
from prometheus_client.parser import text_string_to_metric_families
from route_bodies import BODIES

from sfumato.checkpoint.hub.catalogue import RELEASES
from sfumato.config import MAX_BATCH
from sfumato.server.bodies import Body
from sfumato.server.request import Chat, Custom, GenerationRequest
from sfumato.server.routing import Route
from sfumato.server.service import admit
from sfumato.server.wire import EventStream, Json

CHAT = "/v1/chat/completions"


def user(text="Hi"):
    return [{"role": "user", "content": text}]


def dial(server, path=CHAT, **body):
    """Sends a request and reads nothing."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port), 30)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return connection


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


@pytest.fixture
def held(serve):
    """Starts a server whose first pass lasts until `release` is set."""
    entered, release = threading.Event(), threading.Event()

    def script(prompt):
        entered.set()
        release.wait(30)
        return "x" * 200

    def start(**settings):
        server = serve(script, **settings)
        server.entered, server.release = entered, release
        return server

    yield start
    release.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_the_work_within_a_step_whether_running_or_waiting(held, stream):
    server = held()
    engine = server.service.engine
    with dial(server, messages=user(), stream=stream):
        assert server.entered.wait(30)
        with dial(server, messages=user("Second"), stream=stream):
            server.wait_until(lambda: len(engine.sequences) == 2)
    server.wait_until(lambda: all(one.finished for one in engine.sequences))
    server.release.set()
    server.wait_until_idle()
    assert (engine.stats.passes, len(server.prompts)) == (1, 1)
    assert metrics(server)["sfumato_requests_total", CHAT, "499"] == 2


def test_a_hang_up_stops_a_long_prompt_within_a_chunk(held):
    server = held()
    runner = server.service.processor.runner
    runner.model.prefill = lambda *_: (server.entered.set(), server.release.wait(30))
    with dial(server, messages=user("x" * 4 * runner.chunk)):
        assert server.entered.wait(30)
    server.wait_until(lambda: not server.service.handles)
    server.release.set()
    server.wait_until_idle()
    assert server.service.engine.stats.prefilled == runner.chunk


def test_a_full_queue_answers_429_until_there_is_room(held, sdk):
    server = held(queue=2)
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(dial(server, messages=user()))
        server.wait_until(lambda: len(server.service.handles) == 2)
        with pytest.raises(openai.RateLimitError) as caught:
            sdk(server).chat.completions.create(model="m", messages=user(), stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.http.get("/health").json()["requests"] == 2
    server.release.set()
    server.wait_until_idle()
    assert [server.post(CHAT, messages=user(), max_tokens=n).status_code for n in (0, 0, 0, 1)] == [400, 400, 400, 200]


def test_a_batch_of_300_is_answered_and_those_that_wait_hold_only_their_bodies(held):
    server = held()
    service, schema = server.service, {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    with ExitStack() as stack:
        bodies = [{"messages": user(str(n)), "max_tokens": 1} for n in range(300)]
        bodies[-1]["response_format"] = schema
        connections = [stack.enter_context(dial(server, **body)) for body in bodies]
        server.wait_until(lambda: len(service.handles) == 300)
        assert len(service.engine.sequences) < 3 * MAX_BATCH
        late = server.post(CHAT, messages=user(), stream=True, sfumato={"regex": "("})
        assert late.status_code == 400  # at once, and not in its turn
        server.release.set()
        assert {connection.recv(12) for connection in connections} == {b"HTTP/1.1 200"}


def test_a_short_request_is_answered_beside_endless_streams(serve):
    server = serve(llm=scripted_llm("Hello.", slots=16))
    endless = {"messages": user(), "stream": True, "sfumato": {"steps": 4096, "stability_threshold": 4000}}
    with ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(dial(server, **endless))
        server.wait_until(lambda: len(server.service.engine.sequences) == 16)
        assert server.post(CHAT, messages=user("Short")).json()["choices"][0]["message"]["content"] == "Hello."
        assert len(server.service.handles) == 16


def test_bodies_are_bounded_in_bytes_as_they_arrive_and_large_ones_leave_room_for_small(serve):
    server, large = serve(queue_bytes=8 << 20), {"messages": user(), "unknown": "x" * 2**20}
    assert server.post(CHAT, **large).status_code == 200
    with socket.create_connection(("127.0.0.1", server.port), 30) as unfinished:
        unfinished.sendall(f"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {2**21}\r\n\r\n".encode())
        unfinished.sendall(b" " * 2**20)
        server.wait_until(lambda: metrics(server)["sfumato_queue_bytes",] > 4 << 20)
        refused = server.post(CHAT, **large)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert server.post(CHAT, messages=user(), unknown=[0] * 20_000).status_code == 429  # short, but not once parsed
        assert server.post(CHAT, messages=user()).status_code == 200
    server.wait_until(lambda: not metrics(server)["sfumato_queue_bytes",])
    assert server.post(CHAT, **large).status_code == 200


def test_an_unread_answer_counts_until_its_client_is_given_up(serve):
    server = serve(patience=0.5)
    with dial(server, "/tokenize", content="x" * 600_000, with_pieces=True):
        server.wait_until(lambda: server.service.budget.used > 12_000_000)
        server.wait_until(lambda: not server.service.budget.used)


def test_a_stream_begins_at_once_and_is_kept_alive(held):
    server = held(keep_alive=0.01)
    with server.http.stream("POST", CHAT, json={"messages": user(), "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert json.loads(next(lines)[6:])["choices"][0]["delta"]["role"] == "assistant"
        assert [next(lines), next(lines)] == [": keep-alive"] * 2
        server.release.set()
        assert list(lines)[-1] == "data: [DONE]"


def test_a_client_that_stops_reading_loses_its_place(serve):
    router = APIRouter(route_class=Route)

    @router.post("/flood")
    async def flood(body: Body, http: Request):
        handle = await admit(http, GenerationRequest(Custom(lambda processor: (b"x" * 2**20 for _ in range(0))), body))

        async def frames():
            while handle:
                yield b"x" * 2**20

        return EventStream(frames())

    server = serve(routers=[router], patience=0.2)
    with dial(server, "/flood") as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.wait_until_idle()


def test_closing_after_the_last_event_is_no_hang_up(serve):
    router = APIRouter(route_class=Route)

    @router.post("/linger")
    async def linger(body: Body, http: Request):
        handle = await admit(http, GenerationRequest(Chat(user()), body))

        async def frames():
            yield (await handle.result()).text.encode()
            await asyncio.Event().wait()

        return EventStream(frames())

    server = serve(routers=[router])
    with server.http.stream("POST", "/linger", json={}) as response:
        assert next(response.iter_text()) == "Hello."
    server.wait_until(lambda: ("sfumato_requests_total", "/linger", "200") in metrics(server))


def test_health_fails_only_while_the_engine_is_stuck(held):
    server = held(stall=0.05)
    with dial(server, messages=user()):
        assert server.entered.wait(30)
        server.wait_until(lambda: server.http.get("/health").status_code == 503)
    server.wait_until(lambda: not server.service.handles)
    assert server.http.get("/health").json()["status"] == "stalled"
    server.release.set()
    server.wait_until_idle()
    assert server.http.get("/health").json() == {"status": "ok", "requests": 0, "seconds_without_progress": 0}


def test_a_model_error_fails_alone_and_tells_nothing_of_the_inside(serve, sdk, caplog):
    def script(prompt):
        if "Boom" in prompt:
            raise RuntimeError("<Tensor at 0x7f00> in /home/me/model.py")
        return "Fine. " * 20

    server = serve(script, delay=0.005)
    client = sdk(server)
    beside = client.chat.completions.create(model="m", messages=user(), stream=True)
    response = server.post(CHAT, messages=user("Boom"))
    assert response.status_code == 500 and "0x7f" not in response.text and "model.py" not in response.text
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(client.chat.completions.create(model="m", messages=user("Boom"), stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in beside) == "Fine. " * 20
    assert "0x7f00" in caplog.text
    server.wait_until(lambda: metrics(server)["sfumato_requests_total", CHAT, "500"] == 2)


def test_nan_is_reported_and_the_server_goes_on(serve):
    server = serve()
    ops = server.service.processor.runner.model.ops
    sound, ops.logits = ops.logits, lambda *args: sound(*args) * torch.nan
    assert "NaN" in server.post(CHAT, messages=user()).json()["error"]["message"]
    ops.logits = sound
    assert server.post(CHAT, messages=user()).json()["choices"][0]["message"]["content"] == "Hello."


def test_models_have_the_context_that_is_served(serve, sdk):
    server = serve(context=1234, name="owner/name:Q4")
    client = sdk(server)
    for model in (*client.models.list(), client.models.retrieve("owner/name:Q4")):
        assert (model.id, model.context_length, model.max_model_len) == ("owner/name:Q4", 1234, 1234)
    assert server.http.get("/v1/models/owner/name:Q4").json()["context_length"] == 1234
    for kind in ("chat", "fim", "edit"):
        assert server.http.get(f"/v1/{kind}/completions/models").json()["data"][0]["context_length"] == 1234


def test_mini_as_a_fallback_does_not_pass_for_the_real_model(serve):
    server = serve(name="mini", is_fallback=True)
    real = [str(release.name) for release in RELEASES] + ["diffusiongemma", "openai/diffusiongemma", "Q4_K_M"]
    for name in [*real, "DiffusionGemma-26B-A4B-it-Q4_K_M.gguf", "diffusion-gemma:26b"]:
        for response in (server.post(CHAT, model=name, messages=user()), server.http.get(f"/v1/models/{name}")):
            error = response.json()["error"]
            assert (response.status_code, error["code"]) == (404, "model_not_found")
            assert "sfumato pull" in error["message"]
    for path, body in BODIES.items():
        refused = server.post(path, model="diffusiongemma", **body)
        assert refused.status_code == 404 and "sfumato pull" in refused.text, path
        assert "not_found_error" in refused.text or path.startswith("/api/")  # Ollama's errors have no type
    assert server.http.get("/v1/models/diffusiongemma", headers={"anthropic-version": "1"}).json()["type"] == "error"
    assert not server.prompts
    for name in ("mini", "gpt-4o", "claude-haiku", "gemma", "", None):
        assert server.post(CHAT, model=name, messages=user()).status_code == 200
    assert serve(name="mini").post(CHAT, model="diffusiongemma", messages=user()).status_code == 200


def test_metrics_count_what_was_done(serve):
    server = serve()
    usage = server.post(CHAT, messages=user()).json()["usage"]
    server.http.get("/some/text/of/the/clients")
    got = metrics(server)
    assert got["sfumato_tokens_total", "prompt"] == got["sfumato_encoded_tokens_total",] == usage["prompt_tokens"]
    assert got["sfumato_tokens_total", "completion"] == 6
    assert got["sfumato_requests_total", CHAT, "200"] == got["sfumato_requests_total", "other", "404"] == 1
    assert (got["sfumato_passes_total",], got["sfumato_requests_held",]) == (2, 0)


def test_metrics_tell_a_requests_pages_from_the_prefix_caches(held):
    def pages():
        return [metrics(server)["sfumato_cache_pages", "global", state] for state in ("request", "prefix")]

    server = held()
    with dial(server, messages=user("x" * 64)):
        assert server.entered.wait(30) and pages() == [2, 0]
    server.wait_until(lambda: not server.service.handles)
    server.release.set()
    server.wait_until_idle()
    assert pages() == [0, 2]


def test_a_request_that_arrives_during_the_drain_is_told_to_come_back(serve):
    server = serve()
    server.service.draining = True
    response = server.post(CHAT, messages=user())
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert server.http.get("/health").json()["status"] == "draining"


@pytest.mark.parametrize(
    ("body", "on_the_loop"),
    [
        ({}, True),
        ({"messages": user("x " * 3000), "max_tokens": 1}, False),
        ({"sfumato": {"regex": "[a-z]+"}}, False),
        ({"sfumato": {"choices": ["yes"]}}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"tools": [{"type": "function", "function": {"name": "look"}}]}, False),
    ],
)
def test_only_a_short_request_without_a_grammar_is_read_on_the_event_loop(serve, monkeypatch, body, on_the_loop):
    server, threads, task = serve(lambda prompt: "yes"), [], GenerationRequest.task
    monkeypatch.setattr(
        GenerationRequest, "task", lambda *given: threads.append(threading.current_thread()) or task(*given)
    )
    server.post(CHAT, **{"messages": user(), "max_tokens": 4} | body)
    assert [thread is server.thread for thread in threads] == [on_the_loop]


def test_health_is_answered_while_a_long_body_is_validated(serve):
    router, entered, release = APIRouter(route_class=Route), threading.Event(), threading.Event()

    class Slow(Body):
        def model_post_init(self, _):
            entered.set()
            release.wait(60)

    @router.post("/slow")
    async def slow(body: Slow, http: Request):
        return Json({})

    server = serve(routers=[router])
    with dial(server, "/slow", unknown="x" * 2**20) as connection:
        assert entered.wait(30)
        try:
            assert server.http.get("/health", timeout=10).status_code == 200
            assert server.post(CHAT, messages=user(), unknown="x" * 2**14).status_code == 200  # on another thread
        finally:
            release.set()
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": user(), "top_logprobs": 20}),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 20}),
        ("/v1/responses", {"input": "Hi", "top_logprobs": 20}),
    ],
)
def test_the_event_loop_turns_while_log_probabilities_are_written_out(serve, monkeypatch, path, body):
    server, pending, longest = serve("x" * 1000, canvas=1024), [], []
    tokenizer = server.service.processor.tokenizer
    decode = tokenizer.decode_bytes

    def counted(ids):
        if threading.current_thread() is server.thread:
            if not pending:
                asyncio.get_running_loop().call_soon(pending.clear)
            pending.append(ids)
            longest.append(len(pending))
        return decode(ids)

    monkeypatch.setattr(tokenizer, "decode_bytes", counted)
    assert server.post(path, **body).status_code == 200
    assert len(longest) > 20_000 and max(longest) < len(longest) / 2


def test_drafted_and_accepted_tokens_are_reported(serve):
    server = serve("ab" * 30 + "c")
    answer = server.post(CHAT, messages=user(), sfumato={"mode": "causal", "lookup": True}).json()
    drafted, accepted = (answer["sfumato"][f"{kind}_tokens"] for kind in ("drafted", "accepted"))
    assert 10 < accepted <= drafted and accepted + answer["sfumato"]["forward_passes"] == 62
    assert (answer["timings"]["draft_n"], answer["timings"]["draft_n_accepted"]) == (drafted, accepted)
    server.wait_until(lambda: metrics(server).get(("sfumato_tokens_total", "accepted")) == accepted)
    assert metrics(server)["sfumato_tokens_total", "drafted"] == drafted
