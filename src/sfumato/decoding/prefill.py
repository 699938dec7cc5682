"""The start of every task: have the prompt in the cache."""

from itertools import pairwise
from typing import Never

from sfumato.decoding.passes import MatchPrefix, Prefill, PrefillProgress, Task
from sfumato.images import image_spans, outside_images
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner


def prefill(runner: ModelRunner, prompt: list[int], length: int, params: SamplingParams) -> Task[Never, int]:
    """Encodes what can be kept of `prompt[:length]`, and returns how many of those tokens were in the cache already."""
    length = runner.config.cacheable(length)
    encoded, progress, salt = 0, params.progress, params.cache_salt
    if progress:
        result = yield from MatchPrefix(prompt, length, salt)
        first = len(result.table.ids)
        cuts = {outside_images(prompt, at) for at in range(first, length, runner.chunk)}
        cuts |= {span.start for span in image_spans(prompt) if first <= span.start < length}  # each takes a while
        for done, end in pairwise([*sorted(cuts), length]):
            yield PrefillProgress(progress, done, len(prompt))
            if end < length:
                result = yield from Prefill(prompt, end, salt, last=False)
                encoded += result.encoded
                runner.synchronize()
            if result.encoded > max(runner.chunk, end - done):
                break  # it was preempted during the pause, and would be again
    result = yield from Prefill(prompt, length, salt)
    runner.synchronize()
    if progress:
        yield PrefillProgress(progress, len(prompt), len(prompt))
    return max(0, length - encoded - result.encoded)
