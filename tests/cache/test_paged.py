import torch
from hypothesis import given
from hypothesis import strategies as st

from sfumato.cache import PAGE, Cache, cache_bytes
from sfumato.config import AttentionConfig, ModelConfig

WINDOW, CONTEXT, CHUNK = 100, 1000, 128
CONFIG = ModelConfig(
    canvas=32, is_sliding=(True, False),
    sliding=AttentionConfig(1, 1, 2, 1e4, window=WINDOW), full=AttentionConfig(1, 1, 2, 1e6)
)  # fmt: skip
ACTIONS = st.tuples(st.integers(0, 2), st.sampled_from(["grow", "grow", "grow", "rewind"]), st.integers(1, CHUNK))


def new_cache():
    return Cache(CONFIG, CONTEXT, CHUNK, torch.device("cpu"), torch.float32)


@given(st.lists(ACTIONS, min_size=30, max_size=120))
def test_no_page_is_lost_or_shared_and_every_window_is_held(actions):
    cache = new_cache()
    full, sliding = sorted(cache.free_full), sorted(cache.free_sliding)
    sequences = [cache.open() for _ in range(3)]
    for which, action, tokens in actions:
        own = sequences[which]
        if action == "rewind":
            cache.rewind(own, max(0, len(own.ids) - 2 * tokens))
        elif len(own.ids) + tokens <= CONTEXT:
            cache.reserve(own, tokens)
            own.ids += [0] * tokens
        assert sorted(cache.free_full + [page for s in sequences for page in s.full]) == full
        assert sorted(cache.free_sliding + [page for s in sequences for page in s.sliding[s.evicted :]]) == sliding
        for s in sequences:
            assert s.evicted * PAGE <= max(0, len(s.ids) - WINDOW + 1) and len(s.full) * PAGE >= len(s.ids)


def test_the_last_canvas_can_always_be_rolled_back():
    cache = new_cache()
    sequence = cache.open()
    while len(sequence.ids) + CHUNK < CONTEXT:
        cache.reserve(sequence, CHUNK)
        sequence.ids += [0] * CHUNK
        cache.reserve(sequence, CONFIG.canvas)
        wanted = len(sequence.ids) - CONFIG.canvas
        cache.rewind(sequence, wanted)
        assert len(sequence.ids) == wanted
    assert sequence.evicted > 0


def test_the_stated_size_is_the_allocated_size():
    assert cache_bytes(CONFIG, CONTEXT, CHUNK, torch.float32) == sum(layer.nbytes for layer in new_cache().storage)
