"""The masked decoder against short uncached loops over the stock twins, and all that it does besides."""

import functools
import json
import math
import re

import pytest
import torch
from masked import END, FAMILIES, MASK, VOCAB, saved, twin
from scipy.stats import binomtest, chisquare

import sfumato
from sfumato import Draft, SamplingParams
from sfumato.cli.app import execute
from sfumato.sampling.masks import Schedule, propose
from sfumato.sampling.noise import mask_noise

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer", "ignore:.*unknown variant")

PROMPT = torch.randint(MASK, (70,), generator=torch.Generator().manual_seed(0)).tolist()
BLOCKS = {"llada2": 8, "sdar": 4, "sdar-moe": 4}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("masked")
    return functools.cache(lambda name, chat=False: saved(name, root / f"{name}-{chat}", chat))


@pytest.fixture
def load(folders):
    return lambda name, chat=False, **options: sfumato.load(folders(name, chat), "cpu", **options)


def states(llm, prompt, **options):
    """Each block after each step, and the reply."""
    events = list(llm.stream(prompt, **options))
    drafts = [event for event in events if isinstance(event, Draft)]
    shown = [[t if known else MASK for t, known in zip(one.token_ids, one.accepted, strict=True)] for one in drafts]
    return shown, events[-1].reply


def plain_loop(name, prompt, length, block, steps=None, score="probability", threshold=1, edit=1, linear=False):
    """Every step runs the twin over the whole sequence."""
    ids, seen, end = list(prompt), [], len(prompt) + length

    def probabilities(ids, start):
        return twin(name).logits(ids, start).index_fill(1, torch.tensor(MASK), -torch.inf).softmax(-1)

    while (start := len(ids)) < end:
        size = block - start % block if name in BLOCKS else block if name == "nemotron" else min(block, end - start)
        later = [] if name in BLOCKS or name == "nemotron" else [MASK] * (end - start - size)
        own = [MASK] * size
        if name == "nemotron":
            own[0] = int(probabilities(ids, start)[-1].argmax())
        count, total, step, idle = steps or size, own.count(MASK), 0, 0
        while MASK in own or (edit < 1 and idle < 16):
            p, before = probabilities(ids + own + later, start)[start:], list(own)
            (top, best), masks = p.topk(2), [at for at in range(size) if own[at] == MASK]
            scores = {"probability": top[:, 0], "margin": top[:, 0] - top[:, 1], "entropy": p.xlogy(p).sum(1)}[score]
            quota = total // count + (step < total % count)
            if linear:
                now, then = torch.linspace(1, 1e-3, count + 1)[step : step + 2].tolist()
                quota = len(masks) if step == count - 1 else int(len(masks) * (1 - then / now))
            sure = [at for at in masks if top[at, 0] > threshold]
            chosen = sure if len(sure) >= quota else sorted(masks, key=lambda at: -scores[at])[:quota]
            for at in chosen + [at for at in range(size) if at not in masks and top[at, 0] > edit]:
                own[at] = int(best[at, 0])
            step, idle = step + 1, idle + (not masks)
            seen += [list(own)] * (own != before or not masks)
            if not masks and own == before:
                break
        ids += own
    return seen, ids[len(prompt) : end]


LINEAR = {"reveal": "linear", "steps": 30}
SAMPLERS = [
    ("llada", {"block_length": 8}, {"block": 8}),
    ("llada", {"block_length": 10, "steps": 4}, {"block": 10, "steps": 4}),
    ("llada", {"threshold": 0.06}, {"block": 32, "threshold": 0.06}),
    ("llada-moe", {}, {"block": 32}),
    ("llada2", {"threshold": 0.035}, {"block": 8, "threshold": 0.035}),
    ("llada2", {"threshold": 0.04, "edit_threshold": 0.035}, {"block": 8, "threshold": 0.04, "edit": 0.035}),
    ("dream", LINEAR | {"remasking": "maskgit_plus"}, {}),
    ("dream", LINEAR | {"remasking": "topk_margin"}, {"score": "margin"}),
    ("dream", LINEAR | {"remasking": "entropy", "block_length": 9}, {"score": "entropy", "block": 9}),
    ("sdar", {}, {"block": 4}),
    ("sdar-moe", {"steps": 2, "threshold": 0.035}, {"block": 4, "steps": 2, "threshold": 0.035}),
    ("nemotron", {"block_length": 8, "threshold": 0.06}, {"block": 8, "threshold": 0.06}),
    ("mdlm", {"reveal": "quota", "steps": 6}, {"block": 24, "steps": 6}),
    ("sedd", {"reveal": "quota", "steps": 6}, {"block": 24, "steps": 6}),
]


