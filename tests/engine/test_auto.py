"""Which mode a request gets. The real shape's weights are on the meta device, since only their sizes are read."""

import math
from types import SimpleNamespace

import pytest
import torch
from tiny import tiny_tokenizer

import sfumato
from sfumato import text
from sfumato.bench.synthetic import real_shape
from sfumato.decoding.auto import CHAT, HOLE, STRUCTURED, default_mode, edit_of, quicker_mode
from sfumato.decoding.cost import PassCost
from sfumato.editing.infill import Filler
from sfumato.engine import InputProcessor
from sfumato.models import DiffusionGemma, slots
from sfumato.ops.cpu import CpuOps
from sfumato.params import SamplingParams
from sfumato.quant import Blocks

CPU = torch.device("cpu")


@pytest.fixture
def runner():
    config = real_shape()
    ops = CpuOps(CPU, torch.float32, config.eps)
    ops.instructions = "avx512"
    with torch.device("meta"):
        model = DiffusionGemma(config, ops)
        for slot in filter(lambda slot: slot.role, slots(config)):
            blocks = torch.empty(*slot.shape[:-1], slot.shape[-1] // 32, 18, dtype=torch.uint8)
            model.set_weight(slot.name, Blocks("q4_0", blocks))
    return SimpleNamespace(model=model, config=config, device=CPU, context=8192, drafter=None, images=None)


@pytest.fixture
def processor(runner):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    chat_format = text.chat_format_for(text.Tokenizer(tiny_tokenizer()), None)
    yield InputProcessor(runner, chat_format, SamplingParams(), frozenset({1}))
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("options", "mode"),
    [
        ({}, "causal"), ({"mode": "auto"}, "causal"), ({"max_tokens": 16}, "causal"), ({"choices": ["a"]}, "causal"),
        ({"mode": "diffusion"}, "diffusion"), ({"mode": "verified"}, "verified"), ({"pins": {9: 7}}, "diffusion"),
        ({"steps": 9}, "diffusion"), ({"mode": "auto", "t_min": 0.5}, "diffusion"),
    ],
)  # fmt: skip
def test_the_mode_on_few_cores(processor, options, mode):
    assert processor.request("Hello", SamplingParams(**options)).params.mode == mode


def test_slots_get_a_canvas_and_other_holes_need_none(processor):
    assert Filler(processor, SamplingParams()).params.mode == "causal"
    assert Filler(processor, SamplingParams(), length=3).params.mode == "diffusion"


def test_more_cores_bring_diffusion_first_where_it_takes_few_steps(runner):
    def threads_needed(forecast, most=8192):
        wins = (n for n in range(1, 65) if quicker_mode(runner, forecast, most, n) == "diffusion")
        return next(wins, math.inf)

    assert 2 < threads_needed(STRUCTURED) < min(64, threads_needed(CHAT))
    assert threads_needed(CHAT, 16) == threads_needed(HOLE) == math.inf
    assert threads_needed(edit_of(200)) > threads_needed(STRUCTURED)  # prompt lookup copies quickly


def test_rows_share_the_reading_of_weights(runner):
    seconds = PassCost(runner.model, threads=2).seconds
    assert seconds(1) < seconds(2) < 1.6 * seconds(1) and 20 < seconds(256) / seconds(1) < 80


def test_a_gpu_or_an_adapter_gets_diffusion(runner):
    assert default_mode(runner) == "auto"
    assert default_mode(SimpleNamespace(**vars(runner) | {"device": torch.device("cuda")})) == "diffusion"
    runner.model.has_adapter = True
    assert default_mode(runner) == "diffusion"


def test_a_small_card_writes_short_replies_token_by_token(runner):
    runner.device = runner.model.ops.device = torch.device("cuda")
    runner.model.ops.capturable, runner.model.expert_cache = True, SimpleNamespace(host_share=45 / 128)
    assert default_mode(runner) == "auto"
    assert [quicker_mode(runner, CHAT, most) for most in (16, 8192)] == ["causal", "diffusion"]
    seconds = PassCost(runner.model).seconds
    assert seconds(5) == seconds(8) and seconds(256) > 0.1  # padding and the bus both count


def test_mini_gets_diffusion_and_the_reply_names_its_mode():
    llm = sfumato.load("mini")
    modes = [llm.generate("Count from 3 to 9", 2, mode=mode).mode for mode in (None, "auto", "causal", "verified")]
    assert modes == ["diffusion", "diffusion", "causal", "verified"]
