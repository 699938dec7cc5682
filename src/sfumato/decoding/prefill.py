"""The start of every task: have the prompt in the cache."""

from typing import Never

from sfumato.decoding.passes import MatchPrefix, Prefill, PrefillProgress, Task
from sfumato.params import SamplingParams
from sfumato.runners.model_runner import ModelRunner


def prefill(runner: ModelRunner, prompt: list[int], length: int, params: SamplingParams) -> Task[Never, int]:
    """Encodes what can be kept of `prompt[:length]`, and returns how many of those tokens were in the cache already."""
    length = runner.config.cacheable(length)
    encoded, progress, salt = 0, params.progress, params.cache_salt
    if progress:
        result = yield from MatchPrefix(prompt, length, salt)
        for done in range(len(result.table.ids), length, runner.chunk):
            yield PrefillProgress(progress, done, len(prompt))
            if done + runner.chunk < length:
                result = yield from Prefill(prompt, done + runner.chunk, salt, last=False)
                encoded += result.encoded
                runner.synchronize()
            if result.encoded > runner.chunk:
                break  # it was preempted during the pause, and would be again
    result = yield from Prefill(prompt, length, salt)
    runner.synchronize()
    if progress:
        yield PrefillProgress(progress, len(prompt), len(prompt))
    return max(0, length - encoded - result.encoded)
