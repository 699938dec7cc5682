"""The playground's files and its stream, without a browser."""

import re
from pathlib import Path

import pytest
from denoiser import THOUGHT, scripted_llm

from sfumato.server import playground

STATIC = Path(playground.__file__).with_name("static")
SOLVED = "".join(str((3 * row + row // 3 + column) % 9 + 1) for row in range(9) for column in range(9))


def as_rows(cells):
    return "\n".join(re.findall(".{9}", cells))


def run(server, **body):
    return server.events("/playground/run", **body)


def spelled(tokens):
    return "".join(token["text"] for token in tokens)


def test_every_file_is_served_without_the_key_and_a_run_is_not(serve):
    server = serve(api_key="dummy")
    for path in STATIC.iterdir():
        response = server.http.get("/" if path.name == "index.html" else f"/playground/{path.name}")
        assert (response.status_code, response.content) == (200, path.read_bytes())
        assert "default-src 'none'" in response.headers["content-security-policy"]
    assert server.http.get("/playground/routes.py").status_code == 404
    assert server.post("/playground/run", task="write", text="Hi").status_code == 401


def test_a_run_may_end_on_a_shorter_canvas(serve):
    events = run(serve(llm=scripted_llm("ab" * 200, canvas=256, short=True)), task="write", text="Hi", max_tokens=270)
    assert [(len(one["noise"]), len(one["tokens"])) for one in events if "noise" in one] == [(256, 256), (64, 64)]
    assert events[-1]["text"] == "ab" * 135


def test_the_stream_holds_the_engines_own_drafts(serve):
    server = serve("Forty bytes, which need a second canvas.")
    events = run(server, task="write", text="Hi", seed=3)
    drafts = [event for event in server.llm.stream("Hi", seed=3) if hasattr(event, "entropy")]
    shown = [event for event in events if event["type"] == "draft"]
    assert [[token["id"] for token in one["tokens"]] for one in shown] == [draft.token_ids for draft in drafts]
    assert [[token["id"] for token in one["noise"]] for one in shown if "noise" in one] == [
        draft.input_ids for draft in drafts if draft.step == 0
    ]
    times = [event["at"] for event in events[:-1]]
    assert times == sorted(times)
    assert (events[-1]["steps"], events[-1]["tokens"], events[-1]["crowded"]) == (len(drafts), 40, False)


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_a_character_that_spans_tokens_and_canvases_is_shown_whole(serve, mode):
    text = "a" + "é日🙂" * 9
    events = run(serve(text), task="write", text="Hi", mode=mode)
    assert "".join(spelled(event["tokens"]) for event in events if event["type"] == "commit") == text
    assert not any(event.get("repair") for event in events)


@pytest.mark.parametrize("opening", ["", THOUGHT])
def test_pinned_clues_land_on_their_cells_with_or_without_an_opening_thought(serve, opening):
    clues = "".join(digit if at % 4 == 0 else "0" for at, digit in enumerate(SOLVED))
    events = run(serve(opening + as_rows(SOLVED), canvas=128), task="sudoku", text=clues, pin=True, seed=1)
    tokens = events[0]["tokens"][10 * bool(opening) :]
    assert [token["pinned"] for token in tokens[:89] if token["text"] != "\n"] == [clue != "0" for clue in clues]
    noise = events[0]["noise"][10 * bool(opening) :]  # where a random byte before a clue must not spoil it
    assert spelled(token for token in noise if token["pinned"]) == as_rows(clues).replace("0", "")
    assert events[-1]["text"] == as_rows(SOLVED)
    assert not any(event.get("repair") for event in events)


@pytest.mark.parametrize(
    ("script", "repair"),
    [
        ('"Porto"', {"position": 2, "refused": "o", "chosen": "O"}),
        ('"PORTO", I think', {"position": 7, "refused": ",", "chosen": None}),
    ],
)
def test_a_repair_is_reported_at_its_place(serve, script, repair):
    events = run(serve(script), task="schema", text="Where?", schema={"const": "PORTO"})
    repairs = [event["repair"] for event in events if event.get("repair")]
    assert (repairs[0], len(repairs), events[-1]["text"]) == (repair, events[-1]["repairs"], '"PORTO"')


def test_only_a_limit_is_said_to_have_cut_a_reply(serve):
    server = serve("x" * 600, context=512)
    for max_tokens in (5, 8192):  # the second leaves it to the context
        done = run(server, task="write", text="Hi", max_tokens=max_tokens, steps=1)[-1]
        assert done["cut"] and done["notes"]
    done = run(serve("x", canvas=64), task="fill", text="a <|hole|> b")[-1]
    assert (done["finish_reason"], done["text"], done["cut"]) == ("length", "a <|hole|> b", False)


def test_a_run_that_shared_the_engine_says_so(serve):
    server = serve(lambda prompt: "x" * 4000 if "Long" in prompt else "Hello.", delay=0.005)
    body = {"task": "write", "text": "Long", "mode": "causal", "max_tokens": 4000}
    with server.http.stream("POST", "/playground/run", json=body):
        server.wait_until(lambda: server.service.engine.sequences)
        assert run(server, task="write", text="Hi")[-1]["crowded"]


def test_bad_runs_are_refused_with_their_cause(serve):
    server = serve()
    for body, cause in [
        ({"task": "write", "text": " \n"}, "the prompt is empty"),
        ({"task": "write", "text": "Hi", "steps": 0}, "steps"),
        ({"task": "write", "text": "Hi", "max_tokens": 8193}, "max_tokens"),
        ({"task": "write", "text": "Hi", "sead": 1}, "sead"),
        ({"task": "write", "text": "Hi " * 4096}, "4096 tokens"),
        ({"task": "fill", "text": "Nothing to fill"}, "holes"),
        ({"task": "sudoku", "text": "123"}, "81 digits"),
        ({"task": "schema", "text": "Hi"}, "needs a schema"),
        ({"task": "schema", "text": "Hi", "schema": '{"const": '}, "schema"),
        ({"task": "schema", "text": "Hi", "schema": "[" * 100_000}, "schema"),
        ({"task": "schema", "text": "Hi", "schema": "{}" + " " * 999_999}, "1000000 characters"),
        ({"task": "schema", "text": "Hi", "schema": {"type": "text"}}, "schema"),
    ]:
        response = server.post("/playground/run", **body)
        assert response.status_code == 400, body
        assert cause in response.json()["error"]["message"]
