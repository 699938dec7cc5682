"""DiffusionGemma's own way: denoise a canvas until it settles, commit it, and start the next."""

from itertools import takewhile

from sfumato.decoding.autoregressive import forced, verify
from sfumato.decoding.canvas import StepResult, canvas_pins, next_canvas, step_canvas
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.passes import Task
from sfumato.outputs import UNSETTLED, Commit, Draft, Logprob
from sfumato.sampling.tokens import logprobs

MAX_REPAIRS = 4  # in one canvas; the rest of it is then written token by token


class BlockDiffusionDecoder(Decoder):
    needs_canvas = True
    samples_tokens = False

    def decode(self, state: DecodeState) -> Task[Draft | Commit, None]:
        yield from state.prefill(len(state.context))
        while not state.finished:
            state.passes += state.encoded < len(state.context)  # the causal pass over the last commit
            state.encoded = len(state.context)
            yield from _write_canvas(state)


def _write_canvas(state: DecodeState) -> Task[Draft | Commit, None]:
    """Where it breaks a rule: repair the first such token, pin all up to there, and denoise the rest."""
    completion, stop_ids = state.completion, state.request.stop_ids
    canvas, fixed, repairs, before = next_canvas(state, state.params.sampler), list[int](), 0, None
    while True:
        result = yield from step_canvas(state, canvas)
        final = result.settled or canvas.exhausted
        tokens, before = completion.through_stop(result.best if final else _stable(state, result, before)), result
        if not final and len(tokens) <= len(fixed):
            continue
        rules = state.rules.copy() if state.rules else None
        valid = len(fixed) + rules.take(tokens[len(fixed) :]) if rules else len(tokens)
        if rules is None or valid >= min(len(tokens), completion.remaining):
            if final:
                state.rules = rules
                break
            continue

        state.rules, repairs, state.repairs = rules, repairs + 1, state.repairs + 1
        repaired = rules.repair(tokens[valid], result.hidden.logits(valid, 1)[0].cpu(), lambda row: int(row.argmax()))
        following = rules.forced()[: canvas.rows - valid - 1] if repaired not in stop_ids else []
        fixed = [*tokens[:valid], repaired, *following[: rules.take(following)]]
        ends = repaired in stop_ids or len(fixed) >= min(canvas.rows, completion.remaining + 1)
        if ends or canvas.exhausted or repairs > MAX_REPAIRS:
            yield _commit(state, fixed, result)
            if rules.strict:
                yield from _finish_causally(state, result.best[len(fixed) :])
            return
        canvas.start(canvas_pins(state) | dict(enumerate(fixed)))
    if not result.settled:
        state.note(f"a canvas had {UNSETTLED} after {canvas.steps} steps, and was committed as it stood")
    yield _commit(state, tokens[:valid], result)


def _stable(state: DecodeState, result: StepResult, before: StepResult | None) -> list[int]:
    """The start of the canvas that is unlikely to change. Only a grammar is checked this early."""
    if before is None or not (state.rules and state.rules.strict):
        return []
    same = (sure and now == then for sure, now, then in zip(result.accepted, result.best, before.best, strict=True))
    return result.best[: sum(takewhile(bool, same))]


def _finish_causally(state: DecodeState, draft: list[int]) -> Task[Commit, None]:
    end = len(state.context) + len(draft)
    while not state.finished and len(state.context) < end:
        state.note("repairs or steps ran out, so a canvas was finished token by token")
        yield from verify(state, forced(state) or draft)
        draft = []


def _commit(state: DecodeState, tokens: list[int], result: StepResult) -> Commit:
    reported: list[Logprob] = []
    if (alternatives := state.params.logprobs) is not None:
        for first, logits in result.hidden.blocks(len(tokens)):
            reported += logprobs(logits, tokens[first : first + len(logits)], alternatives)
    return state.commit(tokens, result.entropy, reported)
