"""Runs one scheduled batch over the cache. The runner knows tensors, and nothing of requests or text."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from sfumato import sampling
from sfumato.cache import AttentionMetadata, BlockTable, CacheManager, CommitView, KVStorage, pool_sizes
from sfumato.config import MAX_BATCH, ModelConfig
from sfumato.errors import NumericalError
from sfumato.images import BUDGETS, ImageToken
from sfumato.models import DiffusionGemma, DraftModel, Model, Taps
from sfumato.models.gemma4 import Gemma4Config
from sfumato.runners.cuda_graph import Graphed
from sfumato.runners.draft_runner import DraftRunner
from sfumato.runners.image_encoder import ImageEncoder, TowerSource
from sfumato.runners.masked_runner import MaskedRunner
from sfumato.runners.outputs import HiddenStates, HostCopy, StepOutput
from sfumato.sampling import FREE, Canvas, Draw, Outcome

Result = TypeVar("Result")
MAX_CANVASES = 8  # in a step
FEW_ROWS = 16  # a lone request's pass of so many has the head in its graph
_REPLAYED_ROWS = 6  # the same for a CPU's graph, each of which has to be captured


def chunk_for(device: torch.device) -> int:
    """The most rows in a pass. Each pass reads every expert, which a GPU needs many rows to pay for."""
    return 4096 if device.type == "cuda" else 512


def graph_rows(config: ModelConfig, device: torch.device, slots: int) -> int:
    """The rows of the largest CUDA graph. Each size is a graph with memory of its own, which `slots` pays for."""
    return config.lookahead * max(1, min(chunk_for(device) // config.lookahead, slots, MAX_CANVASES))


def padded_rows(config: ModelConfig, rows: int) -> int:
    """The rows of the graph that takes so many. Padding is routed to experts too, so a few rows get little of it."""
    rounded = 1 << (rows - 1).bit_length()
    return rounded if rounded <= min(32, config.lookahead) else max(rows, config.lookahead)


class ModelRunner:
    def __init__(
        self,
        model: Model,
        context: int,
        chunk: int | None = None,
        slots: int = 1,
        drafter: DraftModel | None = None,
        tower: TowerSource | None = None,
    ) -> None:
        """`slots` is the number of long requests whose windows the cache can hold at once."""
        self.model, self.config, self.context, self.device = model, model.config, context, model.ops.device
        self.chunk = chunk or chunk_for(self.device)
        sizes = pool_sizes(self.config, context, self.chunk, slots)
        layout, extra = (model.ops.cache_dtype, model.ops.heads_first), drafter.config.cached_layers if drafter else ()
        # An image is one pass, which may be longer than a chunk. Its extra pages stay untouched until one comes.
        self.images = ImageEncoder(tower, model.ops)
        longest = max(self.chunk, *BUDGETS) if self.images.is_available else self.chunk
        self.sizes_with_images = pool_sizes(self.config, context, longest, slots)
        adopt = model.ops.pool if model.ops.is_lazy else None
        self.storage = KVStorage(self.config, context, self.sizes_with_images, self.device, *layout, extra, adopt)
        self.drafter = DraftRunner(drafter, self.storage) if drafter else None
        self._tapped = self.drafter if drafter and drafter.config.taps else None  # it is part of every causal pass
        self.cache = CacheManager(self.config, sizes, self.storage)
        self.runs_ahead = self._graphs = model.ops.capturable and (
            not self._tapped or self._tapped.model.ops.capturable
        )
        self._graph_rows = max(graph_rows(self.config, self.device, slots), MAX_BATCH)
        self._step_graph, self._forward_graph = Graphed(self.step_pass), Graphed(self._forward_pass)
        self._prefill_graph, self._token_pass = Graphed(self._prefill_pass), model.ops.replayed(self._forward_pass)
        self.masked = MaskedRunner(self) if self.config.masking else None

    def with_model(self, model: Model) -> "ModelRunner":
        """For the same weights under an adapter. It shares the cache, so one engine has to run both."""
        other = copy.copy(self)
        other.model, other._token_pass = model, model.ops.replayed(other._forward_pass)
        other._step_graph = self._step_graph.sibling(other.step_pass)
        other._forward_graph = self._forward_graph.sibling(other._forward_pass)
        other._prefill_graph = self._prefill_graph.sibling(other._prefill_pass)
        other.masked = self.masked and MaskedRunner(other, self.masked)
        return other

    def batch_size(self, waiting: int, rows: int, denoise: bool) -> int:
        """How many of `waiting` requests, of `rows` each, to run in one pass.

        Graphs come in powers of two. A batch of twice the largest is launched kernel by kernel instead, in the memory
        that is planned for a chunk of prefill: its kernels are long enough to hide their launches.
        """
        most = max(1, min(waiting, self.chunk // rows, MAX_CANVASES if denoise else MAX_BATCH))
        if not self._graphs:
            return most
        graphed = 1 << min(most, self._graph_rows // padded_rows(self.config, rows)).bit_length() - 1
        return most if most >= 2 * graphed else graphed

    @torch.no_grad()
    def prefill(self, table: BlockTable, ids: list[int]) -> None:
        """Add at most a chunk of tokens to the cache, or one whole image's."""
        if isinstance(ids[0], ImageToken):
            return self.image_pass(self.model.prefill, table, ids)
        # Short prompts share the commit's graph. The pass is causal, so no real token sees the padding.
        graphed = self._graphs and len(ids) <= self.config.lookahead
        inputs = self._causal_inputs([table], [ids], self.config.lookahead if graphed else len(ids))
        with self.on_device():
            (self._prefill_graph if graphed else self._prefill_pass)(*inputs)
        table.ids += ids

    @torch.no_grad()
    def image_pass(self, run: Callable[..., Result], table: BlockTable, ids: list[int]) -> Result:
        """`run` is the model's `prefill` or `encode`."""
        token = ids[0]
        assert isinstance(token, ImageToken) and isinstance(self.config, Gemma4Config)
        with self.on_device():
            run = partial(run, features=self.images.features(token, table.salt))
            inputs = self._causal_inputs([table], [[0] * len(ids)], len(ids))  # per-layer embeddings are the pad's
            result = self._causal(run, *inputs, span=self.config.two_way_images)
            self.model.ops.evaluated()
        table.ids += [ImageToken(token, token.digest)] * len(ids)
        return result

    @torch.no_grad()
    def forward(self, tables: list[BlockTable], tokens: list[list[int]]) -> list[HiddenStates]:
        """Add each table's tokens to the cache in one causal pass. The shorter lists are padded."""
        longest = max(map(len, tokens))
        graphed = self._has_graph(len(tokens), longest)
        rows = padded_rows(self.config, longest) if graphed else longest
        inputs = self._causal_inputs(tables, tokens, rows)
        replayed = rows == 1 or (len(tokens) == 1 and rows <= _REPLAYED_ROWS)
        run = self._forward_graph if graphed else self._token_pass if replayed else self._forward_pass
        with self.on_device():
            hidden, *logits = run(*inputs)
        # A single token is always looked at, and the head costs the same for one row as for several.
        if rows == 1 and not logits:
            logits = [self.head(hidden)]
        ready = logits[0].split(rows) if logits else [None] * len(tokens)
        for table, ids in zip(tables, tokens, strict=True):
            table.ids += ids
        each = zip(hidden.split(rows), tokens, ready, strict=True)
        return [HiddenStates(self.head, own[: len(ids)], logits) for own, ids, logits in each]

    @torch.no_grad()
    def propose(self, tables: list[BlockTable], tokens: list[int], hidden: list[Tensor], count: int) -> list[list[int]]:
        """The drafter's guesses at what follows each table and its token."""
        assert self.drafter
        for table in tables:
            self.cache.reserve(table, self.drafter.config.block)
        metadata, ids = self.storage.metadata(tables), torch.tensor(tokens).to(self.device)
        with self.on_device():
            return self.drafter.propose(metadata, ids, torch.stack(hidden), count)

    def denoise(self, tables: list[BlockTable], steps: list[tuple[Canvas, Draw]]) -> list[StepOutput]:
        """One denoising step for each table, in one pass. The canvases are of one size."""
        canvases, draws = zip(*steps, strict=True)
        if any(draw.pins.numel() for draw in draws):
            free = torch.full_like(draws[0].noise, FREE)
            draws = tuple(draw if draw.pins.numel() else draw._replace(pins=free) for draw in draws)
        given, draw = Canvas(*_joined(canvases)), Draw(*_joined(draws))
        return self._outputs(given, *self.step(self.prepare(tables, given.ids.shape[1]), given, draw))

    def merges(self, tokens: int) -> bool:
        """Whether to commit so many in the next step's pass. Only a whole canvas is, so that a GPU needs few graphs."""
        whole = self.model.ops.merges_commits and tokens == self.config.canvas
        return whole and self._denoiser.encoder_layers is None and not self._tapped

    @torch.no_grad()
    def commit_and_denoise(self, table: BlockTable, ids: list[int], canvas: Canvas, draw: Draw) -> StepOutput:
        """`prefill` and then `denoise`, as one pass."""
        metadata = self.prepare([table], len(ids) + canvas.ids.shape[1])
        committed, run = torch.tensor([ids]).to(self.device), self._step_graph if self._graphs else self.step_pass
        with self.on_device():
            results = run(*metadata, *canvas, *draw, committed)
        table.ids += ids
        return self._outputs(canvas, Canvas(*results[:4]), Outcome(*results[4:]))[0]

    @torch.no_grad()
    def step(self, metadata: AttentionMetadata, canvas: Canvas, draw: Draw) -> tuple[Canvas, Outcome]:
        run = self._step_graph if self._has_graph(*canvas.ids.shape) else self.step_pass
        with self.on_device():
            results = run(*metadata, *canvas, *draw)
        return Canvas(*results[:4]), Outcome(*results[4:])

    def blank_canvas(self, ids: Tensor) -> Canvas:
        return sampling.blank_canvas(self.model, ids)

    @torch.no_grad()
    def canvas_logits(self, table: BlockTable, ids: list[int], previous: Tensor | None) -> Tensor:
        """One step that stops at the logits, [C, V]."""
        model, metadata = self._denoiser, self.prepare([table], len(ids))
        canvas = self.blank_canvas(torch.tensor([ids], device=self.device))
        with self.on_device():
            if previous is not None:
                probabilities = previous.to(self.device).softmax(-1, dtype=torch.float32)
                canvas = canvas._replace(expected=model.ops.expect(probabilities, model.embedding))
            kv = self.storage.views(metadata, causal=False)
            return self.head(model.denoise(canvas.ids, canvas.expected, metadata.lengths, kv))

    @torch.no_grad()
    def head(self, hidden: Tensor) -> Tensor:
        with self.on_device():
            return self.model.ops.evaluated(self.model.logits(hidden))[0].float()

    def prepare(self, tables: list[BlockTable], rows: int) -> AttentionMetadata:
        """Reserves the pages for a pass that writes `rows` for each table, and lets experts change places before it."""
        if self.model.expert_cache:
            self.model.expert_cache.before_pass()
        for table in tables:
            self.cache.reserve(table, rows)
        return self.storage.metadata(tables)

    def not_finite(self) -> NumericalError:
        ops = self.model.ops
        return NumericalError(f"the model produced NaN or infinity ({ops.name} back end, {ops.dtype})")

    def on_device(self) -> AbstractContextManager[object]:
        return self.model.ops.on_device()

    def synchronize(self) -> None:
        self.model.ops.synchronize()

    @property
    def _denoiser(self) -> DiffusionGemma:
        assert isinstance(self.model, DiffusionGemma)  # requests that need a canvas are refused on other models
        return self.model

    def _outputs(self, given: Canvas, canvas: Canvas, outcome: Outcome) -> list[StepOutput]:
        on_host = HostCopy(given.ids, canvas.best, outcome.entropy, outcome.accepted, outcome.status)
        each = zip(*(tensor.chunk(len(given.ids)) for tensor in (outcome.hidden, *canvas)), strict=True)
        return [
            StepOutput(Canvas(*own), HiddenStates(self.head, hidden), partial(on_host.read, row))
            for row, (hidden, *own) in enumerate(each)
        ]

    def _has_graph(self, batch: int, rows: int) -> bool:
        return self._graphs and batch.bit_count() == 1 and batch * padded_rows(self.config, rows) <= self._graph_rows

    def _causal_inputs(self, tables: list[BlockTable], tokens: list[list[int]], rows: int) -> tuple[Tensor, ...]:
        ids = torch.tensor([own + [0] * (rows - len(own)) for own in tokens])
        return (ids.to(self.device), *self.prepare(tables, rows), *self.model.look_up(ids))

    # The passes, as functions of tensors alone, which is what a CUDA graph can hold.

    def _prefill_pass(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self._causal(self.model.prefill, *inputs)
        return self.model.ops.evaluated()

    def _causal(
        self,
        run: Callable[..., Result],
        ids: Tensor,
        tables: Tensor,
        lengths: Tensor,
        *looked_up: Tensor,
        span: bool = False,
    ) -> Result:
        metadata = AttentionMetadata(tables, lengths)
        inputs = ids, lengths, self.storage.views(metadata, True, span), *looked_up
        if not self._tapped:
            return run(*inputs)
        result = run(*inputs, taps=(taps := Taps(self._tapped.config.taps)))
        self._tapped.model.observe(taps, metadata, self.storage)
        return result

    def _forward_pass(self, ids: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        hidden = self._causal(self.model.encode, ids, *rest)
        ops = self.model.ops
        with_head = (ops.is_lazy or (self._graphs and len(ids) == 1)) and len(hidden) <= FEW_ROWS
        hidden, *logits = ops.evaluated(hidden, *([self.model.logits(hidden)] if with_head else ()))
        return (hidden, *(one.float() for one in logits))

    def step_pass(self, tables: Tensor, lengths: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        """Takes a canvas and a draw, then any tokens to commit first. As one function, its graphs share memory."""
        model, canvas, draw = self._denoiser, Canvas(*rest[:4]), Draw(*rest[4:8])
        metadata = AttentionMetadata(tables, lengths)
        if rest[8:]:
            kv = self._commit_views(metadata, rest[8].shape[1])
            hidden = model.commit_and_denoise(rest[8], canvas.ids, canvas.expected, lengths, kv)
        else:
            hidden = model.denoise(canvas.ids, canvas.expected, lengths, self.storage.views(metadata, causal=False))
        canvas, outcome = sampling.finish_step(model, canvas, draw, hidden)
        return model.ops.evaluated(*canvas, *outcome)

    def _commit_views(self, metadata: AttentionMetadata, rows: int) -> list[CommitView]:
        after = self.storage.views(metadata._replace(lengths=metadata.lengths + rows), causal=False)
        return [CommitView(*pair, rows) for pair in zip(self.storage.views(metadata, causal=True), after, strict=True)]


def _joined(batch: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*batch, strict=True)]
