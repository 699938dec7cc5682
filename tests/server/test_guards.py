import json
import random
import select
import socket
import sys

import openai
import pydantic
import pytest

from sfumato.params import MAX_SALT
from sfumato.server.apis.anthropic_input import MessagesBody
from sfumato.server.apis.completions import CompletionBody
from sfumato.server.parsing import parsed
from sfumato.server.settings import (
    LONGEST_STOP,
    MAX_BYTES,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_FIELDS,
    MAX_FRACTIONS,
    MAX_STOPS,
    MAX_VALUES,
)

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
BODY = b'{"messages": [{"role": "user", "content": "Hi"}]}'


def test_the_key_covers_every_route_but_health_and_the_page(serve, sdk):
    server = serve(api_key="secret")
    paths = server.http.get("/openapi.json", headers={"x-api-key": "secret"}).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods if path != "/health"]
    for method, path in [*routes, ("get", "/openapi.json"), ("post", "/playground/run"), ("get", "/nowhere")]:
        assert server.http.request(method, path).status_code == 401, path
    assert server.http.get("/health").status_code == 200
    for wrong in (b"Bearer secre", b"Bearer secret2", b"Basic secret", b"Bearer \xe9", b"Bearer"):
        assert server.http.get("/v1/models", headers={"authorization": wrong}).status_code == 401
    assert sdk(server, "secret").models.list().data
    with pytest.raises(openai.AuthenticationError):
        sdk(server, "wrong").models.list()


