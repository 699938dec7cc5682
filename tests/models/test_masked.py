"""The masked families' networks against their stock twins, and their files."""

import json
import os

import gguf
import masked
import pytest
import torch
from ggufs import finish
from llamas import interpreted, refusal
from masked import FAMILIES, MASK, saved, twin
from tokenizers import Tokenizer

import sfumato
from sfumato.checkpoint.folder import Folder, read_tokenizer
from sfumato.checkpoint.shards import Entry
from sfumato.cli.app import execute
from sfumato.models import FAMILIES as KNOWN
from sfumato.models import check_tensors, open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS = torch.randint(MASK, (90,), generator=torch.Generator().manual_seed(0)).tolist()


def error(llm, name, prompt=70, count=18):
    """The largest difference in a logit, over the largest logit. Every other token of the canvas is a mask."""
    canvas = [MASK if at % 2 else token for at, token in enumerate(IDS[prompt : prompt + count])]
    ours, theirs = llm.logits(IDS[:prompt], canvas).cpu(), twin(name).logits(IDS[:prompt] + canvas, prompt)[prompt:]
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_the_twins(tmp_path, name, backend):
    llm = sfumato.load(saved(name, tmp_path / name), "cpu", backend=backend)
    assert llm.fallbacks == []
    for prompt, count in ((70, 18), (70, 13), (3, 80), (64, 1)):  # from inside a block, to inside one, and many
        assert error(llm, name, prompt, count) < 1e-4


@pytest.mark.usefixtures("quick_interpreter")
@pytest.mark.parametrize("name", ["llada2", "dream", "nemotron", "sedd"])
def test_triton_equals_the_twins(tmp_path, name):
    folder, on_gpu = saved(name, tmp_path / name), torch.cuda.is_available()
    llm = sfumato.load(folder, "cuda", "float32") if on_gpu else interpreted(folder)
    assert error(llm, name, 10, 11) < (5e-3 if on_gpu else 1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_weights_stay_close(tmp_path, name):
    llm, canvas = sfumato.load(saved(name, tmp_path / name), "cpu", quantize="q8_0"), [MASK] * 18
    ours, theirs = llm.logits(IDS[:70], canvas), twin(name).logits(IDS[:70] + canvas, 70)[70:]
    assert 1e-4 < ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.06


@pytest.mark.parametrize("name", ["llada", "llada-moe", "dream"])
def test_a_gguf_equals_the_twin(tmp_path, name):
    model, writer, tensors = twin(name).model, gguf.GGUFWriter(tmp_path / "a.gguf", name), {}
    config, size = model.config, model.model.layers[0].self_attn.head_dim
    for key, value in {
        "block_count": 2, "context_length": 512, "embedding_length": 64, "feed_forward_length": 96, "head_count": 4,
        "head_count_kv": 2, "layer_norm_rms_eps": 1e-5, "rope_freq_base": 5e4, "key_length": size, "value_length": size,
        "mask_token_id": MASK, "causal_attention": False,
    }.items():  # fmt: skip
        getattr(writer, f"add_{key}")(value)
    if name != "dream":
        writer.add_diffusion_shift_logits(False)
    weights = dict(model.state_dict())
    if name == "llada-moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(3)
        writer.add_expert_feed_forward_length(32)
        for key in [key for key in weights if key.endswith("gate_up_proj")]:
            weights[key.replace("_up", "")], weights[key.replace("gate_", "")] = weights.pop(key).chunk(2, 1)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper().replace("-", "_")], 2)
    for key, weight in weights.items():
        if name == "llada" and (".q_proj" in key or ".k_proj" in key):
            weight = weight.view(-1, 2, size // 2, 64).transpose(1, 2).flatten(0, 2)
        own = names.get_name(key + ".weight" * key.endswith("_proj"), (".weight", ".bias"))
        tensors[own] = weight.contiguous().numpy(), gguf.GGMLQuantizationType.F32
    finish(writer, tensors)
    llm, folder = sfumato.load(tmp_path / "a.gguf", "cpu"), sfumato.load(saved(name, tmp_path / name), "cpu")
    assert error(llm, name) < 1e-4 and llm.processor.defaults == folder.processor.defaults


def test_quantize_writes_the_dense_ones_that_llama_cpp_has(tmp_path, capsys):
    for name in ("llada", "dream", "llada-moe", "sdar", "mdlm"):
        status = execute(
            ["quantize", str(saved(name, tmp_path / name)), str(tmp_path / "a.gguf"), "--quantize", "q8_0"]
        )
        if name in ("llada", "dream"):
            assert status == 0 and error(sfumato.load(tmp_path / "a.gguf", "cpu", backend="reference"), name) < 0.05
        else:
            assert status == 1 and "cannot be written as GGUF" in capsys.readouterr().err


MOE_7B = {
    "model_type": "llada", "architectures": ["LLaDAMoEModel"], "hidden_size": 2048, "num_hidden_layers": 16,
    "num_attention_heads": 16, "vocab_size": 157_184, "max_position_embeddings": 8192, "num_experts": 64,
    "num_experts_per_tok": 8, "expert_intermediate_size": 1024,
}  # fmt: skip
LISTED = ["llada-moe-7b-a1b", "llada2-mini", "nemotron-labs-diffusion-8b", "mdlm-owt", "sedd-small", "sedd-medium"]


@pytest.mark.parametrize("name", LISTED)
def test_every_listed_tensor_has_a_place(release, tmp_path, name):
    source = release / "families" / name
    config = json.dumps(MOE_7B) if name == "llada-moe-7b-a1b" else (source / "config.json").read_text()
    (tmp_path / "config.json").write_text(config)
    rows = [line.split("\t") for line in (source / "tensors.tsv").read_text().splitlines()[1:]]
    shapes = {one: tuple(map(int, shape.split("x"))) for names, shape, _ in rows for one in masked.expanded(names)}
    assert len(shapes) == sum(int(count) for *_, count in rows)
    check_tensors(Folder(tmp_path, KNOWN, lambda path: [Entry(n, "BF16", s, path, None) for n, s in shapes.items()]))


@pytest.mark.parametrize("name", ["llada-8b-instruct", "dream-v0-instruct-7b", "sdar-4b-chat"])
def test_every_indexed_tensor_has_a_place(release, name):
    folder = Folder(release / "families" / name, KNOWN, lambda path: [])
    index, family = json.loads((folder.path / "model.safetensors.index.json").read_text()), folder.architecture
    shapes = family.tensor_shapes(family.with_tensors(folder.config, ["lm_head.weight"]))
    assert sorted(map(family.usual_name, index["weight_map"])) == sorted(shapes)
    assert 2 * sum(torch.Size(shape).numel() for shape in shapes.values()) == index["metadata"]["total_size"]


def test_the_releases_masks_and_samplers(release):
    def opened(name):
        folder = Folder(release / "families" / name, KNOWN, lambda path: [])
        return folder.config.masking.mask_id, folder.config.causal_block, folder.stop_ids, folder.defaults

    assert opened("llada-8b-instruct")[:3] == (126_336, 1, {126_081})
    assert opened("llada2-flash")[:3] == (156_895, 32, {156_892})
    assert opened("sdar-8b-chat")[:2] == (151_669, 4) and opened("sdar-4b-chat")[3].temperature == 1
    assert opened("sedd-small")[:3] == opened("mdlm-owt")[:3] == (50_257, 1, {50_256})
    dream = sfumato.SamplingParams(gen_length=512, steps=512, temperature=0.0, reveal="origin")
    assert opened("dream-v0-instruct-7b") == (151_666, 1, {151_643}, dream)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llada", "alibi", True),
        ("llada", "block_type", "sequential"),
        ("llada", "d_model", "wide"),
        ("llada", "mask_token_id", 999),
        ("llada-moe", "moe_layer_freq", [1]),
        ("llada-moe", "qk_layernorm", False),
        ("llada2", "score_function", "softmax"),
        ("llada2", "partial_rotary_factor", 0.25),
        ("llada2", "use_sliding_window", True),
        ("dream", "use_mrope", True),
        ("sdar", "block_size", 24),
        ("sdar-moe", "decoder_sparse_step", 2),
        ("nemotron", "dlm_paradigm", "autoregressive"),
        ("sedd", "graph", {"type": "uniform"}),
    ],
)
def test_a_switch_that_is_not_implemented_is_refused_by_name(tmp_path, name, key, value):
    assert key in refusal(saved(name, tmp_path / "model", **{key: value}))


