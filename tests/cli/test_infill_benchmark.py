import runpy
from pathlib import Path

import pytest
from denoiser import THOUGHT, scripted_llm

import sfumato

TEXT = "a = 1\nb = 22\n\nc = 3\nd = 4\n"


@pytest.fixture(scope="module")
def benchmark():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/infill.py"))


def test_holes_are_seeded_and_of_their_kind(benchmark):
    cut = {kind: benchmark["cut_holes"]([TEXT], kind, 4, 0) for kind in benchmark["KINDS"]}
    assert all("".join(hole) == TEXT and hole[1].strip() for holes in cut.values() for hole in holes)
    assert sorted(hole[1] for hole in cut["one line"]) == ["a = 1", "b = 22", "c = 3", "d = 4"]
    assert all("\n" in hole[1] for hole in cut["several lines"])
    assert all("\n" not in middle and prefix[-1] == " " for prefix, middle, _ in cut["part of a line"])
    again, other = (benchmark["cut_holes"]([TEXT], "part of a line", 4, seed) for seed in (0, 1))
    assert again == cut["part of a line"] != other


@pytest.mark.parametrize(("keeps_to_it", "figures"), [(True, ["25%", "0%"]), (False, ["0%", "75%"])])
def test_matches_and_fallbacks_are_counted(benchmark, tmp_path, monkeypatch, capsys, keeps_to_it, figures):
    def reply(prompt):
        passage = prompt.rsplit("```", 2)[1]
        return f"{THOUGHT}```{passage.replace('<HOLE>', 'b = 22' if keeps_to_it else '?<turn|>')}```<turn|>"

    monkeypatch.setattr(sfumato, "load", lambda *_, **__: scripted_llm(reply, canvas=64))
    (tmp_path / "a.py").write_text(TEXT)
    (tmp_path / "b.bin").write_bytes(b"\xff\0")
    benchmark["main"]([str(tmp_path), "--holes", "4", "--strategy", "anchor"])
    out, err = capsys.readouterr()
    (row,) = (line.split() for line in out.splitlines() if line.startswith("one line"))
    assert row[5:7] == figures and "left out 1 of 2 files" in err
