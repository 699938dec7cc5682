"""Small random checkpoints, made by transformers so that they owe nothing to our own writer."""

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

VOCAB = 512
MARKERS = {
    0: "<pad>", 1: "<eos>", 2: "<bos>", 3: "<unk>", 4: "<mask>", 46: "<|tool>", 47: "<tool|>", 48: "<|tool_call>",
    49: "<tool_call|>", 50: "<|tool_response>", 51: "<tool_response|>", 52: '<|"|>', 98: "<|think|>",
    100: "<|channel>", 101: "<channel|>", 105: "<|turn>", 106: "<turn|>",
}  # fmt: skip


def tiny_tokenizer():
    """The real one's design and marker ids. Ids 128 to 383 are the bytes; the rest read "w384 " and so on."""
    pieces = [MARKERS.get(i) or (f"<0x{i - 128:02X}>" if 128 <= i < 384 else f"w{i}▁") for i in range(VOCAB)]
    pieces[5] = "▁"
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(marker, normalized=False) for marker in MARKERS.values()])
    return tokenizer


def tiny_model(canvas=8, seed=0, sharpness=1.0, **text):
    """A transformers model in which no gain or scalar is 1. `sharpness` scales the logits."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    text = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 64,
        "num_experts": 6, "top_k_experts": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
        "num_global_key_value_heads": 1, "global_head_dim": 64, "sliding_window": 16, "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "max_position_embeddings": 2048,
    } | text  # fmt: skip
    vision = {"model_type": "gemma4_vision", "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    vision |= dict.fromkeys(("hidden_size", "intermediate_size", "head_dim", "position_embedding_size"), 8)
    torch.manual_seed(seed)
    config = DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=canvas)
    model = DiffusionGemmaForBlockDiffusion(config).eval().requires_grad_(False)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            tensor.uniform_(0.3, 0.7)  # scores are not scaled, so gains near 1 would make attention a hard maximum
        elif name.endswith(("layer_scalar", ".scale", "per_expert_scale")) or ("norm" in name and tensor.ndim == 1):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5 * (8 if "router" in name else 1))
    model.model.decoder.norm.weight.mul_(sharpness)
    return model


def tiny_checkpoint(folder, model=None, **save_options):
    """Write a tiny model and a tokenizer to `folder`, and return the folder."""
    (model or tiny_model()).save_pretrained(folder, **save_options)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    return folder
