"""From users' files to rows."""

import json
import time

import pytest

from sfumato.data.rows import read_rows
from sfumato.errors import DataError

USER, ASSISTANT = {"role": "user", "content": "a, b\nç"}, {"role": "assistant", "content": "42"}
LINE = json.dumps({"prompt": USER["content"], "response": "42"}, ensure_ascii=False)
CELLS = '"a, b\nç",42\n'


@pytest.fixture
def read(tmp_path):
    def run(content, name="rows.txt"):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path).rows

    return run


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE}\n{LINE}",
        f"// two rows\n[{LINE},\n{LINE}]",
        f"```jsonl\n# two rows\n{LINE}\n// {LINE}\n{LINE}\n```\n",
        f"\ufeff{LINE}\r\n\r\n\ufeff{LINE},\r\n",
        f"{LINE}\n{LINE}\n".encode("utf-16"),
        json.dumps([{"Question": USER["content"], "Answer": 42, "id": 1}] * 2, indent=2),
        json.dumps({"messages": [USER, ASSISTANT]}) * 2,
        json.dumps({"prompt": [USER], "completion": [ASSISTANT]}) * 2,
        json.dumps({"instruction": USER["content"], "input": "", "output": "42"}) * 2,
        json.dumps({"conversations": [{"from": "human", "value": USER["content"]}, {"from": "gpt", "value": "42"}]})
        * 2,
        f"prompt,response\n{CELLS}\n,\n{CELLS}",
        f"\ufeffMy data\n\n Prompt , Response\n{CELLS}prompt,response\n{CELLS}".replace("\n", "\r\n"),
        f"Chat\nprompt,response\n{CELLS}{CELLS}",
        "sep=;\nprompt;response;\n" + '"a, b\nç";42;\n' * 2,
        ("\tprompt\tresponse\n" + '0\t"a, b\nç"\t42\n' * 2).encode("utf-16"),
        "messages\n" + ('"' + json.dumps([USER, ASSISTANT]).replace('"', '""') + '"\n') * 2,
    ],
)
def test_files_as_people_save_them(read, content):
    assert [(row.messages, row.response) for row in read(content)] == [([USER], ASSISTANT)] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINE}\n\n{LINE[:-1]}\n{LINE}", "line 3: not valid JSON"),
        (f"{LINE}\n[1]\n{LINE}", "line 2: the row must be an object"),
        (f'{LINE}\n{{"promt": "a", "response": "b"}}', "line 2: a row needs .* has text in 'promt', 'response'"),
        ('{"prompt": "a", "answer": "b", "output": "c"}', "both output and answer"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', r"line 1: messages\[0\].role is 'robot'"),
        ('{"text": "\\ud800"}', "line 1"),
        ('{"text": ' + "[" * 100_000, "nested too deeply"),
        (f"prompt,response\n{CELLS}a,b,c\n", "line 4: 3 cells under 2 columns"),
        (f'prompt,response\n{CELLS}"a,b\nc,d\n', "line 4: a quote is not closed"),
        (f"prompt,response\n{CELLS}".encode("cp1252"), "line 3: not UTF-8"),
        ("prompt,response\na,b\nc\0,d", "line 3: holds a NUL"),
        ('{"prompt": "a", "response": "b", "response": "c"}', "line 1: an object has the key 'response' twice"),
        ("prompt,Prompt\na,b", "two columns named 'prompt'"),
        ("a,b\n1,2", "nor CSV with a header"),
        ("prompt,response\n", "has no rows"),
        (b"PK\x03\x04\x14\0", "binary data.* JSON Lines or CSV"),
        (" \n", "is empty"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


def test_a_long_run_of_carriage_returns_does_not_hang(read):
    started = time.process_time()
    assert read(LINE + "\r" * 500_000 + LINE)[1].where.endswith("line 500001")
    assert time.process_time() - started < 10


def test_a_bad_byte_far_into_a_file_is_named_by_its_line(read):
    with pytest.raises(DataError, match="line 3000001: not UTF-8"):
        read(b"\n" * 3_000_000 + b"caf\xe9")
