"""`sfumato serve`, as its clients see it on loopback. The two sides of each comparison take turns.

python benchmarks/server.py           all four parts
python benchmarks/server.py overhead  a request through the server, against the same one through the library
python benchmarks/server.py load      diffusion against causal mode at 1, 4 and 16 clients, on tasks that mini knows
python benchmarks/server.py cache     a long conversation's next turn, cached against cold, at the real width
python benchmarks/server.py width     a step against a causal pass at 1, 4 and 16 clients, at the real width

The last two use a fifth of the real model: 6 of its 30 layers and a fifth of its vocabulary, so that the head keeps
its share of a step. Its weights are random, in Q4_K_M's mix, and take 3.5 GB in the temporary folder.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from random_gguf import write_random
from served import answer, served

import sfumato
from sfumato.bench.synthetic import real_shape
from sfumato.checkpoint import MINI

CHAT, MODES = "/v1/chat/completions", ("diffusion", "causal")
NAMES = ("Ines Barlow", "Omar Lind", "Mei Costa", "Paul Okafor")
TASKS = {
    "counting": lambda rng: f"Count from {(start := rng.randint(1, 100))} to {start + 80}",
    "extraction": lambda rng: f"Extract JSON: {rng.choice(NAMES)}, {rng.randint(18, 90)}, lives in Porto.",
}
REPLY_LENGTHS = (32, 16, 4)


def user(text):
    return {"role": "user", "content": text}


def timed(call, *args, **keywords):
    began = time.perf_counter()
    result = call(*args, **keywords)
    return time.perf_counter() - began, result


def in_turns(rounds, sides):
    """Each side's results. Who goes first changes with each round."""
    results = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
    return results


def medians(rows):
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def table(*headings):
    print("\n|", " | ".join(headings), "|\n|" + "---|" * len(headings))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def together(server, clients, path, bodies):
    """Each client sends its next request when the last is answered. Returns the wall time, and each time and answer."""

    def client(own):
        with server.connect() as connection:
            return [timed(answer, connection, path, body) for body in own]

    with ThreadPoolExecutor(clients) as pool:
        seconds, results = timed(lambda: list(pool.map(client, [bodies[at::clients] for at in range(clients)])))
    return seconds, [(took, json.loads(data)) for own in results for took, data in own]


def overhead(server, options):
    """One causal token on a cached prompt: the least work that goes all the way through the engine.

    Each side has one thread, since the idle threads of one would spin on the cores that the other needs.
    """
    llm, own = sfumato.load(options.model, threads=1), {"sfumato": {"mode": "causal"}, "seed": 1}
    history = [user("Count from 1 to 3"), {"role": "assistant", "content": "1, 2, 3"}] * 40
    cases = [(CHAT, [], False), (CHAT, [], True), (CHAT, history, False)]
    cases += [(path, [], stream) for path in ("/v1/messages", "/v1/responses") for stream in (False, True)]
    table("Route", "Messages", "Streamed", "Server, ms", "Library, ms", "Added, ms", "Added to 9 in 10, ms")
    with server.connect() as connection:
        for path, earlier, stream in cases:
            messages = [*earlier, user("Hi")]
            keys = ("input", "max_output_tokens") if path == "/v1/responses" else ("messages", "max_tokens")
            body = dict(zip(keys, (messages, 1), strict=True)) | own | {"stream": stream}
            sides = {
                "server": partial(timed, answer, connection, path, body),
                "library": partial(timed, llm.generate, messages, max_tokens=1, mode="causal", seed=1),
            }
            runs = in_turns(50 * options.rounds, sides).values()
            pairs = [(1000 * ours, 1000 * bare) for (ours, _), (bare, _) in zip(*runs, strict=True)][5:]
            added = statistics.quantiles([ours - bare for ours, bare in pairs], n=10)
            figures = (f"{figure:.2f}" for figure in (*medians(pairs), added[4], added[8]))
            row(f"`{path}`", len(messages), "yes" if stream else "no", *figures)


def load(server, options):
    """Both modes get the same prompts, already cached. A reply that is cut short still costs a whole canvas."""

    def run(mode, clients, prompts):
        seconds, results = together(server, clients, CHAT, [one | {"sfumato": {"mode": mode}} for one in prompts])
        tokens = [reply["usage"]["completion_tokens"] for _, reply in results]
        steps, waits = [reply["sfumato"]["steps"] for _, reply in results], [1000 * took for took, _ in results]
        return sum(tokens) / seconds, statistics.median(waits), max(waits), *map(statistics.mean, (tokens, steps))

    print("\nPairs are diffusion; causal.")
    table("Task", "Clients", "Tokens a reply", "Steps", "Tokens/s", "Times faster", "Median wait, ms", "Longest, ms")
    for task, most in [*((task, None) for task in TASKS), *(("counting", most) for most in REPLY_LENGTHS)]:
        for clients in options.clients:
            rng, seeds = random.Random(0), range(max(clients, 2))
            prompts = [{"messages": [user(TASKS[task](rng))], "seed": seed, "max_tokens": most} for seed in seeds]
            together(server, 1, CHAT, [one | {"n_predict": 0} for one in prompts])
            runs = in_turns(options.rounds, {mode: partial(run, mode, clients, prompts) for mode in MODES})
            ours, causal = map(medians, runs.values())
            rate, median, longest, tokens, _ = (f"{a:,.0f}; {b:,.0f}" for a, b in zip(ours, causal, strict=True))
            name = f"{task}, cut at {most}" if most else task
            row(name, clients, tokens, f"{ours[4]:.1f}", rate, f"{ours[0] / causal[0]:.2f}", median, longest)


