"""Wrong and damaged GGUF files each get one line that names the cause."""

import os
import struct
import tracemalloc
import warnings

import gguf
import numpy as np
import pytest
from ggufs import Type, finish, set_keys, tensors_for, writer_for
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import tiny_tokenizer

import sfumato
from sfumato.checkpoint.gguf.vocabulary import tokenizer_from_keys
from sfumato.models import open_checkpoint

TOKENS = [tiny_tokenizer().id_to_token(n) for n in range(512)]
QUERY = "blk.0.attn_q.weight"


def load(path):
    return sfumato.load(path, device="cpu", backend="reference", context=64)


def refused(path, message):
    tracemalloc.start()  # it sees NumPy's memory too
    try:
        with pytest.raises(sfumato.CheckpointError, match=message) as caught:
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert str(caught.value).isprintable() and str(path) in str(caught.value) and len(str(caught.value)) < 400


@pytest.fixture(scope="module")
def tensors(oracle):
    return tensors_for(oracle, lambda name, weight: "q8_0")


@pytest.fixture(scope="module")
def sound(oracle, tensors, tmp_path_factory):
    """A file's bytes, and where each number in its header is, as gguf-py finds them."""
    writer = writer_for(tmp_path_factory.mktemp("sound") / "a.gguf", oracle)
    writer.add_custom_alignment(32)
    reader = gguf.GGUFReader(finish(writer, tensors))
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    starts = {field.name: field.offset + np.cumsum([0, *(part.nbytes for part in field.parts)]) for field in fields}
    return writer.path.read_bytes(), {name: at.tolist()[:-1] for name, at in starts.items()}, reader.data_offset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.gguf"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:24523b6c\nsize 16806810208\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "an HTML page"),
        (b"PK\x03\x04\x1b[2J", "not a GGUF file"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF\1\0\0\0" + bytes(16), "version 1"),
        (b"GGUF\3\0\0\0" + bytes(16), "architecture is None"),
    ],
)
def test_other_files(path, content, message):
    path.write_bytes(content)
    refused(path, message)


