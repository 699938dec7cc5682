"""Sound GGUF files, written by gguf-py."""

import csv
import functools
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import torch
from ggufs import (
    Type,
    add_tokenizer,
    as_in_pr_24427,
    finish,
    gguf_name,
    set_keys,
    tensors_for,
    text_weights,
    writer_for,
)
from tiny import VOCAB, tiny_model, tiny_tokenizer

import sfumato
from sfumato.checkpoint.gguf import tokenizer_to_keys
from sfumato.checkpoint.gguf.vocabulary import tokenizer_from_keys
from sfumato.config import SamplerConfig
from sfumato.models import check_tensors, open_checkpoint
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig
from sfumato.models.diffusion_gemma.gguf import settings_to_keys
from sfumato.models.gemma4 import gemma_attention
from sfumato.models.gemma4.gguf import rope_divisors, with_rope_divisors
from sfumato.quant import MIXES, format_in_mix, format_of

PROMPT, CANVAS = list(range(100, 500, 11)), list(range(7, 500, 64))
THREE_LAYERS = DiffusionGemmaConfig(is_sliding=(True, True, False))
TYPES = {
    "q4_k_m": {"q4_k", "q6_k", "q5_0", "q8_0"},
    "q5_k_m": {"q5_k", "q6_k", "q5_1", "q8_0"},
    "q6_k": {"q6_k", "q8_0"},
    **{format: {format} for format in ("q8_0", "q4_0", "bf16", "f16")},
}


def error(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file of one mix, and two steps of transformers on gguf-py's decoding of its blocks."""

    @functools.cache
    def make(mix):
        # Every expert is chosen, so that no rounding of activations can change a route.
        oracle = tiny_model(hidden_size=256, intermediate_size=96, num_experts=4, top_k_experts=4, head_dim=64)
        choose = lambda name, w: format_in_mix(mix, THREE_LAYERS, name, w.shape[-1]) if mix in MIXES else mix  # noqa: E731
        path = finish(writer_for(tmp_path_factory.mktemp(mix) / "a.gguf", oracle), tensors_for(oracle, choose))
        stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        for name, weight in text_weights(oracle).items():
            tensor = stored[gguf_name(name)]
            weight.copy_(torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)))
        inputs = {"input_ids": torch.tensor([PROMPT]), "decoder_input_ids": torch.tensor([CANVAS])}
        first = oracle(**inputs).logits
        return path, first[0], oracle(**inputs, self_conditioning_logits=first / 0.8).logits[0]

    return make


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("mix", TYPES)
def test_each_mix_equals_transformers_on_the_decoded_blocks(mixed, mix, backend):
    path, first, second = mixed(mix)
    llm = sfumato.load(path, device="cpu", backend=backend)
    most = 1e-4 if backend == "reference" else 0.05 if mix.startswith("q") else 1e-3
    assert error(llm.logits(PROMPT, CANVAS), first) < most
    assert error(llm.logits(PROMPT, CANVAS, first / 0.8), second) < most < error(first, second)
    assert llm.fallbacks == []


@pytest.mark.parametrize("mix", TYPES)
def test_weights_are_read_as_they_are_stored(mixed, mix):
    file = open_checkpoint(mixed(mix)[0])
    assert {stored.format for stored in file.tensors.values()} == TYPES[mix] | {"f32"}
    assert all((tuple(w.shape), format_of(w)) == file.tensors[name] for name in file.tensors for w in [file.read(name)])
    if mix.endswith("_m"):
        key, value = (file.tensors[f"model.decoder.layers.1.self_attn.{part}_proj.weight"] for part in "kv")
        assert key.format != value.format


@pytest.fixture
def write(oracle, tmp_path):
    return lambda keys={}, **options: finish(
        set_keys(writer_for(tmp_path / "a.gguf", oracle, **options), keys), tensors_for(oracle)
    )


def test_settings_equal_the_folders(write, tiny):
    file, folder = open_checkpoint(write()), open_checkpoint(tiny)
    assert (file.config, file.defaults.sampler, file.tensors) == (folder.config, SamplerConfig(), folder.tensors)
    assert file.stop_ids == {1, 106, 50}


