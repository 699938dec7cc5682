import gzip

import pytest

from sfumato.cli.prompts import read_prompt
from sfumato.errors import DataError

TEXT = "Inês, 34\n煙 😀\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, newline):
    (tmp_path / "p").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_prompt(None, tmp_path / "p") == TEXT
    assert read_prompt("First", tmp_path / "p") == "First\n\n" + TEXT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p", b"", " holds no text"),
        ("p", b"\xef\xbb\xbf \r\n", " holds no text"),
        ("p.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", " is an image, not text"),
        ("p.JPG", b"\xff\xd8\xff\xe0\0\x10JFIF", " is an image"),
        ("p", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", " holds binary data"),
        ("p", b"GGUF\x03\0\0\0", " holds binary data"),
        ("p.txt.gz", gzip.compress(b"Hi", mtime=0), " is compressed with gzip"),
        ("p", "Hi\nInês".encode("cp1252"), ", line 2: not UTF-8 text; save it as UTF-8"),
        ("p", "Inês".encode("utf-16")[:-1], " is not UTF-16-LE text"),
    ],
)
def test_a_file_that_is_no_prompt(refused, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert f"{tmp_path / name}{message}" in refused("run", "First", "--file", tmp_path / name)


@pytest.mark.parametrize("line", [b"x" * 1000, b"x" * 999 + b"\n", b"\n" * 1000], ids=["one line", "many", "blank"])
def test_a_file_that_is_too_long(refused, line):
    assert "over 16,000,000 characters" in refused("run", stdin=line * 16_001)


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "euc_kr", "cp1252"])
@pytest.mark.parametrize(
    "args",
    [
        "edit p Do --write", "fill p --write", "fill -", "run", "run --file p", "run Hi --schema p", "run Hi --tools p",
        "decide --ask Is? --file p", "decide Hi --questions p", "eval --data p", "eval --puzzles p", "analyze p",
    ],
)  # fmt: skip
def test_no_reader_guesses_an_encoding(refused, tmp_path, monkeypatch, args, encoding):
    monkeypatch.chdir(tmp_path)
    name = "Inês" if encoding == "cp1252" else "表"
    (tmp_path / "p").write_bytes(data := f'{{"name": "{name} Barlow", "age": 35, "city": "Porto"}}'.encode(encoding))
    advice = "name its encoding with --encoding" if args.startswith(("edit", "fill")) else "save it as UTF-8"
    assert f"line 1: not UTF-8 text; {advice}" in refused(*args.split(), stdin=data)
    assert (tmp_path / "p").read_bytes() == data


def test_chat_guesses_no_encoding(invoke, echo):
    result = invoke("chat", stdin="表\n".encode("shift_jis"))
    assert (result.status, result.out) == (1, "") and "not UTF-8 text" in result.err


def test_text_under_an_images_name_is_text(tmp_path):
    (tmp_path / "p.svg").write_text("<svg/>")
    assert read_prompt(None, tmp_path / "p.svg") == "<svg/>"


@pytest.mark.parametrize(("name", "message"), [("missing", "No such file"), (".", "Is a directory")])
def test_a_wrong_path(tmp_path, name, message):
    with pytest.raises(DataError, match=f"cannot read .*: {message}"):
        read_prompt(None, tmp_path / name)


def test_no_prompt_at_all(invoke, terminal):
    assert invoke("run").err == "sfumato: the prompt is empty: standard input holds no text\n"
    result = terminal("run").finish()
    assert (result.status, result.out.count("give it as an argument")) == (1, 1)
