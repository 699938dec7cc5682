"""The tower and the mask against transformers, the tower's files, and images in the engine."""

import functools
import json
import shutil
from itertools import product

import gguf
import pytest
import torch
from gemmas import load, relative
from masked import expanded
from seeing import IMAGE, KINDS, data_url, encoded, picture, saved, their_logits

import sfumato
from sfumato import SamplingParams
from sfumato.checkpoint.folder import Folder
from sfumato.checkpoint.shards import Entry
from sfumato.cli.app import execute
from sfumato.images import image_spans
from sfumato.models import check_tensors
from sfumato.models.vision import VISION_FILES

A, B, WIDE = picture(), picture(seed=1), picture(90, 11, 2)
SMALL = {"image_tokens": 70, "max_tokens": 6, "seed": 0, "temperature": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda kind: saved(kind, tmp_path_factory.mktemp(kind)))


def asking(*parts):
    parts = [{"type": "text", "text": one} if isinstance(one, str) else image(one) for one in parts]
    return [{"role": "user", "content": parts}]


def image(source, detail="low"):
    return {"type": "image", "image": source, "detail": detail}


def same(one, other):
    return one.token_ids == other.token_ids and one.confidence == pytest.approx(other.confidence, rel=1e-4)


@pytest.mark.parametrize(("kind", "backend"), [*product(KINDS, ["reference", "cpu"]), ("moe", "mlx")])
def test_logits_equal_transformers(folders, kind, backend):
    if backend == "mlx":
        pytest.importorskip("mlx.core", exc_type=ImportError)
    llm = load(folders(kind), backend)
    for parts in (("What?", A), (A, WIDE, "and", B, "?")):
        ids, images = llm.prompt_ids(asking(*parts)), [one for one in parts if not isinstance(one, str)]
        theirs = their_logits(kind, ids, images)
        assert relative(llm.logits(ids), theirs) < 1e-4
        reply = llm.generate(asking(*parts), mode="causal", logprobs=1, allow_empty=True, **SMALL)  # by `prefill`
        assert reply.logprobs[0].top[0][1] == pytest.approx(theirs[-1].log_softmax(-1).max().item(), abs=1e-3)


