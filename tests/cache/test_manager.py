import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sfumato.cache import PAGE, CacheManager, KVStorage, cache_bytes, pool_sizes
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.gemma4 import gemma_attention

WINDOW, CONTEXT, CHUNK = 100, 1000, 128
CONFIG = DiffusionGemmaConfig(
    canvas=32, is_sliding=(True, False),
    sliding=gemma_attention(1, 1, 2, 1e4, window=WINDOW), full=gemma_attention(1, 1, 2, 1e6)
)  # fmt: skip
ACTIONS = st.tuples(
    st.integers(0, 2), st.sampled_from(["grow", "grow", "grow", "rewind", "share"]), st.integers(1, CHUNK)
)


def new_cache():
    sizes = pool_sizes(CONFIG, CONTEXT, CHUNK)
    storage = KVStorage(CONFIG, CONTEXT, sizes, torch.device("cpu"), torch.float32)
    return CacheManager(CONFIG, sizes, storage), storage.layers


@settings(max_examples=40, deadline=None)
@given(st.lists(ACTIONS, min_size=30, max_size=120))
def test_no_page_is_lost_and_every_window_holds_its_own_tokens(actions):
    cache, layers = new_cache()
    tables = [cache.open() for _ in range(3)]
    for number, (which, action, tokens) in enumerate(actions):
        own, other = tables[which], tables[which - 1]
        if action == "rewind":
            cache.rewind(own, max(0, len(own.ids) - 2 * tokens))
        elif action == "share":
            if cache.holds_window(other, length := max(0, len(other.ids) - tokens)):
                cache.fork(other, length, own)
        elif len(own.ids) + tokens <= CONTEXT:
            cache.reserve(own, tokens)
            at = torch.arange(len(own.ids), len(own.ids) + tokens)
            for layer, pages in zip(layers, (own.sliding, own.full), strict=True):
                layer[0, torch.tensor(pages)[at // PAGE], at % PAGE] = number
            own.ids += [number] * tokens
        for pool, layer, sliding in ((cache.sliding, layers[0], True), (cache.full, layers[1], False)):
            held = {s: list(s.sliding[s.evicted :] if sliding else s.full) for s in tables}
            assert pool.users == [sum(pages.count(page) for pages in held.values()) for page in range(pool.size)]
            assert sorted(pool.free) == [page for page, users in enumerate(pool.users) if not users]
            for s, pages in held.items():
                wanted = s.ids[sliding * s.evicted * PAGE :]
                assert layer[0, pages, :, 0, 0].flatten()[: len(wanted)].tolist() == wanted
                assert s.evicted * PAGE <= max(0, len(s.ids) - WINDOW + 1)


def test_the_last_canvas_can_always_be_rolled_back():
    cache, _ = new_cache()
    table = cache.open()
    while len(table.ids) + CHUNK < CONTEXT:
        cache.reserve(table, CHUNK)
        table.ids += [0] * CHUNK
        cache.reserve(table, CONFIG.canvas)
        wanted = len(table.ids) - CONFIG.canvas
        cache.rewind(table, wanted)
        assert len(table.ids) == wanted
    assert table.evicted > 0


def test_the_stated_size_is_the_allocated_size():
    assert cache_bytes(CONFIG, CONTEXT, CHUNK, torch.float32) == sum(layer.nbytes for layer in new_cache()[1])
