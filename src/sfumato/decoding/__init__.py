"""The ways of writing a reply. Each is a generator that yields the passes it needs, and knows no model."""

from sfumato.decoding.autoregressive import AutoregressiveDecoder
from sfumato.decoding.block_diffusion import BlockDiffusionDecoder
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.drafters.canvas import CanvasDrafter
from sfumato.decoding.drafters.lookup import PromptLookup
from sfumato.decoding.drafters.model import ModelDrafter
from sfumato.decoding.passes import Task
from sfumato.decoding.request import Request
from sfumato.decoding.speculative import SpeculativeDecoder
from sfumato.params import Mode

__all__ = ["DECODERS", "WITH_LOOKUP", "WITH_MODEL", "DecodeState", "Decoder", "Request", "Task"]

DECODERS: dict[Mode, Decoder] = {
    "diffusion": BlockDiffusionDecoder(),
    "causal": AutoregressiveDecoder(),
    "verified": SpeculativeDecoder(CanvasDrafter),
}
# One of these is "verified" where a drafter was asked for.
WITH_LOOKUP, WITH_MODEL = SpeculativeDecoder(PromptLookup), SpeculativeDecoder(ModelDrafter)
