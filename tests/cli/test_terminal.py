import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pyte
import pytest

from sfumato.cli.render.escapes import HIDE_CURSOR, SHOW_CURSOR


def final_screen(output, lines, columns):
    """Every row that a terminal is left with, those that scrolled away included."""
    screen = pyte.HistoryScreen(columns, lines, history=1000)
    pyte.Stream(screen).feed(output)
    scrolled = ["".join(row[x].data for x in range(columns)) for row in screen.history.top]
    return "\n".join(row.rstrip() for row in [*scrolled, *screen.display]).rstrip().split("\n")


@pytest.mark.parametrize(("lines", "columns"), [(24, 80), (3, 12), (1, 60)])
def test_the_answer_stands_once_above_the_figures(terminal, lines, columns):
    answer = "one\n\n" + "x" * 100 + "\n" + "\n".join(map(str, range(30)))
    result = terminal("run", answer, size=(lines, columns)).finish()
    text = answer + "\n185 tokens · 1,234 tokens/s · 3 steps · diffusion · scripted back end"
    rows = [line[at : at + columns].rstrip() for line in text.split("\n") for at in range(0, len(line) or 1, columns)]
    assert final_screen(result.out, lines, columns) == rows
    assert "░" in result.out or lines == 1


def test_a_warning_stays_above_the_canvas(terminal):
    rows = final_screen(terminal("run", "a\nb\nwarn").finish().out, 24, 80)
    assert rows[:-1] == ["sfumato: warning: slow path", "a", "b", "warn"]


def test_an_error_replaces_the_canvas(terminal):
    assert final_screen(terminal("run", "a\nfail").finish().out, 24, 80) == ["sfumato: [bold]NaN␛[2J"]


@pytest.mark.parametrize("term", ["xterm-256color", "dumb"])
def test_model_text_is_never_an_escape_code(terminal, term):
    out = terminal("run", "\x1b]0;title\x07[red]a\x9b\u202e", env={"TERM": term}).finish().out
    assert "␛]0;title␇[red]a\ufffd\ufffd\r\n" in out
    assert not re.search("\x1b]|[\x07\x9b\u202e]", out)
    assert ("\x1b" in out) == (term != "dumb")


def test_no_color(terminal):
    out = terminal("run", "Hi", env={"NO_COLOR": "1"}).finish().out
    assert ("░" in out, "38;5" in out) == (True, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_terminal_in_order(terminal, number):
    session = terminal("run", "a\nforever")
    session.wait_for("step 2")
    session.process.send_signal(number)
    result = session.finish()
    assert result.status == 128 + number
    assert result.out.rindex(SHOW_CURSOR) > result.out.rindex(HIDE_CURSOR)
    assert final_screen(result.out, 24, 80) == [""]


def test_the_recorder_writes_an_animation(tmp_path):
    here = Path(__file__).parent
    command = [sys.executable, here / "scripted.py", "run", "<a&b>"]
    recorder = [sys.executable, here.parents[1] / "scripts/record.py", tmp_path / "a.svg", "--slow", "10"]
    subprocess.run([*recorder, "--", *command], check=True)
    words = "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert all(part in words for part in ("@keyframes", "step1", "<a&b>", "tokens/s", "slowed 10 times"))


def test_slow_replays_only_after_the_reply_is_finished(watch, script, monkeypatch):
    log = []
    monkeypatch.setattr(time, "sleep", lambda seconds: seconds and log.append("pause"))
    llm = script("abcdefgh", canvas=4)
    stream = llm.stream

    def logged(*args, **options):
        yield from stream(*args, **options)
        log.append("finished")

    monkeypatch.setattr(llm, "stream", logged)
    assert watch("run", "Hi", "--slow").last.startswith("abcdefgh\n")
    assert log[0] == "finished" and set(log[1:]) == {"pause"}
