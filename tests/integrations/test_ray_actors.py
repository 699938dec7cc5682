"""What runs inside Ray's actors, without Ray. `scripts/test-ray` runs them in it."""

import json
import pickle
from types import SimpleNamespace

import pytest

from sfumato.batch.jobs import Job
from sfumato.batch.settings import BatchSettings
from sfumato.errors import OptionError
from sfumato.integrations.ray import BatchActor, Replica, placement, replica_app
from sfumato.server.settings import Settings


def test_a_block_of_jobs_gives_a_block_of_rows():
    jobs = [Job("a", "line 1", [{"role": "user", "content": "Count from 1 to 3."}]), Job("b", "line 2", error="bad")]
    (block,) = BatchActor(BatchSettings({"model": "mini"}))({"jobs": [pickle.dumps(jobs)]})["rows"]
    assert [row.get("text", row) for row in json.loads(block)] == ["1, 2, 3", {"id": "b", "error": "bad"}]
    assert "no such model" in BatchActor(BatchSettings({"model": "./none"}))({"jobs": [b""]})["rows"][0]


def test_a_stalled_replica_is_unhealthy():
    replica = Replica()
    replica.app = replica_app({"model": "mini"}, Settings(stall=0))
    replica.check_health()
    replica.app.state.service.llm.loop.stepping = True
    with pytest.raises(RuntimeError, match="no pass"):
        replica.check_health()


def test_placement():
    def ray(*nodes):
        return SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": node} for node in nodes])

    cards, plain = ray({"CPU": 8, "GPU": 2}, {"CPU": 0}), ray({"CPU": 8}, {"CPU": 16})
    assert placement(cards, {}, None) == (2, {"num_gpus": 1})
    assert [placement(plain, {}, n) for n in (None, 4)] == [(2, {"num_cpus": 8}), (4, {"num_cpus": 4})]
    for cluster, load, workers in [(cards, {}, 3), (plain, {"device": "cuda"}, None), (plain, {"threads": 32}, 1)]:
        with pytest.raises(OptionError, match="has room for"):
            placement(cluster, load, workers)
