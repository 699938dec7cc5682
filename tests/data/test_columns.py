import json

import pytest

from sfumato.data.columns import Columns
from sfumato.data.records import records
from sfumato.data.rows import read_rows
from sfumato.errors import DataError


def test_named_columns_win_over_the_usual_ones(tmp_path):
    (path := tmp_path / "a.csv").write_text("Mail Body,Team,input,label,output\nHelp,sales,x,false,y\n")
    for columns, prompt in [
        (Columns(prompt="mail body", response="Team"), "Help"),
        (Columns("Route: {mail_body} ({input})", response="team"), "Route: Help (x)"),
    ]:
        (row,) = read_rows(path, columns=columns).rows
        assert ([one["content"] for one in row.messages], row.response["content"]) == ([prompt], "sales")
        assert {"label", "output"} <= {*row.unread()} and ("input" in row.unread()) == (prompt == "Help")
    with pytest.raises(DataError, match="line 2: there is no column 'body'; this row has 'mail_body'"):
        read_rows(path, columns=Columns(prompt="body"))


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_is_read_only_as_far_as_it_is_used(tmp_path, indent):
    rows = "".join(json.dumps({"prompt": f"p{n}"}, indent=indent) + "\n" for n in range(20_000))
    (path := tmp_path / "a.jsonl").write_bytes(rows.encode() + b"\xff")
    each = records(path, (), True)
    assert [next(each)[1] for _ in range(19_000)][-1] == {"prompt": "p18999"}
    with pytest.raises(DataError, match="not UTF-8"):
        list(each)