@pytest.mark.usefixtures("quick_interpreter")
def test_triton_equals_transformers(folders, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr("sfumato.ops.triton.check", lambda *_: None)
    monkeypatch.setattr("sfumato.text.images._DETAILS", {"low": 9})
    monkeypatch.setattr("transformers.models.gemma4.image_processing_pil_gemma4._SUPPORTED_SOFT_TOKENS", (9,))
    ids = (llm := load(folders("moe"), "triton")).prompt_ids(asking(A))
    assert relative(llm.logits(ids), their_logits("moe", ids, [A], 9)) < (5e-3 if torch.cuda.is_available() else 1e-4)


def test_a_packed_tower_stays_close(folders):
    each = [load(folders("moe"), "cpu", quantize=quantize).engine.runner.images for quantize in (None, "q8_0")]
    ids = load(folders("moe")).prompt_ids(asking(A))
    exact, packed = (encoder.features(ids[image_spans(ids)[0].start], None) for encoder in each)
    assert 1e-4 < (packed - exact).norm() / exact.norm() < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_quantize_writes_an_mmproj_that_gives_the_same_features(folders, kind, tmp_path):
    assert execute(["quantize", str(folders(kind)), str(tmp_path / "a-Q4_0.gguf")]) == 0
    reader = gguf.GGUFReader(tmp_path / "mmproj-a-Q4_0.gguf")
    assert reader.get_field("clip.vision.projector_type").contents() == ("gemma4uv" if kind == "unified" else "gemma4v")
    one, other = load(folders(kind), quantize="q8_0"), load(tmp_path / "a-Q4_0.gguf")
    assert one.processor.config.two_way_images == other.processor.config.two_way_images == (kind != "e2b")
    ids = one.prompt_ids(asking(A))
    features = [llm.engine.runner.images.features(ids[image_spans(ids)[0].start], None) for llm in (one, other)]
    assert relative(*features) < 1e-5
    for name, sees in (("mmproj-F16.gguf", True), ("a-mmproj-bf16.gguf", True), ("mmproj-another-F16.gguf", False)):
        next(tmp_path.glob("*mmproj*")).rename(tmp_path / name)
        assert load(tmp_path / "a-Q4_0.gguf").processor.sees == sees
    with pytest.raises(sfumato.PromptError, match="no mmproj file of its own lies beside"):
        load(tmp_path / "a-Q4_0.gguf").generate("Hi", images=[A])


@pytest.mark.parametrize("size", ["E2B", "E4B", "12B", "26B-A4B", "31B", None])
def test_every_tensor_of_the_releases_towers_has_a_place(release, tmp_path, size):
    config, table = f"gemma4/config_{size}.json", f"gemma4/tensors_{size}.tsv"
    config, table = (config, table) if size else ("checkpoint/config.json", "checkpoint/tensors_bf16.tsv")
    shutil.copy(release / config, tmp_path / "config.json")
    rows = [line.split("\t") for line in (release / table).read_text().splitlines()[1:] if "vision" in line]
    shapes = {name: row[1 if size else 2] for row in rows for name in expanded(row[0])}
    shapes = {name: tuple(map(int, shape.split("x"))) if shape != "scalar" else () for name, shape in shapes.items()}
    tower = Folder(tmp_path, [VISION_FILES], lambda path: [Entry(n, "BF16", s, path, None) for n, s in shapes.items()])
    check_tensors(tower)
    assert len(tower.tensors) == len(rows) and (not size or set(tower.tensors) == {row[2] for row in rows})


@pytest.mark.parametrize("kind", ["diffusion", "e2b"])
def test_cached_chunked_and_shared_replies_equal_those_alone(folders, kind):
    prompts = [asking("Look " * 9, one, "What is it?") for one in (A, B)] + [asking(A, B), asking("x" * 150, WIDE, A)]
    cold = [load(folders(kind), "cpu").generate(prompt, **SMALL) for prompt in prompts]
    assert not same(*cold[:2])
    llm = load(folders(kind), "cpu")
    for _ in range(2):
        assert all(same(llm.generate(prompt, **SMALL), one) for prompt, one in zip(prompts, cold, strict=True))
    assert all(map(same, load(folders(kind), "cpu").generate_batch(prompts, **SMALL), cold))
    llm.engine.cache.reset()
    llm.engine.runner.chunk = 16
    for prompt, one in zip(prompts, cold, strict=True):
        assert same(llm.generate(prompt, progress=lambda *_: None, **SMALL), one)


def test_a_conversation_encodes_an_image_once_and_no_hit_ends_inside_one(folders, monkeypatch):
    monkeypatch.setattr("sfumato.runners.image_encoder.REMEMBERED_TOKENS", 0)
    llm, first = load(folders("diffusion"), "cpu"), asking("Look " * 4, A, "What is it?")
    encoder, (span,) = llm.engine.runner.images, image_spans(llm.prompt_ids(first))
    llm.generate("Hello", **SMALL)
    assert encoder.tower is None and 64 in span
    reply = llm.generate(first, **SMALL)
    later = [
        *asking("Look " * 4, encoded(A), "What is it?"),
        {"role": "assistant", "content": reply.text},
        *asking("So?"),
    ]
    assert llm.generate(later, **SMALL).usage.cached_tokens > span.stop and encoder.encoded == 1
    for other in (asking("Look " * 4, B, "What is it?"), asking("Look " * 4, A, "Where?")):
        assert llm.generate(other, **SMALL).usage.cached_tokens <= span.start
    assert llm.generate(first, cache_salt="another", **SMALL).usage.cached_tokens == 0 and encoder.encoded == 4


def test_images_longer_than_a_chunk_take_turns_in_the_cache(folders):
    llm, prompts = (
        load(folders("unified"), "cpu"),
        [[{"role": "user", "content": [image(one, "high")]}] for one in (A, B)],
    )
    prompts += [asking("x" * 700), asking(A)]
    replies = llm.generate_batch(prompts, **SMALL)
    assert replies[0].usage.prompt_tokens > 1064
    assert all(
        same(load(folders("unified"), "cpu").generate(p, **SMALL), r) for p, r in zip(prompts, replies, strict=True)
    )


def test_every_way_to_give_an_image(folders, tmp_path):
    llm, path = load(folders("diffusion"), "cpu"), tmp_path / "a.png"
    path.write_bytes(encoded(A))
    wanted = llm.generate(asking(A, "What?"), **SMALL)
    for source in (A, path, str(path), encoded(A), data_url(A), image(path)):
        assert same(llm.generate("What?", images=[source], **SMALL), wanted)
    part = {"type": "image_url", "image_url": {"url": data_url(A)}}
    for message in (
        {"content": [part, {"type": "text", "text": " What?"}]},
        {"content": "What?", "images": [data_url(A)[22:]]},
    ):
        assert same(llm.generate([message | {"role": "user"}], **SMALL), wanted)
    assert same(llm.generate(llm.prompt_ids(asking(A, "What?")), allow_empty=False, **SMALL), wanted)
    prompts = [llm.processor.request("", SamplingParams(images=[A], image_tokens=n)).prompt for n in (None, 560)]
    assert [len(image_spans(ids)[0]) for ids in prompts] == [266, 540]


def test_a_schema_and_decisions_over_an_image(folders):
    llm, schema = load(folders("diffusion"), "cpu"), {"enum": ["cat", "dog"]}
    assert llm.generate("What?", images=[A], schema=schema, **SMALL | {"max_tokens": 20}).parsed in ("cat", "dog")
    questions = {"pet": {"type": "choice", "instructions": "Which?", "criteria": ["cat", "dog"]}}
    one, other = (llm.decide(None, questions, images=[each], image_tokens=70)["pet"] for each in (A, B))
    assert one["probabilities"] != other["probabilities"]


def test_a_tools_images_follow_its_result_and_a_damaged_one_is_left_out(folders):
    llm, call = load(folders("moe"), "cpu"), {"id": "1", "function": {"name": "shoot", "arguments": {}}}
    result = {
        "role": "tool",
        "tool_call_id": "1",
        "content": [{"type": "text", "text": "Ok"}, image(A), image(b"junk")],
    }
    request = llm.processor.request(
        [*asking("Go"), {"role": "assistant", "tool_calls": [call]}, result], SamplingParams()
    )
    shown = 'you cannot read it.]<|"|>}<tool_response|><|image>' + "<|image|>" * 63 + "<image|>"
    assert llm.processor.tokenizer.decode(request.prompt).endswith(shown)
    assert "messages[2].content[2] is not an image" in request.notes[0]


def test_refusals(folders, tiny, tmp_path):
    llm, ids = load(folders("moe"), "cpu", context=128), load(folders("moe")).prompt_ids(asking(A))
    assert IMAGE not in map(int, llm.prompt_ids("<|image><|image|><image|>"))
    A.save(path := tmp_path / "a.png")
    for prompt, cause in [
        (asking(str(path).encode()), "not an image"),
        ([{"role": "user", "content": [image(str(path))]}], "must be a data URL"),
        ([{"role": "user", "content": [image(A, "huge")]}], "low, auto, high or original"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "not audio"),
        ([{"role": "system", "content": [image(A)]}], "not images"),
        (asking(*[A] * 257), "it may have 256"),
        (asking(A, B), "the context holds 128"),
        (list(map(int, ids)), "stands for images that it lacks"),
        (ids[10:], "part of an image"),
    ]:
        with pytest.raises(sfumato.PromptError, match=cause):
            llm.generate(prompt)
    for model in ("mini", tiny):
        with pytest.raises(
            sfumato.PromptError, match=r"this model reads text only, not images: .*(no vision tower|no tokens)"
        ):
            sfumato.load(model).generate("Hi", images=[A])
    assert llm.engine.runner.images.tower is None


def test_the_commands(folders, tmp_path, capsys, monkeypatch):
    model, path = ["--model", str(folders("diffusion")), "--image-tokens", "70"], tmp_path / "my photo.png"
    path.write_bytes(encoded(A))
    wanted = load(folders("diffusion"), "cpu").generate(asking(A, A, "What?"), **SMALL)
    flags = [*model, "--max-tokens", "6", "--temperature", "0"]
    assert execute(["run", "What?", "--image", str(path), "--image", str(path), "--json", *flags]) == 0
    said = capsys.readouterr()
    assert json.loads(said.out)["token_ids"] == wanted.token_ids and "the first image takes" in said.err
    lines = f"/image nowhere.png\n/image {path}\n/image '{path}'\nWhat?\n"
    monkeypatch.setattr("sfumato.cli.commands.chat.read_lines", lambda _: lines.splitlines())
    assert execute(["chat", *flags]) == 1
    said = capsys.readouterr()
    assert said.out.rstrip("\n") == wanted.text.rstrip("\n") and "cannot read nowhere.png" in said.err
    assert execute(["decide", "--ask", "A cat?", "--image", str(tmp_path), *model]) == 1
    assert execute(
        ["run", "Hi", "--image", str(path), "--trace", str(path), *model]
    ) == 1 and path.read_bytes() == encoded(A)
