"""Filters and penalties, against transformers' logits processors."""

from collections import Counter

import pytest
import torch

from sfumato import SamplingParams
from sfumato.sampling.tokens import Penalties, sample

CPU = torch.device("cpu")


@pytest.mark.parametrize("spread", [0.3, 3.0])  # the flatter one needs most of its vocabulary for top-p
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 1}, {"top_k": 7}, {"top_k": 10**6}, {"top_p": 0.0}, {"top_p": 0.8}, {"min_p": 0.3},
     {"top_k": 20, "top_p": 0.6}, {"top_k": 30, "top_p": 0.95, "min_p": 0.5}],
)  # fmt: skip
def test_samples_follow_transformers_filtered_distribution(options, spread):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits, rows = spread * torch.randn(1, 500, generator=torch.Generator().manual_seed(0)), 4000
    theirs, warpers = logits / 0.7, {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name, value in options.items():
        theirs = warpers[name](value)(None, theirs)
    chosen = sample(logits.expand(rows, -1), SamplingParams(temperature=0.7, **options), torch.arange(rows) / rows)
    assert theirs[0, chosen].isfinite().all()
    assert torch.allclose(chosen.bincount(minlength=500) / rows, theirs[0].softmax(0), atol=1.1 / rows)


def test_each_row_is_penalised_for_the_tokens_before_it():
    from transformers import RepetitionPenaltyLogitsProcessor

    prompt, committed, draft = [1, 2, 2], [3, 3, 1], [4, 3, 5, 4]
    params = SamplingParams(repetition_penalty=1.5, presence_penalty=0.25, frequency_penalty=-0.125)
    penalties, logits = Penalties(params, prompt, 8, CPU), torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    penalties.observe(committed)
    for row, ours in enumerate(penalties.apply(logits, draft, first=2)):
        reply = committed + draft[: 2 + row]
        wanted = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([prompt + reply]), logits[row : row + 1])[0]
        for token, count in Counter(reply).items():
            wanted[token] -= 0.25 - 0.125 * count
        assert torch.allclose(ours, wanted)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1.5, "top_k": 20, "top_p": 0.95}])
def test_a_large_vocabulary_is_sampled_from_its_candidates_as_it_would_be_whole(options):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 32_768, generator=generator).bfloat16().float()  # so that some tie
    params, uniform = SamplingParams(**options), torch.rand(200, generator=generator)
    whole = torch.cat([logits, torch.full((200, 1), -torch.inf)], 1)  # which no block divides
    assert torch.equal(sample(logits, params, uniform), sample(whole, params, uniform))
