"""On a real, local Ray. Only `scripts/test-ray` runs these, since Ray must not see a network."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

SWITCHES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture(scope="module", autouse=True)
def isolated():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert SWITCHES.items() <= os.environ.items() and "RAY_ADDRESS" not in os.environ
    assert os.environ["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1")
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()


def until(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def actors(title):
    children = psutil.Process().children(recursive=True)
    return [one for one in children if one.status() != "zombie" and title in " ".join(one.cmdline())]


def test_two_workers_give_the_rows_of_one_process_though_one_is_killed(tmp_path):
    rows = [{"id": f"r{n}", "prompt": f"Count from {n % 150} to {n % 150 + 9}." * (n != 7)} for n in range(600)]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [sys.executable, "-m", "sfumato", "batch", file, "--model", "mini", "--max-tokens", "60", "--out"]
    alone, shared = tmp_path / "alone.jsonl", tmp_path / "shared.jsonl"
    assert subprocess.run([*command, alone]).returncode == 1  # for the empty row
    with subprocess.Popen([*command, shared, "--ray", "local", "--workers", "2"]) as driver:
        until(lambda: driver.poll() is not None or (shared.exists() and shared.stat().st_size))
        victim, _ = actors("ray::MapWorker")
        victim.kill()
        assert len(shared.read_text().splitlines()) < 400
    assert (driver.returncode, shared.read_text()) == (1, alone.read_text())


def test_a_dead_replica_is_replaced():
    import ray
    from ray import serve

    from sfumato.integrations.ray import application

    def pids():
        return {one.pid for one in actors("ray::ServeReplica")}

    def healthy():
        return serve.status().applications["default"].deployments["sfumato"].replica_states.get("RUNNING") == 2

    ray.init("local", num_cpus=2, resources={"TPU": 0}, include_dashboard=False)
    try:
        serve.run(application(model="mini", replicas=2, api_key="k"))
        http = httpx.Client(base_url="http://127.0.0.1:8000", headers={"x-api-key": "k"}, trust_env=False, timeout=90)
        body = {"prompt": "Count from 1 to 3.", "options": {"seed": 0}}

        def answer():
            return "".join(json.loads(one)["response"] for one in http.post("/api/generate", json=body).iter_lines())

        assert answer() == "1, 2, 3" and http.get("/v1/models", headers={"x-api-key": "x"}).status_code == 401
        victim, _ = before = pids()
        psutil.Process(victim).kill()
        until(lambda: len(pids() - before) == 1 and healthy())
        assert [answer() for _ in range(6)] == ["1, 2, 3"] * 6
    finally:
        serve.shutdown()
        ray.shutdown()
