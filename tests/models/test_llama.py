"""Llama, Qwen2 and Qwen3 against transformers, from folders and from GGUF."""

import copy
import json
import re

import pytest
import torch
from llamas import LLAMA3, MODELS, SHORT, interpreted, named_model, random_model, refusal, write_llama_gguf
from peft import LoraConfig, get_peft_model
from releases import by_compressed_tensors, by_mlx, by_modelopt, settings_of
from safetensors.torch import load_file, save_file

import sfumato
from sfumato.cli.app import execute
from sfumato.models import open_checkpoint
from sfumato.params import SamplingParams
from sfumato.quant import format_of, pack, unpack

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS = torch.randint(3, 160, (40,), generator=torch.Generator().manual_seed(0)).tolist()
IN_GGUF = [name for name in MODELS if name != "sliding"]
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def load(path, backend="reference", **options):
    if backend == "triton" and not torch.cuda.is_available():
        return interpreted(path)
    llm = sfumato.load(
        path, device="cuda" if backend == "triton" else "cpu", dtype="float32", backend=backend, **options
    )
    assert (llm.backend, llm.fallbacks) == (backend, [])
    return llm


@torch.no_grad()
def error(llm, model, ids=IDS):
    """The largest difference in a logit, over the largest logit."""
    ours, theirs = llm.logits(ids).cpu(), model(torch.tensor([ids])).logits[0]
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def edit_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return folder


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def saved(tmp_path):
    def save(name, **options):
        named_model(name).save_pretrained(tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_a_sharded_folder_equals_transformers(saved, name, backend):
    llm, model = load(saved(name, max_shard_size="1MB"), backend), named_model(name)
    assert error(llm, model) < 1e-4
    theirs = model.generate(torch.tensor([IDS]), max_new_tokens=8, do_sample=False)[0, len(IDS) :].tolist()
    assert llm.generate(IDS, max_tokens=8).token_ids == theirs


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", IN_GGUF)
def test_a_gguf_equals_transformers(tmp_path, name, backend):
    model = write_llama_gguf(tmp_path / "a.gguf", named_model(name))
    assert error(load(tmp_path / "a.gguf", backend), model) < 1e-4


@pytest.mark.parametrize(("name", "in_gguf"), [("biased", False), ("qwen2", False), ("qwen3", True)])
def test_triton_equals_transformers(tmp_path, name, in_gguf):
    model_type, settings = MODELS[name]
    small = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, path = random_model(model_type, **settings | small), tmp_path / "model"
    if in_gguf:
        model = write_llama_gguf(path, model, lambda name: "q8_0" if re.search("[vp]_proj", name) else "f32")
    else:
        model.save_pretrained(path)
    assert error(load(path, "triton"), model, IDS[:20]) < (5e-3 if in_gguf or torch.cuda.is_available() else 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_mlx_equals_transformers(tmp_path, name):
    pytest.importorskip("mlx.core", exc_type=ImportError)
    (model := named_model(name)).save_pretrained(tmp_path)
    assert error(load(tmp_path, "mlx"), model) < 1e-4


@pytest.mark.parametrize(("backend", "bound"), [("reference", 1e-4), ("cpu", 0.05)])
def test_types_may_differ_between_stacked_matrices(tmp_path, backend, bound):
    types = {"q_proj": "q4_k", "k_proj": "f16", "v_proj": "q6_k", "gate_proj": "q5_k", "up_proj": "q8_0"}
    types |= {"down_proj": "q5_0", "o_proj": "q4_0", "embed_tokens": "q4_k", "lm_head": "q6_k"}  # down's rows are short
    model = write_llama_gguf(tmp_path / "a.gguf", named_model("llama"), lambda name: types[name.split(".")[-2]])
    assert error(load(tmp_path / "a.gguf", backend), model) < bound


@pytest.mark.parametrize("name", ["llama", "llama3", "biased", "qwen2"])
def test_the_older_spelling_of_rope(saved, name):
    rope = dict(named_model(name).config.rope_parameters)
    base, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    folder = edit_config(
        saved(name), rope_parameters=None, rope_theta=base, rope_scaling=rope if len(rope) > 1 else None
    )
    assert error(load(folder), named_model(name)) < 1e-4


@pytest.mark.parametrize(
    "rope",
    [
        LLAMA3 | {"original_max_position_embeddings": 128},
        {"attention_factor": 0.8, "beta_fast": 4, "beta_slow": 2, "original_max_position_embeddings": 64},
        {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, "original_max_position_embeddings": 64},
    ],
)
def test_the_options_of_scaled_rope(tmp_path, rope):
    model = random_model("llama", rope_parameters={"rope_type": "yarn", "factor": 4.0} | rope)
    model.save_pretrained(tmp_path)
    assert error(load(tmp_path), model) < 1e-4


def test_yarn_stretches_the_stated_context(saved):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    assert load(edit_config(saved("qwen3"), rope_scaling=rope)).context == 1024


def test_an_unused_window_and_stale_frequencies_are_passed_over(saved):
    folder = edit_config(saved("qwen2"), sliding_window=4, max_window_layers=0, layer_types=None)
    edit_tensors(folder, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32)}))
    assert error(load(folder), named_model("qwen2")) < 1e-4