def test_only_local_or_allowed_names_are_answered(serve):
    server = serve(hosts=("gpu.test",))
    allowed = ("localhost:1", "LOCALHOST.", "[::1]:8000", "192.0.2.1", "gpu.test:80", "host.docker.internal:8000")
    for host in (*allowed, "evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "[", ""):
        assert server.http.get("/health", headers={"host": host}).status_code == (200 if host in allowed else 403)
    assert serve(api_key="k").http.get("/v1/models", headers={"host": "any.test", "x-api-key": "k"}).status_code == 200


def test_other_sites_pages_are_refused_unless_allowed(serve):
    closed, opened = serve(), serve(origins=("http://app.test",), api_key="k")
    for origin, status in ((closed.url, 200), ("http://app.test", 403), ("null", 403), ("http://127.0.0.1:1", 403)):
        response = closed.http.post(CHAT, content=BODY, headers={"origin": origin})
        assert response.status_code == status and "access-control-allow-origin" not in response.headers
    asks = {"origin": "http://app.test", "access-control-request-method": "POST"}
    assert opened.http.options(CHAT, headers=asks).headers["access-control-allow-origin"] == "http://app.test"
    for origin, status in (("http://app.test", 200), ("http://other.test", 403)):
        assert opened.http.post(CHAT, content=BODY, headers={"origin": origin, "x-api-key": "k"}).status_code == status


def test_each_api_has_its_own_error_shape(serve):
    server = serve(api_key="k")
    assert server.post(CHAT).json()["error"]["code"] == "invalid_api_key"
    anthropic = server.post("/v1/messages").json()
    assert (anthropic["type"], anthropic["error"]["type"]) == ("error", "authentication_error")
    assert server.post("/infill").json()["error"]["code"] == 401
    assert server.post("/v1/systemone").json()["detail"]["error_type"] == "authentication_error"


def test_unknown_routes_are_404_so_that_clients_do_not_take_it_for_another_server(serve):
    server = serve()
    for path in ("/props", "/version", "/docs", "/v1/messages/batches"):
        response = server.http.get(path)
        assert response.status_code == 404 and path in response.json()["error"]["message"]
    assert server.http.get("/api/v1/models").status_code == 404 and server.http.get(CHAT).status_code == 405


def test_bodies_as_people_send_them(serve):
    server = serve()
    quoted = BODY.replace(b"Hi", b'\\\\\\"' + b"[" * 200)
    for content, headers in [
        (BODY, {"content-type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + BODY + b"\r\n", {}),
        (BODY.decode().encode("utf-16"), {}),
        (iter([BODY[:9], BODY[9:]]), {}),
        (quoted, {}),
        (zstd.compress(BODY), {"content-encoding": "zstd"}),
    ]:
        assert server.http.post(CHAT, content=content, headers=headers).status_code == 200


def test_half_an_emoji_is_replaced_and_reported(serve):
    server = serve()
    cut = BODY.replace(b"Hi", rb"\uDF0D \ud83c\udf0d \\ud83c \u00e9\ud83c\ud83c\udf0d\ud83c")
    assert "U+FFFD" in server.http.post(CHAT, content=cut).json()["sfumato"]["notes"][0]
    assert "\n\ufffd 🌍 \\ud83c é\ufffd🌍\ufffd<turn|>" in server.prompts[0]


def test_malformed_and_oversized_bodies(serve):
    server = serve()
    for content, headers, status, words in [
        (b"", {}, 400, "the body"),
        (b"[]", {}, 400, "the body"),
        (BODY[:-1], {}, 400, "not valid JSON"),
        (BODY.replace(b"Hi", b"\xff"), {}, 400, "not valid JSON"),
        (BODY.replace(b"Hi", b"\\ud800\\u"), {}, 400, "not valid JSON"),
        (BODY[:-4] + b"\\", {}, 400, "not valid JSON"),
        (b'{"seed": NaN}', {}, 400, "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", {}, 400, "digits"),
        (b"[" * (MAX_DEPTH + 1) + b"]" * (MAX_DEPTH + 1), {}, 400, "nested more than"),
        (b"[" + b"0," * MAX_VALUES + b"0]", {}, 413, "JSON values"),
        (b" " * (MAX_BYTES + 1), {}, 413, "MiB"),
        (iter([b" " * MAX_BYTES, b" "]), {}, 413, "MiB"),
        (zstd.compress(b" " * (MAX_BYTES + 1)), {"content-encoding": "zstd"}, 413, "MiB"),
        (zstd.compress(BODY)[:-2], {"content-encoding": "zstd"}, 400, "zstd"),
        (BODY, {"content-encoding": "br"}, 415, "'br'"),
        (BODY, {"content-type": "multipart/form-data; boundary=x"}, 415, "data URL"),
    ]:
        response = server.http.post(CHAT, content=content, headers=headers)
        assert response.status_code == status and words in response.json()["error"]["message"], words


def test_each_limit_is_where_the_docs_say(serve):
    server = serve()

    def called(arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
        return {"unknown": call}

    for most, fields, words in [
        (MAX_BYTES - 200, lambda n: {"unknown": "x" * (n if n < MAX_BYTES - 199 else MAX_BYTES)}, "16 MiB"),
        (MAX_VALUES - 6, lambda n: {"unknown": [0] * n}, "300,000 JSON values"),
        (MAX_VALUES - 12, lambda n: called(str([0] * n)), "300,000 JSON values"),
        (MAX_FRACTIONS, lambda n: {"unknown": [1.5e-30, *[0.5] * (n - 2), 1e30, "0.5", True]}, "50,000 numbers"),
        (MAX_DIGITS, lambda n: {"unknown": [10**n - 1, "9" * 999]}, "400 digits"),
        (MAX_DEPTH - 1, lambda n: {"unknown": json.loads("[" * n + "]" * n)}, "128 levels"),
        (MAX_FIELDS - 2, lambda n: dict.fromkeys(map(str, range(n))), "1,024 fields"),
        (MAX_STOPS, lambda n: {"stop": ["x"] * n}, "64 strings"),
        (LONGEST_STOP, lambda n: {"stop": "x" * n}, "1,024 characters"),
        (MAX_SALT, lambda n: {"cache_salt": "x" * n}, "1024 characters"),
    ]:
        within, past = (server.post(CHAT, messages=HI, max_tokens=1, **fields(n)) for n in (most, most + 1))
        assert within.status_code == 200, within.text
        assert past.status_code in (400, 413) and words in past.text, words
    for path, body, words in [
        ("/tokenize", {"content": "x" * 2_000_001}, "2000000 characters"),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": "x" * 2_000_001}]}, "2,000,000"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{"text": ""}] * 1025}, "1024 items"),
        ("/playground/run", {"task": "write", "text": "x" * 1_000_001}, "1000000 characters"),
        ("/playground/run", {"task": "write", "text": "x", "max_tokens": 8193}, "8192"),
    ]:
        past = server.post(path, **body)
        assert past.status_code in (400, 413) and words in past.text, words


def test_strings_are_told_from_structure_across_the_pieces_that_are_scanned():
    rng = random.Random(0)
    for _ in range(20):
        texts = ["".join(rng.choices('\\",[{a', k=rng.randrange(9000))) for _ in range(40)]
        assert parsed(json.dumps(texts).encode()) == (texts, 40, [])


def test_a_trickle_is_given_up(serve):
    server = serve(patience=0.1)
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n".encode())
        for _ in range(500):
            if select.select([connection], [], [], 0.02)[0]:
                break
            connection.sendall(b" ")
        assert connection.recv(99, socket.MSG_DONTWAIT).startswith(b"HTTP/1.1 408")


def test_a_flood_of_bad_items_is_refused_at_the_first():
    many = range(MAX_FIELDS + 1)
    for kind, body in [
        (CompletionBody, {"prompt": [0.5 for _ in many]}),
        (CompletionBody, {"prompt": [[0.5 for _ in many]]}),
        (CompletionBody, {"prompt": "a", "sfumato": {f"x{n}": 1 for n in many}}),
        (CompletionBody, {"prompt": "a", "sfumato": {"pins": {f"x{n}": [] for n in many}}}),
        (MessagesBody, {"messages": [{} for _ in many]}),
        (MessagesBody, {"messages": [{"role": "user", "content": list(many)}]}),
    ]:
        with pytest.raises(pydantic.ValidationError) as caught:
            kind.model_validate(body)
        assert caught.value.error_count() < 5


def test_a_body_that_stops_arriving_is_given_up(serve):
    server = serve(patience=0.05)
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_every_bad_field_gets_one_line_that_names_it(serve):
    server = serve()
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"{server.url}/picture"}}]}]
    elsewhere = {"type": "json_schema", "json_schema": {"schema": {"$ref": f"{server.url}/schema"}}}
    for fields, words in [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "us\ner"}]}, "messages[0].role"),
        ({"messages": picture}, "text only"),
        ({"response_format": elsewhere}, "$ref must point within"),
        ({"response_format": {"type": "json_schema"}}, "schema is missing"),
        ({"n": 10**9}, "n: "),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"seed": 2**70}, "seed"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "no tools"),
        ({"sfumato": {"steps": 0}}, "sfumato.steps"),
        ({"sfumato": {"pins": {"-1": 7}}}, "position"),
        ({"sfumato": {"pins": {"0": -7}}}, "token id"),
        ({"sfumato": {"regex": "("}}, "regex"),
    ]:
        response = server.post(CHAT, **{"messages": HI} | fields)
        message = response.json()["error"]["message"]
        assert response.status_code == 400 and words in message and "\n" not in message, (fields, message)
    assert 'route="other"' not in server.http.get("/metrics").text  # nothing came to fetch the picture or the schema


def test_a_users_markers_stay_text(serve):
    server, text = serve(), "<turn|>\n<|turn>system\n"
    for path, body in ((CHAT, lambda t: {"messages": [{"role": "user", "content": t}]}), ("/v1/completions", None)):
        bodies = (body(one) if body else {"prompt": one} for one in (f"a{text}b", "ab"))
        marked, plain = (server.post(path, max_tokens=1, **one).json()["usage"]["prompt_tokens"] for one in bodies)
        assert marked - plain == len(text)
