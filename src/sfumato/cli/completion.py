"""What the shell offers for a model's name. It must be instant, so it does not import torch."""

from pathlib import Path


def model_names(incomplete: str) -> list[str]:
    """With nothing to offer, the shell completes a path."""
    from huggingface_hub import constants

    names = {"mini"}
    for snapshot in Path(constants.HF_HUB_CACHE).glob("models--*/snapshots/*"):
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        if any(snapshot.glob("*.safetensors")) or any(snapshot.rglob("*.gguf")):
            names.add(repository)
    return sorted(name for name in names if name.startswith(incomplete))
