"""The quantised folder releases, on a tiny model."""

import functools
import json
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from releases import FP8, MODELOPT, QUANTISED, by_mlx, is_quantised, write_release
from safetensors.torch import load_file, save_file

import sfumato
from sfumato.models import open_checkpoint
from sfumato.models.diffusion_gemma.folder import VISION
from sfumato.models.weights import check_tensors
from sfumato.quant import Blocks, Packed, format_of, unpack

EXPERT = "model.decoder.layers.1.experts.4.up_proj"
STACK = "model.decoder.layers.1.experts.gate_up_proj"
PROMPT, CANVAS = list(range(100, 130)), list(range(300, 308))


@pytest.fixture(scope="module")
def made(oracle, tmp_path_factory):
    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind)
        decoded, model = write_release(folder, kind, oracle)
        logits = model(input_ids=torch.tensor([PROMPT]), decoder_input_ids=torch.tensor([CANVAS])).logits[0]
        return SimpleNamespace(folder=folder, decoded=decoded, logits=logits)

    return make


@pytest.fixture
def changed(made, tmp_path):
    def change(kind, tensors=None, config=None):
        folder = shutil.copytree(made(kind).folder, tmp_path / "model")
        if tensors:
            content = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
            tensors(content)
            save_file(content, folder / "model.safetensors")
        if config:
            content = json.loads((folder / "config.json").read_text())
            config(content)
            (folder / "config.json").write_text(json.dumps(content))
        return folder

    return change


def error(folder, theirs, backend="reference"):
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    llm = sfumato.load(folder, device=device, dtype="float32", backend=backend, context=256)
    ours = llm.logits(PROMPT, CANVAS).cpu()
    assert not llm.fallbacks
    rows = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)  # rounding may give two of the 8 another expert
    return ((ours - theirs).abs().max() / theirs.abs().max()).item(), rows.sort().values[-3].item()


def refusal(folder):
    with pytest.raises(sfumato.CheckpointError) as caught:
        sfumato.load(folder, device="cpu", backend="reference")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("kind", QUANTISED)
def test_weights_stay_packed_and_decode_as_their_own_program_does(made, kind):
    checkpoint, decoded = open_checkpoint(made(kind).folder), made(kind).decoded
    assert checkpoint.tensors.keys() == {name for name in decoded if not name.startswith(VISION)}
    for name, (shape, format) in checkpoint.tensors.items():
        weight = checkpoint.read(name)
        assert (weight.shape, format_of(weight), isinstance(weight, Packed)) == (
            shape,
            format,
            is_quantised(kind, name),
        )
        # NVFP4's three factors are multiplied in another order. The rest is exact.
        torch.testing.assert_close(
            unpack(weight, torch.float32), decoded[name], rtol=3e-7 * (format == "nvfp4"), atol=0
        )


@pytest.mark.parametrize("kind", ["nvidia", "redhat"])
def test_each_gate_and_up_keeps_its_own_global_scale(made, kind):
    assert len(open_checkpoint(made(kind).folder).read(STACK).factors.unique()) > 6


@pytest.mark.parametrize("bits", [4, 8])
def test_the_mlx_layout_of_these_tests_is_mlxs(bits):
    mx = pytest.importorskip("mlx.core")
    stored, values = by_mlx(bits, torch.randn(3, 16, 128))
    scales, biases = (mx.array(stored[name].float().numpy()) for name in ("scales", "biases"))
    theirs = mx.dequantize(mx.array(stored["weight"].numpy()), scales, biases, group_size=64, bits=bits)
    torch.testing.assert_close(torch.tensor(theirs.tolist()), values)


@pytest.mark.parametrize("kind", QUANTISED)
def test_logits_equal_transformers_on_the_decoded_weights(made, kind):
    assert error(made(kind).folder, made(kind).logits)[0] < 1e-4
    assert error(made(kind).folder, made(kind).logits, "cpu")[1] < 0.05  # its activations are rounded to int8


@pytest.mark.parametrize("kind", QUANTISED if torch.cuda.is_available() else ["redhat"])
@pytest.mark.usefixtures("quick_interpreter")
def test_logits_equal_transformers_on_triton(made, kind):
    pytest.importorskip("triton")
    assert error(made(kind).folder, made(kind).logits, "triton")[1] < (
        0.1 if kind == "fp8" else 0.01
    )  # FP8 activations


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_modelopts_own_file_is_enough(made, changed, encoding):
    folder = changed("nvidia", config=lambda config: config.pop("quantization_config"))
    assert "declares no quantisation" in refusal(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT}), encoding=encoding)
    assert error(folder, made("nvidia").logits)[0] < 1e-4
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert "W4A8_AWQ" in refusal(folder)


