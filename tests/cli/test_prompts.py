import re

import pytest

from sfumato.cli import prompts
from sfumato.cli.prompts import read_prompt
from sfumato.errors import PromptError

TEXT = "Inês, 34\n煙 😀\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, newline):
    (tmp_path / "p").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_prompt(None, tmp_path / "p") == TEXT
    assert read_prompt("First", tmp_path / "p") == "First\n\n" + TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no text"),
        (b"\xef\xbb\xbf \r\n", "holds no text"),
        (b"\x89PNG\r\n\x1a\n", "is an image, and sfumato reads text only"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "is an image"),
        (b"GIF89a\x20\x03\x58\x02\xf7", "is an image"),
        (b"RIFF\n\x10\0\0WEBPVP8 ", "is an image"),
        (b"\0\0\0\x18ftypheic", "is an image"),
        (b"BM6\x10\0\0\0\0\0\x006", "is an image"),
        ("Inês".encode("cp1252"), "save it as UTF-8"),
        ("Inês".encode("utf-16")[:-1], "is not UTF-8 or UTF-16 text"),
        (b"GGUF\x03\0\0\0", "holds binary data"),
        (b"x" * 101, "is too long for a prompt"),
    ],
)
def test_a_file_that_is_no_prompt(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(prompts, "_MAX_CHARACTERS", 100)
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(PromptError, match=f"{re.escape(str(tmp_path / 'p'))} .*{message}"):
        read_prompt("First", tmp_path / "p")


@pytest.mark.parametrize("text", ["GIF89a is a format", "BMW, 1994", "II* and more", "RIFF raff"])
def test_text_that_begins_like_an_image(tmp_path, text):
    (tmp_path / "p").write_text(text)
    assert read_prompt(None, tmp_path / "p") == text


@pytest.mark.parametrize(("name", "message"), [("missing", "No such file"), (".", "Is a directory")])
def test_a_wrong_path(tmp_path, name, message):
    with pytest.raises(PromptError, match=f"cannot read .*: {message}"):
        read_prompt(None, tmp_path / name)


def test_no_prompt_at_all(invoke, terminal):
    assert invoke("run").err == "sfumato: the prompt is empty: standard input holds no text\n"
    result = terminal("run").finish()
    assert (result.status, result.out.count("give it as an argument")) == (1, 1)
