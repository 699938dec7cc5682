"""`sfumato batch` against `generate_batch`, in alternating runs; and its peak memory as the file grows."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import sfumato
from sfumato.batch.jobs import JobReader
from sfumato.cli import main
from sfumato.cli.options import ModelOptions


def written(path, rows):
    with path.open("w") as file:
        for n in range(rows):
            print(json.dumps({"id": f"row-{n}", "prompt": f"Count from {n % 150} to {n % 150 + 5}."}), file=file)
    return path


def speed(folder, options):
    """Both on one loaded model, with the same seeds. The command's time includes reading and writing its files."""
    llm, file = sfumato.load(options.model), written(folder / "in.jsonl", options.rows[0])
    ModelOptions.load = lambda *_: llm
    jobs, times = list(JobReader(file)), {"generate_batch": [], "batch": []}
    params = [sfumato.SamplingParams(seed=job.seed(0), max_tokens=options.tokens, mode=options.mode) for job in jobs]
    flags = ["--max-tokens", str(options.tokens), "--mode", options.mode]
    for n in range(options.rounds):
        began = time.perf_counter()
        replies = llm.generate_batch([job.messages for job in jobs], params)
        times["generate_batch"].append(-began + (began := time.perf_counter()))
        main(["batch", str(file), "--out", str(out := folder / f"{n}.jsonl"), *flags])
        times["batch"].append(time.perf_counter() - began)
        assert [json.loads(row)["text"] for row in out.read_text().splitlines()] == [one.text for one in replies]
    rates = {name: len(jobs) / statistics.median(each) for name, each in times.items()}
    print(", ".join(f"{name} {rate:.1f} rows/s" for name, rate in rates.items()), end=": ")
    print(f"{rates['batch'] / rates['generate_batch']:.1%}")


def memory(folder, options):
    for rows in options.rows:
        files = [written(folder / "in.jsonl", rows), "--out", folder / f"{rows}.jsonl"]
        flags = ["--model", options.model, "--max-tokens", str(options.tokens), "--mode", options.mode]
        process = subprocess.Popen([sys.executable, "-m", "sfumato", "batch", *files, *flags])
        print(f"{rows:,} rows: {os.wait4(process.pid, 0)[2].ru_maxrss / 1024:.0f} MiB at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--model", default="mini")
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[300])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (speed if options.what == "speed" else memory)(Path(folder), options)
