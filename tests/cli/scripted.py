"""The real command line on a scripted model, whose ids are code points. It repeats the conversation it was given."""

import sys
import time
import warnings
from contextlib import suppress
from types import SimpleNamespace

import sfumato
from sfumato.cli import main
from sfumato.cli.options import ModelOptions
from sfumato.outputs import Commit, Draft, Finished, Reply, Timings, Usage

CANVAS = 64


class Echo:
    backend, fallbacks, context = "scripted", (), 1000
    processor = SimpleNamespace(defaults=SimpleNamespace(mode="diffusion"), config=SimpleNamespace(canvas=CANVAS))

    def detokenize(self, ids):
        return "".join(map(chr, ids))

    def stream(self, messages, progress, **options):
        text = "|".join(message["content"] for message in messages)
        if len(text) >= self.context:
            raise sfumato.ContextError(f"the prompt has {len(text)} tokens")
        for done in range(0, 8001, 2000) if text.startswith("long") else ():
            progress(done, 8000)
            time.sleep(30 if text.endswith("wait") else 0.11)
        for canvas, at in enumerate(range(0, len(text), CANVAS)):
            ids = [ord(character) for character in text[at : at + CANVAS]]
            for step in range(10**6 if text.endswith("forever") else 3):
                time.sleep(0.02)
                sure = step >= 2
                yield Draft(canvas, step, ids, ids, [0.0 if sure else 3.0] * len(ids), [sure] * len(ids), "")
            if text.endswith("warn"):
                warnings.warn("slow\npath", sfumato.FallbackWarning, stacklevel=1)
            if text.endswith("fail"):
                raise sfumato.NumericalError("[bold]NaN\x1b[2J")
            yield Commit(self.detokenize(ids), ids)
        totals = Usage(1, len(text), 0), Timings(0, 0, 1, 1234.5)
        yield Finished(Reply(text, [], "stop", "", [], 3, 3, 0, *totals, mode="diffusion"))


def load(options):
    while options.model == "stuck":
        with suppress(KeyboardInterrupt):  # as parts of `import torch` do
            print("loading", file=sys.stderr, flush=True)
            time.sleep(30)
    return Echo()


if __name__ == "__main__":
    ModelOptions.load = load
    sys.exit(main())