@pytest.mark.parametrize(("name", "options", "settings"), SAMPLERS)
def test_the_same_tokens_are_revealed_in_the_same_order(load, name, options, settings):
    settings = {"block": 24, "steps": 30, "linear": True} | settings if name == "dream" else settings
    shown, reply = states(load(name), PROMPT, max_tokens=24, temperature=0, **options)
    seen, tokens = plain_loop(name, PROMPT, 24, **settings)
    assert (shown, reply.token_ids) == (seen, tokens)
    if "edit" in settings:
        assert tokens != plain_loop(name, PROMPT, 24, **settings | {"edit": 1})[1]
    elif "threshold" in settings and "steps" not in settings:
        assert 4 < reply.steps < 22  # the threshold acted, and so did the quota


@pytest.mark.parametrize("rule", ["origin", "ddpm", "analytic", "euler"])
def test_transitions_follow_the_formulas(rule):
    count, z = 40_000, torch.tensor([0.5, -1.0, 1.5, 0.0, 2.0, -torch.inf])
    t, s = torch.linspace(1, 1e-3 if rule == "origin" else 1e-5, 9)[3:5].tolist()
    sigma_t, sigma_s = (-math.log(1 - 0.999 * time) for time in (t, s))
    r = z.exp() / ((math.exp(sigma_t) - 1) * 5)
    wanted = {"analytic": (math.exp(sigma_t - sigma_s) - 1) * r, "euler": (t - s) * 0.999 / (1 - 0.999 * t) * r}
    wanted = wanted.get(rule, (1 - s / t) * z.softmax(0)).double()
    wanted[5] = 1 - wanted.sum()
    noise = mask_noise(1, 0, 3, count)
    found = propose(z.expand(count, -1), SamplingParams(temperature=1.0), noise)
    revealed = Schedule(rule, 8, count).revealed(3, noise[:, 1], found.scores, found.log_mass, 6)
    assert chisquare(found.tokens.where(revealed, 5).bincount(), count * wanted).pvalue > 1e-3


@pytest.mark.parametrize(("name", "rule"), [("mdlm", "ddpm"), ("sedd", "analytic"), ("sedd", "euler")])
def test_a_first_step_through_the_engine_follows_the_twin(load, name, rule):
    llm, length, t, s = load(name), 400, 1, 0.5 + 0.5e-5
    z = twin(name).logits(PROMPT + [MASK] * length, time=t)[len(PROMPT) :, :MASK]
    grown = {"analytic": (1 - 0.999 * s) / 0.001 - 1, "euler": (t - s) * 999}.get(rule)
    chance = float((grown * z.exp().sum(1) / (999 * MASK)).clamp(max=1).mean()) if grown else 1 - s / t
    shown, reply = states(llm, PROMPT, max_tokens=length, steps=2, seed=0, reveal=rule)
    assert 0.1 < chance < 0.95 and binomtest(length - shown[0].count(MASK), length, chance).pvalue > 1e-3
    assert all(before in (MASK, after) for before, after in zip(shown[0], reply.token_ids, strict=True))
    assert MASK not in reply.token_ids


def test_a_step_that_reveals_nothing_costs_no_pass(load):
    assert load("dream").generate(PROMPT, max_tokens=10, seed=0).forward_passes <= 10  # of 512 steps


@pytest.mark.parametrize("cache", ["prefix", "dual"])
@pytest.mark.parametrize("name", ["llada", "dream"])
def test_fast_dllms_caches_are_exact_in_one_layer_and_survive_preemption(load, name, cache):
    llm, options = load(name), {"max_tokens": 24, "block_length": 8, "reveal": "quota", "steps": 8}
    exact, cached = (llm.generate(PROMPT, block_cache=one, logprobs=0, **options) for one in (None, cache))
    assert cached.confidence != exact.confidence
    *_, (last, _) = ((event, llm.engine.cache.reset()) for event in llm.stream(PROMPT, block_cache=cache, **options))
    assert last.reply.confidence == cached.confidence
    runner = llm.engine.runner
    del runner.model.layers[1], runner.storage._parts[1]
    exact, cached = (llm.generate(PROMPT, block_cache=one, **options) for one in (None, cache))
    assert cached.token_ids == exact.token_ids and cached.confidence == pytest.approx(exact.confidence, rel=1e-4)


