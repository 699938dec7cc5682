import io
import json
import re
from base64 import b64decode
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from sfumato.evals.heatmap import COLOURS

HEADER = {"format": "sfumato-trace", "version": 1, "sfumato": "0.1.0", "backend": "cpu", "prompt_ids": [2]}


def canvas(accepted, entropy=None, count=None, number=0, pins=(), **commit):
    """Lines as the first release wrote them. `accepted` is a string of 0 and 1 for each step, or a table."""
    accepted = np.array([list(map(int, row)) for row in accepted], bool)
    entropy = np.full(accepted.shape, 0.5) if entropy is None else np.array(entropy, float)
    entropy[:, list(pins)] = 0
    ids = list(range(10, 10 + accepted.shape[1]))
    given = [token if at in pins else 7 for at, token in enumerate(ids)]
    same = {"event": "draft", "canvas": number, "input_ids": given, "token_ids": ids, "text": ""}
    steps = enumerate(zip(accepted.tolist(), entropy.tolist(), strict=True))
    drafts = [same | {"step": step, "accepted": row, "entropy": entropies} for step, (row, entropies) in steps]
    return [*drafts, {"event": "commit", "text": "", "token_ids": ids[:count], **commit}]


def reply(*lines, **header):
    return [HEADER | header, *lines, {"event": "finished", "reply": {}}]


