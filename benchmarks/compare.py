"""This checkout against another, at the real width, on one random Q4_K_M file. Both must have their C++ built.

python benchmarks/compare.py ../other step flat short default token
python benchmarks/compare.py ../other prefill --layers 30 --apart

Each side runs in its own process, through the public API alone, and they take turns. The routers reach 84 experts.
"""

import argparse
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

CHAT_STEPS = 15  # for a canvas, as published: random weights never settle


def measures(llm):
    draw = random.Random(0)
    prompt = draw.choices(range(1000, 200_000), k=256)

    def reply(**options):
        return llm.generate(prompt, seed=1, **options)

    def steps(count, max_tokens=256, **options):
        timings = reply(mode="diffusion", steps=count, max_tokens=max_tokens, confidence_threshold=0, **options).timings
        return timings.total - timings.prefill

    def default():
        """A version that would use a canvas is given the published number of steps."""
        if not hasattr(reply(max_tokens=1, mode="causal"), "mode"):
            return steps(CHAT_STEPS, 16)
        written = reply(max_tokens=16, temperature=50, lookup=False)
        assert (written.mode, len(written.token_ids)) == ("causal", 16)
        return written.timings.total - written.timings.prefill

    def token():
        written = reply(mode="causal", max_tokens=33, temperature=50)  # so hot that nothing repeats
        return (written.timings.total - written.timings.first_token) / (len(written.token_ids) - 1)

    def prefill():
        return llm.generate(draw.choices(range(1000, 200_000), k=4096), mode="causal", max_tokens=1).timings.prefill

    steps(1)
    return {
        "step": lambda: steps(2) / 2,
        "flat": lambda: steps(1, t_min=100, t_max=100),
        "short": lambda: steps(4, 16),
        "default": default,
        "token": token,
        "prefill": prefill,
        "GiB": lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def work(path, instructions):
    import sfumato
    from sfumato.ops.cpu.extension import native

    if instructions:
        native.INSTRUCTION_SETS.insert(0, instructions)
    with warnings.catch_warnings(action="ignore"):  # it has no tokenizer
        timers = measures(sfumato.load(path, "cpu", backend="cpu", context=4608))
    for name in sys.stdin:
        print(timers[name.strip()](), flush=True)


def write_file(path, layers, architecture="diffusion-gemma"):
    from llama import skewed
    from random_gguf import write_random

    from sfumato.bench.synthetic import REAL_EXPERTS_HIT, real_shape

    def change(name, weight):
        return skewed(weight, REAL_EXPERTS_HIT) if name.endswith("router.proj.weight") else weight

    if not path.exists():
        write_random(path, real_shape(layers), "q4_k_m", architecture=architecture, change=change)
    return path


def compare(options, path):
    roots, names = [options.other.resolve(), Path(__file__).parents[1]], [*options.measures, "GiB"]
    workers, times = {}, {name: ([], []) for name in names}

    def ask(side, name):
        if side not in workers:
            command = [sys.executable, __file__, "--worker", path, options.instructions]
            environment = os.environ | {"PYTHONPATH": str(roots[side] / "src")}
            workers[side] = subprocess.Popen(command, stdin=-1, stdout=-1, text=True, bufsize=1, env=environment)
        workers[side].stdin.write(f"{name}\n")
        times[name][side].append(float(workers[side].stdout.readline()))

    for turn in range(options.rounds):
        for batch in [names] if options.apart else [[name] for name in names]:
            for side in (0, 1) if turn % 2 else (1, 0):
                for name in batch:
                    ask(side, name)
                if options.apart:
                    workers.pop(side).communicate()
    for worker in workers.values():
        worker.communicate()
    for name, sides in times.items():
        other, ours = map(statistics.median, sides)
        pairs = " ".join(f"{a / b:.2f}" for a, b in zip(*sides, strict=True))
        print(f"{name:8} other {other:7.3f}  this {ours:7.3f}  {other / ours:5.2f}x  ({pairs})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("measures", nargs="+", choices=["step", "flat", "short", "default", "token", "prefill"])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--instructions", default="", help="an instruction set, in place of the fastest")
    parser.add_argument("--apart", action="store_true", help="alternate whole processes, where two do not fit")
    parser.add_argument("--folder", type=Path, help="where to keep the file for the next run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(options, write_file((options.folder or Path(folder)) / f"{options.layers}.gguf", options.layers))


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--worker"] else main()
