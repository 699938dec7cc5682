"""The ways of writing a reply. Each is a generator that yields the passes it needs, and knows no model."""

from sfumato.config import ModelConfig
from sfumato.decoding.autoregressive import AutoregressiveDecoder
from sfumato.decoding.block_diffusion import BlockDiffusionDecoder
from sfumato.decoding.decoder import Decoder, DecodeState
from sfumato.decoding.drafters.canvas import CanvasDrafter
from sfumato.decoding.drafters.lookup import PromptLookup
from sfumato.decoding.drafters.model import ModelDrafter
from sfumato.decoding.masked import MaskedDecoder
from sfumato.decoding.passes import Task
from sfumato.decoding.request import Request
from sfumato.decoding.speculative import SpeculativeDecoder
from sfumato.errors import OptionError
from sfumato.params import Mode

__all__ = [
    "DECODERS",
    "WITH_LOOKUP",
    "WITH_MODEL",
    "DecodeState",
    "Decoder",
    "Request",
    "Task",
    "decoders_for",
    "missing_mode",
]

DECODERS: dict[Mode, Decoder] = {
    "diffusion": BlockDiffusionDecoder(),
    "causal": AutoregressiveDecoder(),
    "verified": SpeculativeDecoder(CanvasDrafter),
}
# One of these is "verified" where a drafter was asked for.
WITH_LOOKUP, WITH_MODEL = SpeculativeDecoder(PromptLookup), SpeculativeDecoder(ModelDrafter)


def decoders_for(config: ModelConfig, drafting: Decoder | None = None) -> dict[Mode, Decoder]:
    """The modes that a model can write in, its own first. `drafting` is for a drafter that was asked for."""
    found = {mode: decoder for mode, decoder in DECODERS.items() if config.canvas or not decoder.needs_canvas}
    if drafting:
        found["verified"] = drafting
    if not config.masking:
        return found
    return {"diffusion": MaskedDecoder(), **(found if config.has_causal_pass else {})}


def missing_mode(config: ModelConfig, mode: Mode, name: str) -> OptionError:
    if not config.has_causal_pass:
        return OptionError(f"{name} needs a causal model, and this one writes only by unmasking")
    if config.masking:
        return OptionError(f"{name} needs a drafter with this model")
    lacking = "a canvas or a drafter" if mode == "verified" else "a canvas"
    return OptionError(f"{name} needs {lacking}, and this model has none: it writes token by token")
