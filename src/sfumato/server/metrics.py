"""The numbers behind /metrics. Each server has its own registry, and the engine's are read when they are asked for."""

from collections.abc import Iterator, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sfumato.editing.decide import Decisions
from sfumato.engine import Engine
from sfumato.outputs import Reply
from sfumato.server.budget import Budget

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)  # from a GPU's canvas to a CPU's


class Metrics(Collector):
    def __init__(self, engine: Engine, held: Sized, budget: Budget) -> None:
        self._engine, self._held, self._budget = engine, held, budget
        self.registry = own = CollectorRegistry()
        own.register(self)
        ProcessCollector(registry=own)
        self.requests = Counter("sfumato_requests", "Requests; 499 is a hang-up.", ["route", "status"], registry=own)
        self._tokens = Counter("sfumato_tokens", "Tokens of finished requests.", ["kind"], registry=own)
        self._steps = Counter("sfumato_steps", "Denoising steps of finished requests.", registry=own)
        self._total = Histogram("sfumato_request_seconds", "From admission to the end.", buckets=_SECONDS, registry=own)
        self._first = Histogram(
            "sfumato_first_token_seconds", "From admission to the first final text.", buckets=_SECONDS, registry=own
        )

    def finished(self, result: Reply | Decisions, seconds: float) -> None:
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(kind).inc(getattr(result.usage, f"{kind}_tokens"))
        self._total.observe(seconds)
        if isinstance(result, Reply):
            self._steps.inc(result.steps)
            self._tokens.labels("drafted").inc(result.drafted_tokens)
            self._tokens.labels("accepted").inc(result.accepted_tokens)
            self._first.observe(seconds - (result.timings.total - result.timings.first_token))

    def collect(self) -> Iterator[Metric]:
        stats, cache = self._engine.stats, self._engine.cache
        yield GaugeMetricFamily("sfumato_requests_held", "Requests that are running or waiting.", len(self._held))
        yield GaugeMetricFamily("sfumato_queue_bytes", "Counted for bodies and unsent answers.", self._budget.used)
        yield CounterMetricFamily("sfumato_passes", "Forward passes after the prompts'.", stats.passes)
        yield CounterMetricFamily("sfumato_pass_shares", "Requests served, summed over passes.", stats.served)
        yield CounterMetricFamily("sfumato_encoded_tokens", "Tokens encoded into the cache.", stats.prefilled)
        pages = GaugeMetricFamily("sfumato_cache_pages", "Pages of the cache.", labels=["pool", "state"])
        cached = [table for table in list(cache.tables) if table.cached]
        for name, pool, kept in (
            ("global", cache.full, {page for one in cached for page in one.full[:]}),
            ("sliding", cache.sliding, {page for one in cached for page in one.sliding[one.evicted :]}),
        )[: 2 if cache.window else 1]:
            free = set(pool.free)  # the engine goes on meanwhile, so a page may be in both
            pages.add_metric([name, "free"], len(free))
            pages.add_metric([name, "prefix"], len(kept - free))
            pages.add_metric([name, "request"], pool.size - len(kept | free))
        yield pages
