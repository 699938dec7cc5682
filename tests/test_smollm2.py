"""Weights that someone else trained, through the whole engine on the native kernels, against transformers."""

import copy
import json
from dataclasses import replace

import jsonschema
import pytest
import torch

import sfumato
from sfumato.config import Masking
from sfumato.runners.model_runner import ModelRunner

TOKENS = 16
QUESTIONS = [
    "What is the capital of France?", "Why is the sky blue?", "Write a Python function that adds two numbers.",
    "Name three fruits.", "What is 12 times 12?", "Translate 'good morning' into German.", "¿Dónde está Madrid?",
    "你好\uff0c请介绍一下你自己。", "Reply with an emoji 🙂 and a word.", "Who wrote Hamlet?",
    "  Leading spaces,\ttabs\r\nand line ends.\n\n", "Give me a JSON object with a name and an age.",
]  # fmt: skip


def chat(*turns, system=None):
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return [{"role": "system", "content": system}, *messages] if system else messages


CONVERSATIONS = [
    *map(chat, QUESTIONS),
    chat("Describe the sea.", system="You are a pirate."),
    chat("What is a noun?", system="Answer in one sentence."),
    chat("My name is Ada.", "Nice to meet you, Ada.", "What is my name?"),
    chat("Name a colour.", "Red.", "Another?", "Green.", "One more?"),
    chat("What is 2 + 2?", "4", "And doubled?", system="You are a calculator."),
    chat("Fix this:\n```python\ndef f(x)\n    return x\n```"),
    chat("Summarise: " + "The river rose through the night, and by morning the lower town was under water. " * 8),
    chat("Count from 1 to 5.", "1, 2, 3, 4, 5.", "Go on."),
]


@pytest.fixture(scope="module")
def llm(smollm2):
    return sfumato.load(smollm2, device="cpu", dtype="float32", backend="cpu")


@pytest.fixture(scope="module")
def alone(llm):
    replies = []
    for messages in CONVERSATIONS:
        llm.engine.cache.reset()
        replies.append(llm.generate(messages, max_tokens=TOKENS))
    return replies


@pytest.fixture(scope="module")
def theirs(smollm2, alone):
    """Each prompt's ids, and transformers' logits along the prompt and our reply."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32).requires_grad_(False)
    prompts = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(CONVERSATIONS, add_generation_prompt=True)
    pairs = zip(prompts["input_ids"], alone, strict=True)
    return [(ids, model(torch.tensor([ids + reply.token_ids])).logits[0]) for ids, reply in pairs]


def test_greedy_replies_have_transformers_ids(llm, alone, theirs):
    """Each token is its likeliest after those before, which is what its own greedy loop would have written."""
    assert (len(alone), llm.fallbacks, alone[0].text) == (20, [], "The capital of France is Paris.")
    for messages, reply, (prompt, logits) in zip(CONVERSATIONS, alone, theirs, strict=True):
        assert llm.prompt_ids(messages) == prompt
        written = reply.token_ids + [2] * (reply.finish_reason == "stop")
        assert written == logits[len(prompt) - 1 :].argmax(-1).tolist()[: len(written)]


def test_causal_logits(llm, alone, theirs):
    prompt, logits = theirs[18]
    assert (llm.logits(prompt + alone[18].token_ids) - logits).abs().max() < 2e-3


def test_q8_0_stays_close_to_float32(smollm2, alone, theirs):
    packed, divergences = sfumato.load(smollm2, device="cpu", backend="cpu", quantize="q8_0"), []
    for reply, (prompt, logits) in zip(alone, theirs, strict=True):
        exact, rounded = logits.log_softmax(-1), packed.logits(prompt + reply.token_ids).log_softmax(-1)
        divergences.append((exact.exp() * (exact - rounded)).sum(-1))
    print(f"mean KL {torch.cat(divergences).mean():.4f}")
    assert 1e-5 < torch.cat(divergences).mean() < 0.02


def test_sixteen_requests_share_passes_and_equal_each_alone(llm, alone):
    llm.engine.cache.reset()
    passes = llm.engine.stats.passes
    replies = llm.generate_batch(CONVERSATIONS[:16], max_tokens=TOKENS)
    assert [(one.token_ids, one.confidence) for one in replies] == [(a.token_ids, a.confidence) for a in alone[:16]]
    assert llm.engine.stats.passes - passes < 2 * TOKENS


def test_a_cached_second_turn_equals_a_cold_one(llm):
    first = llm.generate(QUESTIONS[0])
    messages = chat(QUESTIONS[0], first.text, "And of Italy?")
    warm = llm.generate(messages, max_tokens=TOKENS)
    llm.engine.cache.reset()
    cold = llm.generate(messages, max_tokens=TOKENS)
    assert warm.usage.cached_tokens >= first.usage.prompt_tokens + len(first.token_ids) and not cold.usage.cached_tokens
    assert (warm.token_ids, warm.confidence) == (cold.token_ids, cold.confidence) and "Rome" in warm.text


def test_a_schema(llm):
    fields = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": ["name", "age"]}
    answer = json.loads(llm.generate("Extract the name and age: Ines Barlow is 34.", schema=schema).text)
    jsonschema.validate(answer, schema)
    assert answer["age"] == 34


def test_what_needs_a_canvas_is_refused_in_one_line(llm):
    for call in (
        lambda: llm.generate("Hi", mode="diffusion"),
        lambda: llm.stream("Hi", mode="verified"),
        lambda: llm.generate("Hi", steps=4),
        lambda: llm.infill("a", "b"),
        lambda: llm.fill("a<|hole|>"),
        lambda: llm.edit("a", "Make it b"),
        lambda: llm.decide("a", {"q": "Is it?"}),
        lambda: llm.logits([1], [2]),
    ):
        with pytest.raises(
            sfumato.OptionError, match=r"\A[^\n]+ needs a canvas( or a drafter)?, and this model has none[^\n]+\Z"
        ):
            call()


def test_blocks_of_one_and_dreams_shift_make_the_masked_decoder_greedy(llm, alone):
    model = copy.copy(llm.engine.runner.model)
    model.config = replace(model.config, masking=Masking(3, "block", 1, shift=True))
    masked = sfumato.LLM(ModelRunner(model, 512), llm.processor.chat_format, sfumato.SamplingParams(), frozenset({2}))
    replies = masked.generate_batch(CONVERSATIONS[:4] + CONVERSATIONS[14:16], max_tokens=TOKENS)
    assert (replies[0].mode, replies[0].steps, replies[0].text) == ("diffusion", 8, "The capital of France is Paris.")
    assert [one.token_ids for one in replies] == [one.token_ids for one in alone[:4] + alone[14:16]]


def test_greedy_on_mlx(smollm2, theirs, alone):
    """One prompt, since MLX's CPU kernels are slow."""
    pytest.importorskip("mlx.core", exc_type=ImportError)
    reply = (llm := sfumato.load(smollm2, dtype="float32", backend="mlx")).generate(CONVERSATIONS[0], max_tokens=TOKENS)
    prompt, logits = theirs[0]
    assert llm.backend == "mlx" and [*reply.token_ids, 2] == logits[len(prompt) - 1 :].argmax(-1).tolist()
