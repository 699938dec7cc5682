"""Gemma 4 against transformers, in each kind of stack and of file."""

import copy
import json
import re
import shutil

import pytest
import torch
from gemmas import STACKS, gemma, load, relative, write_gemma_gguf
from peft import LoraConfig, get_peft_model
from releases import by_compressed_tensors, by_mlx, by_modelopt, matrices, settings_of
from safetensors.torch import load_file, save_file
from tiny import tiny_checkpoint

import sfumato
from sfumato.cli.app import execute
from sfumato.quant import format_of

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

IDS = torch.randint(3, 500, (70,), generator=torch.Generator().manual_seed(0)).tolist()
ROOT = "model.language_model"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tiny_checkpoint(tmp_path_factory.mktemp(name), gemma(name)) for name in (*STACKS, "unified", "text")}


@pytest.fixture
def own(folders, tmp_path):
    """A copy, with changes to its tensors and to its text config. None removes a key."""

    def make(name, change=lambda tensors: None, **settings):
        folder = shutil.copytree(folders[name], tmp_path / name)
        config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
        config["text_config"] = {key: one for key, one in (config["text_config"] | settings).items() if one is not None}
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        config |= change(tensors) or {}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(tensors, folder / "model.safetensors")
        return folder

    return make


def error(llm, model, ids=IDS):
    return relative(llm.logits(ids), model(input_ids=torch.tensor([ids])).logits[0])


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", [*STACKS, "unified", "text"])
def test_logits_and_greedy_text(folders, name, backend):
    """The reply's prompt is prefilled, which skips layers, and its tokens are replayed from a CPU graph."""
    llm, model = load(folders[name], backend), gemma(name)
    assert error(llm, model) < 1e-4
    reply = llm.generate(IDS[::-1], max_tokens=6, logprobs=0, lookup=False, ignore_eos=True)
    logits = model(input_ids=torch.tensor([IDS[::-1] + reply.token_ids])).logits[0, len(IDS) - 1 : -1]
    assert reply.token_ids == logits.argmax(-1).tolist()
    assert [one.logprob for one in reply.logprobs] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


@pytest.mark.parametrize("name", STACKS)
def test_logits_on_triton(folders, name, quick_interpreter):
    assert error(load(folders[name], "triton", context=64), gemma(name), IDS[:11]) < 1e-4


@pytest.mark.parametrize("name", STACKS)
def test_the_releases_spelling_of_the_config(own, name):
    """Without K = V, the number of global key heads is stated and ignored."""
    folder = own(name, per_layer_config=None, global_head_dim=32, num_global_key_value_heads=1, num_key_value_heads=2)
    assert error(load(folder), gemma(name)) < 1e-4


def test_shared_layers_have_no_cache_and_their_dead_tensors_are_passed_over(own):
    def add(tensors):
        for name, shape in {"k_proj": (32, 64), "v_proj": (32, 64), "k_norm": (16,)}.items():
            tensors[f"{ROOT}.layers.3.self_attn.{name}.weight"] = torch.ones(shape)

    llm = load(own("e2b", add))
    assert error(llm, gemma("e2b")) < 1e-4 and len(llm.engine.runner.storage.layers) == 3


@pytest.mark.parametrize("scale", [1, 2])
def test_a_stored_head_is_tied_only_if_it_is_the_embedding(own, scale):
    model = copy.deepcopy(gemma("dense"))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * scale, requires_grad=False)
    llm = load(own("dense", lambda tensors: tensors.update({"lm_head.weight": model.lm_head.weight.data})))
    assert error(llm, model) < 1e-4 and (llm.engine.runner.model.untied_head is None) == (scale == 1)


@pytest.mark.parametrize(
    ("name", "kind"), [("moe", "nvidia"), ("moe", "mlx8"), ("e2b", "mlx8"), ("e2b", "awq"), ("e2b", "fp8")]
)
def test_the_quantised_layouts(own, name, kind):
    model, modules, mlx = copy.deepcopy(gemma(name)), [], kind == "mlx8"

    def quantise(tensors):
        for stored, weight in model.state_dict().items():
            if stored.startswith(ROOT) and weight.ndim > 1 and (mlx or not re.search("embed_tokens|router", stored)):
                del tensors[stored]
                parts, decoded = matrices(kind, stored, weight), []
                if mlx and ".experts." in stored:
                    halves = ["gate", "up"] if "gate_up" in stored else ["down"]
                    stem = f"{stored.rpartition('.')[0]}.switch_glu"
                    parts = {f"{stem}.{a}_proj": b for a, b in zip(halves, weight.chunk(len(halves), 1), strict=True)}
                for module, matrix in parts.items():
                    by = {"nvidia": by_modelopt, "mlx8": lambda matrix: by_mlx(8, matrix)}.get(kind)
                    fields, values = by(matrix) if by else by_compressed_tensors(kind, matrix)
                    tensors.update({f"{module}.{field}": tensor.contiguous() for field, tensor in fields.items()})
                    decoded.append(values)
                weight.copy_(torch.cat(decoded, -2).view(weight.shape))
        for stored in list(tensors) if mlx else ():
            tensors[stored.removeprefix("model.").replace("language_model", "language_model.model")] = tensors.pop(
                stored
            )
        return settings_of(kind, modules)

    folder = own(name, quantise)
    assert error(load(folder), model) < 1e-4
    assert name == "moe" or error(load(folder, "cpu"), model) < 0.1  # rounding may move a row to another expert


