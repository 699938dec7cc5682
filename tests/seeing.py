"""Small models with a vision tower, images for them, and transformers' logits under the mask of Google's code."""

import base64
import functools
import io
import json

import numpy as np
import torch
import transformers
from gemmas import STACKS, TEXT, F, S, randomised
from PIL import Image
from tiny import tiny_tokenizer
from transformers import Gemma4ImageProcessorPil

IMAGE, PATCH = 500, 4
MARKERS = {"w499▁": "<|image>", "w500▁": "<|image|>", "w501▁": "<image|>"}
TOWER = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 24,
    "num_key_value_heads": 2, "position_embedding_size": 256, "standardize": True, "patch_size": PATCH,
}  # fmt: skip
KINDS = ["diffusion", "moe", "e2b", "unified"]


@functools.cache
def seeing(kind):
    """The window is 8, so every image is longer than it."""
    text = TEXT | {"use_bidirectional_attention": "vision", "max_position_embeddings": 8192}
    if kind == "diffusion":
        text = {key: value for key, value in (text | STACKS["moe"]).items() if key not in STACKS["dense"]}
        del text["enable_moe_block"]
        tower = TOWER | {"model_type": "gemma4_vision"}
        config = transformers.DiffusionGemmaConfig(
            text_config=text, vision_config=tower, canvas_length=16, image_token_id=IMAGE
        )
        return randomised(transformers.DiffusionGemmaForBlockDiffusion(config))
    if kind == "unified":
        tower = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 64, "patch_size": PATCH}
        text |= {"attention_k_eq_v": True}
        config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config=tower, image_token_id=IMAGE)
        return randomised(transformers.Gemma4UnifiedForConditionalGeneration(config))
    small = kind == "e2b"
    text |= STACKS[kind] | ({"use_bidirectional_attention": None} if small else {})
    tower = TOWER | {"standardize": not small, "use_clipped_linears": small}
    config = transformers.Gemma4Config(text_config=text, vision_config=tower, image_token_id=IMAGE)
    model = randomised(transformers.Gemma4ForConditionalGeneration(config))
    for name, bound in model.state_dict().items():
        bound *= -1 if name.endswith("put_min") else 1
    return model


def saved(kind, folder):
    seeing(kind).save_pretrained(folder)
    tokenizer = tiny_tokenizer().to_str()
    for word, marker in MARKERS.items():
        tokenizer = tokenizer.replace(word, marker)
    (folder / "tokenizer.json").write_text(tokenizer, encoding="utf-8")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1}))
    return folder


def picture(width=40, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(content):
    content = encoded(content) if isinstance(content, Image.Image) else content
    return "data:image/png;base64," + base64.b64encode(content).decode()


def their_logits(kind, ids, images, budget=70):
    model, ids = seeing(kind), torch.tensor([list(map(int, ids))])
    given = Gemma4ImageProcessorPil(max_soft_tokens=budget, patch_size=PATCH)(images, return_tensors="pt")
    pixels = {name: given[name] for name in ("pixel_values", "image_position_ids")}
    if kind == "unified":
        pixels = _whole_squares(images, budget)
    at, is_image = torch.arange(ids.shape[1]), ids[0] == IMAGE
    span = (~is_image).cumsum(0)
    causal, together = at <= at[:, None], is_image & is_image[:, None] & (span == span[:, None]) & (kind != "e2b")
    masks = {F: causal, S: (causal | together) & (at[:, None] - at < 8)}
    masks = {name: torch.where(mask, 0.0, -torch.inf)[None, None] for name, mask in masks.items()}
    if kind != "diffusion":
        return model(ids, attention_mask=masks, **pixels).logits[0]
    hidden = model.model.encoder(ids, attention_mask=masks, **pixels).last_hidden_state[0]
    return 30 * torch.tanh(model.lm_head(hidden) / 30)


def _whole_squares(images, budget):
    """12B's processor needs torchvision. It is the other with patches three times as wide, and no pooling."""
    processor = Gemma4ImageProcessorPil(max_soft_tokens=budget, patch_size=3 * PATCH, pooling_kernel_size=1)
    given = processor(images, return_tensors="pt")
    return {name: given[name] for name in ("pixel_values", "image_position_ids")}
