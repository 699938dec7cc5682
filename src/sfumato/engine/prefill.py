"""The start of every program: have the prompt in the cache."""

from sfumato.engine.runner import Runner
from sfumato.engine.work import Find, Held, Hold, Program, Progressed
from sfumato.model import Progress


def prefill(runner: Runner, prompt: list[int], length: int, progress: Progress | None = None) -> Program[int]:
    """Encodes `prompt[:length]`, and returns how many of those tokens were in the cache already."""
    held: Held
    encoded = 0
    if progress:
        held = yield Find(prompt, length)
        done = len(held.sequence.ids)
        while done < length:
            yield Progressed(progress, done, len(prompt))
            # Two long prompts would take each other's pages for ever, so one that has lost them does not pause again.
            held = yield Find(prompt, length)
            done = length if len(held.sequence.ids) < done else min(len(held.sequence.ids) + runner.chunk, length)
            if done < length:
                held = yield Hold(prompt, done, last=False)
                encoded += held.encoded
                runner.wait()
    held = yield Hold(prompt, length)
    runner.wait()
    if progress:
        yield Progressed(progress, len(prompt), len(prompt))
    return max(0, length - encoded - held.encoded)