def cache(server, options):
    """With one step, what the server reports as `predicted_ms` is that step."""
    rng, turns = random.Random(0), {"cold": [], "cached": []}
    table("Turn", "Prompt", "Cached", "The first step begins, s", "It ends, s")
    with server.connect() as connection:

        def words(tokens):
            text = " ".join(rng.randbytes(3).hex() for _ in range(tokens))
            count = len(json.loads(answer(connection, "/tokenize", {"content": text}))["tokens"])
            return text[: len(text) * tokens // count]

        for _ in range(options.rounds):
            messages = [user(words(options.tokens))]
            for results in turns.values():
                body = {"messages": messages, "max_tokens": 1, "sfumato": {"steps": 1, "allow_empty": True}}
                seconds, data = timed(answer, connection, CHAT, body)
                timings = json.loads(data)["timings"]
                counts = timings["prompt_n"] + timings["cache_n"], timings["cache_n"]
                results.append((*counts, seconds - timings["predicted_ms"] / 1000, seconds))
                messages = [*messages, {"role": "assistant", "content": words(32)}, user(words(64))]
    cold, cached = map(medians, turns.values())
    for name, (prompt, hit, begins, ends) in zip(turns, (cold, cached), strict=True):
        row(name, f"{prompt:,.0f}", f"{hit:,.0f}", f"{begins:.2f}", f"{ends:.2f}")
    row("Times sooner", "", "", f"{cold[2] / cached[2]:.1f}", f"{cold[3] / cached[3]:.1f}")


def width(server, options):
    """Random weights never settle, so this finds how many steps a canvas may take before causal mode is faster."""
    rng, config, tokens = random.Random(0), fraction(options.layers), 8
    table("Clients", "A step for each, s", "A token for each, s", "Causal tokens/s", "Steps at which a canvas ties")
    for clients in options.clients:

        def run(mode, clients=clients):
            # Token ids, each client's own: alike ones would share their experts.
            prompts = [{"prompt": [2, rng.randrange(2000, config.vocab)]} for _ in range(clients)]
            settings = {"max_tokens": tokens, "sfumato": {"mode": mode, "steps": 1, "lookup": False}}
            seconds, results = together(server, clients, "/v1/completions", [one | settings for one in prompts])
            return seconds / statistics.mean(reply["sfumato"]["forward_passes"] for _, reply in results)

        runs = in_turns(options.rounds, {mode: partial(run, mode) for mode in MODES})
        step, token = map(statistics.median, runs.values())
        ties = config.short_canvases[0] * token / step  # so short a reply gets the shortest canvas
        row(clients, f"{step:.2f}", f"{token:.3f}", f"{clients / token:.1f}", f"{ties:.1f}")


def fraction(layers):
    config = real_shape(layers)
    return replace(config, vocab=config.vocab * layers // 30 // 256 * 256)


def main():
    lone, small, wide = {"overhead": overhead}, {"load": load}, {"cache": cache, "width": width}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(lone | small | wide))
    parser.add_argument("--model", default="mini", help="for overhead and load")
    parser.add_argument("--layers", type=int, choices=range(1, 31), default=6, metavar="N", help="for cache and width")
    parser.add_argument("--tokens", type=int, default=8000, help="in the long conversation")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, 16], metavar="N")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(lone | small | wide):
        parser.error(f"there is no part {min(unknown)!r}")
    print(f"{torch.get_num_threads()} threads; torch {torch.__version__}")
    for group in (lone, small, wide):
        if not (parts := [part for name, part in group.items() if name in (options.parts or group)]):
            continue
        with ExitStack() as stack:
            model = ["--model", options.model, *["--threads", 1] * (group is lone)]
            if group is wide:
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "random.gguf")
                write_random(path, fraction(options.layers), "q4_k_m", MINI / "tokenizer.json")
                model = ["--model", path, "--context", options.tokens + 1024]
            server = stack.enter_context(served(*model, "--parallel", 16))
            together(server, 1, CHAT, [{"messages": [user("Hi")], "max_tokens": 1, "sfumato": {"steps": 1}}])
            for part in parts:
                part(server, options)


if __name__ == "__main__":
    main()
