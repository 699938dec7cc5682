"""Cases for the norms and residual additions."""

from collections.abc import Iterator

from torch import Tensor

from sfumato.ops.cases.compare import Case
from sfumato.ops.cases.inputs import Inputs, on
from sfumato.ops.reference import Ops
from sfumato.ops.types import Operand, Reader


def cases(make: Inputs, rows: int) -> Iterator[Case]:
    config, hidden, label = make.config, make.config.hidden, f"{rows} rows"
    x, branch = make.normal(rows, hidden), make.normal(rows, hidden)
    gains = [make.gain(hidden) for _ in range(3)]
    formats = make.coarsest("dense"), make.coarsest("experts"), None
    dense, experts, plain = (Reader(make.gain(hidden), make.reader(format)) for format in formats)
    merges = config.experts and config.sandwich_norms  # Gemma's layer, with an MLP beside the experts
    if not merges:
        x[1:2, hidden // 3] = 2e4  # as in a Llama's first token

    def add(gain: Tensor | None, *readers: Reader, scalar: Tensor | None = None) -> Case:
        def call(ops: Ops) -> list[Operand]:
            stream, outs = ops.add_and_norm(*on(ops, (x, branch, gain, readers, scalar)))
            return [stream, *outs]

        return make.case("add_and_norm", f"{label}, {len(readers)} readers", call, *formats)

    if merges:
        yield add(gains[0], dense, experts, plain)
    elif config.sandwich_norms:
        yield from (add(gains[0], *readers) for readers in ([dense], []))
        yield from (add(gains[0], reader, scalar=make.gain(1)) for reader in (dense, plain))
    else:
        yield from (add(None, reader) for reader in (dense, plain))  # the head reads the last layer's
        if config.experts:
            yield from (add(None, experts, plain, *shared) for shared in ([], [dense]))
    for reader, format in ((dense, formats[0]), (plain, None)):
        yield make.simple("norm", label, (x, reader), format)
        if merges:
            sparse = make.normal(rows, config.top_k, hidden)
            yield make.simple("merge_and_norm", label, (x, branch, sparse, gains, make.gain(1), reader), format)
