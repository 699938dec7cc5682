"""Loading by repository name, with the real client against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

COMMIT = "1" * 40
PROGRAM = """
import sfumato
for name in ("owner/tiny", "owner/absent"):
    try:
        print(len(sfumato.load(name, device="cpu").generate("Hi", max_tokens=3, steps=1, seed=0).token_ids))
    except sfumato.CheckpointError as error:
        print(error)
"""


@pytest.fixture
def hub(tiny):
    files = {path.name: path.read_bytes() for path in tiny.iterdir()} | {"pytorch_model.bin": b"a pickle"}
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            path = self.path.partition("?")[0]
            listing = [
                {"type": "file", "path": n, "rfilename": n, "size": len(b), "oid": COMMIT} for n, b in files.items()
            ]
            body = files.get(path.rpartition("/")[2], b"")
            if path.startswith("/api/"):
                info = {"id": "owner/tiny", "sha": COMMIT, "siblings": listing}
                body = json.dumps(listing if "/tree/" in path else info).encode()
            self.send_response(200 if "owner/tiny" in path else 404)
            if "owner/tiny" not in path:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_repository_is_downloaded_once_and_then_works_offline(hub, tmp_path):
    endpoint, asked = hub
    quiet = dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_XET"), "1")
    environment = quiet | {"HOME": str(tmp_path), "HF_ENDPOINT": endpoint, "PATH": os.defpath}

    def run(**more):
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    tokens, error = run()
    assert tokens == "3" and "owner/absent" in error and "no such repository" in error
    assert not any(path.endswith(".bin") for path in asked)
    asked.clear()
    tokens, error = run(HF_HUB_OFFLINE="1")
    assert tokens == "3" and "not in the local cache" in error and not asked
