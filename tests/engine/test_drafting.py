"""A drafter changes what a reply costs, and nothing else."""

import itertools
import random
from types import SimpleNamespace

import pytest
from gemmas import assistant, dflash, gemma, load
from tiny import tiny_checkpoint

from sfumato import SamplingParams
from sfumato.decoding.drafters.acceptance import Acceptance

PROMPT = random.Random(0).choices(range(128, 384), k=70)
SAMPLED = {"temperature": 0.8, "top_k": 64, "top_p": 0.95, "seed": 3, "repetition_penalty": 1.1}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 22, 333]}}}}}
PLAIN = {"mode": "causal", "lookup": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny):
    """Pairs of a model and a drafter. They are made as they are asked for, since DFlash's oracle may be missing."""
    root = tmp_path_factory.mktemp("drafting")
    wide = {"head_dim": 32, "global_head_dim": 64, "sliding_window": 16}
    makers = {
        "assistant": lambda: (gemma("moe"), assistant("moe")),
        "centroids": lambda: (gemma("e2b"), assistant("e2b", centroids=True)),
        "dflash": lambda: (gemma("e2b"), dflash(5, [1, 3])),
        "diffusion-assistant": lambda: (None, assistant("moe", **wide)),
        "diffusion-dflash": lambda: (None, dflash(3, [0, 2])),
    }

    def pair(name):
        if not (root / name).exists():
            model, drafter = makers[name]()
            drafter.save_pretrained(root / name)
            if model:
                tiny_checkpoint(root / f"{name}-model", model)
        return tiny if name.startswith("diffusion") else root / f"{name}-model", root / name

    return pair


@pytest.fixture
def drafting(folders, monkeypatch):
    """Loads a pair that always drafts four tokens: at this size, no draft would be worth its cost."""
    monkeypatch.setattr(Acceptance, "worthwhile", lambda _, kinds, *__, **___: min(4, len(kinds)))
    return lambda name, backend="cpu", **options: load(folders(name)[0], backend, drafter=folders(name)[1], **options)


def script(llm, replies, right):
    """The drafter still runs. Of each draft, the first `next(right)` tokens become those of the known reply."""
    runner = llm.engine.runner
    real = type(runner).propose.__get__(runner)

    def propose(tables, tokens, hidden, count):
        real(tables, tokens, hidden, count)
        return [draft([*table.ids, token], count) for table, token in zip(tables, tokens, strict=True)]

    def draft(known, count):
        whole, held = next(one for one in replies if one[: len(known)] == known), next(right)
        truth = (whole[len(known) :] + [9] * count)[:count]
        return [token if at != held else 200 + (token == 200) for at, token in enumerate(truth)]

    runner.propose = propose


