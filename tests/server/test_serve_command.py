import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import typer

import sfumato
from sfumato.cli.commands.serve import serve
from sfumato.cli.model_files import served_name
from sfumato.cli.options import ModelOptions
from sfumato.errors import OptionError

# The real command, on a script that holds each pass back until a line comes on stdin.
COMMAND = """
import gc, sys
from denoiser import scripted_llm
from sfumato.cli import main
from sfumato.cli.options import ModelOptions
ModelOptions.load = lambda _, slots, loras: scripted_llm(lambda _: input(), slots=slots)
status = main()
sys.exit(status or gc.get_freeze_count() > 0)  # frozen objects are never freed, which the CPU kernels report
"""
FOLDERS = os.pathsep.join(str(Path(file).parents[1]) for file in (sfumato.__file__, __file__))


def url_of(process):
    return next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+", line)))


@pytest.fixture
def refusal(monkeypatch):
    """Why the command will not start, which it must know before it loads a model."""
    monkeypatch.setattr(ModelOptions, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    monkeypatch.delenv("SFUMATO_API_KEY", raising=False)
    app = typer.Typer()
    app.command()(serve)

    def run(*args):
        with pytest.raises(OptionError) as caught:
            app(list(map(str, args)), standalone_mode=False)
        return str(caught.value)

    return run


def test_mistakes_are_found_before_the_model_loads(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} on 127.0.0.1 is in use" in refusal("--port", port)
    assert "give --api-key, or --no-api-key" in refusal("--host", "0.0.0.0")
    assert "API key" in refusal("--api-key", " ")
    assert "contradicts" in refusal("--api-key", "k", "--no-api-key")
    assert "--allow-origin" in refusal("--allow-origin", "*")
    assert "--allow-host" in refusal("--allow-host", "http://gpu.test")


def test_the_model_is_loaded_with_the_options_that_run_takes(monkeypatch):
    def load(options, slots, loras):
        raise OptionError(options, slots)

    monkeypatch.setattr(ModelOptions, "load", load)
    app = typer.Typer()
    app.command()(serve)
    with pytest.raises(OptionError) as caught:
        app(["--port", "0", "--model", "m", "--context", "99", "--parallel", "2"], standalone_mode=False)
    assert caught.value.args == (ModelOptions(model="m", context=99), 2)


def test_the_models_id_shows_no_folder(tmp_path):
    stored = tmp_path / "models--owner--name" / "snapshots" / "abc"
    stored.mkdir(parents=True)
    (tmp_path / "big.gguf").touch()
    names = [served_name(model) for model in (None, "mini", "owner/name:Q8_0", str(tmp_path / "big.gguf"), str(stored))]
    assert names == ["mini", "mini", "owner/name:Q8_0", "big", "owner/name"]


def test_the_limit_on_open_files_is_raised_for_the_queue_or_bounds_it():
    program = (
        "from resource import *; from sfumato.server.running import room_for; setrlimit(RLIMIT_NOFILE, (256, 1000));"
        "print(room_for(300), getrlimit(RLIMIT_NOFILE)[0] > 600, 400 < room_for(4096) < 500)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "300 True True\n"


def test_mini_refuses_the_real_models_name_if_nobody_chose_it():
    command = [sys.executable, "-c", COMMAND, "serve", "--port", "0"]
    environment = {"PYTHONPATH": FOLDERS, "HF_HOME": os.environ["HF_HOME"], "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            response = httpx.get(f"{url_of(process)}/v1/models/diffusiongemma", trust_env=False, verify=False)
            assert response.status_code == 404
        finally:
            process.kill()


def test_sigterm_lets_a_request_finish_and_takes_no_more():
    environment = {"PYTHONPATH": FOLDERS, "SFUMATO_API_KEY": "secret", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", COMMAND, "serve", "--model", "mini", "--port", "0"]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = url_of(process)
            body = {"model": "diffusiongemma", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                assert client.get("/v1/models").status_code == 401
                assert "GET /v1/models 401" in process.stderr.readline()
                with client.stream(
                    "POST", "/v1/chat/completions", json=body, headers={"x-api-key": "secret"}
                ) as stream:
                    process.send_signal(signal.SIGTERM)
                    assert "stopping after 1 more request;" in process.stderr.readline()
                    with pytest.raises(httpx.TransportError):
                        client.get("/health")
                    print("Goodbye.", file=process.stdin, flush=True)
                    lines = [line[6:] for line in stream.iter_lines() if line.startswith("data: ")]
            assert json.loads(lines[1])["choices"][0]["delta"]["content"] == "Goodbye." and lines[-1] == "[DONE]"
            assert process.wait(30) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
