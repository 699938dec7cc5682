"""What runs next: which sequences fit in the cache together, whose prompt is prefilled, and who shares a pass.

The oldest that fit run, however many they are, and the others wait. A waiting sequence may be preempted, and is then
prefilled again.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from itertools import accumulate

from sfumato.cache import prefixes
from sfumato.config import MAX_BATCH
from sfumato.decoding.passes import Denoise, Forward, PromptPass, Propose, Unmask
from sfumato.engine.sequence import Sequence
from sfumato.images import image_spans
from sfumato.runners.model_runner import ModelRunner

_FREE_ROWS = 16  # a pass of so few is bound by reading the weights, so padding costs it little


class Scheduler:
    def __init__(self, runner: ModelRunner, turn_ends: frozenset[int]) -> None:
        self.runner, self.cache, self.turn_ends = runner, runner.cache, turn_ends
        self.sequences: list[Sequence] = []  # in their order of arrival. Any thread may append

    @property
    def is_full(self) -> bool:
        """As many wait as `candidates` looks at."""
        return sum(one.runnable and not one.scheduled for one in list(self.sequences)) >= MAX_BATCH

    def candidates(self, waiting_threads: Container[int]) -> list[Sequence]:
        """Those that are running, and the first few that wait, so that a step costs little more if thousands do.

        A paused one counts as running for a while, unless its reader is itself waiting for another.
        """
        found, waiting = [], 0
        for sequence in list(self.sequences):
            if sequence.scheduled:
                if sequence.runnable or (sequence.resting and sequence.reader not in waiting_threads):
                    found.append(sequence)
            elif waiting < MAX_BATCH and sequence.runnable:
                found.append(sequence)
                waiting += 1
        return found

    def match(self, sequence: Sequence) -> None:
        """Roll back what its pass does not want, such as a rejected draft, and take what the prefix cache has."""
        assert sequence.pending
        cache, context, length = self.cache, sequence.pending.context, sequence.pending.length
        table = sequence.table = sequence.table or cache.open()
        table.writer = sequence.runner
        if isinstance(sequence.pending, PromptPass):
            table.salt = sequence.pending.salt
        known = sequence.context is context
        if not known:
            sequence.images = image_spans(context)
            if sequence.images:
                cache.grow(self.runner.sizes_with_images)
        start = min(sequence.matched, len(table.ids), length) if known else 0
        shared = prefixes.shared_length(table.ids, context, start, length)
        if known and shared < len(table.ids):
            cache.rewind(table, shared)
        if not known or length - len(table.ids) > cache.lookahead:
            longest = prefixes.match(cache, table, context, length, self.turn_ends)
            sequence.fork = longest if longest - len(table.ids) > cache.lookahead else sequence.fork * known
        sequence.context, sequence.matched = context, len(table.ids)

    def merges(self, candidates: list[Sequence]) -> bool:
        """Whether there is one, whose commit and next step can be one pass. With more, steps share their own pass."""
        one = candidates[0] if len(candidates) == 1 else None
        if not (one and one.table and isinstance(one.pending, Denoise)):
            return False
        if not one.runner.merges(one.missing) or one.fork > len(one.table.ids):
            return False
        running, chunk = self._admit(candidates)
        return bool(running) and one.missing + one.pending.rows <= chunk

    def prefills(self, candidates: list[Sequence]) -> Iterator[tuple[Sequence, int]]:
        """About a chunk in all: each sequence, and the length to prefill it to.

        The shortest comes first, so that a long prompt holds up neither a commit nor a short one.
        """
        (running, chunk), budget = self._admit(candidates), self.runner.chunk
        for sequence in sorted((one for one in running if one.missing), key=lambda one: one.missing):
            if budget > 0 and not sequence.finished:
                assert sequence.pending and sequence.table
                start, end = len(sequence.table.ids), sequence.pending.length
                end = min(start + chunk, sequence.fork if start < sequence.fork else end, end)
                if (image := next(iter(sequence.images_ahead), None)) and image.start < end:  # it has a pass to itself
                    end = image.start if start < image.start else image.stop
                budget -= end - start
                yield sequence, end

    def proposals(self, candidates: list[Sequence]) -> Iterator[list[Sequence]]:
        """Those that wait for the drafter. They go before `batches`, so that all drafts can be verified together."""
        if self.runner.drafter:
            ready = [one for one in self._admit(candidates)[0] if isinstance(one.pending, Propose) and not one.missing]
            yield from (ready[first : first + MAX_BATCH] for first in range(0, len(ready), MAX_BATCH))

    def batches(self, candidates: list[Sequence]) -> Iterator[list[Sequence]]:
        """Every sequence that is ready, in batches of steps and of causal passes."""
        ready = [sequence for sequence in self._admit(candidates)[0] if not sequence.missing]
        for runner in dict.fromkeys(sequence.runner for sequence in ready):  # a pass has one adapter
            yield from self._batches([sequence for sequence in ready if sequence.runner is runner])

    def _batches(self, ready: list[Sequence]) -> Iterator[list[Sequence]]:
        canvases = defaultdict[int, list[Sequence]](list)  # by rows: a canvas sees all of itself, so cannot be padded
        for sequence in ready:
            if isinstance(sequence.pending, Denoise):
                canvases[sequence.pending.rows].append(sequence)
        causal = [(len(one.pending.tokens), one) for one in ready if isinstance(one.pending, Forward)]
        causal.sort(key=lambda entry: -entry[0])
        for rows, steps in canvases.items():
            while steps:
                size = self.runner.batch_size(len(steps), rows, denoise=True)
                yield steps[:size]
                del steps[:size]
        while causal:
            lengths = [length for length, _ in causal]
            size = self.runner.batch_size(_worth_padding(lengths), lengths[0], denoise=False)
            yield [sequence for _, sequence in causal[:size]]
            del causal[:size]
        ragged = [(len(one.pending.given.tokens), one) for one in ready if isinstance(one.pending, Unmask)]
        while ragged:
            totals = accumulate(rows for rows, _ in ragged[:MAX_BATCH])
            size = max(1, sum(total <= self.runner.chunk for total in totals))
            yield [sequence for _, sequence in ragged[:size]]
            del ragged[:size]

    def release_finished(self) -> None:
        for sequence in [one for one in list(self.sequences) if one.finished]:
            sequence.task.close()
            if sequence.table and sequence.table in self.cache.tables and not sequence.table.cached:
                prefixes.release(self.cache, sequence.table)
            self.sequences.remove(sequence)  # last, so that the next step finishes what Ctrl-C has cut short

    def _admit(self, candidates: list[Sequence]) -> tuple[list[Sequence], int]:
        """Those that fit in the cache together, and the most tokens that one of them may prefill at a time."""
        live = (one for one in candidates if not one.finished)
        wanted = [(one, one.table, one.pending.reach) for one in live if one.table and one.pending]
        images = {table: max(map(len, one.images_ahead), default=0) for one, table, _ in wanted if one.images}
        chunk = self.cache.admit([(table, length) for _, table, length in wanted], images)
        return [one for one, table, _ in wanted if table.scheduled and one.runnable], min(chunk, self.runner.chunk)


def _worth_padding(lengths: list[int]) -> int:
    """How many of these, the longest first, to pad to one length. At least half of the rows stay real."""
    for count in range(1, len(lengths)):
        if (count + 1) * lengths[0] > max(_FREE_ROWS, 2 * sum(lengths[: count + 1])):
            return count
    return len(lengths)
