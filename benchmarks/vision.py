"""The released tower's shape on a CPU, with random bfloat16 weights. It needs transformers.

python benchmarks/vision.py speed     against transformers in float32, in turns
python benchmarks/vision.py memory    the peak above the weights, at 1,120 tokens
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from sfumato.checkpoint.folder import Folder
from sfumato.images import Picture
from sfumato.models.vision import VISION_FILES, Tower
from sfumato.ops import choose_ops

TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_key_value_heads": 16}
TOWER |= {"head_dim": 72, "standardize": True}


def write_tower(folder, layers):
    from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

    config = transformers.Gemma4VisionConfig(**TOWER, num_hidden_layers=layers)
    with torch.device("meta"):
        parts = {"vision_tower": transformers.Gemma4VisionModel(config)}
        parts["embed_vision"] = Gemma4MultimodalEmbedder(config, transformers.Gemma4TextConfig(hidden_size=2816))
    theirs, tensors = torch.nn.ModuleDict(parts).to_empty(device="cpu").eval().requires_grad_(False), {}
    theirs.vision_tower.encoder.rotary_emb = type(theirs.vision_tower.encoder.rotary_emb)(config)
    for name, weight in theirs.state_dict().items():
        weight.normal_(0, weight.shape[-1] ** -0.5) if weight.ndim > 1 else weight.uniform_(0.3, 0.7)
        weight.copy_(tensors.setdefault(f"model.{name}", weight.bfloat16()))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps({"vision_config": config.to_dict(), "text_config": {"hidden_size": 2816}})
    )
    return theirs


def tower_of(folder, packed):
    checkpoint, formats = Folder(folder, [VISION_FILES]), {"dense": "q8_0"} if packed else {}
    return Tower(checkpoint, choose_ops("cpu", torch.device("cpu"), torch.float32, checkpoint.config, formats), packed)


def pixels_of(image, tokens):
    return torch.from_numpy(np.array(Picture(image, "", tokens, 48).resized()))


def speed(folder, image, options):
    theirs, processor = write_tower(folder, options.layers), transformers.Gemma4ImageProcessorPil()

    def in_transformers():
        given = processor([image], return_tensors="pt")
        return theirs.embed_vision(
            theirs.vision_tower(given["pixel_values"], given["image_position_ids"]).last_hidden_state
        )

    towers = {"Q8_0": tower_of(folder, True), "bfloat16": tower_of(folder, False)}
    sides = {name: lambda tower=tower: tower(pixels_of(image, 280)) for name, tower in towers.items()}
    sides["transformers"], times, results = in_transformers, {}, {}
    for name, side in [*sides.items()] * options.rounds:
        began, results[name] = time.perf_counter(), side()
        times.setdefault(name, []).append(time.perf_counter() - began)
    for name, own in times.items():
        ratio = statistics.median(one / other for one, other in zip(times["transformers"], own, strict=True))
        error = (results[name] - results["transformers"]).norm() / results["transformers"].norm()
        print(f"{name:13}{statistics.median(own):7.2f} s  {ratio:.2f}x  error {error:.3%}  {np.round(own, 2)}")


def memory(folder, image, options):
    def resident(field):
        return next(
            int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
        )

    write_tower(folder, options.layers)
    for packed in (True, False):
        tower = tower_of(folder, packed)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, began = resident("VmRSS"), time.perf_counter()
        count = len(tower(pixels_of(image, 1120)))
        peak = (resident("VmHWM") - before) / 2**20
        print(
            f"{'Q8_0' if packed else 'bfloat16':9}{count} tokens: {peak:.2f} GiB, {time.perf_counter() - began:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speed", "memory"])
    parser.add_argument("--layers", type=int, default=27)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(700, 1000, 3), dtype=np.uint8)
    )  # fills both budgets
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        {"speed": speed, "memory": memory}[options.mode](Path(folder), image, options)


if __name__ == "__main__":
    main()