@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    ("name", "backend", "quantize"),
    [
        ("assistant", "reference", None),
        ("assistant", "cpu", "q4_0"),
        ("centroids", "cpu", "q8_0"),
        ("dflash", "cpu", "q4_0"),
        ("diffusion-assistant", "cpu", None),
        ("diffusion-dflash", "cpu", None),
    ],
)
def test_the_text_is_causals_however_many_tokens_hold(drafting, name, backend, quantize, options):
    llm, options = drafting(name, backend, quantize=quantize), options | {"max_tokens": 61, "ignore_eos": True}
    plain, unscripted = llm.generate(PROMPT, **PLAIN, **options), llm.generate(PROMPT, **options)
    assert (unscripted.mode, unscripted.token_ids) == ("verified", plain.token_ids)
    assert unscripted.drafted_tokens > 40 and plain.drafted_tokens == 0
    script(llm, [PROMPT + plain.token_ids], itertools.cycle(range(5)))
    reply = llm.generate(PROMPT, **options)
    assert reply.token_ids == plain.token_ids and reply.confidence == pytest.approx(plain.confidence, abs=1e-5)
    assert reply.accepted_tokens + reply.forward_passes == 61 and reply.accepted_tokens >= 36


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "[a-z]{30}"},
        {
            "schema": {
                "properties": {"name": {"type": "string", "maxLength": 9}},
                "required": ["name"],
                "type": "object",
            }
        },
        {"tools": [TOOL], "tool_choice": "required"},
        {"think": True, "think_budget": 5, "logprobs": 2},
        {"pins": {3: "pinned"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_with_rules(drafting, options):
    llm, options = drafting("assistant"), SAMPLED | {"max_tokens": 60} | options
    plain = llm.generate("Hi", **PLAIN, **options)
    prompt = llm.processor.request("Hi", SamplingParams(**options)).prompt
    script(llm, [prompt + plain.token_ids], itertools.cycle([4, 1, 3]))
    reply = llm.generate("Hi", **options)
    assert (reply.token_ids, reply.text, reply.finish_reason) == (plain.token_ids, plain.text, plain.finish_reason)
    assert reply.accepted_tokens > plain.accepted_tokens


def test_a_stop_string_inside_a_draft(drafting):
    llm, options = drafting("dflash"), SAMPLED | {"max_tokens": 40}
    plain = llm.generate("Hi", **PLAIN, **options)
    script(llm, [llm.prompt_ids("Hi") + plain.token_ids], itertools.repeat(4))
    stop = plain.text[len(plain.text) // 2 :][:6]
    assert llm.generate("Hi", stop=stop, **options).text == plain.text[: plain.text.index(stop)]


def drafts_of(llm, prompts, **options):
    """The replies, the drafter's own guesses by what they follow, and its largest batch."""
    runner, drafts, sizes = llm.engine.runner, {}, [0]
    real = type(runner).propose.__get__(runner)

    def propose(tables, tokens, *rest):
        results = real(tables, tokens, *rest)
        sizes.append(len(tables))
        drafts.update({(*table.ids, token): own[:1] for table, token, own in zip(tables, tokens, results, strict=True)})
        return results

    runner.propose = propose
    replies = llm.generate_batch(prompts, max_tokens=12, ignore_eos=True, **SAMPLED, **options)
    return replies, drafts, max(sizes)


@pytest.mark.parametrize("name", ["centroids", "dflash"])
def test_shared_passes_and_cached_prefixes_give_the_same_drafts(drafting, name):
    """The text would not show a drafter that read the wrong keys."""
    llm, prompts = drafting(name), [PROMPT * 2 + [n] * n for n in (5, 6, 9)]
    alone = [drafts_of(llm, [prompt], cache_salt=str(prompt[-1])) for prompt in prompts]
    llm.generate(PROMPT * 2, max_tokens=1)
    before = llm.engine.stats.passes
    replies, drafts, batch = drafts_of(llm, prompts)
    assert [reply.token_ids for reply in replies] == [one[0][0].token_ids for one in alone]
    assert drafts == {known: draft for one in alone for known, draft in one[1].items()}
    assert all(reply.usage.cached_tokens >= 128 for reply in replies)
    assert batch > 1 and llm.engine.stats.passes - before <= 2 * 12


def test_diffusiongemma_keeps_its_canvas(drafting, tiny):
    llm, options = drafting("diffusion-dflash"), {"steps": 2, "max_tokens": 20, "seed": 1}
    reply = llm.generate(PROMPT, **options)
    assert (reply.mode, reply.token_ids) == ("diffusion", load(tiny, "cpu").generate(PROMPT, **options).token_ids)


def test_lookup_as_the_drafter(tmp_path):
    llm = load(tiny_checkpoint(tmp_path, gemma("dense")), drafter="lookup")
    reply, plain = (llm.generate(PROMPT, max_tokens=40, ignore_eos=True, **options) for options in ({}, PLAIN))
    assert (reply.mode, reply.token_ids) == ("verified", plain.token_ids) and reply.accepted_tokens


def test_the_length_follows_acceptance_and_drafting_stops_while_it_loses(folders, monkeypatch):
    """At about the costs of 26B-A4B and its assistant on a CPU. The drafter is wrong for 100 tokens, and then right."""
    cost = SimpleNamespace(seconds=lambda rows: 0.7 + 0.3 * rows, draft_seconds=lambda count: 0.14 * count)
    monkeypatch.setattr("sfumato.decoding.drafters.model.PassCost", lambda _: cost)
    llm = load(folders("assistant")[0], "cpu", drafter=folders("assistant")[1])
    runner, options, rows, guesses = llm.engine.runner, SAMPLED | {"max_tokens": 300, "ignore_eos": True}, [], []
    plain = llm.generate(PROMPT, **PLAIN, **options)

    def right():
        while True:
            guesses.append(written := rows[-1][0])
            yield 0 if written < 100 else 99

    script(llm, [PROMPT + plain.token_ids], right())
    forward = runner.forward
    runner.forward = lambda tables, new: (
        rows.append((len(tables[0].ids) - len(PROMPT), len(new[0]))) or forward(tables, new)
    )
    assert llm.generate(PROMPT, **options).token_ids == plain.token_ids
    assert sum(count - 1 for at, count in rows if at < 100) <= 8 and sum(at < 100 for at in guesses) <= 10
    assert max(count for _, count in rows) > 6 and sum(at > 140 for at, _ in rows) < 35