@pytest.fixture
def saved(tmp_path):
    def save(*lines, tail=""):
        (tmp_path / "t.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
        return tmp_path / "t.jsonl"

    return save


@pytest.fixture
def analyzed(invoke):
    def run(*args):
        done = invoke("analyze", "--json", *args)
        assert done.status == 0, done.err
        return json.loads(done.out)["results"]

    return run


def tau(times):
    return stats.kendalltau(range(len(times)), times).statistic


def test_a_canvas_worked_by_hand(saved, analyzed):
    # Position 0 is a pin, 2 is un-accepted once, 5 is never accepted, and the last two are the stop id and the fill.
    steps = ["11100011", "11000001", "11101011", "11111011"]
    (order,) = analyzed(saved(*reply(*canvas(steps, count=6, pins=[0]))))
    assert order["tau"] == pytest.approx(tau([0, 0, 3, 2, 4])) and order["tau_interval"] is None
    assert (order["tokens"], order["steps"], order["same_step"]) == (5, 4, 0.1)
    assert (order["unaccepts"], order["replies_with_unaccepts"], order["never_accepted"]) == (1, 1, 0.2)
    assert order["tokens_per_accepting_step"] == pytest.approx(4 / 3)
    assert order["block_tau"] == {"4": 1, "8": None, "16": None, "32": None, "64": None}
    assert (order["task"], order["auroc"]) == (None, None)


def test_a_reply_may_have_canvases_of_several_sizes(saved, analyzed):
    whole, short = (["1" * (rows // 2) + "0" * (rows // 2), "1" * rows] for rows in (256, 64))
    (order,) = analyzed(saved(*reply(*canvas(short), *canvas(whole, number=1), *canvas(short, count=9, number=2))))
    assert (order["tokens"], order["steps"]) == (64 + 256 + 9, 6)


def test_many_replies_against_scipy(saved, analyzed):
    rng, lines, firsts, scores = np.random.default_rng(0), [], [], {True: [], False: []}
    for number in range(12):
        first, entropy = rng.integers(4, size=150) + np.arange(150) // 60, rng.random((6, 150))
        lines += [*reply(*canvas(np.arange(6)[:, None] >= first, entropy)), {"event": "score", "correct": number < 7}]
        firsts.append(first)
        scores[number < 7].append(-entropy[first, np.arange(150)].mean())
    (order,) = analyzed(saved(*lines))
    assert order["tau"] == pytest.approx(np.mean([tau(first) for first in firsts]))
    assert order["tau_interval"][0] < order["tau"] < order["tau_interval"][1]
    assert order["tau_control"] == pytest.approx(tau(np.arange(150) // 16))
    for size in (4, 8, 16, 32, 64):
        blocks = [[first[start : start + size].mean() for start in range(0, 150, size)] for first in firsts]
        assert order["block_tau"][str(size)] == pytest.approx(np.mean(list(map(tau, blocks))))
    assert order["auroc"] == pytest.approx(stats.mannwhitneyu(scores[True], scores[False]).statistic / 35)
    assert (order["right"], order["wrong"], order["tau_replies"]) == (7, 5, 12)


def test_the_order_of_canvases_does_not_count(saved, analyzed):
    lines = [*canvas(["001", "011", "111"]), *canvas(["10", "11"], number=1), *canvas(["11"], number=2)]
    (order,) = analyzed(saved(*reply(*lines)))
    assert (order["tau"], order["steps"]) == (pytest.approx((3 * -1 + 2 * 1) / 5), 6)


def test_what_is_left_out_is_named(saved, invoke):
    whole = reply(*canvas(["10", "11"]), {"event": "commit", "text": "", "token_ids": [1, 2, 3]}, {"event": "new"})
    lines = *whole, *reply(*canvas(["11"]), mode="verified"), *reply(*canvas(["11"], count=0)), *whole[:2]
    done = invoke("analyze", saved(*lines, tail='{"event":"dra'), "--json")
    report = json.loads(done.out)
    assert [order["replies"] for order in report["results"]] == [1] and done.err.count("\n") == 5
    for note, words in zip(report["notes"], ["cut short", "verified", "interrupted", "no canvas", "(3)"], strict=True):
        assert words in note


GOOD = canvas(["10", "11"])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "is empty"),
        ([{"prompt": "Hi"}], "line 1: not the start of a trace"),
        ([HEADER | {"version": 2}], "line 1: the trace has version 2"),
        ([HEADER, [1]], "line 2: not a JSON object"),
        ([HEADER, GOOD[1]], "line 2: step 0 of canvas 0 belongs here"),
        ([HEADER, GOOD[0] | {"entropy": [0, float("nan")]}], "line 2: entropy[1]: input should be a finite number"),
        ([HEADER, GOOD[0] | {"accepted": [True]}], "line 2: input_ids, token_ids, entropy and accepted"),
        ([HEADER, GOOD[0], GOOD[2] | {"token_ids": [1, 2, 3]}], "line 3: 3 tokens are committed from a canvas of 2"),
        ([HEADER, {"event": "score", "case": 3, "correct": True}], "line 2: a score for case 3"),
        (reply(*GOOD, mode="causal"), "nothing to analyze"),
    ],
)
def test_a_bad_trace(saved, refused, lines, cause):
    assert cause in refused("analyze", saved(*lines))


def test_the_report_never_overwrites_a_trace(saved, refused, tmp_path):
    path = saved(*reply(*GOOD))
    other = path.with_name("other.jsonl")
    assert "would overwrite" in refused("analyze", path, "--html", other)
    assert "would overwrite" in refused("analyze", path.rename(tmp_path / "t"), "--html", tmp_path / "t")
    assert "cannot write the report" in refused("analyze", tmp_path / "t", "--html", tmp_path)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_picture(saved, invoke, tmp_path):
    lines = canvas(["1110", "1100"], [[0, 0, 0, 2], [0, 0, 0.3, 0.3]], pins=[0])
    lines[0]["token_ids"] = [10, 99, 12, 13]
    invoke("analyze", saved(*reply(*lines)), "--html", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    (svg,) = (b64decode(one["src"].partition(",")[2]).decode() for tag, one in page.tags if tag == "img")
    pixels = np.array(Image.open(io.BytesIO(b64decode(re.search(r'base64,([^"]+)', svg)[1]))))
    meanings = {colour: meaning for meaning, colour in COLOURS.items()}
    assert [[meanings["#" + pixel.tobytes().hex()] for pixel in row] for row in pixels] == [
        ["pinned", "accepted, but not the final token", "accepted", "higher"],
        ["pinned", "accepted", "un-accepted", "under 0.5"],
    ]
    tips = [one["title"] for _, one in page.tags if "title" in one]
    assert tips[2:] == ["position 2, token 12: first accepted at step 0", "position 3, token 13: never accepted"]


def test_a_models_text_stays_text(saved, invoke, tmp_path):
    text = '</pre></title></svg><img src="x"><script>\x1b[2J|'
    case = {"event": "case", "task": text, "mode": text, "case": 0}
    score = {"event": "score", "case": 0, "correct": False, "expected": text}
    path = saved(*reply(case, *canvas(["10", "11"], text=text, tokens=[text, "<b>"])), score)
    done = invoke("analyze", path, "--html", tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.text.count(text) >= 4 and "\x1b" not in done.out
    assert {"script", "b", "link"}.isdisjoint(tag for tag, _ in page.tags)
    assert [one["src"][:19] for _, one in page.tags if "src" in one] == ["data:image/svg+xml;"]
    assert not re.search(r"url\(|@import|://", page.text)


def test_traces_of_eval_and_run(invoke, script, analyzed, tmp_path):
    script("one two", canvas=4)
    (tmp_path / "rows.csv").write_text("prompt,response\nHi,one two\nHi,three\nHi,one two\n")
    invoke("eval", "--data", tmp_path / "rows.csv", "--mode", "all", "--trace", tmp_path / "eval.jsonl")
    invoke("run", "Hi", "--pin", "0=on", "--seed", 0, "--trace", tmp_path / "run.jsonl")
    orders = analyzed(tmp_path / "eval.jsonl", tmp_path / "run.jsonl")
    assert [[order[key] for key in ("task", "mode", "right", "wrong", "tokens", "steps")] for order in orders] == [
        ["data", "diffusion", 2, 1, 7, 4],
        ["data", "one-step", 2, 1, 7, 2],
        [None, "diffusion", 0, 0, 5, 4],
    ]
    assert re.search(r"\| data +\| one-step +\| +2 \| +1 \|", invoke("analyze", tmp_path / "eval.jsonl").out)