def test_truncated_anywhere(path, sound):
    content, _, data = sound
    for end in [*range(4, 120), *range(120, data + 200, 131), len(content) // 2, len(content) - 33]:
        path.write_bytes(content[:end])
        with pytest.raises(sfumato.CheckpointError, match="truncated"):
            open_checkpoint(path)


# A key's parts are its name's length, its name, its type and its value; an array's value is a type, a count and the
# elements. A tensor's are its name's length, its name, its rank, its sizes, its type and its offset.
@pytest.mark.parametrize(
    ("field", "part", "letter", "value", "message"),
    [
        ("GGUF.tensor_count", 0, "Q", 2**63, "tensors; the limit is"),
        ("GGUF.kv_count", 0, "Q", 2**64 - 1, "keys; the limit is"),
        ("general.architecture", 0, "Q", 2**40, "bytes; the limit is"),
        ("general.architecture", 1, "B", 0x1B, "not printable"),
        ("general.architecture", 2, "I", 77, "unknown type 77"),
        ("general.architecture", 3, "Q", 2**33, "runs past|past its limit"),
        ("general.alignment", 3, "I", 0, "power of two"),
        ("general.alignment", 3, "I", 48, "power of two"),
        ("tokenizer.ggml.tokens", 3, "I", 9, "nested arrays"),
        ("tokenizer.ggml.tokens", 4, "Q", 2**60, "elements; the limit is"),
        ("tokenizer.ggml.tokens", 5, "Q", 2**31, "runs past|past its limit"),
        ("tokenizer.ggml.tokens", 6, "B", 0xFF, "not UTF-8"),
        ("tokenizer.ggml.eos_token_id", 1, "16s", b"tokenizer.ggml.b", "bos_token_id' appears twice"),
        ("blk.1.attn_q.weight", 1, "5s", b"blk.0", "attn_q.weight' appears twice"),
        (QUERY, 2, "I", 2**31, "dimensions; the limit is"),
        (QUERY, 3, "Q", 0, "has no values"),
        (QUERY, 3, "Q", 48, "rows of 48"),
        (QUERY, 3, "Q", 2**63, "overlap"),
        (QUERY, 3, "Q", 32, r"attn_q.weight has shape \[128, 32\]"),
        (QUERY, 4, "I", 999, "type 999"),
        (QUERY, 5, "Q", 0, "overlap"),
        (QUERY, 5, "Q", 7, "not aligned"),
        (QUERY, 5, "Q", 2**63, "ends at"),
    ],
)
@pytest.mark.parametrize("size", [None, 1 << 34], ids=["small", "sparse"])
def test_absurd_numbers(path, sound, field, part, letter, value, message, size):
    content = bytearray(sound[0])
    struct.pack_into(f"<{letter}", content, sound[1][field][part], value)
    path.write_bytes(content)
    os.truncate(path, size or len(content))  # a large file leaves room for a large lie
    refused(path, message)
    path.unlink()


def test_every_other_type_is_refused_by_its_name(path, sound):
    content = bytearray(sound[0])
    known = {"F32", "F16", "BF16", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}
    known |= {"Q3_K", "IQ3_S", "IQ4_NL", "IQ4_XS", "MXFP4"}
    for kind in (kind for kind in Type if kind.name not in known):
        struct.pack_into("<I", content, sound[1][QUERY][4], kind)
        path.write_bytes(content)
        refused(path, f"{QUERY}' is of type {kind.name},")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "gemma2"}, "architecture is 'gemma2'"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({".block_count": None}, "block_count is missing"),
        ({".block_count": "3"}, "block_count must be a whole number"),
        ({".block_count": 2**31 - 1}, "block_count must be"),
        ({".expert_used_count": 7}, "expert_used_count must be"),
        ({".expert_count": 2**24}, "has shape"),
        ({".vocab_size": 9}, "embedding has 512 rows"),
        ({".attention.sliding_window_pattern": 6}, "each of the 3 layers"),
        ({".attention.head_count_kv": [2, 1, 1]}, "differs between layers"),
        ({".attention.head_count_kv": [2, 2]}, "2 entries for 3 layers"),
        ({".attention.head_count_kv": 3}, "cannot share"),
        ({".attention.value_length": 32}, "value_length = 32"),
        ({".attention.shared_kv_layers": 1}, "shared_kv_layers = 1"),
        ({".attention.layer_norm_rms_epsilon": float("nan")}, "epsilon must be"),
        ({".embedding_length_per_layer_input": 256}, "per_layer_input = 256"),
        ({".rope.dimension_count_swa": 16}, "dimension_count_swa = 16"),
        ({".rope.scaling.type": "yarn"}, "'yarn' is not supported"),
        ({"diffusion.shift_logits": True}, "shift_logits"),
        ({"diffusion.eb_t_min": 0.9}, "t_min"),
        ({"tokenizer.ggml.model": "bert"}, "'bert'"),
        ({"tokenizer.ggml.eos_token_id": 512}, "eos_token_id must be"),
        ({"tokenizer.ggml.bos_token_id": -1}, "bos_token_id must be"),
        ({"tokenizer.ggml.tokens": [1, 2]}, "list of strings"),
        ({"tokenizer.ggml.tokens": [*TOKENS, "more"]}, "513 tokens"),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "x" * 5000]}, "5,000 bytes"),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "<eos>"]}, "'<eos>' appears twice"),
        ({"tokenizer.ggml.token_type": None}, "0 token types"),
        ({"tokenizer.ggml.merges": ["ab"]}, "two pieces"),
        ({"tokenizer.ggml.merges": ["▁ \n"]}, "does not fit the tokens"),
        ({"tokenizer.ggml.merges": ["<|tool_response> <|tool_response>"]}, "longer than any token"),
        ({"tokenizer.huggingface.json": "[" * 100_000}, "is not a tokenizer"),
    ],
)
def test_wrong_keys(path, oracle, tensors, keys, message, capfd):
    refused(finish(set_keys(writer_for(path, oracle), keys), tensors), message)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("kind", "message"), [(1, "merges is missing"), (3, "70,000 special tokens")])
