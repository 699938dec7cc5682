"""A scripted denoiser: the network is replaced, and everything around it is real.

That is the scheduler, the cache's pages, the sampler, the grammar and the parser, in every mode and in batches.
"""

import re
import time

import torch
from tiny import MARKERS, VOCAB, tiny_tokenizer

from sfumato import text
from sfumato.llm import LLM
from sfumato.models import DiffusionGemma
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention
from sfumato.ops import Ops
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner

THOUGHT = "<|channel>thought\n<channel|>"  # how the released model opens a reply when it is not to think
_IDS = {spelling: token for token, spelling in MARKERS.items()}
_MARKER = re.compile("(" + "|".join(map(re.escape, _IDS)) + ")")
_SURE = 30.0


def scripted_llm(script, canvas=32, context=4096, slots=4, delay=0.0, graphs=False, short=False):
    """A model that is sure of `script`, and then of <eos>. A token is a byte.

    `script` is the reply, or a function from the prompt to the reply. Both are text in which markers are spelled out,
    as in `<|tool_call>call:f{a:<|"|>b<|"|>}<tool_call|><|tool_response>`. The reply counts from its first position, so
    it must repeat any pins. Where a rule refuses a token, the others tie. Each pass takes `delay` seconds.
    It may be a function of the tokens that the reply has so far.
    With `short`, it takes shorter canvases as the fast back ends do.
    """
    kinds = {"sliding": gemma_attention(1, 1, 2, 1e4, window=128), "full": gemma_attention(1, 1, 2, 1e6)}
    config = DiffusionGemmaConfig(
        VOCAB, 2, 2, 1, 1, 2, is_sliding=(True, False), canvas=canvas, max_context=context, **kinds
    )
    tokenizer = text.Tokenizer(tiny_tokenizer())
    model = Script(config, tokenizer, script if callable(script) else lambda _: script, delay)
    model.ops.capturable, model.ops.shortens_canvases = graphs, short
    runner = ModelRunner(model, context, slots=slots)
    model.watch(runner)
    return LLM(runner, text.chat_format_for(tokenizer, None), SamplingParams(), frozenset({1, 106, 50}))


class Script(DiffusionGemma):
    """A hidden state is the token that its row predicts."""

    def __init__(self, config, tokenizer, answer, delay):
        super().__init__(config, Ops(torch.device("cpu"), torch.float32, config.eps))
        self.tokenizer, self.answer, self.replies = tokenizer, answer, {}
        self.delay = delay if callable(delay) else lambda _: delay
        self.set_weight("embedding", torch.zeros(VOCAB, 2))
        self.ops.logits = lambda hidden, *_: _SURE * (hidden[:, :1] == torch.arange(VOCAB)) + 0 * hidden[:, :1]

    def watch(self, runner):
        prepare = runner.prepare

        def note(tables, rows):
            self.tables = tables
            return prepare(tables, rows)

        runner.prepare = note

    def prefill(self, ids, starts, kv):
        time.sleep(self.delay(0))

    def denoise(self, ids, expected, starts, kv):
        return self._rows([(table.ids, len(table.ids)) for table in self.tables], ids.shape[1])

    def encode(self, ids, starts, kv):
        pairs = zip(self.tables, ids.tolist(), strict=True)
        return self._rows([(table.ids + new[:1], len(table.ids) + 1) for table, new in pairs], ids.shape[1])

    def _rows(self, requests, count):
        time.sleep(self.delay(max(position - _reply_start(known) for known, position in requests)))
        tokens = []
        for known, position in requests:
            prompt = known[: _reply_start(known)]
            tokens += (self._reply(prompt)[position - len(prompt) :] + [1] * count)[:count]
        return torch.tensor(tokens, dtype=torch.float32)[:, None].repeat(1, 2)

    def _reply(self, prompt):
        key = hash(tuple(prompt))
        if key not in self.replies:
            if len(self.replies) > 64:
                self.replies.clear()
            parts = _MARKER.split(self.answer(self.tokenizer.decode(prompt)))
            self.replies[key] = [i for p in parts for i in ([_IDS[p]] if p in _IDS else self.tokenizer.encode(p))]
        return self.replies[key]


def _reply_start(ids):
    """After the last heading or tool result. So a script repeats a thought that the prompt opens after a result."""
    for at in reversed(range(len(ids))):
        if ids[at] == _IDS["<|turn>"]:
            return at + 1 + len("model\n")
        if ids[at] == _IDS["<tool_response|>"]:
            return at + 1
    raise ValueError("the scripted denoiser needs a prompt in the chat format")
