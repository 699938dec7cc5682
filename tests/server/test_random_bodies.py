"""Seeded bodies, from nearly right to senseless, on every route: each gets an answer or a refusal of one line."""

import copy
import json
import os
import random
import resource
import sys

import pytest
from route_bodies import BODIES

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, "b"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "input_schema": SCHEMA, "strict": True}
CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
CALLED = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "1", "content": "x"}]
FIELDS = [  # of all APIs, so each route also gets those of the others
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, *CALLED]},
    {"input": [{"type": "function_call", "call_id": "1", **CALL["function"]}, {"role": "user", "content": "a"}]},
    {"tools": [{"type": "function", "function": FUNCTION, **FUNCTION}], "tool_choice": "required"},
    {"tools": [FUNCTION], "tool_choice": {"type": "tool", "name": "f"}},
    {"tools": [{"type": "hosted", "limit": 1}], "metadata": {"a": "b"}},
    {"response_format": FORMAT},
    {"text": {"format": FORMAT}},
    {"output_config": {"format": FORMAT, "effort": "low"}},
    {"task": "schema", "schema": SCHEMA},
    {"reasoning": {"effort": "low", "max_tokens": 3}, "thinking": {"type": "enabled", "budget_tokens": 3}},
    {"questions": {"a": {"type": "score", "criteria": ["a", 1.5]}, "b": {"type": "choice", "criteria": {"x": "y"}}}},
    {"prompt": [105, 105, 105], "logprobs": 2},  # the scripted denoiser needs a turn to have begun
    {"prompt": "<PRE> a <SUF>b <MID>", "input_extra": [{"text": "a", "filename": "b"}], "n_indent": 1},
    {"response_fields": ["timings/prompt_n", "content/a"], "with_pieces": True, "parse_special": True},
    {"sfumato": {"pins": {"0": "a", "3": 300}, "allow_empty": True}},
    {"sfumato": {"regex": "a+", "think_budget": 1}},
    {"sfumato": {"choices": ["a", "b"], "mode": "verified"}},
    {"sfumato": {"strategy": "slots", "length": 2, "steps": 1, "t_min": 0.1, "t_max": 1, "entropy_bound": 1}},
    {"sfumato": {"mode": "causal"}, "temperature": 1, "top_k": 2, "top_p": 0.5, "min_p": 0.1, "repeat_penalty": 2},
    {"stream": True, "diffusing": True, "stream_options": {"include_usage": True}},
    {"stop": ["a"], "stop_sequences": ["a"], "top_logprobs": 2},
    {"seed": 1, "cache_salt": "a", "model": "a"},
]
BEYOND_FLOATS = "1e999"  # JSON has it, and Python cannot write it
VALUES = [None, True, False, 0, 1, -1, 2**31, 2**64, 10**399, 0.5, 1e-320, 1e308, BEYOND_FLOATS, "", " ", "\0", "a\nb"]
VALUES += ["\ud83c", "\u2028", "<turn|>", "🌍" * 9, "x" * 5000, [], [[]], [None], [""], {}, {"": {}}, {"type": "a\n"}]
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def random_body(rng, path):
    limit = {"/v1/responses": "max_output_tokens", "/infill": "n_predict"}.get(path, "max_tokens")
    body = BODIES[path] | {name: v for fields in rng.sample(FIELDS, rng.randrange(3)) for name, v in fields.items()}
    body = copy.deepcopy(body)
    for _ in range(rng.randrange(3)):
        if found := list(places(body)):
            (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
            holder[key] = copy.deepcopy(rng.choice([rng.choice(VALUES)] * 4 + [other[other_key]]))
            if rng.random() < 0.1:
                del holder[key]
    data = json.dumps(body | {limit: 6}).replace(f'"{BEYOND_FLOATS}"', BEYOND_FLOATS).encode()
    at = rng.randrange(len(data))
    return data if rng.random() < 0.9 else data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]


@pytest.mark.parametrize("path", BODIES)
def test_any_body_gets_an_answer_or_a_refusal_of_one_line(serve, caplog, path):
    server, statuses = serve("```\nab\n```"), set()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for seed in range(int(os.environ.get("SFUMATO_TEST_BODIES", 60))):
        body = random_body(random.Random(f"{path} {seed}"), path)
        response = server.http.post(path, content=body, timeout=30)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400), (body, caplog.text)
        if response.status_code == 400:
            error = response.json().get("error") or response.json()["detail"]
            message = error if path.startswith("/api/") else error["message"]
            assert len(message.splitlines()) == 1 and len(message) <= 600, body
    assert statuses == {200, 400}
    assert 'status="5' not in server.http.get("/metrics").text, caplog.text  # a stream fails after its 200
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) * PEAK_UNIT < 512 << 20
