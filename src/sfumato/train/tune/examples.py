"""From users' rows to batches. A batch is a function of the seed and the step, so a resumed run needs no state here."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from sfumato.config import ModelConfig
from sfumato.data.dialogue import WEIGHT
from sfumato.data.rows import Row
from sfumato.errors import DataError, OptionError, PromptError
from sfumato.text import Tokenizer
from sfumato.text.formats.gemma4 import Gemma4
from sfumato.text.formats.gemma4.literal import LiteralGemma4
from sfumato.text.formats.gemma4.markers import Marker
from sfumato.train.batch import EOS, Batch, Example, HostBatch, Objective, collate
from sfumato.train.tune.conversation import EarlierExchange, Exchange, exchanges

MAX_VALIDATION = 128  # examples
_MIN_ROWS_TO_SPLIT = 20  # rows, of which one is then held out
_LENGTH_STEP = 16


def examples_of(
    rows: Sequence[Row], tokenizer: Tokenizer, canvas: int, limit: int, literal: bool = False
) -> list[list[Exchange]]:
    """Those of each row. Nothing is cut off: a conversation of more than `limit` tokens is refused."""
    groups, chat_format = list[list[Exchange]](), (LiteralGemma4 if literal else Gemma4)(tokenizer)
    for row in rows:
        try:
            groups.append(
                exchanges(row, chat_format, limit) if row.messages else [*_pieces(row, tokenizer, canvas, limit)]
            )
            if not groups[-1]:
                raise PromptError("it has no response to learn from")
        except (PromptError, OptionError) as error:
            raise DataError(f"{row.where}: {error}") from None
    return groups


def unused(row: Row) -> list[str]:
    """What of a row is in none of its examples."""
    messages = [*row.messages, row.response] if row.response else row.messages
    ends_unlearnt = messages[-1]["role"] != "assistant" or messages[-1].get("weight") == 0
    return [name for name in row.unread() if name != WEIGHT] + ["messages after the last one learnt"] * ends_unlearnt


def _pieces(row: Row, tokenizer: Tokenizer, canvas: int, limit: int) -> Iterator[Example]:
    """A long text is cut into whole canvases, so that no fill teaches the model to stop where the text goes on."""
    assert row.response
    ids, size = [*tokenizer.encode(row.response["content"]), EOS], (limit - 1) // canvas * canvas
    if not size:
        raise PromptError(f"plain text needs a --max-length above {canvas}")
    for start in range(0, len(ids), size):
        yield Example(array("i", [tokenizer.marker(Marker.BOS.value)]), array("i", ids[start : start + size]))


def split(groups: list[list[Exchange]], seed: int) -> tuple[list[list[Exchange]], list[list[Exchange]]]:
    """Holds out a twentieth, by whole rows: two turns of one conversation would give each other away."""
    count = min(MAX_VALIDATION, len(groups) // _MIN_ROWS_TO_SPLIT)
    held = set(np.random.default_rng([seed, 0]).permutation(len(groups))[:count].tolist())
    return [group for at, group in enumerate(groups) if at not in held], [groups[at] for at in sorted(held)]


@dataclass(frozen=True, eq=False)
class Batches:
    examples: Sequence[Exchange]
    config: ModelConfig
    objective: Objective
    rows: int  # of all processes together
    seed: int

    def __call__(self, step: int) -> HostBatch:
        """Each epoch takes every example once, in an order of its own."""
        count = len(self.examples)
        places = (divmod(at, count) for at in range(step * self.rows, (step + 1) * self.rows))
        drawn = (self.examples[_order(self.seed, epoch, count)[at]] for epoch, at in places)
        chosen = [Example(one.prompt, one.reply) for one in drawn]
        length = _rounded(max(len(one.prompt) + len(one.reply) for one in chosen))
        return collate(chosen, length, self.config, self.objective, np.random.default_rng([self.seed, 2, step]))

    def digest(self, every_prompt: bool = False) -> str:
        """A conversation's messages stand in for its earlier prompts, unless `every_prompt` is asked for."""
        digest, conversation = hashlib.sha256(), None
        for example in self.examples:
            if isinstance(example, EarlierExchange) and not every_prompt:
                if example.conversation is not conversation:
                    conversation = example.conversation
                    digest.update(json.dumps(conversation.messages, sort_keys=True).encode())
                continue
            prompt, reply = example.prompt, example.reply
            digest.update(np.array([len(prompt), len(reply), *prompt, *reply], "<i4").tobytes())
        return digest.hexdigest()[:16]


def part_of(batch: HostBatch, rows: Sequence[int]) -> HostBatch:
    """Some rows, without the padding that only the others need."""
    part = Batch(*(column[list(rows)] for column in batch))
    length = _rounded(max(int(part.scored.nonzero()[1].max()) + 2, int(part.starts.max())))
    return part._replace(tokens=part.tokens[:, :length].copy(), scored=part.scored[:, :length].copy())


@lru_cache(4)
def _order(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


def _rounded(length: int) -> int:
    """Fewer shapes mean fewer kernels to build."""
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP
