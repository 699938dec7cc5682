"""Gemma 4's five sizes and three drafters: real names, shapes and settings, in sparse files that hold only headers."""

import csv
import json
import shutil

import pytest
from checkpoint.test_real_tables import write_sparse

from sfumato.bench.shapes import GEMMA4, assistant_for, dflash_for
from sfumato.checkpoint.gguf.names import TensorNames
from sfumato.models import check_tensors, open_checkpoint
from sfumato.models.diffusion_gemma import DiffusionGemmaConfig

MODELS = ["E2B", "E4B", "12B", "26B-A4B", "31B"]
DRAFTERS = {"26B-A4B-assistant": "26B-A4B", "E4B-assistant": "E4B", "26B-A4B-DFlash": "26B-A4B"}
# Keys that say nothing of a text model's arithmetic, or that only images use.
NOT_READ = {
    "model_type", "dtype", "initializer_range", "use_cache", "attention_dropout", "bos_token_id", "eos_token_id",
    "pad_token_id", "transformers_version", "audio_config", "vision_config", "vision_soft_tokens_per_image",
    "audio_token_id", "boa_token_id", "boi_token_id", "eoa_token_id", "eoa_token_index", "eoi_token_id",
    "image_token_id", "video_token_id", "_name_or_path", "architectures", "chunk_size_feed_forward", "id2label",
    "label2id", "is_encoder_decoder", "output_attentions", "output_hidden_states", "problem_type", "return_dict",
}  # fmt: skip


@pytest.fixture
def opened(release, tmp_path):
    def open_one(name):
        (folder := tmp_path / name).mkdir()
        shutil.copyfile(release / "gemma4" / f"config_{name}.json", folder / "config.json")
        with (release / "gemma4" / f"tensors_{name}.tsv").open() as file:
            rows = {row["safetensors"]: row for row in csv.DictReader(file, delimiter="\t")}
        shapes = {name: [*map(int, filter(str.isdigit, row["shape"].split("x")))] for name, row in rows.items()}
        write_sparse(folder / "model.safetensors", {n: ("I64" if "ordering" in n else "BF16", shapes[n]) for n in rows})
        return open_checkpoint(folder), rows

    yield open_one
    for shard in tmp_path.glob("*/*.safetensors"):
        shard.unlink()  # a tool that copies the folder might fill them in


@pytest.mark.parametrize("name", [*MODELS, *DRAFTERS])
def test_every_tensor_is_read_dead_or_a_towers(opened, name):
    checkpoint, rows = opened(name)
    check_tensors(checkpoint)
    text = {one for one, row in rows.items() if row["note"] != "unused" and "vision" not in one and "audio" not in one}
    assert checkpoint.tensors.keys() == text
    in_gguf = TensorNames(checkpoint.architecture.gguf_names).in_gguf
    assert {one: rows[one]["gguf"] for one in text if rows[one]["gguf"] not in ("-", in_gguf(one))} == {}
    if name in MODELS:
        assert checkpoint.config == GEMMA4[name]
        shapes = {in_gguf(one): stored.shape for one, stored in checkpoint.tensors.items()} | {"rope_freqs.weight": ()}
        family = checkpoint.architecture
        again = family.config_from_keys(family.to_keys(checkpoint.config, checkpoint.defaults), shapes)
        assert family.with_rope_divisors(again, family.rope_divisors(checkpoint.config)) == checkpoint.config


class Watched(dict):
    """Notes the keys that are looked up, in itself and in whatever is made from it."""

    def __init__(self, values, seen):
        super().__init__({key: Watched(one, seen) if isinstance(one, dict) else one for key, one in values.items()})
        self.seen = seen

    def __getitem__(self, key):
        self.seen.add(key)
        return super().__getitem__(key)

    def get(self, key, default=None):
        self.seen.add(key)
        return super().get(key, default)

    def __or__(self, other):
        return Watched({**self, **other}, self.seen)

    def __ror__(self, other):
        return Watched({**other, **self}, self.seen)


@pytest.mark.parametrize("name", [*MODELS, *DRAFTERS])
def test_every_setting_is_read_or_known_not_to_matter(opened, name):
    checkpoint, seen = opened(name)[0], set()
    root = json.loads((checkpoint.path / "config.json").read_text())
    assert checkpoint.architecture.config_from_json(Watched(root, seen)) == checkpoint.config
    stated = {key for key, value in (root | root.get("text_config", {})).items() if value}
    idle = {"vocab_size_per_layer_input"} if name in ("12B", "26B-A4B", "31B") else set()  # they have no such table
    idle |= {"num_centroids", "centroid_intermediate_top_k"} if name == "26B-A4B-assistant" else set()
    idle |= {"final_logit_softcapping"} if "DFlash" in name else set()  # the likeliest token is the same without
    assert stated - seen - NOT_READ == idle


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_drafter_fits_its_own_size_and_no_other(opened, name):
    config = opened(name)[0].config
    assert [size for size in MODELS if not any(config.mismatches(GEMMA4[size]))] == [DRAFTERS[name]]
    assert any(config.mismatches(DiffusionGemmaConfig())) == (name == "E4B-assistant")
    assert name == "E4B-assistant" or config == (dflash_for if "DFlash" in name else assistant_for)(GEMMA4["26B-A4B"])


def test_the_sampling_defaults(release, opened):
    folder = opened("12B")[0].path
    shutil.copyfile(release / "gemma4" / "generation_config_12B.json", folder / "generation_config.json")
    checkpoint = open_checkpoint(folder)
    usual = {"temperature": 1.0, "top_k": 64, "top_p": 0.95}
    assert checkpoint.defaults.given() == usual | {"suppress_tokens": (258883, 258882)}
    assert checkpoint.stop_ids == {1, 106, 50} and opened("E2B")[0].defaults.given() == usual