def test_sizes_may_be_given_once_or_for_each_layer(write):
    config = open_checkpoint(write({".attention.head_count": [4, 4, 8], ".attention.head_count_kv": 2})).config
    assert [(layer.heads, layer.kv_heads) for layer in config.layers] == [(4, 2), (4, 2), (8, 2)]
    assert open_checkpoint(write({".feed_forward_length": [128] * 3})).config.mlp_width == 128


def test_sampler_keys(write):
    given = {"t_min": 0.3, "t_max": 0.9, "entropy_bound": 0.2, "stability_threshold": 2, "confidence_threshold": 0.01}
    keys = {f"diffusion.eb_{key}": value for key, value in (given | {"max_steps": 12}).items()}
    assert open_checkpoint(write(keys)).defaults.sampler == SamplerConfig(12, **given)


def test_any_number_of_turning_pairs_survives():
    for size in (40, 98, 512):
        for pairs in range(size // 2 + 1):
            divisors = torch.tensor([1.0] * pairs + [1e30] * (size // 2 - pairs))
            config = with_rope_divisors(DiffusionGemmaConfig(full=gemma_attention(1, 1, size, 1e6)), divisors)
            assert torch.equal(rope_divisors(config), divisors)


@pytest.mark.parametrize("keys", [{}, {"tokenizer.ggml.model": "none", ".vocab_size": VOCAB}])
def test_without_a_tokenizer_ids_still_work(write, keys):
    path = write(keys, tokenizer=None)
    with pytest.warns(sfumato.FallbackWarning, match="no tokenizer"):
        assert sfumato.load(path, backend="reference").generate([2, 9], max_tokens=3, steps=2, seed=0).steps
    assert open_checkpoint(path).stop_ids == {1, 106, 50}


def test_another_alignment_and_vision_tensors(oracle, tmp_path):
    writer, tensors = writer_for(tmp_path / "a.gguf", oracle), tensors_for(oracle)
    writer.add_custom_alignment(4096)
    file = open_checkpoint(finish(writer, {"v.patch_embd.weight": (np.ones(3, np.float32), Type.F32)} | tensors))
    assert all(torch.equal(file.read(name), weight) for name, weight in text_weights(oracle).items())
    check_tensors(file)


def test_a_file_of_llama_cpps_second_branch(oracle, tmp_path):
    """It states no canvas, and its one scalar a layer serves both passes."""
    tensors = tensors_for(oracle)
    tied = tensors | {name: tensors[name.replace(".enc_", ".")] for name in tensors if ".enc_" in name}

    def logits(tensors, keys={}):  # noqa: B006
        path = finish(set_keys(writer_for(tmp_path / "a.gguf", oracle), keys), tensors)
        return sfumato.load(path, device="cpu", backend="reference").logits(PROMPT, CANVAS)

    theirs = as_in_pr_24427(tensors)
    assert torch.equal(logits(theirs, {"diffusion.canvas_length": None}), logits(tied))
    assert not torch.equal(logits(tied), logits(tensors))
    scalars = {name: one for name, one in tensors.items() if ".enc_" in name}
    assert torch.equal(logits(theirs | scalars), logits(tensors))
    for wrong, message in (
        (theirs | dict([scalars.popitem()]), r"lacks tensor blk\.0\.enc_layer"),
        (tensors | theirs, "unexpected tensor self_cond_norm"),
        ({name: one for name, one in tensors.items() if ".enc_" not in name}, r"lacks tensor blk\.0\.enc_layer"),
    ):
        with pytest.raises(sfumato.CheckpointError, match=message):
            logits(wrong)


def test_a_split_file_opens_from_any_part(oracle, tmp_path):
    finish(writer_for(tmp_path / "a.gguf", oracle, split_max_tensors=30), tensors_for(oracle))
    first, second, third = sorted(tmp_path.iterdir())
    for file in map(open_checkpoint, (first, third)):
        assert all(torch.equal(file.read(name), weight) for name, weight in text_weights(oracle).items())
    second.rename(tmp_path / "b.gguf")
    with pytest.raises(sfumato.CheckpointError, match=r"has no a-00002-of-00003\.gguf"):
        open_checkpoint(first)
    with pytest.raises(sfumato.CheckpointError, match="one of 3 parts"):
        open_checkpoint(tmp_path / "b.gguf")


def test_a_tokenizer_with_merges_and_other_ids(write):
    merges = [("\n", "\n"), ("▁", "a"), ("\n\n", "\n"), ("a", " "), ("Ġ", "a")]
    markers = [token.content for token in tiny_tokenizer().get_added_tokens_decoder().values()]
    tokens = ["\n", "▁", "a", " ", "Ġ", *map("".join, merges), *(f"<0x{n:02X}>" for n in range(256)), *markers]
    theirs = tokenizers.Tokenizer(
        tokenizers.models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    theirs.normalizer, theirs.decoder = tiny_tokenizer().normalizer, tiny_tokenizer().decoder
    theirs.add_special_tokens(markers)
    file, text = open_checkpoint(write(tokenizer=theirs)), "a a \n\n\nĠa é<|channel><turn|>"
    ours = file.tokenizer()
    assert ours.encode(text).ids == theirs.encode(text).ids
    assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text
    assert ours.decode(ours.encode(text).ids) == text.partition("<")[0]
    assert file.stop_ids == {tokens.index(stop) for stop in ("<eos>", "<turn|>", "<|tool_response>")}
    assert sfumato.load(file.path, backend="reference").prompt_ids("a").count(tokens.index("<bos>")) == 1


def test_the_released_tokenizer_is_rebuilt_exactly(real_tokenizer_file):
    real, writer = tokenizers.Tokenizer.from_file(str(real_tokenizer_file)), gguf.GGUFWriter(None, "any")
    add_tokenizer(writer, text := real.to_str())
    ours = tokenizer_from_keys({key: one.value for key, one in writer.kv_data[0].items()}, 262_144)
    sample = "<|turn> a\n\n\n\t  b 🦙\U0010ffffĠ</s>\r\n<channel|>"
    assert ours.encode(sample).ids == real.encode(sample).ids
    ours.post_processor = real.post_processor  # which adds nothing, as the line above shows
    assert hash(ours.to_str()) == hash(text)  # pytest would take minutes over a difference


def test_a_tokenizer_is_written_whole_only_if_it_has_to_be(write):
    file, whole = open_checkpoint(write()), "tokenizer.huggingface.json"
    tokenizer = file.tokenizer()
    keys = tokenizer_to_keys(tokenizer, VOCAB, frozenset())
    assert whole not in keys
    assert all(keys[key] == value for key, value in file.keys.items() if key.startswith("tokenizer."))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    keys = tokenizer_to_keys(tokenizer, VOCAB + 8, frozenset())
    assert len(keys["tokenizer.ggml.tokens"]) == VOCAB + 8
    assert whole in keys and tokenizer_from_keys(keys, VOCAB + 8).to_str() == tokenizer.to_str()


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "BF16"])
def test_the_692_released_tensors_are_accounted_for(release, tmp_path, mix):
    """The file is sparse: all but the rope divisors is a hole."""
    with (release / "checkpoint" / "tensors_gguf.tsv").open() as table:
        rows = sorted(csv.DictReader(table, delimiter="\t"), key=lambda row: row["name"] != "rope_freqs.weight")
    real = {row["name"]: (tuple(map(int, row["ne (fastest first)"].split("x")))[::-1], row[mix]) for row in rows}
    writer, end = gguf.GGUFWriter(path := tmp_path / "a.gguf", "diffusion-gemma"), 0
    set_keys(writer, settings_to_keys(DiffusionGemmaConfig(), SamplerConfig()) | {".vocab_size": None})
    for name, (shape, kind) in real.items():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, Type[kind])))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, Type[kind])
        end += size + -size % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 32))
        end += file.tell()
        file.write(np.float32([1] * 64 + [1e30] * 192).tobytes())
        file.truncate(end)

    file = open_checkpoint(path)
    path.unlink()
    check_tensors(file)
    assert len(real) == 692 and file.config == DiffusionGemmaConfig()
    del real["rope_freqs.weight"]
    assert {file.stored_name(name): (shape, format.upper()) for name, (shape, format) in file.tensors.items()} == real


def test_loading_needs_neither_gguf_py_nor_transformers(write):
    code = "import sys, sfumato; sfumato.load(sys.argv[1]); print({'gguf', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code, write()], text=True) == "set()\n"
