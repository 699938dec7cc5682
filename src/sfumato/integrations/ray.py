"""Batches on Ray Data, and replicas on Ray Serve. Ray does all the scheduling. See docs/batch.md."""

import json
import os
import pickle
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from typing import Any

from fastapi import FastAPI

from sfumato.batch.jobs import Job
from sfumato.batch.settings import BatchSettings
from sfumato.data.tool_use import Json
from sfumato.errors import OptionError, SfumatoError
from sfumato.llm import load_with
from sfumato.loading.loader import Loader
from sfumato.server.app import create_app
from sfumato.server.settings import QUEUE, Settings

_BLOCK = 64  # rows; what a lost actor costs
_RETRIES = 3  # Ray's own default has no limit, so a row that kills its actor would run for ever
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}


class BatchActor:
    """One engine. A block is one value, since Arrow would want a type for each column of users' data."""

    def __init__(self, settings: BatchSettings) -> None:
        self._failure = ""
        try:
            self._worker = settings.worker(load_with(Loader(**settings.load)))
        except SfumatoError as error:  # raised here, it would be retried, and reach the user as a traceback
            self._failure = str(error)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, list[str]]:
        return {"rows": [json.dumps(self._failure or [*self._worker.rows(pickle.loads(one))]) for one in batch["jobs"]]}


def batch_rows(
    address: str, settings: BatchSettings, jobs: Iterable[Job], workers: int | None = None
) -> Generator[Json, None, None]:
    """As one process gives them, in the same order. `address` is that of a cluster, or "local" to start one."""
    ray = _ray()
    try:
        own = {"include_dashboard": False, "resources": {"TPU": 0}} if address == "local" else {}  # or it asks Google
        ray.init(address, **own, logging_level="error", log_to_driver=False, ignore_reinit_error=True)
    except (ConnectionError, ValueError) as error:
        raise OptionError(f"cannot reach Ray at {address}: {error}") from None
    try:
        import pyarrow

        count, resources = placement(ray, settings.load, workers)
        if cores := resources.get("num_cpus"):
            settings = replace(settings, load=settings.load | {"threads": cores})
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order, context.enable_progress_bars = True, False
        waiting = iter(jobs)
        blocks = iter(lambda: list(islice(waiting, _BLOCK)), [])
        stored = [ray.put(pyarrow.table({"jobs": [pickle.dumps(block)]})) for block in blocks]  # Ray spills to disk
        answered = ray.data.from_arrow_refs(stored).map_batches(
            BatchActor, fn_constructor_args=[settings], batch_size=None, compute=ray.data.ActorPoolStrategy(size=count),
            max_restarts=_RETRIES, max_task_retries=_RETRIES, **resources,
        )  # fmt: skip
        for block in answered.iter_batches(batch_size=None, prefetch_batches=0):
            for rows in map(json.loads, block["rows"]):
                if isinstance(rows, str):
                    raise OptionError(f"on a worker: {rows}")
                yield from rows
    except ray.exceptions.RayError as error:
        raise SfumatoError(f"Ray gave up, and --resume goes on: {str(error).strip().splitlines()[-1]}") from None
    finally:
        ray.shutdown()


def replica_app(load: Json, settings: Settings) -> FastAPI:
    """The whole server, guards and all."""
    app = create_app(load_with(Loader(**load)), settings)
    app.state.service.warm()
    return app


class Replica:
    app: FastAPI  # Ray sets it

    def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if (service := self.app.state.service).silence > service.settings.stall:
            raise RuntimeError(f"the engine has work, and has finished no pass for {service.silence:.0f} seconds")


def application(arguments: Mapping[str, Any] | None = None, /, **keywords: Any) -> Any:
    """For `ray.serve.run`, or for `serve run sfumato.integrations.ray:application model=...`.

    It takes the keywords of `sfumato.load`; `replicas`, `gpus` for each, `name`, `parallel`; and for the server's
    guards `api_key` (or SFUMATO_API_KEY), `hosts` and `origins`.
    """
    _ray()
    from ray import serve

    load = {**(arguments or {}), **keywords}
    load |= {name: int(load[name]) for name in ("replicas", "parallel", "context", "threads") if load.get(name)}
    key = load.pop("api_key", os.environ.get("SFUMATO_API_KEY")) or None
    names = (load.pop(name, ()) for name in ("hosts", "origins"))
    hosts, origins = (tuple(one.split(",") if isinstance(one, str) else one) for one in names)
    if not load.get("model"):
        raise OptionError("give a model, by a name or a path that every machine can open")
    settings = Settings(load.pop("name", os.path.basename(load["model"])), key, QUEUE, hosts, origins)
    replicas, load["slots"] = load.pop("replicas", 1), load.pop("parallel", 4)
    resources = {"num_cpus": load.get("threads") or 1, "num_gpus": float(load.pop("gpus", _wants_gpu(load)))}

    served = serve.ingress(lambda: replica_app(load, settings))(Replica)
    # Ray would give a replica five requests at a time, and the engine gains from more.
    options = {"num_replicas": replicas, "max_ongoing_requests": QUEUE, "ray_actor_options": resources}
    return serve.deployment(served, name="sfumato", **options).bind()


def _ray() -> Any:
    if not find_spec("ray"):
        raise OptionError("this needs Ray: pip install 'sfumato[ray]'")
    os.environ.update(_QUIET)
    import ray

    return ray


def _wants_gpu(load: Json) -> bool:
    return str(load.get("device")).startswith("cuda")


def placement(ray: Any, load: Json, workers: int | None) -> tuple[int, Json]:
    """How many engines, and what each reserves. Ray would wait for ever for more than it has."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if _wants_gpu(load) or (gpus and load.get("device") is None):
        count, room, resources = workers or max(1, gpus), gpus, {"num_gpus": 1}
    else:
        count = workers or max(1, len(nodes))
        cores = int(min((node["CPU"] for node in nodes), default=1))
        threads = load.get("threads") or max(1, cores // -(-count // max(1, len(nodes))))
        room, resources = sum(int(node["CPU"] // threads) for node in nodes), {"num_cpus": threads}
    if count > room:
        raise OptionError(f"the cluster has room for {room} of the {count} workers; lower --workers or --threads")
    return count, resources
