"""A checkpoint with an adapter's changes added to its matrices, each as it is read."""

import tokenizers
import torch

from sfumato.checkpoint import Checkpoint
from sfumato.checkpoint.adapter import Adapter, Changes
from sfumato.config import ModelConfig
from sfumato.errors import CheckpointError
from sfumato.models.registry import adapter_changes
from sfumato.quant import Weight, is_finite, unpack


def shared_changes(adapter: Adapter, config: ModelConfig) -> Changes | None:
    """The one set of changes that serves every pass, or None if the encoder has its own."""
    changes, *separate = adapter_changes(adapter, config)
    for encoder in separate:
        names = {name for name in (*changes, *encoder) if ".layers." in name}
        if not all(n in changes and n in encoder and all(map(torch.equal, changes[n], encoder[n])) for n in names):
            return None
    return changes


class Merged(Checkpoint):
    """The changed matrices are float32. The rest are as the base stores them."""

    def __init__(self, base: Checkpoint, adapter: Adapter) -> None:
        if (changes := shared_changes(adapter, base.config)) is None:
            problem = f"{adapter.path} differs between the encoder and the decoder, which share their weights"
            raise CheckpointError(f"{problem}, so it cannot be merged; run it with --adapter")
        self.base, self.adapter, self.changes = base, adapter, changes
        self.path, self.architecture, self.config = base.path, base.architecture, base.config
        self.defaults, self.stop_ids = base.defaults, base.stop_ids
        self.tensors = base.tensors | {name: base.tensors[name]._replace(format="f32") for name in changes}

    def read(self, name: str) -> Weight:
        if name not in self.changes:
            return self.base.read(name)
        down, up = self.changes[name]
        if not is_finite(merged := unpack(self.base.read(name), torch.float32).addmm_(up, down)):
            raise CheckpointError(f"{self.adapter.path} makes {name} overflow")
        return merged

    def tokenizer(self) -> tokenizers.Tokenizer | None:
        return self.base.tokenizer()

    def chat_template(self) -> str | None:
        return self.base.chat_template()

    def stored_name(self, name: str) -> str:
        return self.base.stored_name(name)
