import pytest

from sfumato.data.rows import read_rows

PROMPT = "\x1b[?2004h"  # the editor asks for bracketed paste once it reads keys


def test_piped_lines_make_a_conversation(invoke, echo):
    result = invoke("chat", "--system", "S", stdin="a\r\n\r\nb\r\n/clear\r\nc\r\n/exit\r\nd".encode("utf-16"))
    assert (result.status, result.out, result.err) == (0, "S|a\nS|a|S|a|b\nS|c\n", "")


def test_each_line_is_answered_before_the_next_arrives(start):
    process = start("chat")
    process.stdin.write(b"a\n")
    process.stdin.flush()
    assert process.stdout.readline() == b"a\n"


def test_a_refused_turn_loses_nothing(invoke, echo):
    result = invoke("chat", stdin=b"a\n" + b"x" * 1000 + b"\n/quti\n/etc/hosts?\n")
    assert (result.status, result.out) == (1, "a\na|a|/etc/hosts?\n")
    too_long, unknown = result.err.splitlines()
    assert "1004 tokens; this turn was left out" in too_long
    assert "there is no command /quti" in unknown


def test_ctrl_c_cancels_the_reply_and_keeps_the_conversation(terminal):
    session = terminal("chat")
    for line, sign in [("a", "tokens/s"), ("forever", "step 2")]:
        session.wait_for(PROMPT)
        session.type(line + "\n")
        session.wait_for(sign)
    session.interrupt()
    session.wait_for(PROMPT)
    session.type("b\n")
    session.wait_for("a|a|b\r\n")
    session.wait_for(PROMPT)
    session.type("\x04")
    assert session.finish().status == 0


def test_it_takes_two_ctrl_c_to_leave(terminal):
    session = terminal("chat")
    for _ in range(2):
        session.wait_for(PROMPT)
        session.interrupt()
    result = session.finish()
    assert (result.status, "Traceback" in result.out) == (130, False)


@pytest.mark.parametrize("command", [["run", "Hi"], ["chat"]])
def test_temperature_zero_repeats_a_canvas(invoke, tiny, command):
    def reply(*flags):
        return invoke(*command, "--model", tiny, "--max-tokens", 16, "--steps", 2, *flags, stdin=b"Hi\n").out

    assert reply("--temperature", 0) == reply("--temperature", 0) != reply("--temperature", 0, "--seed", 1)


def test_commands(invoke, echo, tmp_path):
    saved = tmp_path / "my chat.json"
    lines = ["/retry", "/system S", "a", "/system T", "/retry", f"/save {saved}", "b", f"/save '{saved}'", "/clear"]
    lines += [
        "/system none",
        "c",
        f"/save {saved}",
        f"/load {tmp_path}",
        f"/load {saved}",
        "/system",
        "/retry",
        "/help",
    ]
    result = invoke("chat", stdin="\n".join(lines).encode())
    assert result.out.splitlines() == ["S|a", "T|a", "T|a|T|a|b", "c", "T|a|T|a|b"]
    for words in ("nothing to retry", "exists already", "cannot read", "\nT\n", "/load PATH"):
        assert words in result.err
    assert [row.response["content"] for row in read_rows(saved).rows] == ["T|a|T|a|b"]


def test_several_lines_and_history(terminal, tmp_path):
    session = terminal("chat", "--history", history := tmp_path / "history")
    for keys in (
        "a\x1b\rb\r",
        "/clear\r",
        '"""c\rd"""\r',
        "\x1b[A\r",
        "\x1b[200~e\rf\x1b[201~\r",
        f"/save {tmp_path}/s\r",
    ):
        session.wait_for(PROMPT)
        session.type(keys)
    session.wait_for("Saved")
    (row,) = read_rows(tmp_path / "s").rows
    assert [turn["content"] for turn in row.messages[::2]] == ["c\nd", "c\nd", "e\nf"]
    assert "+a\n+b\n" in history.read_text() and history.stat().st_mode & 0o77 == 0
