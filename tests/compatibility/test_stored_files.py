"""What users stored with release 0.1.0 (a54feed) still opens. That release wrote the files and gave every figure here.

sfumato train --model mini --data rows.jsonl --out run --batch 2 --lora-rank 1 --steps 2
sfumato run "Count from 3 to 9" --model mini --seed 0 --backend reference --trace trace.jsonl
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors import safe_open

import sfumato
from sfumato.data.files import read_lines
from sfumato.data.rows import read_rows
from sfumato.evals.order import order_of
from sfumato.evals.traces import read_runs
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.train.batch import Objective
from sfumato.train.state import STATE, recorded_shape
from sfumato.train.tune.examples import Batches, examples_of
from sfumato.train.tune.run import tune
from sfumato.train.tune.settings import Tuning

STORED = Path(__file__).with_name("0.1.0")


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def train(out, **options):
    tune(Tuning(STORED / "rows.jsonl", out, model="mini", device="cpu", batch=2, **options), print)
    return [float(line.split(",")[1]) for line in (out / "loss.csv").read_text().splitlines()[1:]]


def test_a_lora_resumes_to_the_losses_that_the_release_reached(tmp_path):
    """The last loss follows an update, so it needs the optimiser's moments too."""
    (tmp_path / STATE).parent.mkdir()
    shutil.copy(STORED / "state.safetensors", tmp_path / STATE)
    losses = train(tmp_path, lora_rank=1, steps=4, resume=True)
    assert losses == pytest.approx([8.72422, 10.4437, 9.78261, 10.0468], rel=2e-4)


def test_a_state_of_all_weights_keeps_its_names_shapes_and_identity(tmp_path):
    """The file itself has 56 MB."""
    assert train(tmp_path, lora_rank=0, steps=1) == pytest.approx([8.72422], rel=2e-4)
    with safe_open(tmp_path / STATE, "pt") as state:
        names, header = state.keys(), state.metadata()
        shapes = sorted((name, state.get_slice(name).get_shape()) for name in names)
    assert (header["format"], len(shapes), digest(shapes)) == ("1", 501, "e9844c336316a0bd")
    assert list(json.loads(header["run"]).values())[:4] == ["d21dbd3c0369b545", "5948e195f2a71a86", 2, 4668800]


def test_rows_that_are_now_read_or_rendered_otherwise_keep_their_digest():
    """Without that, a run that the release began on them would refuse to resume."""
    llm, rows = sfumato.load("mini"), read_rows(STORED / "untidy.jsonl", literal=True).rows
    groups = examples_of(rows, llm.processor.tokenizer, 256, llm.context, literal=True)
    batches = Batches([example for group in groups for example in group], llm.processor.config, Objective(), 2, 0)
    assert batches.digest(every_prompt=True) == "d71a742c95b48e0c"


def test_the_real_models_shape_keeps_its_digest():
    assert digest(recorded_shape(DiffusionGemmaConfig())) == "1526327aa7450599"


def test_a_trace_gives_the_figures_that_the_release_gave():
    runs, notes = read_runs("trace", read_lines(STORED / "trace.jsonl"))
    order = order_of(runs)
    assert (runs[0].text, runs[0].finished, notes) == ("3, 4, 5, 6, 7, 8, 9", True, [])
    assert (order.tokens, order.steps, order.unaccepts, order.tau) == (13, 2, 1, pytest.approx(0.634583))
