"""One decoder for every masked family. They differ by their `Masking`, and by their default options."""

from itertools import takewhile

import torch

from sfumato.config import ModelConfig
from sfumato.decoding.block_diffusion import MAX_REPAIRS
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.masked.block import Block
from sfumato.decoding.masked.predictor import Predictor
from sfumato.decoding.passes import Task
from sfumato.errors import OptionError
from sfumato.outputs import Commit, Draft, Logprob
from sfumato.params import MAX_MASKS, SamplingParams
from sfumato.runners.outputs import HiddenStates
from sfumato.sampling.masks import BY_SCORES, Proposals, Schedule, propose
from sfumato.sampling.noise import mask_noise
from sfumato.sampling.tokens import logprobs, sample

MAX_EDIT_STEPS = 16  # once no mask is left, as in LLaDA 2.1


def check_options(config: ModelConfig, given: SamplingParams) -> None:
    assert config.masking
    if foreign := [name for name in given.given("canvas") if name != "steps"]:
        raise OptionError(f"{foreign[0]} is for DiffusionGemma's canvas, and this model writes by unmasking")
    if not config.is_two_way and (whole := [name for name in ("gen_length", "block_cache") if getattr(given, name)]):
        raise OptionError(f"{whole[0]} is for models whose prompt sees the masks; this one has an exact cache")
    if config.masking.attention == "block" and given.block_length not in (None, config.causal_block):
        raise OptionError(f"block_length must be {config.causal_block}: this model's attention has blocks of that size")
    if given.reveal in BY_SCORES and not config.masking.scores:
        raise OptionError(f"reveal {given.reveal!r} needs SEDD's scores, and this model gives probabilities")


class MaskedDecoder(Decoder):
    def decode(self, state: DecodeState) -> Task[Draft | Commit, None]:
        predictor, end = Predictor(state.runner, state.context, state.params.block_cache), 0
        yield from state.prefill(predictor.encoded)
        while not state.finished:
            start = len(state.completion.ids)
            end = end if start < end else start + _masks_ahead(state)
            size = min(end - start, state.params.block_length or MAX_MASKS)
            yield from _BlockWriter(state, predictor, size, end - start).write()


def _masks_ahead(state: DecodeState) -> int:
    """The positions after the context that the model is shown. A reply that has not ended by then gets more."""
    config, params, remaining = state.runner.config, state.params, state.completion.remaining
    if config.is_two_way:
        pinned = max(state.request.pins, default=-1) + 1 - len(state.completion.ids)
        return max(min(params.gen_length or MAX_MASKS, remaining), pinned)
    if config.has_causal_pass:
        return min(params.block_length or config.lookahead, max(remaining, config.lookahead))
    return config.causal_block - len(state.context) % config.causal_block  # the prompt may end inside a block