def test_windows_without_layer_types(saved):
    assert error(load(edit_config(saved("sliding"), layer_types=None)), named_model("sliding")) < 1e-4


@pytest.mark.parametrize("equal", [True, False])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(saved, equal):
    folder = saved("llama3")
    edit_tensors(folder, lambda t: t.update({HEAD: t[EMBEDDING].clone() if equal else t[EMBEDDING].flip(0)}))
    llm = load(folder)
    assert error(llm, type(named_model("llama3")).from_pretrained(folder)) < 1e-4
    assert (llm.engine.runner.model.head is llm.engine.runner.model.embedding) == equal


@pytest.mark.parametrize("recipe", ["q8_0", "q4_0"])
def test_quantize_packs_the_layers_and_keeps_8_bits_in_the_embedding_and_head(saved, recipe):
    llm, rounded = load(saved("qwen3"), quantize=recipe), copy.deepcopy(named_model("qwen3"))
    for name, weight in rounded.named_parameters():
        if weight.ndim == 2:
            weight.copy_(unpack(pack(weight, recipe if "_proj" in name else "q8_0"), torch.float32))
    assert error(llm, rounded) < 1e-4 and format_of(llm.engine.runner.model.layers[0].qkv) == recipe


@pytest.mark.parametrize("kind", ["nvidia", "redhat", "fp8", "awq", "mlx4"])
def test_the_quantised_layouts_of_folders(tmp_path, kind):
    model, modules = random_model("qwen2", intermediate_size=128), []
    model.save_pretrained(tmp_path)

    def quantise(tensors):
        for name, weight in model.named_parameters():
            if weight.ndim == 2 and (name != EMBEDDING or kind == "mlx4"):
                by = {"nvidia": by_modelopt, "mlx4": lambda weight: by_mlx(8, weight)}.get(kind)
                fields, decoded = by(weight) if by else by_compressed_tensors(kind, weight)
                modules.append(name.removesuffix(".weight"))
                del tensors[name]
                tensors.update({f"{modules[-1]}.{field}": tensor.contiguous() for field, tensor in fields.items()})
                weight.copy_(decoded)

    edit_tensors(tmp_path, quantise)
    edit_config(tmp_path, **settings_of(kind, modules))
    assert error(load(tmp_path), model) < 1e-4 and error(load(tmp_path, "cpu"), model) < 0.05


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_an_adapter_gives_pefts_logits_on_a_folder_and_on_permuted_gguf_rows(saved, tmp_path, backend):
    torch.manual_seed(0)
    base, config = named_model("llama"), LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(base), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    write_llama_gguf(tmp_path / "a.gguf", base)
    for path in (saved("llama"), tmp_path / "a.gguf"):
        llm = load(path, backend, adapter=tmp_path / "lora")
        assert error(llm, adapted) < 1e-4 and error(llm, base) > 0.1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mixtral"}, "'mixtral'; sfumato runs 'diffusion_gemma', 'gemma4', .*'qwen3'"),
        ({"architectures": ["Qwen3Model"]}, "'Qwen3Model'; .* runs 'Qwen3ForCausalLM'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "each type of layer"),
        ({"rope_scaling": LLAMA3 | SHORT | {"high_freq_factor": 1}}, "high_freq_factor"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ({"is_causal": False}, "is_causal"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"layer_types": ["sliding_attention"] * 2}, "use_sliding_window"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"attention_bias": True}, "lacks tensor model.layers.0.self_attn.k_proj.bias"),
        ({"head_dim": 64}, "q_proj.weight has shape"),
    ],
)
def test_a_setting_that_is_wrong_or_not_implemented_is_named(saved, changes, cause):
    assert re.search(cause, refusal(edit_config(saved("qwen3"), **changes)))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "qwen3moe"}, "'qwen3moe'; sfumato runs 'diffusion-gemma', 'gemma4', 'llama'"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8 is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"llama.rope.scaling.factor": 2.0}, "rope_freqs.weight together with linear"),
        ({"llama.rope.dimension_count": 32}, "rope.dimension_count = 32"),
        ({"llama.attention.sliding_window": 64}, "sliding_window is not supported"),
        ({"llama.attention.causal": False}, "attention.causal"),
        ({"llama.attention.head_count_kv": [2, 4]}, "differs between layers"),
        ({"llama.embedding_length": None}, "llama.embedding_length is missing"),
        ({"general.sampling.top_p": 7.0}, "general.sampling.* keys, top_p"),
    ],
)
def test_a_key_that_is_wrong_or_not_implemented_is_named(tmp_path, keys, cause):
    write_llama_gguf(tmp_path / "a.gguf", named_model("llama3"), keys=keys)
    assert cause in refusal(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    ("generation", "defaults"),
    [
        ({}, {"temperature": 0}),
        ({"temperature": 0.7, "top_k": 20}, {"temperature": 0, "top_k": 20}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"do_sample": True, "top_p": 0.9, "top_k": None}, {"temperature": 1, "top_k": 50, "top_p": 0.9}),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1},
            {"temperature": 0.6, "top_k": 0, "min_p": 0.1, "repetition_penalty": 1.1},
        ),
    ],
)
def test_sampling_defaults_of_a_folder(saved, generation, defaults):
    folder = saved("llama")
    (folder / "generation_config.json").write_text(json.dumps(generation))
    assert open_checkpoint(folder).defaults == SamplingParams(**defaults)


def test_sampling_defaults_of_a_gguf(tmp_path):
    for keys, defaults in (
        ({"general.sampling.penalty_repeat": 1.1}, SamplingParams(temperature=0, repetition_penalty=1.1)),
        (
            {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.9},
            SamplingParams(temperature=0.6, top_k=50, top_p=0.9),
        ),
    ):
        write_llama_gguf(tmp_path / "a.gguf", named_model("llama"), keys=keys)
        assert open_checkpoint(tmp_path / "a.gguf").defaults == defaults


def test_stop_ids_come_from_either_file_and_an_unapplied_default_is_reported(saved):
    folder = saved("llama")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6], "no_repeat_ngram_size": 3}))
    with pytest.warns(sfumato.FallbackWarning, match="no_repeat_ngram_size is not applied"):
        assert open_checkpoint(folder).stop_ids == {5, 6}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(folder).stop_ids == {2}


def test_a_chat_template_is_found_wherever_transformers_keeps_it(saved):
    folder = saved("llama")
    assert open_checkpoint(folder).chat_template() is None
    for stored in ("a", [{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]):
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
        assert open_checkpoint(folder).chat_template() == "a"
    (folder / "chat_template.jinja").write_text("c\nd", encoding="utf-16", newline="\r\n")
    assert open_checkpoint(folder).chat_template() == "c\nd"


def test_training_is_refused_in_one_line(saved, tmp_path, capsys):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    folder, _ = saved("qwen2"), capsys.readouterr()
    assert execute(["train", "--model", str(folder), "--data", str(rows), "--out", str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err == "sfumato: training needs a model with a canvas, and this qwen2 model has none\n"
    assert not (tmp_path / "out").exists()