def test_a_large_vocabulary_needs_merges_and_few_special_tokens(kind, message):
    keys = {"tokenizer.ggml.tokens": [*map(str, range(70_000))], "tokenizer.ggml.token_type": [kind] * 70_000}
    with pytest.raises(sfumato.SfumatoError, match=message):
        tokenizer_from_keys(keys, 70_000)


def test_another_architecture_is_named_before_its_types(path, oracle):
    writer = set_keys(writer_for(path, oracle), {"general.architecture": "gemma3"})
    refused(
        finish(writer, {"a": (np.zeros((1, 20), np.uint8), Type.Q4_1)}),
        "'gemma3'; sfumato runs 'diffusion-gemma', 'gemma4', 'llama'",
    )


def floats(*values):
    return np.float32(values), Type.F32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"lacks tensor {QUERY}"),
        ({"token_embd.weight": None}, "lacks tensor token_embd"),
        ({"rope_freqs.weight": None}, "lacks tensor rope_freqs"),
        ({"output.weight": floats(1)}, "unexpected tensor output.weight"),
        ({"blk.2.attn_v.weight": floats(1)}, "unexpected tensor blk.2.attn_v"),
        ({"blk.{}.attn_v.weight": floats(1)}, "unexpected tensor"),
        ({"rope_freqs.weight": floats(1)}, "must hold 32 divisors"),
        ({"rope_freqs.weight": floats(*[1] * 8, *[8] * 24)}, "other scaling"),
        ({"rope_freqs.weight": floats(*[1e30] * 24, *[1] * 8)}, "other scaling"),
        ({"blk.1.layer_output_scale.weight": floats(np.inf)}, "blk.1.layer_output_scale.weight holds NaN or inf"),
        ({QUERY: (np.full((128, 68), 0x7E, np.uint8), Type.Q8_0)}, f"{QUERY} holds NaN"),
    ],
)
def test_wrong_tensors(path, oracle, tensors, changes, message):
    changed = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    refused(finish(writer_for(path, oracle), changed), message)


def test_a_file_cut_short_after_opening(path, sound):
    path.write_bytes(sound[0])
    file = open_checkpoint(path)
    os.truncate(path, sound[2])
    with pytest.raises(sfumato.CheckpointError, match="changed while it was being read"):
        file.read("model.decoder.norm.weight")


EDGES = [0, 1, 2, 3, 8, 9, 31, 32, 255, 2**16, 2**24, 2**31 - 1, 2**31, 0x7FC00000, 2**32 - 1, 2**63, 2**64 - 1]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_any_damage_to_the_header_is_refused_or_harmless(sound, tmp_path_factory, data):
    content, path = bytearray(sound[0]), tmp_path_factory.getbasetemp() / "fuzzed.gguf"
    places = st.sampled_from(list(sound[1].values())).flatmap(lambda parts: st.sampled_from(parts[:8]))
    edges = st.builds(lambda n, size: n.to_bytes(8, "little")[:size], st.sampled_from(EDGES), st.sampled_from([4, 8]))
    for at, patch in data.draw(st.lists(st.tuples(places, edges | st.binary(max_size=3)), min_size=1, max_size=2)):
        content[at : at + len(patch)] = patch
    path.write_bytes(content)
    with warnings.catch_warnings(action="ignore", category=sfumato.FallbackWarning):
        try:
            assert load(path).logits([2, 9], [5]).shape == (1, 512)
        except sfumato.SfumatoError as error:
            assert str(error).isprintable()
