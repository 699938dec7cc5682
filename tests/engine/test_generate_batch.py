"""`generate_batch` and `agenerate`, and the passes that they share."""

import asyncio
from dataclasses import replace

import pytest
import torch
from denoiser import scripted_llm

import sfumato
from sfumato import SamplingParams
from sfumato.runners import model_runner


def echo(prompt):
    return prompt.split("user\n")[1].split("<turn|>")[0]


@pytest.fixture
def replayed(monkeypatch):
    """Stands in for CUDA graphs, and lists the requests and rows of each replay."""
    shapes = []

    def graphed(function):
        def replay(*inputs):
            if function.__name__ != "_prefill_pass":
                shapes.append(tuple(next(one for one in inputs if one.ndim == 2).shape))
            return function(*inputs)

        return replay

    monkeypatch.setattr(model_runner, "Graphed", graphed)
    return shapes


@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_replies_keep_their_order_however_many_and_long(mode):
    llm, prompts = scripted_llm(echo, slots=16), [f"{n}:" + "x" * (n * 7 % 45) for n in range(70)]
    assert [reply.text for reply in llm.generate_batch(iter(prompts), mode=mode)] == prompts
    assert llm.engine.stats.served > 4 * llm.engine.stats.passes and not llm.engine.sequences


def test_drafts_of_different_lengths_are_verified_in_one_forward(monkeypatch):
    llm, batches = scripted_llm(echo), []
    forward = llm.engine.runner.forward
    monkeypatch.setattr(llm.engine.runner, "forward", lambda tables, ids: batches.append(ids) or forward(tables, ids))
    llm.generate_batch(["x" * 20, "y" * 25, "z" * 30], mode="verified")
    assert [[len(ids) for ids in batch] for batch in batches] == [[31, 26, 21]]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_reply_is_the_one_that_it_gets_alone(tiny, backend):
    llm = sfumato.load(tiny, device="cpu", backend=backend)
    modes = [{}, {"mode": "causal", "top_k": 5, "repetition_penalty": 1.3}, {"mode": "verified", "pins": {1: 7, 2: 8}}]
    each = [SamplingParams(seed=n, steps=2, max_tokens=9 + n, **modes[n % 3]) for n in range(9)]
    prompts = [list(range(200 + n, 210 + 5 * n)) for n in range(9)]
    together = [reply.token_ids for reply in llm.generate_batch(prompts, each)]
    assert llm.engine.stats.served > llm.engine.stats.passes
    assert together == [llm.generate(*request).token_ids for request in zip(prompts, each, strict=True)]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("mode", ["diffusion", "causal", "verified"])
def test_a_gpu_shares_passes_and_captures_only_the_graphs_that_were_planned(replayed, mode, slots):
    llm, prompts = scripted_llm(echo, canvas=64, slots=slots, graphs=True), ["x" * (9 + 11 * n) for n in range(7)]
    assert [reply.text for reply in llm.generate_batch(prompts, mode=mode)] == prompts
    assert llm.engine.stats.served > llm.engine.stats.passes
    assert llm.generate("alone", mode=mode).text == "alone" and replayed[-1][0] == 1
    assert all(size.bit_count() == rows.bit_count() == 1 and size * rows <= 64 * slots for size, rows in replayed)


def test_a_few_rows_get_a_graph_of_their_size_with_the_head_in_it(replayed, tiny):
    model = sfumato.load(tiny, device="cpu", backend="reference").engine.runner.model
    model.config, model.ops.capturable = replace(model.config, canvas=64), True
    runner = model_runner.ModelRunner(model, 256)

    def forward(count):
        (hidden,) = runner.forward([table := runner.cache.open()], [list(range(100, 100 + count))])
        runner.cache.close(table)
        return hidden

    whole, counts = forward(64).logits(0, 64), (1, 2, 3, 5, 16, 17)
    results = [forward(count) for count in counts]
    assert [rows for _, rows in replayed] == [64, 1, 2, 4, 8, 16, 32]
    assert [hidden.ready is not None for hidden in results] == [True] * 5 + [False]
    for hidden, count in zip(results, counts, strict=True):
        torch.testing.assert_close(hidden.logits(0, count), whole[:count], atol=1e-3, rtol=0)


def test_a_bad_prompt_is_named_before_any_is_run():
    llm = scripted_llm(echo)
    with pytest.raises(sfumato.ContextError, match=r"^prompts\[1\]: the prompt has"):
        llm.generate_batch(["a", "b" * 5000])
    with pytest.raises(sfumato.PromptError, match="list of prompts"):
        llm.generate_batch("one prompt")
    with pytest.raises(sfumato.OptionError, match="1 entries for 2 prompts"):
        llm.generate_batch(["a", "b"], [SamplingParams()])
    assert llm.engine.stats.prefilled == 0 and llm.generate_batch([]) == []


def test_a_failure_ends_the_batch_and_leaves_the_engine_usable():
    llm = scripted_llm(lambda prompt: 1 / 0 if "bad" in prompt else "x" * 200)
    with pytest.raises(ZeroDivisionError):
        llm.generate_batch(["a", "bad", "c"])
    assert llm.generate("d").text == "x" * 200 and not llm.engine.sequences


def test_concurrent_agenerate_calls_share_passes_and_one_can_be_cancelled():
    llm, prompts = scripted_llm(echo, delay=0.001), [letter * 60 for letter in "abcd"]

    async def main():
        endless = asyncio.create_task(llm.agenerate("e" * 2000, mode="causal"))
        replies = await asyncio.gather(*(llm.agenerate(prompt, SamplingParams(mode="causal")) for prompt in prompts))
        endless.cancel()
        await asyncio.wait([endless])
        return [reply.text for reply in replies]

    assert asyncio.run(main()) == prompts
    llm.generate("f")
    stats = llm.engine.stats
    assert 2 * stats.passes < stats.served < 2000 and not llm.engine.sequences
