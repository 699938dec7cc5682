import asyncio
import shutil

import pytest
import torch
from tiny import VOCAB, tiny_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode

import sfumato
from sfumato.ops import reference
from sfumato.runners.model_runner import ModelRunner

SHORT = {"seed": 0, "max_tokens": 8, "steps": 2}
CHUNK = 512


def ids(count, seed=0):
    return torch.randint(VOCAB, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def fresh(tiny, **options):
    return sfumato.load(tiny, device="cpu", **options)


@pytest.mark.parametrize(
    ("length", "told"), [(1, [0, 1]), (511, [0, 511]), (512, [0, 512]), (513, [0, 512, 513]), (1024, [0, 512, 1024])]
)
def test_progress_comes_between_chunks_outside_any_round_and_changes_nothing(tiny, length, told):
    llm, calls = fresh(tiny), []
    reply = llm.generate(ids(length), progress=lambda *at: calls.append((*at, llm.loop.stepping)), **SHORT)
    assert calls == [(done, length, False) for done in told]
    assert reply.token_ids == fresh(tiny).generate(ids(length), **SHORT).token_ids


def test_an_interrupted_prompt_goes_on_from_its_last_chunk(tiny):
    llm, calls = fresh(tiny), []

    def interrupt(done, total):
        if done == 2 * CHUNK:
            raise KeyboardInterrupt

    async def again():
        return [event async for event in llm.astream(ids(1300), progress=lambda *at: calls.append(at), **SHORT)]

    with pytest.raises(KeyboardInterrupt):
        llm.generate(ids(1300), progress=interrupt)
    assert asyncio.run(again())[-1].reply.token_ids == fresh(tiny).generate(ids(1300), **SHORT).token_ids
    assert calls == [(1024, 1300), (1300, 1300)]


def test_a_prompt_whose_pages_are_taken_between_chunks_still_ends(tiny):
    llm, calls = fresh(tiny, context=1400), []

    def rival(done, total):
        calls.append(done)
        assert len(calls) < 5
        if done < total:
            llm.generate(ids(1300, len(calls)), **SHORT)

    reply = llm.generate(ids(1300), progress=rival, **SHORT)
    assert calls == [0, 512, 1300] and reply.token_ids == fresh(tiny).generate(ids(1300), **SHORT).token_ids


class Largest(TorchDispatchMode):
    """The most bytes that any op allocates for a result."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not any(given.alias_info for given in op._schema.returns):
            self.bytes = max(self.bytes, result.nbytes)
        return result


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_only_the_global_layers_cache_grows_with_the_prompt(tiny, backend, monkeypatch):
    monkeypatch.setattr(reference, "MAX_SLICE", 1 << 14)  # so that this model's attention takes several spans
    model, largest, pools = fresh(tiny, backend=backend).engine.runner.model, [], []
    for length in (192, 1920):
        runner = ModelRunner(model, length, 64)
        sequence = runner.cache.open()
        with Largest() as watch:
            for _ in range(length // 64):
                runner.prefill(sequence, list(range(64)))
            runner.canvas_logits(sequence, ids(8), None)
        largest.append(watch.bytes)
        pools.append([layer.nbytes for layer in runner.storage.layers])
    assert 0 < largest[0] == largest[1]
    assert pools[0][:2] == pools[1][:2] and pools[0][2] < pools[1][2] <= 10 * pools[0][2]


@pytest.mark.parametrize("span", [1, 7])
def test_attention_in_spans_equals_attention_at_once(tiny, monkeypatch, span):
    at_once = fresh(tiny, dtype="float64", backend="reference").logits(ids(64), ids(8))
    monkeypatch.setattr(reference, "MAX_SLICE", span * 4 * 64)
    assert torch.allclose(fresh(tiny, dtype="float64", backend="reference").logits(ids(64), ids(8)), at_once, atol=1e-5)


def test_a_text_of_many_contexts_is_refused_without_being_tokenised_whole(tiny, monkeypatch):
    llm, seen = fresh(tiny), []
    encode = llm.processor.tokenizer.encode
    monkeypatch.setattr(llm.processor.tokenizer, "encode", lambda *args: seen.append(len(args[0])) or encode(*args))
    long, user = "word " * 1_000_000, {"role": "user", "content": "Hi"}
    tools = [{"type": "function", "function": {"name": "f", "description": long}}]
    for prompt, given in ((long, None), ([user, {"role": "assistant", "content": long}, user], None), ("Hi", tools)):
        seen.clear()
        with pytest.raises(sfumato.ContextError, match=r"over \d+ tokens, but the context holds 2048"):
            llm.generate(prompt, tools=given)
        assert sum(seen) < 100_000
    assert llm.generate(" " * 1_000_000 + "Hi", **SHORT).usage.prompt_tokens < 50


def test_without_a_tower_an_image_is_refused_however_it_comes(tiny, tmp_path):
    folder, tokenizer = shutil.copytree(tiny, tmp_path / "model"), tiny_tokenizer()
    (folder / "tokenizer.json").write_text(tokenizer.to_str().replace("w500▁", "<|image|>"), encoding="utf-8")
    llm = fresh(folder)
    parts = [{"type": "image_url", "image_url": {"url": "data:,"}}, {"type": "input_image"}]
    messages = [{"content": [part]} for part in (*parts, {"type": "image", "image": b"\x89PNG"})]
    messages.append({"content": "What is this?", "images": ["aGk="]})
    for prompt in ([2, 500, 9], *([{"role": "user", **message}] for message in messages)):
        with pytest.raises(sfumato.PromptError, match=r"reads text only, not images|images that it lacks"):
            llm.generate(prompt)