def test_mlx_embeds_the_samplers_settings(changed):
    folder = changed("mlx4", config=lambda config: config.update(generation_config={"t_max": 0.7, "eos_token_id": 9}))
    (folder / "generation_config.json").unlink()
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.defaults.sampler.t_max, checkpoint.stop_ids) == (0.7, {9})


def test_a_packed_vision_tower_is_skipped_whatever_its_layout(changed):
    tower = "model.encoder.vision_tower.x"
    extra = {f"{tower}.weight": torch.zeros(3, 5, dtype=torch.int16), f"{tower}.scales": torch.full((1,), torch.nan)}
    folder = changed("mlx4", lambda t: t.update(extra), lambda c: c["quantization"].update({tower: {"bits": 3}}))
    assert isinstance(open_checkpoint(folder).read(STACK), Blocks)


def weights(**settings):
    return lambda config: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(settings)


def section(**settings):
    return lambda config: config.get("quantization", config["quantization_config"]).update(settings)


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("awq", weights(group_size=64), "group_size 64"),
        ("awq", weights(num_bits=8), "8-bit 'int'"),
        ("awq", weights(symmetric=False), "zero points"),
        ("awq", weights(actorder="group"), "activation ordering"),
        ("awq", section(quant_method="gptq"), "'gptq'"),
        ("awq", section(quant_method="awq"), "'awq'"),
        ("awq", section(quant_method="bitsandbytes"), "'bitsandbytes'"),
        ("awq", section(format="marlin-24"), "'marlin-24'"),
        ("awq", section(transform_config={"config_groups": {"v": {}}}), "transform_config"),
        ("awq", section(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        ("awq", section(config_groups=[1]), "where an object belongs"),
        ("fp8", weights(strategy="block"), "'block'"),
        ("fp8", weights(strategy="tensor"), "'tensor'"),
        ("fp8", section(quant_method="fp8", weight_block_size=[128, 128]), "'fp8' in blocks"),
        ("redhat", weights(group_size=32, strategy="group"), "group_size 32"),
        ("nvidia", section(quant_algo="NVFP4_AWQ"), "NVFP4_AWQ"),
        ("nvidia", section(group_size=32), "group_size 32"),
        ("mlx4", section(bits=3), "3-bit"),
        ("mlx4", section(bits=[4]), "[4]-bit"),
        ("mlx4", section(mode="mxfp4", group_size=64), "'mxfp4'"),
        ("mlx4", section(**{STACK: {"bits": 2, "group_size": 64}}), "2-bit"),
        ("autoround", section(sym=False), "sym False"),
        ("autoround", section(packing_format="auto_round:auto_awq"), "auto_awq"),
        ("mlx4", section(**{STACK: {"bits": 4, "group_size": 32}}), "group_size 32"),
        ("mlx8", section(**{STACK: {"bits": 4, "group_size": 64}}), f"{STACK}.scales has shape"),
    ],
)
def test_any_other_quantisation_is_refused_by_name(changed, kind, change, cause):
    assert cause in refusal(changed(kind, config=change))


def put(name, value):
    return lambda tensors: tensors[name].view(-1)[-1:].copy_(torch.tensor([value]))


def replace(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name)).contiguous()})


def drop(prefix):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


def unpacked_expert(tensors):
    drop(EXPERT)(tensors)
    tensors[f"{EXPERT}.weight"] = torch.ones(64, 64)