@pytest.mark.parametrize(("name", "split"), [("dense", False), ("moe", False), ("moe", True), ("e2b", False)])
def test_gguf(tmp_path, name, split):
    decoded = write_gemma_gguf(tmp_path / "a.gguf", gemma(name), "q8_0", split_experts=split)
    llm = load(tmp_path / "a.gguf")
    assert error(llm, decoded) < 1e-4
    assert [getattr(llm.processor.defaults, name) for name in ("temperature", "top_k", "top_p")] == [1, 64, 0.95]


@pytest.mark.parametrize("name", ["moe", "e2b", "text"])
def test_quantize_writes_what_packing_at_load_gives(folders, tmp_path, name):
    assert execute(["quantize", str(folders[name]), str(tmp_path / "a.gguf")]) == 0
    written, packed = load(tmp_path / "a.gguf"), load(folders[name], quantize="q4_0")
    assert torch.equal(written.logits(IDS), packed.logits(IDS))
    assert written.prompt_ids("Hi") == packed.prompt_ids("Hi")
    if name != "moe":
        model = written.engine.runner.model
        weights = model.per_layer_table, model.layers[0].per_layer_gate, model.layers[0].mlp_down
        assert list(map(format_of, weights)) == ["q8_0", "q8_0", "q4_0"]


@pytest.mark.parametrize("name", ["e2b", "text"])
def test_an_adapter_gives_pefts_logits_and_exports(folders, tmp_path, name):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=r"(?!.*vision).*(_proj|_gate|_projection)", init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(gemma(name)), config).eval().requires_grad_(False)
    adapted.save_pretrained(tmp_path / "lora")
    assert error(load(folders[name], "cpu", adapter=tmp_path / "lora"), adapted) < 1e-4
    assert execute(["export", f"--model={folders[name]}", f"--adapter={tmp_path}/lora", f"--out={tmp_path}/new"]) == 0
    assert error(load(tmp_path / "new"), adapted) < 1e-4


def test_suppressed_tokens_are_never_chosen_and_survive_gguf(own, tmp_path):
    folder = own("dense")
    usual = load(folder).generate(IDS, max_tokens=8).token_ids
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": usual}))
    assert execute(["quantize", str(folder), str(tmp_path / "a.gguf"), "--quantize=q8_0"]) == 0
    for path in (folder, tmp_path / "a.gguf"):
        assert set(load(path).generate(IDS, max_tokens=8).token_ids).isdisjoint(usual)
    assert load(folder).generate(IDS, max_tokens=8, suppress_tokens=[]).token_ids == usual


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("e2b", {"num_kv_shared_layers": 3}, "no earlier one is of their kind"),
        ("e2b", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("e2b", {"use_double_wide_mlp": False}, "layers.3.mlp.gate_proj.weight has shape"),
        ("dense", {"hidden_size_per_layer_input": None, "vocab_size_per_layer_input": 512}, "lacks tensor"),
        ("dense", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("moe", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}, "experts together with"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(own, name, settings, cause):
    with pytest.raises(sfumato.CheckpointError, match=cause):
        load(own(name, **settings))


def test_the_table_is_planned_on_the_host_and_only_there(folders):
    from sfumato.loading.loader import Loader
    from sfumato.loading.memory import FreeMemory, plan
    from sfumato.ops import Ops

    loader = Loader(folders["e2b"], "cpu")
    checkpoint, device = loader.open(), torch.device("cpu")
    given = checkpoint.config, loader.footprint(checkpoint), device, torch.float32
    shared, card = (plan(*given, ops=Ops(device, torch.float32, 0), free=FreeMemory(1e12, n)) for n in (None, 1e12))
    table, runner = 4 * 512 * 5 * 64, load(folders["e2b"]).engine.runner
    assert (shared.weights - card.weights, card.host_table, shared.host_table) == (table, table, 0)
    assert shared.weights == sum(weight.nbytes for weight in runner.model.parameters())
    for_images = shared.vision - given[1].vision
    assert shared.cache + for_images == sum(layer.nbytes for layer in runner.storage.layers)
