"""Small random Gemma 4 models and drafters through llama.cpp's own converter: `python benchmarks/converted.py
llama.cpp TOKENIZER_FOLDER`. It needs llama-cpp-python and what the tests need.

Each file's logits are compared with llama.cpp's and with transformers'. The folder holds Gemma 4's tokenizer.json and
tokenizer_config.json, since the converter takes no other vocabulary.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import gemmas
import seeing
import torch
from llama import Llama, random_ids

import sfumato
from sfumato.checkpoint.folder import Folder
from sfumato.checkpoint.gguf import GgufFile
from sfumato.models.vision import VISION_FILES, write_mmproj

VOCAB = 262_144
STACKS = {
    # llama.cpp takes the last two layers with a cache to be a sliding and a global one.
    "e2b": {"vocab_size_per_layer_input": VOCAB, "num_global_key_value_heads": None},
    "dense": {},
    "moe": {},
}


def distance(ours, theirs):
    return f"{((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).median():.1e}"


def towers(root, options):
    """The converter's mmproj against ours, tensor for tensor."""
    for kind in ("moe", "e2b", "unified"):
        folder = seeing.saved(kind, root / f"seeing-{kind}")
        settings = json.loads((folder / "config.json").read_text())
        audio = {"audio_config": {"audio_embed_dim": 8}} if kind == "unified" else {}  # which the converter insists on
        (folder / "config.json").write_text(json.dumps(settings | audio))
        (folder / "preprocessor_config.json").write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
        command = [sys.executable, options.source / "convert_hf_to_gguf.py", folder, "--mmproj", "--outtype", "f32"]
        subprocess.run([*command, "--outfile", root / "mmproj-theirs.gguf"], check=True, capture_output=True)
        write_mmproj(Folder(folder, [VISION_FILES]), root / "mmproj-ours.gguf")
        ours, theirs = (GgufFile(root / f"mmproj-{whose}.gguf", [VISION_FILES]) for whose in ("ours", "theirs"))
        same = (ours.config, ours.tensors) == (theirs.config, theirs.tensors)
        same = same and all(torch.equal(ours.read(name), theirs.read(name)) for name in ours.tensors)
        print(f"{kind}: our mmproj {'equals' if same else 'DIFFERS FROM'} the converter's")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("tokenizer", type=Path)
    options, ids = parser.parse_args(), random_ids(40, VOCAB)
    gemmas.TEXT |= {"vocab_size": VOCAB, "head_dim": 32, "global_head_dim": 64}

    def converted(folder, model, kind, *more):
        model.save_pretrained(folder)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(options.tokenizer / name, folder / name)
        program, path = options.source / "convert_hf_to_gguf.py", folder.with_suffix(f".{kind}.gguf")
        command = [sys.executable, program, folder, "--outtype", kind, "--outfile", path, *more]
        subprocess.run(command, check=True, capture_output=True)
        return path

    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        towers(root := Path(scratch), options)
        print("The median row's relative error, from llama.cpp's logits and from transformers'")
        for name, settings in STACKS.items():
            gemmas.STACKS[name] = gemmas.STACKS[name] | settings
            exact = gemmas.gemma(name)(input_ids=torch.tensor([ids])).logits[0]
            for kind in ("f32", "q8_0"):
                path = converted(root / name, gemmas.gemma(name), kind)
                ours, theirs = sfumato.load(path, "cpu").logits(ids), Llama(path, 2, False).logits(ids)
                errors = distance(ours, theirs), distance(ours, exact), distance(theirs, exact)
                print(f"{name:6}{kind:5}", "{}, {}; llama.cpp's from transformers' {}".format(*errors), flush=True)

        drafters = {"assistant": gemmas.assistant("moe"), "dflash": gemmas.dflash(4, [0, 2], vocab=VOCAB)}
        for name, drafter in drafters.items():
            path = converted(root / name, drafter, "f32", *["--target-model-dir", root / "moe"] * (name == "dflash"))
            drafts = []
            for source in (path, root / name):
                runner = sfumato.load(root / "moe.f32.gguf", "cpu", drafter=source).engine.runner
                hidden = runner.forward([table := runner.cache.open()], [ids])[0]
                drafts.append(runner.propose([table], [5], [hidden.rows[-1]], 4))
            print(f"{name}: the file's draft {'equals' if drafts[0] == drafts[1] else 'DIFFERS FROM'} the folder's")


if __name__ == "__main__":
    main()
