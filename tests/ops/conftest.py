import pytest
import torch


@pytest.fixture
def triton_ops(quick_interpreter):
    """Makes the Triton back end, with every output buffer poisoned and no op falling back."""
    from sfumato.ops.triton.backend import TritonOps
    from sfumato.ops.triton.card import Card

    def make(dtype):
        card = Card.of(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
        card.poison = True
        return TritonOps(card, dtype, 1e-6)

    return make
