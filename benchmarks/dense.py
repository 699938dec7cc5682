"""sfumato against llama.cpp on a CPU, on the same GGUF files of a dense model.

python benchmarks/dense.py speed llama.cpp/build/bin model.gguf ...
python benchmarks/dense.py perplexity llama.cpp/build/bin model.gguf ... --text file.txt

The folder holds llama-bench and llama-perplexity. llama.cpp's convert_hf_to_gguf.py and llama-quantize make the files.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import sfumato

PROMPT, TOKENS, WINDOW = 512, 64, 512


def our_speeds(llm, seed):
    """Tokens a second, around whole calls of `generate`: the scheduler and the sampler count."""
    vocab, draw = llm.engine.runner.config.vocab, random.Random(seed)

    def rate(prompt, tokens):
        # Fresh ids, so that nothing is cached. A reply that stops early is drawn again.
        while True:
            ids, start = draw.choices(range(vocab // 100, vocab), k=prompt), time.perf_counter()
            reply = llm.generate(ids, max_tokens=tokens, temperature=0, lookup=False)
            if len(reply.token_ids) == tokens:
                return max(prompt, tokens) / (time.perf_counter() - start)

    return rate(PROMPT, 1), rate(1, TOKENS)


def their_speeds(options, path):
    """llama-bench warms up first, and does not sample. Each figure is the better of flash attention off and on."""
    sizes = ["-p", str(PROMPT), "-n", str(TOKENS), "-t", str(options.threads), "-fa", "0,1", "-r", "1"]
    command = [options.programs / "llama-bench", "-m", path, *sizes, "-o", "json"]
    runs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return tuple(max(run["avg_ts"] for run in runs if run[size]) for size in ("n_prompt", "n_gen"))


def speed(options, path, llm):
    our_speeds(llm, 0)
    rounds = [(our_speeds(llm, seed), their_speeds(options, path)) for seed in range(1, options.rounds + 1)]
    for n, what in enumerate((f"prefill of {PROMPT}", f"{TOKENS} single tokens")):
        ours, theirs = (statistics.median(each[side][n] for each in rounds) for side in (0, 1))
        ratios = " ".join(f"{mine[n] / other[n]:.2f}" for mine, other in rounds)
        print(f"  {what:17} sfumato {ours:6.1f}, llama.cpp {theirs:6.1f} tokens/s: {ours / theirs:.2f}x ({ratios})")


def perplexity(options, path, llm):
    """As llama-perplexity scores it: the second half of each window, for a model that adds no BOS."""
    command = [options.programs / "llama-perplexity", "-m", path, "-f", options.text, "--no-escape"]
    command += ["-c", str(WINDOW), "--chunks", str(options.windows), "-t", str(options.threads)]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", log)[1])
    ids, losses = torch.tensor(llm.tokenize(options.text.read_text().removesuffix("\n"))), []
    for window in ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)[: options.windows]:
        losses.append(F.cross_entropy(llm.logits(window.tolist())[WINDOW // 2 : -1], window[WINDOW // 2 + 1 :]))
    ours = torch.stack(losses).mean().exp().item()
    print(f"  {len(losses)} windows: sfumato {ours:.4f}, llama.cpp {theirs:.4f}: {ours / theirs - 1:+.2%}")


def main():
    modes = {"speed": speed, "perplexity": perplexity}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("programs", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--windows", type=int, default=12, help="the most to score")
    options = parser.parse_args()
    for path in options.files:
        print(f"{path.name}, {options.threads} threads", flush=True)
        modes[options.mode](options, path, sfumato.load(path, "cpu", backend="cpu", threads=options.threads))


if __name__ == "__main__":
    main()
