"""The passes that predict a block's tokens. Here alone the families' attention patterns and shifts differ."""

from typing import Never

from sfumato.decoding.passes import Forward, Task, Unmask
from sfumato.params import BlockCache
from sfumato.runners.masked_runner import MaskedInput
from sfumato.runners.model_runner import ModelRunner
from sfumato.runners.outputs import HiddenStates
from sfumato.sampling.masks import sigma


class Predictor:
    def __init__(self, runner: ModelRunner, context: list[int], block_cache: BlockCache | None = None) -> None:
        """`context` holds what is final, and grows as blocks are committed."""
        assert runner.config.masking
        self._config, self._masking, self._context = runner.config, runner.config.masking, context
        self._block_cache, self._stale, self._stale_at = block_cache, MaskedInput([], 0), -1
        # What the cache has to hold before the first pass.
        self.encoded = self._config.cacheable(
            max(0, len(context) - (self._masking.shift or self._config.has_causal_pass))
        )

    def next_token(self) -> Task[Never, HiddenStates]:
        """For a causal model: the pass that encodes the last block also predicts the first token of the next."""
        start, self.encoded = max(self.encoded, len(self._context) - self._config.lookahead), len(self._context)
        hidden = yield from Forward(self._context, start, self._context[start:])
        return hidden.select([len(hidden.rows) - 1])

    def predict(self, following: list[int], count: int, time: float | None = None) -> Task[Never, HiddenStates]:
        """Row i predicts `following[i]`, for the first `count`. Without a `time`, it is the share of masks."""
        config, context, end = self._config, self._context, len(self._context) + len(following)
        read = [max(0, at - self._masking.shift) for at in range(len(context), len(context) + count)]
        start = config.cacheable(read[0])
        if config.is_two_way:
            noise = sigma(following.count(self._masking.mask_id) / end if time is None else time)
            given = self._two_way(MaskedInput(context + following, 0, noise), read[0], len(context) + count)
            start, hidden = given.start, (yield from Unmask(context, 0, given))
        elif config.has_causal_pass or end % config.causal_block or end - self.encoded > config.lookahead:
            hidden = yield from Unmask(context, start, MaskedInput(context[start:] + following, start))
        else:  # one pass encodes the last block and takes this one's first step
            start, self.encoded = self.encoded, start
            hidden = yield from Forward(context, start, context[start:] + following)
        return hidden.select([at - start for at in read])

    def _two_way(self, whole: MaskedInput, start: int, end: int) -> MaskedInput:
        """Fast-dLLM: a block's first pass is whole. Later ones run it, or it and all after it, against those keys."""
        if not self._block_cache or self._stale_at != len(self._context):
            self._stale, self._stale_at = whole, len(self._context)
            return whole
        tokens = whole.tokens[start : end if self._block_cache == "dual" else None]
        return MaskedInput(tokens, start, whole.sigma, self._stale)
