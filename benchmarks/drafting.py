"""Drafters against plain decoding on a CPU, in turns: `python benchmarks/drafting.py [--drafter dflash]`.

Gemma 4 26B-A4B and its drafter have their real shapes and random weights. The drafter runs and is paid for, but a
script replaces what it says: right as often as is published for the assistant, or never.
"""

import argparse
import itertools
import statistics
import time

import torch

from sfumato.bench.shapes import GEMMA4, assistant_for, dflash_for
from sfumato.bench.synthetic import REAL_EXPERTS_HIT, FixedRouting, synthetic_model
from sfumato.llm import LLM
from sfumato.ops.cpu import CpuOps
from sfumato.outputs import Finished
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner

# The share of drafts that hold up to each token. The first four are published, and make 3.1 tokens a pass.
SURVIVAL = [0.84, 0.60, 0.39, *(0.27 * 0.69**n for n in range(12))]
# The work of the releases' sampling, but so cold that the random model repeats its last token, which the script knows.
SAMPLING = SamplingParams(temperature=0.05, top_k=64, top_p=0.95, lookup=False)
DRAFTERS = {"assistant": assistant_for, "dflash": dflash_for}


class Scripted:
    def __init__(self, model, drafter, prompt, tokens, right=True):
        """Without a drafter, it decodes plainly."""
        runner = ModelRunner(model, prompt + tokens + 1, drafter=drafter)
        self.llm, self.tokens, self.real = LLM(runner, None, SAMPLING, frozenset()), tokens, runner.propose
        self.prompt = torch.randint(model.config.vocab, (prompt,), generator=torch.Generator().manual_seed(0)).tolist()
        self.chances = (n * 0.618034 % 1 if right else 1 for n in itertools.count(1))  # which spread evenly
        runner.propose = self.propose

    def propose(self, tables, tokens, hidden, count):
        self.real(tables, tokens, hidden, count)
        chance = next(self.chances)
        return [[tokens[0] ^ (chance >= share) for share in SURVIVAL[:count]]]

    def stream(self):
        return self.llm.stream(self.prompt, max_tokens=self.tokens, seed=0)


def race(sides):
    """Seconds after the first token, and the replies. The one that is behind goes next, so drift slows all alike."""
    streams = {name: side.stream() for name, side in sides.items()}
    written = {name: len(next(stream).token_ids) for name, stream in streams.items()}
    seconds, replies = dict.fromkeys(sides, 0.0), {}
    while written:
        name, began = min(written, key=written.get), time.perf_counter()
        event = next(streams[name])
        seconds[name] += time.perf_counter() - began
        if isinstance(event, Finished):
            replies[name], _ = event.reply, written.pop(name)
            streams[name].close()
        else:
            written[name] += len(event.token_ids)
    return seconds, replies


def bound_drafter(name, model, packing):
    drafter = synthetic_model(DRAFTERS[name](model.config), model.ops, packing)
    drafter.bind(model)
    return drafter


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafter", choices=DRAFTERS, nargs="+", default=["assistant"])
    parser.add_argument("--experts", type=int, default=REAL_EXPERTS_HIT, help="with 128, a draft's rows share none")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    config = GEMMA4["26B-A4B"]
    model = synthetic_model(config, CpuOps(torch.device("cpu"), torch.float32, config.eps, half_cache=True), "q4_k_m")
    FixedRouting(model, options.experts)
    sides = {"plain": Scripted(model, None, 256, options.tokens)}
    for name in options.drafter:
        drafter = bound_drafter(name, model, "q8_0")
        for label, right in (("published acceptance", True), ("never right", False)):
            sides[f"{name}, {label}"] = Scripted(model, drafter, 256, options.tokens, right)
    rounds = [race(sides) for _ in range(options.rounds)]
    for name in sides:
        ratios = [seconds["plain"] / seconds[name] for seconds, _ in rounds]
        rate, last = statistics.median((options.tokens - 1) / one[0][name] for one in rounds), rounds[-1][1][name]
        print(
            f"{name}: {statistics.median(ratios):.2f}x ({' '.join(f'{one:.2f}' for one in ratios)}), "
            f"{rate:.1f} tokens/s; {options.tokens / last.forward_passes:.2f} a pass, "
            f"{last.accepted_tokens} of {last.drafted_tokens} held"
        )


if __name__ == "__main__":
    main()