@pytest.mark.parametrize("name", ["llada2", "sdar", "nemotron"])
def test_a_cached_prefix_gives_the_cold_reply(load, name):
    warm, options = load(name), {"max_tokens": 13, "seed": 1}
    first = warm.generate(PROMPT, **options)
    for prompt in (PROMPT, PROMPT + first.token_ids + [5, 6], [*PROMPT[:67], 9, 9], PROMPT + [MASK] * 20):
        reply, cold = (llm.generate(prompt, **options) for llm in (warm, load(name)))
        assert reply.token_ids == cold.token_ids and reply.confidence == pytest.approx(cold.confidence, rel=1e-4)
        assert reply.usage.cached_tokens >= 64 and reply.usage.cached_tokens % BLOCKS.get(name, 1) == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_shared_passes_give_each_reply_as_if_alone(load, name):
    llm, prompts = load(name), [PROMPT[:length] for length in (5, 33, 70, 18)]
    each = [SamplingParams(max_tokens=9 + n, seed=n, temperature=0.9, steps=4 + n) for n in range(4)]
    shared, stats = llm.generate_batch(prompts, each), llm.engine.stats
    assert stats.served > 2 * stats.passes
    assert [one.token_ids for one in shared] == [
        llm.generate(*pair).token_ids for pair in zip(prompts, each, strict=True)
    ]


@pytest.mark.parametrize("name", ["llada", "sdar", "nemotron"])
def test_more_requests_than_the_cache_holds_take_turns(load, name):
    llm, prompts = load(name, context=100), [PROMPT[n:] for n in range(5)]
    options = {"max_tokens": 40, "steps": 3, "seed": 0} | ({"block_cache": "dual"} if name == "llada" else {})
    replies = llm.generate_batch(prompts, **options)
    assert [one.token_ids for one in replies] == [llm.generate(prompt, **options).token_ids for prompt in prompts]
    assert [one.usage.prompt_tokens + len(one.token_ids) for one in replies] == [100] * 5


@pytest.mark.parametrize("name", ["llada", "llada2", "dream", "nemotron", "sedd"])
def test_pins_stops_and_logprobs(load, name):
    llm, pins, options = load(name), {0: 7, 5: MASK, 17: 9}, {"max_tokens": 20, "seed": 2, "logprobs": 2}
    reply = llm.generate(PROMPT, pins=pins, **options)
    assert {at: reply.token_ids[at] for at in pins} == pins and reply.token_ids.count(MASK) == 1
    assert [one.token_id for one in reply.logprobs] == reply.token_ids and reply.logprobs[1].logprob < 0
    free = llm.generate(PROMPT, **options).token_ids
    stopped = llm.generate(PROMPT, stop_token_ids=[free[6]], **options)
    assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[6])], "stop")


def test_a_reply_that_outgrows_its_masks_gets_more(load):
    llm = load("llada")
    first, longer = (llm.generate(PROMPT, max_tokens=most, gen_length=8) for most in (8, 20))
    assert len(longer.token_ids) == 20 and longer.token_ids[:8] == first.token_ids


SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "yz"]}, "b": {"type": "boolean"}}}
SCHEMA |= {"required": ["a", "b"], "additionalProperties": False}


@pytest.mark.parametrize("name", FAMILIES)
def test_structure_is_guaranteed_on_random_weights(load, name):
    llm, edits = load(name, chat=True), {"edit_threshold": 0.03} if name == "llada2" else {}
    for seed in range(2):
        options = {"seed": seed, "temperature": 0.8, "max_tokens": 96, "steps": 4, **edits}
        reply = llm.generate("Go", schema=SCHEMA, **options)
        assert reply.finish_reason == "stop" and reply.repairs and reply.parsed.keys() == {"a", "b"}
        assert re.fullmatch("[a-c]{9}-[0-9]", llm.generate("Go", regex="[a-c]{9}-[0-9]", **options).text)


@pytest.mark.parametrize("name", ["llada", "dream", "mdlm"])
def test_a_hole_is_masks_between_its_two_sides(load, name):
    llm, prefix, suffix = load(name, chat=True), "one, two, ", ", five"
    reply = llm.infill(prefix, suffix, length=1, temperature=0)
    before, after = llm.tokenize(prefix), llm.tokenize(suffix)
    logits = twin(name).logits([*before, MASK, *after])[len(before)]
    logits[[END, END + 1, END + 2, MASK]] = -torch.inf
    assert (reply.token_ids, reply.finish_reason) == ([int(logits.argmax())], "stop")
    assert llm.infill("", suffix, length=0).text == "" and len(llm.infill(prefix, "", length=5).token_ids) == 5
    text = llm.fill("a<|hole|>b<|hole|>c", length=2, seed=0).text
    assert text[0] + text[-1] == "ac" and "hole" not in text


