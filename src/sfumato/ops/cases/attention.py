"""Cases for writing to the paged cache and attending over it."""

from collections.abc import Iterator

import torch

from sfumato.config import AttentionConfig
from sfumato.ops.cases.compare import Case
from sfumato.ops.cases.inputs import Inputs, on
from sfumato.ops.reference import Ops, frequencies, rms_norm
from sfumato.ops.types import Heads, Operand, Pages

PAGE = 64
_UNNORMED = 40  # the size of values that no norm bounds: far above the root of any head size


def cases(make: Inputs, kind: AttentionConfig, tokens: int, requests: int, context: int = 0) -> Iterator[Case]:
    """After so many cached tokens. By default after none, and after more than the window."""
    rows, format = tokens * requests, make.coarsest("dense")
    size, reader = kind.head_size, make.reader(format)
    projected = make.normal(rows, sum(kind.widths))
    query_gain, key_gain = (make.gain(size) if kind.qk_norm else None for _ in range(2))
    bias = make.normal(sum(kind.widths)) ** 5 if kind.qkv_bias else None  # a few of Qwen2's are in the hundreds
    queries = make.normal(rows, kind.heads, size) * (2 * size**-0.5)
    for length in (context,) if context else (0, (make.config.window or 0) + 77):
        label = f"{rows} rows after {length}, head size {size}"
        pages = _pages(make, kind, tokens, [length + 29 * i for i in range(requests)])
        positions = pages.lengths[:, None] + torch.arange(tokens, device=make.device)
        angles = positions.view(-1, 1) * frequencies(kind).to(make.device)
        cos, sin = (kind.rope_magnitude * table for table in (angles.cos(), angles.sin()))
        heads = Heads.of(kind, cos, sin, query_gain, key_gain, bias)

        def store(ops: Ops, pages: Pages = pages, heads: Heads = heads) -> list[Operand]:
            own = on(ops, pages._replace(keys=pages.keys.clone(), values=pages.values.clone()))
            stored = ops.store(on(ops, projected), on(ops, heads), own)
            return [*[stored] * bool(kind.heads), *(t.flatten(0, 1).nan_to_num(7) for t in own[:2])]

        yield make.case("store", label, store)
        if not kind.heads:
            continue
        for causal in (False, True) if tokens <= make.config.two_way_rows else (True,):
            inputs = queries, pages, causal, reader, kind.value_norm
            yield make.simple("attend", label + ", causal" * causal, inputs, format)


def _pages(make: Inputs, kind: AttentionConfig, tokens: int, lengths: list[int]) -> Pages:
    """Shuffled pages, with rubbish wherever nothing has been written."""
    each = -(-(max(lengths) + tokens) // PAGE) + 1
    table = torch.randperm(len(lengths) * each, generator=make.generator, device=make.device).view(-1, each)
    storage = rms_norm(make.normal(2, table.numel(), PAGE, kind.kv_heads, kind.head_size), 0)
    if not kind.value_norm:
        storage[1] *= _UNNORMED
    for own, length in zip(table, lengths, strict=True):
        unwritten = torch.arange(length + tokens, each * PAGE, device=make.device)
        stale = own[unwritten // PAGE], unwritten % PAGE
        storage[0][stale], storage[1][stale] = torch.nan, 1e4
    held = torch.tensor(lengths, dtype=torch.int32, device=make.device)
    return Pages(storage[0], storage[1], table.int(), held, kind.window, make.config.causal_block)
