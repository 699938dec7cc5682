"""A GGUF file of each of the smaller types, on every back end, against transformers on gguf-py's own decoding."""

import copy

import gguf
import pytest
import torch
from blocks import any_blocks
from llamas import random_model, write_llama_gguf

import sfumato
from sfumato.checkpoint.gguf.header import read_header
from sfumato.loading.loader import Loader
from sfumato.models import open_checkpoint
from sfumato.quant import NARROW, unpack

TYPES = {"attn_q": "iq4_xs", "attn_k": "iq3_s", "attn_v": "q3_k", "attn_output": "mxfp4", "ffn_down": "iq4_nl"}
TYPES |= {"ffn_gate": "iq3_s", "ffn_up": "iq3_s"}
IDS = list(range(100, 105))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Random blocks take the place of the larger ones of a Q8_0 file, since gguf-py cannot make these types."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    model, path = (
        random_model("qwen3", num_hidden_layers=1, head_dim=64, **sizes),
        tmp_path_factory.mktemp("g") / "a.gguf",
    )
    model = copy.deepcopy(write_llama_gguf(path, model, lambda name: "q8_0" if "_proj" in name else "f32"))
    checkpoint, content = open_checkpoint(path), bytearray(path.read_bytes())
    with path.open("rb") as file:
        entries = read_header(file, len(content)).tensors
    for seed, name in enumerate(name for name in checkpoint.tensors if "_proj" in name):
        own = checkpoint.stored_name(name)
        format, (shape, _, offset) = TYPES[own.split(".")[2]], entries[own]
        blocks, kind = any_blocks(format, *shape, seed=seed), gguf.GGMLQuantizationType[format.upper()]
        if format != "mxfp4":
            scales = blocks.data[..., NARROW[format].floats if format in NARROW else slice(2)].view(torch.float16)
            scales *= 0.06 / unpack(blocks, torch.float32).std()
        data, at = blocks.data.flatten(1).numpy(), content.index(own.encode()) + len(own) + 4 + 2 * 8
        content[at], content[offset : offset + data.nbytes] = kind, data.tobytes()
        model.get_parameter(name).data = torch.from_numpy(gguf.dequantize(data, kind))
    path.write_bytes(content)
    return path, model(torch.tensor([IDS])).logits[0]


# Triton's interpreter would take half a minute, and tests/ops has its kernels.
@pytest.mark.parametrize(
    ("backend", "bound"),
    [("reference", 1e-4), ("cpu", 0.05), ("mlx", 0.01), *[("triton", 5e-3)] * torch.cuda.is_available()],
)
@pytest.mark.filterwarnings("ignore:.*no tokenizer")
def test_logits(written, backend, bound):
    if backend == "mlx":
        pytest.importorskip("mlx.core", exc_type=ImportError)
    device = "cuda" if backend == "triton" else "cpu"
    llm, theirs = sfumato.load(written[0], device, "float32", backend, context=64), written[1]
    assert (llm.backend, llm.fallbacks) == (backend, [])
    assert (llm.logits(IDS).cpu() - theirs).norm() < bound * theirs.norm()
    layer, loader = llm.engine.runner.model.layers[0], Loader(written[0], device, "float32", backend)
    planned = loader.footprint(loader.open()).total - sum(one.nbytes for one in llm.engine.runner.model.parameters())
    held = sum(one.nbytes for one in (layer.qkv, layer.output, layer.mlp_gate_up, layer.mlp_down))
    assert backend == "mlx" or planned == pytest.approx(held, rel=0.002)
