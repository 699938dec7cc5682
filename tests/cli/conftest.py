import os
import select
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import sfumato
from sfumato.cli import main

SCRIPTED = [sys.executable, str(Path(__file__).with_name("scripted.py"))]
ENVIRONMENT = {"TERM": "xterm-256color", "PYTHONUTF8": "1", "PYTHONPATH": str(Path(sfumato.__file__).parents[1])}


@pytest.fixture
def invoke(capfd):
    """Runs the command line in this process, which has torch loaded already."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*args):
        capfd.readouterr()
        with warnings.catch_warnings():
            status = main([str(arg) for arg in args])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def start():
    """Starts the command line on the scripted model, with pipes unless told otherwise."""
    processes = []

    def run(*args, env=(), **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        processes.append(
            subprocess.Popen(
                [*SCRIPTED, *map(str, args)],
                env=ENVIRONMENT | dict(env),
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
                **streams,
            )
        )
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def piped(start):
    def run(*args, stdin=b"", env=()):
        process = start(*args, env=env)
        out, err = process.communicate(stdin, timeout=30)
        return SimpleNamespace(status=process.returncode, out=out.decode(), err=err.decode())

    return run


@pytest.fixture
def terminal(start):
    """Starts the scripted command line in a pseudo-terminal."""
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    ours, theirs = pty.openpty()

    def run(*args, size=(24, 80), env=()):
        termios.tcsetwinsize(theirs, size)
        process = start(*args, env=env, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        return Terminal(process, ours)

    yield run
    os.close(ours)


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self.descriptor, self.data, self.seen = process, descriptor, b"", 0

    def type(self, text):
        os.write(self.descriptor, text.encode())

    def wait_for(self, text):
        while (found := self.data.find(text.encode(), self.seen)) < 0:
            assert self._read(), f"{text!r} never came: {self.data[-500:]!r}"
        self.seen = found + len(text.encode())

    def interrupt(self):
        time.sleep(0.1)  # readline misses a signal that comes between its prompt and its wait
        self.process.send_signal(signal.SIGINT)

    def finish(self):
        while self._read():
            pass
        return SimpleNamespace(status=self.process.wait(10), out=self.data.decode())

    def _read(self):
        assert select.select([self.descriptor], [], [], 30)[0], f"no output after {self.data[-500:]!r}"
        try:
            chunk = os.read(self.descriptor, 65536)
        except OSError:  # how Linux reports the end
            return False
        self.data += chunk
        return bool(chunk)
