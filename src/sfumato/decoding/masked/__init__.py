"""LLaDA's, Dream's and MDLM's way: a reply starts as masks, and each step reveals some of one block's."""

from sfumato.decoding.masked.decoder import MaskedDecoder, check_options
from sfumato.decoding.masked.predictor import Predictor

__all__ = ["MaskedDecoder", "Predictor", "check_options"]