def test_an_unsolved_hole_or_edit_changes_nothing(load):
    llm, text = load("sdar", chat=True), "x = 1\ny = <|hole|>\nz = 3\n"
    assert llm.edit(text, "Fix it", lines=1, max_tokens=4, seed=0).text == text
    assert llm.fill(text, max_tokens=4, seed=0).finish_reason == "length"


def test_decide_reads_each_label_from_its_mask(load):
    llm = load("dream", chat=True)
    answer = llm.decide("It rains.", {"wet": {"type": "choice", "instructions": "Wet?", "criteria": ["a", "b"]}})["wet"]
    assert sum(answer["probabilities"].values()) == pytest.approx(1) and llm.engine.stats.passes == 1


def test_nemotron_also_writes_token_by_token(load):
    ids = list(PROMPT)
    for _ in range(6):
        ids.append(int(twin("nemotron").logits(ids, len(ids))[-1, :MASK].argmax()))
    assert load("nemotron").generate(PROMPT, max_tokens=6, mode="causal").token_ids == ids[len(PROMPT) :]


@pytest.mark.parametrize(
    ("name", "call", "cause"),
    [
        ("llada", lambda llm: llm.generate("Hi", mode="causal"), "only by unmasking"),
        ("llada", lambda llm: llm.logits([1]), "without canvas_ids"),
        ("llada", lambda llm: llm.logits([1], [2], torch.zeros(1, VOCAB)), "self-conditioning"),
        ("llada", lambda llm: llm.generate("Hi", t_min=0.1), "t_min is for DiffusionGemma"),
        ("mdlm", lambda llm: llm.generate("Hi", reveal="euler"), "SEDD's scores"),
        ("mdlm", lambda llm: llm.generate([{"role": "system", "content": "a"}] * 2), "no chat format"),
        ("mdlm", lambda llm: llm.edit("a", "b"), "follows instructions"),
        ("sdar", lambda llm: llm.generate("Hi", block_length=8), "must be 4"),
        ("sdar", lambda llm: llm.generate("Hi", block_cache="dual"), "exact cache"),
        ("sdar", lambda llm: llm.infill("a", "b", length=2), "sees the text after"),
        ("nemotron", lambda llm: llm.decide("a", {}), "block by block"),
        ("nemotron", lambda llm: llm.generate("Hi", mode="verified"), "needs a drafter"),
    ],
)
def test_what_a_family_cannot_do_is_refused(load, name, call, cause):
    with pytest.raises(sfumato.SfumatoError, match=cause):
        call(load(name, chat=True))


def test_other_models_refuse_the_options_of_masks_and_masked_ones_a_drafter(load):
    with pytest.raises(sfumato.OptionError, match="block_length is for masked models"):
        sfumato.load("mini").generate("Hi", block_length=4)
    with pytest.raises(sfumato.OptionError, match="a drafter needs a causal model"):
        load("sdar", drafter="lookup")


def test_the_commands(folders, tmp_path, capsys):
    llada, sedd, trace = str(folders("llada", True)), str(folders("sedd", True)), str(tmp_path / "trace.jsonl")
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "response": "b"}\n')

    def output(*arguments):
        assert execute([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    flags = "--max-tokens", "12", "--block-length", "6", "--remasking", "entropy", "--block-cache", "dual"
    reply = output("run", "Hi", "--model", llada, "--trace", trace, *flags)
    assert (reply["mode"], reply["steps"]) == ("diffusion", 12)
    assert '"tokens_per_accepting_step": 1.0' in json.dumps(output("analyze", trace))
    scores = output("eval", "--data", str(rows), "--model", llada, "--mode", "all", "--max-tokens", "8")["results"]
    assert [one["mode"] for one in scores] == ["diffusion", "one-step"]
    assert len(output("compare", llada, sedd, "Hi", "--max-tokens", "4")["sides"]) == 2
    assert output("doctor", "--model", sedd)["ok"]
    assert execute(["run", "Hi", "--model", llada, "--reveal", "all"]) == 2 and "'quota'" in capsys.readouterr().err


def test_masks_are_drawn_as_masks(load):
    from sfumato.cli.render.canvas import Painter

    llm = load("llada", chat=True)
    draft = next(llm.stream("Hi", max_tokens=12, steps=4))
    *body, status = ("".join(part.text for part in row) for row in Painter(llm.detokenize).rows("", draft, None, 80, 9))
    assert "".join(body).count("▒") == 9 and "block 1 · step 1 · 3/12 revealed" in status
