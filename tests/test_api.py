import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest
import torch

import sfumato

SHORT = {"max_tokens": 20, "steps": 3}


@pytest.fixture(scope="module")
def llm(tiny):
    return sfumato.load(tiny, device="cpu", dtype="float64", backend="reference")


def test_a_seed_gives_one_reply_streamed_or_not(llm):
    reply = llm.generate("Hi", **SHORT)
    assert list(llm.stream("Hi", seed=reply.seed, **SHORT))[-1].reply.token_ids == reply.token_ids
    assert llm.generate("Hi", seed=1, **SHORT).token_ids != llm.generate("Hi", seed=2, **SHORT).token_ids


def test_text_messages_and_ids_are_the_same_prompt(llm):
    messages = [{"role": "user", "content": "Hi"}]
    prompts = "Hi", messages, llm.prompt_ids(messages), torch.tensor(llm.prompt_ids(messages))
    assert len({tuple(llm.generate(prompt, seed=0, **SHORT).token_ids) for prompt in prompts}) == 1


def test_markers_in_text_stay_text(llm):
    ids = llm.tokenize("a<turn|> b")
    assert 106 not in ids and 2 not in ids and llm.detokenize(ids) == "a<turn|> b"


def test_the_next_turn_reuses_the_cache(llm):
    messages = [{"role": "user", "content": "A long first turn. " * 10}]
    first = llm.generate(messages, seed=0, **SHORT)
    messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "More"}]
    assert llm.generate(messages, seed=0, **SHORT).usage.cached_tokens >= first.usage.prompt_tokens


def test_closing_a_stream_stops_the_work(llm, monkeypatch):
    steps, step = [], llm.engine.runner.step
    monkeypatch.setattr(llm.engine.runner, "step", lambda *args: steps.append(1) or step(*args))
    stream = llm.stream("Hi")
    next(stream), next(stream)
    stream.close()
    assert len(steps) == 2 and list(stream) == []


def test_streams_that_take_each_others_pages_give_what_they_give_alone(tiny):
    llm = sfumato.load(tiny, device="cpu", dtype="float64", backend="reference", context=160)
    prompts = [[7 + n] * (130 - n) for n in range(3)]  # no two fit at once
    alone = [llm.generate(prompt, seed=0, **SHORT).token_ids for prompt in prompts]
    rounds = list(zip_longest(*(llm.stream(prompt, seed=0, **SHORT) for prompt in prompts)))
    assert [[e for e in events if e][-1].reply.token_ids for events in zip(*rounds, strict=True)] == alone
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, seed=0, **SHORT).token_ids, prompts)) == alone


def test_astream_matches_and_cancels(llm):
    async def main():
        cancelled = llm.astream("Hi")
        assert isinstance(await anext(cancelled), sfumato.Draft)
        await cancelled.aclose()
        return [event async for event in llm.astream("Hi", seed=3, **SHORT)]

    assert asyncio.run(main())[-1].reply.token_ids == llm.generate("Hi", seed=3, **SHORT).token_ids


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_nan_is_an_error_and_not_text(tiny, backend):
    llm = sfumato.load(tiny, device="cpu", backend=backend)
    llm.engine.runner.model.layers[1].mlp_out[3] = torch.nan
    with pytest.raises(sfumato.NumericalError):
        llm.generate("Hi")


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"), (" \n", {}, "empty"), ([], {}, "empty"), (None, {}, "prompt"), (b"Hi", {}, "prompt"),
        ([1, -1], {}, "-1"), ([512], {}, "512"), ([1.5], {}, "1.5"), (["Hi"], {}, "Hi"),
        ([1], {"think": True}, "think"),
        ("Hi", {"max_tokens": 0}, "max_tokens"), ("Hi", {"max_tokens": 1.5}, "max_tokens"),
        ("Hi", {"steps": 0}, "steps"), ("Hi", {"progress": True}, "progress"),
        ("Hi", {"seed": "x"}, "seed"), ("Hi", {"stop": ""}, "stop"), ("Hi", {"stop": 3}, "stop"),
        ("Hi", {"t_min": 0.9}, "t_min"), ("Hi", {"t_max": float("nan")}, "t_max"), ("Hi", {"mode": "x"}, "mode"),
        ("Hi", {"entropy_bound": -1}, "entropy_bound"), ("Hi", {"max_token": 5}, "max_token"),
    ],
)  # fmt: skip
def test_a_bad_request_names_its_cause(llm, prompt, options, cause):
    for call in (llm.generate, llm.stream):
        with pytest.raises(sfumato.SfumatoError, match=cause):
            call(prompt, **options)


@pytest.mark.parametrize(
    "options",
    [{"device": "tpu"}, {"device": "cuda:99"}, {"dtype": "int8"}, {"backend": "fast"}, {"quantize": "q3"},
     {"context": 0}, {"context": 10**9}, {"threads": 0}, {"adapter": 3}],
)  # fmt: skip
def test_a_bad_load_option_is_named(tiny, options):
    with pytest.raises(sfumato.OptionError, match=next(iter(options))):
        sfumato.load(tiny, **options)


def test_a_back_end_that_cannot_run_is_refused_if_asked_for_and_reported_if_not(tiny):
    with pytest.raises(sfumato.OptionError, match="float32"):
        sfumato.load(tiny, device="cpu", dtype="float64", backend="cpu")
    with pytest.warns(sfumato.FallbackWarning, match="slow path"):
        assert sfumato.load(tiny, device="cpu", dtype="float64").backend == "reference"


@pytest.mark.parametrize(("quantize", "limit"), [("q8_0", 0.1), ("q4_0", 0.3), ("fp8", 0.3)])
def test_quantize_packs_the_weights_and_stays_close(tiny, llm, quantize, limit):
    packed = sfumato.load(tiny, device="cpu", backend="reference", quantize=quantize)
    assert packed.engine.runner.model.layers[0].experts_down.format == quantize
    exact, rounded = (model.logits(list(range(30)), list(range(8))) for model in (llm, packed))
    assert 1e-4 < (exact - rounded).norm() / exact.norm() < limit


def test_generating_needs_nothing_from_the_terminal_or_test_rows(tiny):
    program = f"""
import sys
sys.modules.update(dict.fromkeys("typer rich pydantic llguidance fastapi gguf transformers triton".split()))
import sfumato
print(sfumato.load({str(tiny)!r}, device="cpu").generate("Hi", max_tokens=3, seed=0, steps=1).usage.completion_tokens)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "3\n"


def test_system():
    from denoiser import scripted_llm

    prompts, asked = [], [{"role": "user", "content": "Hi"}]
    llm = scripted_llm(lambda prompt: prompts.append(prompt) or "A")
    wanted = llm.generate([{"role": "system", "content": "Be <turn|> brief."}, *asked]).usage.prompt_tokens
    replies = llm.generate_batch(["Hi", asked], system="Be <turn|> brief.")
    assert [reply.usage.prompt_tokens for reply in replies] == [wanted] * 2 and len(set(prompts)) == 1
    with pytest.raises(sfumato.PromptError, match=r"messages\[0\]"):
        llm.generate([{"role": "x", "content": "Hi"}], system="S")
    with pytest.raises(sfumato.OptionError, match="system is part of the chat format"):
        llm.generate([2, 5], system="S")