def test_llada_2_is_told_apart_by_its_name(tmp_path):
    older = open_checkpoint(saved("llada2", tmp_path / "LLaDA2.0-mini")).defaults
    newer = open_checkpoint(saved("llada2", tmp_path / "models--a--LLaDA2.1-mini" / "snapshots" / "1234")).defaults
    assert (older.threshold, older.edit_threshold, newer.threshold, newer.edit_threshold) == (0.95, None, 0.7, 0.5)
    assert "LLaDA 2.2" in refusal(saved("llada2", tmp_path / "LLaDA2.2-mini"))


def test_a_tokenizer_is_built_from_a_vocabulary_and_merges(tmp_path):
    from transformers import Qwen2Tokenizer

    folder = saved("dream", tmp_path / "dream", chat=True)
    whole = Tokenizer.from_file(str(folder / "tokenizer.json"))
    whole.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    added = {id: token.__getstate__() for id, token in whole.get_added_tokens_decoder().items()}
    settings = {"tokenizer_class": "DreamTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    text = 'the {"cafe\u0301"} isn\'t 1234\n\n<|im_end|> word290'
    assert read_tokenizer(folder).encode(text).ids == Qwen2Tokenizer.from_pretrained(folder).encode(text)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "Remote"}))
    assert "tokenizer_class" in refusal(folder)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_is_refused_and_converted_once(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, out = saved("sedd", tmp_path / "sedd"), tmp_path / "out"
    (folder / "model.safetensors").unlink()
    lacking = {name: one for name, one in twin("sedd").tensors.items() if name != "blocks.1.norm2.weight"}
    for content, cause in (({"a": RunsCode()}, "more than tensors"), ([1], "by name"), (lacking, "blocks.1.norm2")):
        torch.save(content, folder / "pytorch_model.bin")
        assert execute(["convert", str(folder), str(out)]) == 1 and cause in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["sedd"]
    torch.save(twin("sedd").tensors, folder / "pytorch_model.bin")
    assert f"`sfumato convert {folder} NEW_FOLDER`" in refusal(folder)
    assert execute(["convert", str(folder), str(out)]) == 0 and error(sfumato.load(out, "cpu"), "sedd") < 1e-4
    assert execute(["convert", str(folder), str(out)]) == 1 and "exists" in capsys.readouterr().err
