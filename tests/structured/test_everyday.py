"""What pydantic and zod write for everyday types is served, and `stop` means valid.

SFUMATO_TEST_EVERYDAY=3 runs each on random weights with three seeds, and prints how many finish (pytest -s).
"""

import json
import os
from decimal import Decimal
from pathlib import Path

import jsonschema
import pydantic
import pytest
import regex
from denoiser import scripted_llm
from everyday_models import MODELS
from tiny import tiny_checkpoint, tiny_model

import sfumato

ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())  # from scripts/zod_schemas.mjs
SEEDS = int(os.environ.get("SFUMATO_TEST_EVERYDAY", "0"))


def check_with_jsonschema(schema, source):
    """With exact decimals, and with the Unicode classes that zod uses and `re` lacks."""

    def pattern(validator, wanted, value, schema):
        if isinstance(value, str) and not regex.search(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted}")

    kind = jsonschema.validators.validator_for(schema)
    kind = jsonschema.validators.extend(kind, {"pattern": pattern})
    exact = json.loads(json.dumps(schema), parse_float=Decimal)
    del exact["$schema"]  # or recursion would go back to the class that was extended
    value = json.loads(source, parse_float=lambda one: int(Decimal(one)) if float(one) % 1 == 0 else Decimal(one))
    kind(exact, format_checker=kind.FORMAT_CHECKER).validate(value)


@pytest.mark.parametrize("name", MODELS)
def test_a_valid_instance_comes_through_and_is_parsed(name):
    kind, source = MODELS[name]
    reply = scripted_llm(source).generate("Hi", schema=kind)
    assert (reply.text, reply.finish_reason, reply.repairs, reply.notes) == (source, "stop", 0, [])
    assert reply.parsed == pydantic.TypeAdapter(kind).validate_json(source)


@pytest.mark.parametrize("family", ["pydantic", "zod"])
def test_on_random_weights_all_are_served_and_what_stops_is_valid(tmp_path, family):
    llm = sfumato.load(tiny_checkpoint(tmp_path, tiny_model(canvas=32, sharpness=3)), device="cpu")
    schemas = list(ZOD.values()) if family == "zod" else [kind for kind, _ in MODELS.values()]
    cases = [(schema, 100 * turn + at) for turn in range(SEEDS or 1) for at, schema in enumerate(schemas)]
    options = {"max_tokens": 1500 if SEEDS else 64, "steps": 2, "temperature": 1}
    params = [
        sfumato.SamplingParams(schema=schema, seed=seed, mode=("diffusion", "causal")[seed % 2], **options)
        for schema, seed in cases
    ]
    replies = llm.generate_batch(["Hi"] * len(cases), params)
    for (schema, _), reply in zip(cases, replies, strict=True):
        if reply.finish_reason != "stop":
            assert (reply.finish_reason, reply.parsed) == ("length", None)
        elif family == "zod":
            check_with_jsonschema(schema, reply.text)
            assert reply.parsed == json.loads(reply.text)
        else:
            assert reply.parsed == pydantic.TypeAdapter(schema).validate_json(reply.text)
    finished = sum(reply.finish_reason == "stop" for reply in replies)
    mended, unmet = (sum(words in str(reply.notes) for reply in replies) for words in ("written again", "does not fit"))
    print(f"{family}: {finished} of {len(cases)} finish, {mended} after a rewrite; {unmet} are reported invalid")
    assert finished >= len(cases) // 5
