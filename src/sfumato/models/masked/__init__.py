"""The masked diffusion models. All but MDLM and SEDD are the Llama block under another attention pattern."""

from sfumato.models.masked.dit import MdlmFamily, SeddFamily
from sfumato.models.masked.llada import LLaDAFamily, LLaDAMoeFamily
from sfumato.models.masked.llada2 import LLaDA2Family
from sfumato.models.masked.nemotron import NemotronFamily
from sfumato.models.masked.qwen import DreamFamily, SdarFamily, SdarMoeFamily

FAMILIES = (
    LLaDAFamily(),
    LLaDAMoeFamily(),
    LLaDA2Family(),
    DreamFamily(),
    SdarFamily(),
    SdarMoeFamily(),
    NemotronFamily(),
    MdlmFamily(),
    SeddFamily(),
)
