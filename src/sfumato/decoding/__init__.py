"""The ways of writing a reply. Each is a generator that yields the passes it needs, and knows no model."""

from sfumato.decoding.autoregressive import AutoregressiveDecoder
from sfumato.decoding.block_diffusion import BlockDiffusionDecoder
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.drafters.canvas import CanvasDrafter
from sfumato.decoding.drafters.lookup import PromptLookup
from sfumato.decoding.passes import Task
from sfumato.decoding.request import Request
from sfumato.decoding.speculative import SpeculativeDecoder
from sfumato.params import Mode, SamplingParams

__all__ = ["DECODERS", "DecodeState", "Decoder", "Request", "Task", "decoder_for"]

DECODERS: dict[Mode, Decoder] = {
    "diffusion": BlockDiffusionDecoder(),
    "causal": AutoregressiveDecoder(),
    "verified": SpeculativeDecoder(CanvasDrafter),
}
_WITH_LOOKUP = SpeculativeDecoder(PromptLookup)


def decoder_for(params: SamplingParams) -> Decoder:
    """`params` are resolved."""
    return _WITH_LOOKUP if params.mode == "causal" and params.lookup else DECODERS[params.mode or "causal"]