class _BlockWriter:
    def __init__(self, state: DecodeState, predictor: Predictor, size: int, ahead: int) -> None:
        assert state.runner.config.masking
        self._state, self._params, self._predictor = state, state.params, predictor
        start, mask_id = len(state.completion.ids), state.runner.config.masking.mask_id
        pins = {at - start: token for at, token in state.request.pins.items() if start <= at < start + ahead}
        self._block, self._later = Block(size, pins, mask_id), [pins.get(at, mask_id) for at in range(size, ahead)]
        self._number, state.canvases = state.canvases, state.canvases + 1
        self._threshold, self._edit_threshold = (
            1.0 if given is None else given for given in (self._params.threshold, self._params.edit_threshold)
        )
        self._draws = self._steps = self._repairs = 0
        self._noise = self._draw()

    def write(self) -> Task[Draft | Commit, None]:
        state, block = self._state, self._block
        if state.runner.config.has_causal_pass:
            state.passes += 1
            first = yield from self._predictor.next_token()
            if not block.revealed[0]:
                block.reveal(0, int(self._propose(first, [0], self._params).tokens), first)
        while not self._is_whole():
            yield from self._unmask()
        tokens, reported = state.completion.through_stop(block.tokens[: block.final]), list[Logprob]()
        if (alternatives := self._params.logprobs) is not None:
            for at, token in enumerate(tokens):
                source = block.sources.get(at)  # a pin has none, and is certain
                reported += logprobs(source.logits(0, 1), [token], alternatives) if source else [Logprob(token, 0, [])]
        yield state.commit(tokens, block.entropy, reported)

    def _unmask(self) -> Task[Draft, None]:
        """Takes steps until the block is whole, or a repair has masked its end again."""
        block, repairs, edits = self._block, self._repairs, self._edit_threshold < 1
        schedule = Schedule(self._params.reveal or "quota", self._params.steps or block.size, len(block.masks))
        if repairs > MAX_REPAIRS:
            self._state.note("repairs ran out, so a block was finished from left to right")
            yield from self._step(schedule, 0, only_first=True)
            return
        for step in range(schedule.steps + 1):
            if not block.masks:
                break
            self._noise = self._draw()
            if self._threshold < 1 or edits or not schedule.is_idle(step, self._noise[block.masks, 1]):
                yield from self._step(schedule, step)
                if not edits and (self._is_whole() or self._repairs > repairs):
                    return
        for _ in range(MAX_EDIT_STEPS if edits else 0):
            before, self._noise = list(block.tokens), self._draw()
            if block.editable:
                yield from self._step(schedule, schedule.steps)
            if block.tokens == before:
                return

    def _step(self, schedule: Schedule, step: int, only_first: bool = False) -> Task[Draft, None]:
        state, block, given, masks = self._state, self._block, self._block.input_ids, self._block.masks
        editable = block.editable if self._edit_threshold < 1 and not only_first else []
        time = None if only_first else schedule.time(step)
        hidden = yield from self._predictor.predict(given + self._later, block.size, time)
        # MDLM gives its last few masks their likeliest tokens.
        params = self._params.updated({"temperature": 0}) if schedule[:2] == ("ddpm", step) else self._params
        found = self._propose(hidden.select(masks + editable), masks + editable, params)
        tokens, probability, count = found.tokens.tolist(), found.probability.tolist(), len(masks)
        coins, vocab = self._noise[masks, 1], state.runner.config.vocab
        due = schedule.revealed(step, coins, found.scores[:count], found.log_mass[:count], vocab).tolist()
        for n, at in enumerate(masks):
            block.tokens[at] = tokens[n]
            if n == 0 if only_first else due[n] or probability[n] > self._threshold:
                block.reveal(at, tokens[n], hidden.select([at]))
        for n, at in enumerate(editable, count):
            if tokens[n] != block.tokens[at] and probability[n] > self._edit_threshold:
                block.reveal(at, tokens[n], hidden.select([at]))
        state.steps, state.passes, self._steps = state.steps + 1, state.passes + 1, self._steps + 1
        if state.request.drafts:
            shown = list(block.tokens), list(block.entropy), list(block.revealed)
            yield Draft(self._number, self._steps - 1, given, *shown, state.completion.preview(block.tokens), True)

    def _propose(self, hidden: HiddenStates, positions: list[int], params: SamplingParams) -> Proposals:
        state, noise = self._state, self._noise[positions]
        parts = [
            propose(state.penalties.apply(logits), params, noise[first : first + len(logits)])
            for first, logits in hidden.blocks()
        ]
        found = Proposals(*(torch.cat(same).cpu() for same in zip(*parts, strict=True)))
        if not found.entropy.isfinite().all():
            raise state.runner.not_finite()
        for at, entropy in zip(positions, found.entropy.tolist(), strict=True):
            self._block.entropy[at] = entropy
        return found

    def _is_whole(self) -> bool:
        """Puts the revealed start of the block to the rules, repairs it, and says whether it can be committed."""
        state, block, rules = self._state, self._block, self._state.rules
        completion = state.completion
        tokens = completion.through_stop(block.prefix)
        block.final += rules.take(tokens[block.final :]) if rules else len(tokens) - block.final
        if rules and (at := block.final) < min(len(tokens), completion.remaining):
            self._repairs, state.repairs = self._repairs + 1, state.repairs + 1
            logits, uniform = state.penalties.apply(block.sources[at].logits(0, 1))[0].cpu(), self._noise[at, 2:]
            token = rules.repair(tokens[at], logits, lambda row: int(sample(row[None], self._params, uniform)))
            forced = [] if token in state.request.stop_ids else rules.forced()[: block.size - at - 1]
            forced = list(takewhile(lambda one: one not in state.request.stop_ids, forced))
            block.fix(at, [token, *forced[: rules.take(forced)]])
            for position in range(at + 1, block.final):
                block.sources.pop(position, None)
                block.entropy[position] = 0.0
            return self._is_whole()
        # With one more token, a stop id would come before the end.
        has_stop = len(completion.through_stop([*tokens, 0])) == len(tokens)
        return len(tokens) == block.size or has_stop

    def _draw(self) -> torch.Tensor:
        self._draws += 1
        return mask_noise(self._state.request.seed, self._number, self._draws, self._block.size)
