"""Temperature, filters and penalties on every route that writes text."""

import pytest
from route_bodies import WRITING

import sfumato

USER = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": USER},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": USER},
    "/infill": {"input_prefix": "a", "input_suffix": ""},
}
FIELDS = {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "presence_penalty": 1, "frequency_penalty": 1}


@pytest.mark.parametrize("route", ROUTES)
def test_the_fields_reach_a_mode_that_samples_tokens_and_are_reported_where_they_do_not(serve, route, monkeypatch):
    server, seen, fields = serve("```\nab\n```"), [], FIELDS | {"repeat_penalty": 1.25}
    resolve = server.llm.processor.resolve
    monkeypatch.setattr(server.llm.processor, "resolve", lambda *given: seen.append(given[0]) or resolve(*given))
    assert server.post(route, **ROUTES[route], **fields).json()["sfumato"]["ignored"] == sorted(fields)
    assert server.post(route, **ROUTES[route], **fields, sfumato={"mode": "causal"}).json()["sfumato"]["ignored"] == []
    assert [params.given("tokens") for params in seen] == [{}, FIELDS | {"repetition_penalty": 1.25}]
    refused = server.post(route, **ROUTES[route], top_p=2, sfumato={"mode": "causal"})
    assert refused.status_code == 400 and "top_p must be a number from 0 to 1" in refused.text


@pytest.mark.parametrize("route", WRITING)
def test_a_temperature_of_0_fixes_the_seed_in_every_mode(serve, route):
    server = serve("```\nab\n```")

    def reports(mode, **fields):
        return [server.post(route, **WRITING[route], **fields, sfumato={"mode": mode}).json()["sfumato"] for _ in "ab"]

    for mode in ("diffusion", "verified", "causal"):
        one, two = reports(mode, temperature=0)
        assert one["seed"] == two["seed"] and "temperature" not in one["ignored"]
    assert len({report["seed"] for report in reports("diffusion", temperature=0, seed=-1)}) == 1
    assert len({report["seed"] for report in reports("diffusion")}) == 2
    assert reports("diffusion", temperature=0, seed=7)[0]["seed"] == 7


def test_a_temperature_of_0_repeats_a_reply_that_the_noise_decides(serve):
    server = serve(llm=sfumato.load("mini"))

    def text(**fields):
        messages = [{"role": "user", "content": f"Solve this sudoku: {'0' * 81}"}]
        answer = server.post("/v1/messages", messages=messages, max_tokens=40, sfumato={"steps": 1}, **fields)
        return answer.json()["content"][0]["text"]

    assert len({text(temperature=0) for _ in range(3)}) == 1 < len({text(seed=seed) for seed in range(3)})


def test_another_apis_name_for_a_limit_or_a_schema_is_not_dropped(serve):
    server = serve("```\nab\n```")
    for route, fields, words in [
        ("/v1/responses", {"max_tokens": 1}, "use max_output_tokens"),
        ("/infill", {"max_tokens": 1}, "use n_predict"),
        ("/v1/messages", {"stop": ["b"]}, "use stop_sequences"),
        ("/v1/messages", {"response_format": {"type": "json_object"}}, "use output_config"),
        ("/v1/chat/completions", {"system": "Be brief."}, "no field for a system message"),
        ("/infill", {"response_format": {"type": "json_object"}}, "no field for a schema"),
    ]:
        refused = server.post(route, **ROUTES[route], **fields)
        assert refused.status_code == 400 and words in refused.text
    assert server.post("/infill", **ROUTES["/infill"], max_tokens=1, n_predict=1).status_code == 200
    assert server.post("/infill", **ROUTES["/infill"], response_format={"type": "text"}).status_code == 200