def extra_expert(tensors):
    tensors |= {name.replace(".4.", ".6."): tensors[name].clone() for name in tensors if name.startswith(EXPERT)}


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("nvidia", put(f"{EXPERT}.weight_scale", torch.nan), f"{EXPERT}.weight_scale holds NaN"),
        ("nvidia", put(f"{EXPERT}.weight_scale", -torch.nan), f"{EXPERT}.weight_scale holds NaN"),
        ("nvidia", put(f"{EXPERT}.weight_scale_2", torch.inf), f"{EXPERT}.weight_scale_2 holds NaN"),
        ("redhat", put(f"{EXPERT}.weight_global_scale", 0.0), "a divisor, is 0"),
        ("redhat", put(f"{EXPERT}.weight_global_scale", torch.inf), "weight_global_scale holds NaN"),
        ("fp8", put(f"{EXPERT}.weight", torch.nan), f"{EXPERT}.weight holds NaN"),
        ("fp8", put(f"{EXPERT}.weight_scale", torch.nan), f"{EXPERT}.weight_scale holds NaN"),
        ("awq", put(f"{EXPERT}.weight_scale", torch.nan), f"{EXPERT}.weight_scale holds NaN"),
        ("mlx4", put(f"{STACK}.biases", torch.nan), f"{STACK}.biases holds NaN"),
        ("mlx4", put(f"{STACK}.scales", 1e5), "beyond 65,504"),
        ("nvidia", drop(EXPERT), f"{EXPERT} is missing"),
        ("nvidia", drop(f"{EXPERT}.weight_scale_2"), f"{EXPERT}.weight_scale_2, which is missing"),
        ("redhat", drop(f"{EXPERT}.weight_packed"), f"{EXPERT}.weight_packed, which is missing"),
        ("fp8", drop(f"{EXPERT}.weight_scale"), f"{EXPERT}.weight_scale, which is missing"),
        ("mlx4", drop(f"{STACK}.biases"), f"{STACK}.biases, which is missing"),
        ("fp8", drop("model.decoder.layers.1.experts"), "lacks tensor model.decoder.layers.1.experts"),
        ("fp8", extra_expert, "unexpected tensor model.decoder.layers.1.experts.6.up_proj.weight"),
        ("fp8", unpacked_expert, f"{EXPERT} is f32, but the experts before it are fp8"),
        ("fp8", replace(STACK, lambda _: torch.ones(6, 128, 64)), "twice"),
        ("fp8", replace(f"{EXPERT}.weight", lambda t: t[:, :32]), f"{EXPERT} has shape [64, 32]"),
        ("fp8", replace(f"{EXPERT}.weight", lambda t: t.to(torch.float8_e5m2)), "F8_E5M2"),
        ("fp8", replace(f"{EXPERT}.weight", lambda _: torch.ones(()).to(FP8)), "has shape []"),
        ("fp8", replace(f"{EXPERT}.weight_scale", lambda t: t[:1]), "one scale a row"),
        ("nvidia", replace(f"{EXPERT}.weight_scale", lambda t: t.T), "groups of 16"),
        ("nvidia", replace(f"{EXPERT}.weight_scale_2", lambda t: t.repeat(2)), "one number"),
        ("nvidia", replace(f"{EXPERT}.pre_quant_scale", lambda _: torch.ones(64)), "pre_quant_scale is no part"),
        ("awq", replace(f"{EXPERT}.weight_zero_point", lambda _: torch.ones(8, 2).int()), "zero_point is no part"),
        ("awq", replace(f"{EXPERT}.weight_g_idx", lambda _: torch.arange(64).int()), "weight_g_idx is no part"),
        ("awq", replace(f"{EXPERT}.weight_packed", lambda t: t[:, :3]), "32-value blocks"),
    ],
)
def test_a_wrong_tensor_is_named(changed, kind, change, cause):
    assert cause in refusal(changed(kind, change))


def mutated(value, draw):
    """A copy with one value somewhere inside it replaced."""
    if isinstance(value, dict | list) and value and draw.random() < 0.9:
        key, value = draw.choice(list(value if isinstance(value, dict) else range(len(value)))), value.copy()
        value[key] = mutated(value[key], draw)
        return value
    return draw.choice([None, True, 0, -1, 1, 4, 8, 8.0, 1 << 70, "", "U8", "F16", "a\nb", [], [[]], {}, {"a": {}}])


@pytest.mark.parametrize("kind", ["nvidia", "awq", "mlx4"])
def test_a_mutated_header_or_scheme_is_read_or_refused(changed, kind):
    folder, draw, refused = changed(kind), random.Random(0), 0
    config, content = json.loads((folder / "config.json").read_text()), (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header, key = json.loads(content[8:end]), "quantization" if kind == "mlx4" else "quantization_config"
    for turn in range(60):
        text = json.dumps(mutated(header, draw) if turn % 2 else header).encode()
        (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        (folder / "config.json").write_text(
            json.dumps(config | ({} if turn % 2 else {key: mutated(config[key], draw)}))
        )
        try:
            checkpoint = open_checkpoint(folder)
            check_tensors(checkpoint)
            checkpoint.read(STACK)
        except sfumato.CheckpointError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 20 < refused < 60


def test_a_matrix_that_is_reordered_in_several_uneven_runs(changed):
    name = "model.decoder.layers.0.experts.down_proj"
    fields, values = by_mlx(4, torch.randn(3, 700, 192, generator=torch.Generator().manual_seed(0)))
    folder = changed("mlx4", lambda tensors: tensors.update({f"{name}.{k}": v.contiguous() for k, v in fields.items()}))
    assert torch.equal(unpack(open_checkpoint(folder).read(name), torch.float32), values)
