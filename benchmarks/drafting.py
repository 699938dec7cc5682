"""Drafters against plain decoding on a CPU, in turns: `python benchmarks/drafting.py [--drafter dflash]`.

Gemma 4 26B-A4B and its drafter have their real shapes and random weights. The drafter runs and is paid for, but a script
replaces what it says: right as often as is published for the assistant, or never.
"""

import argparse
import itertools
import statistics
from dataclasses import replace

import torch

from sfumato.bench.shapes import GEMMA4, assistant_for, dflash_for
from sfumato.bench.synthetic import REAL_EXPERTS_HIT, FixedRouting, synthetic_model
from sfumato.llm import LLM
from sfumato.ops.cpu import CpuOps
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner

# The share of drafts that hold up to each token. The first four are published, and make 3.1 tokens a pass.
SURVIVAL = [0.84, 0.60, 0.39, *(0.27 * 0.69**n for n in range(12))]
# The work of the releases' sampling, but so cold that the random model repeats its last token, which the script knows.
SAMPLING = SamplingParams(temperature=0.05, top_k=64, top_p=0.95, lookup=False)
DRAFTERS = {"assistant": assistant_for, "dflash": dflash_for}


class Scripted:
    def __init__(self, model, drafter, prompt, tokens):
        """Without a drafter, it decodes plainly."""
        if drafter:
            drafter.bind(model)
        runner = ModelRunner(model, prompt + tokens + 1, drafter=drafter)
        self.llm, self.tokens, self.real = LLM(runner, None, SAMPLING, frozenset()), tokens, runner.propose
        self.prompt = torch.randint(model.config.vocab, (prompt,), generator=torch.Generator().manual_seed(0)).tolist()
        runner.propose = self.propose

    def propose(self, tables, tokens, hidden, count):
        self.real(tables, tokens, hidden, count)
        chance = next(self.chances)
        return [[tokens[0] ^ (chance >= share) for share in SURVIVAL[:count]]]

    def reply(self, right=True):
        self.chances = (n * 0.618034 % 1 if right else 1 for n in itertools.count(1))  # which spread evenly
        return self.llm.generate(self.prompt, max_tokens=self.tokens, seed=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drafter", choices=DRAFTERS, nargs="+", default=["assistant"])
    parser.add_argument("--experts", type=int, default=REAL_EXPERTS_HIT, help="with 128, a draft's rows share none")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    config = replace(GEMMA4["26B-A4B"], is_sliding=GEMMA4["26B-A4B"].is_sliding[-options.layers :])
    model = synthetic_model(config, CpuOps(torch.device("cpu"), torch.float32, config.eps, half_cache=True), "q4_k_m")
    FixedRouting(model, options.experts)
    plain, sides = Scripted(model, None, 256, options.tokens), {}
    for name in options.drafter:
        one = Scripted(model, synthetic_model(DRAFTERS[name](config), model.ops, "q8_0"), 256, options.tokens)
        sides |= {f"{name}, published acceptance": (one, True), f"{name}, never right": (one, False)}
    rates = {name: [] for name in sides}
    before = plain.reply().timings.tokens_per_second
    for _ in range(options.rounds):
        for name, (side, right) in sides.items():
            reply, after = side.reply(right), plain.reply().timings.tokens_per_second
            rates[name].append(reply.timings.tokens_per_second / statistics.mean((before, after)))
            print(
                f"  {name}: {reply.timings.tokens_per_second:.2f} tokens/s between {before:.2f} and {after:.2f}; "
                f"{options.tokens / reply.forward_passes:.2f} a pass; {reply.accepted_tokens} of {reply.drafted_tokens} held",
                flush=True,
            )
            before = after
    for name, ratios in rates.items():
        print(f"{name}: {statistics.median(ratios):.2f}x ({' '.join(f'{one:.2f}' for one in ratios)})")


if __name__ == "__main__":
    main()
