"""Check and time the GPU back end within 8 minutes: `python benchmarks/gpu.py`, or name stages such as `time:q8_0`.

It needs torch, triton and transformers, no network, and no install of sfumato. Each stage is a process of its own,
so a kernel that crashes spoils one line and not the run. `--rehearse` runs every kind of stage on the CPU, tiny.

check  the ops, the logits against transformers, and the graphs      roads  the ops on what only the tuner chooses
time   30 layers after 4,096 tokens                                  tune   the same, after tuning in a scratch file
small  the same, as if on a card of 16 GB                            peer   a step against transformers'
gemma4 its kernels; then diffusion against Gemma 4, alone and with each drafter at the published acceptance
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import torch
from gpu_stages import KINDS, OTHER_FORMATS, RECIPES, Stage

# The most valuable first. Whatever the time does not reach is named at the end.
STAGES = """
    check:fp8 check:q4_k_m check:q4_0-fp8 roads:q4_k_m time:fp8 time:q4_k_m gemma4:fp8 time:q4_0-fp8 small:q4_k_m
    tune:q4_k_m check:bfloat16 check:q4_0 check:q8_0 tune:fp8 tune:q4_0-fp8 time:q4_0 time:q8_0 time:bfloat16
    gemma4:q4_k_m peer:q4_0-fp8
"""
REHEARSED = "check:bfloat16 roads:q4_0-fp8 time:fp8 small:q4_0 tune:fp8 peer:fp8 gemma4:fp8"
SIDE_BY_SIDE = ("check", "roads")  # they mostly wait for the compiler. Timings run alone


class Run:
    def __init__(self, rehearse: bool, minutes: float) -> None:
        self.rehearse, self.start, self.failed, self.left = rehearse, time.monotonic(), False, list[str]()
        self.deadline = self.start + 60 * minutes - 10

    def stage(self, name: str) -> None:
        if (seconds := self.deadline - time.monotonic()) < 15:
            self.left.append(name)
            return
        command = [sys.executable, __file__, "--worker", name, *["--rehearse"] * self.rehearse]
        environment = os.environ | {"TRITON_INTERPRET": str(int(self.rehearse))}
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as worker,
        ):
            alarm = threading.Timer(seconds, worker.kill)
            alarm.daemon = True
            alarm.start()
            for line in worker.stdout:
                if line.startswith('["'):
                    self.show(name, *json.loads(line))
            if worker.wait() and time.monotonic() >= self.deadline:
                self.left.append(name)
            elif worker.returncode:
                log.seek(0)
                print(log.read()[-3000:], file=sys.stderr)
                self.show(name, "the stage", False, f"exit status {worker.returncode}")
            alarm.cancel()

    def show(self, stage: str, what: str, passed: bool | None, detail: object) -> None:
        self.failed |= passed is False
        verdict = "" if passed is None else "ok" if passed else "FAILED"
        print(f"{time.monotonic() - self.start:3.0f} s {stage:15}{what:44}{verdict:7}{detail}\n", end="", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="KIND:RECIPE", help=", ".join(RECIPES + OTHER_FORMATS))
    parser.add_argument(
        "--recipes", nargs="+", default=[], choices=RECIPES + OTHER_FORMATS, help="check and time these"
    )
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    stages = options.stages + [f"check:{name}" for name in options.recipes]
    stages += [f"time:{name}" for name in options.recipes if name in RECIPES]
    stages = stages or (REHEARSED if options.rehearse else STAGES).split()
    for kind, _, recipe in (stage.partition(":") for stage in stages):
        if kind not in KINDS or recipe not in RECIPES + OTHER_FORMATS * (kind in SIDE_BY_SIDE):
            parser.error(f"there is no stage {kind}:{recipe}")
    if options.worker:
        for row in getattr(Stage(recipe, options.rehearse), kind)():
            print(json.dumps(row), flush=True)
        return 0
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here; --rehearse runs on the CPU")

    card = None if options.rehearse else torch.cuda.get_device_properties(0)
    print(
        f"{card.name if card else 'Rehearsal on the CPU: the times mean nothing'}; torch {torch.__version__}",
        flush=True,
    )
    run = Run(options.rehearse, 60 if options.rehearse else options.minutes)
    for together, names in groupby(stages, lambda name: name.startswith(SIDE_BY_SIDE)):
        with ThreadPoolExecutor(max(1, card.total_memory // (15 << 30)) if card and together else 1) as pool:
            list(pool.map(run.stage, names))
    if run.left:
        print(f"The time is up. For the rest: python benchmarks/gpu.py {' '.join(run.left)}")
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
