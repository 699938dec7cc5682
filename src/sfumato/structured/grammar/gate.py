"""The one way in for every grammar: it is compiled at a bounded cost, or refused.

llguidance's own limits leave out much of its work. So a grammar that is not plainly cheap is tried in another process.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import cache

from llguidance import LLTokenizer

from sfumato.errors import OptionError
from sfumato.structured.grammar import trial
from sfumato.structured.grammar.cost import CHEAP
from sfumato.structured.grammar.matching import Compiled, Matcher, refusal

_USUAL_MEMORY = 4 << 20  # of a cheap grammar
_PATIENCE = 60  # seconds on the clock, for a trial that is given no processor


@dataclass
class Allowance:
    """The processor time that is left for a series of grammars."""

    seconds: float = trial.MAX_SECONDS


class Gate:
    """Compiles for one vocabulary, and keeps the latest grammars for as long as it is itself kept."""

    def __init__(self, words: LLTokenizer) -> None:
        self._words = words
        self._kept: OrderedDict[str, Compiled] = OrderedDict()
        self._keeping = threading.Lock()

    def matcher(self, lark: str, cost: float, name: str, allowance: Allowance | None = None) -> Matcher:
        """A matcher at its start. `cost` is from `cost.py`, and `name` is the option to blame."""
        with self._keeping:
            compiled = self._kept.get(lark)
        if compiled is None or compiled.is_worn:
            compiled = self._compile(lark, cost, name, allowance or Allowance())
        with self._keeping:
            self._kept[lark] = compiled
            self._kept.move_to_end(lark)
            while len(self._kept) > 1 and sum(one.memory for one in self._kept.values()) > trial.MAX_MEMORY:
                self._kept.popitem(last=False)
        return Matcher(compiled, compiled.start.deep_copy(), name)

    def _compile(self, lark: str, cost: float, name: str, allowance: Allowance) -> Compiled:
        if allowance.seconds <= 0:
            raise refusal(name, f"those before it took over {trial.MAX_SECONDS:g} s to compile")
        memory = _USUAL_MEMORY if cost <= CHEAP else max(_USUAL_MEMORY, _try(lark, name, allowance))

        def build() -> Compiled:
            began = time.thread_time()
            start, at_choice, error = trial.build(self._words, lark)
            allowance.seconds -= time.thread_time() - began
            if error:
                raise refusal(name, error)
            return Compiled(start, at_choice, memory)

        return trial.in_thread(trial.STACK, build).result()


@cache
def gate_of_bytes() -> Gate:
    """A grammar of bytes holds nothing of any model, so all share this."""
    return Gate(trial.index_of_bytes())


def _try(lark: str, name: str, allowance: Allowance) -> int:
    """The memory that compiling took."""
    command, environment = [sys.executable, "-P", trial.__file__], {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        child = subprocess.run(
            command, input=lark.encode(), capture_output=True, env=os.environ | environment, timeout=_PATIENCE
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OptionError(f"{name} could not be tried in a process of its own: {error}") from None
    if child.returncode:
        allowance.seconds = 0
        last_words = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise refusal(name, f"compiling it ended a trial process with status {child.returncode}. {last_words}")
    report = json.loads(child.stdout.splitlines()[-1])
    allowance.seconds -= report["seconds"]
    if report["error"]:
        raise refusal(name, report["error"])
    return int(report["memory"])
