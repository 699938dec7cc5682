"""Small networks that guess a model's next tokens from its hidden states."""

from sfumato.models.drafters.assistant import AssistantConfig, AssistantFamily
from sfumato.models.drafters.base import DraftConfig, DraftModel
from sfumato.models.drafters.dflash import DFlashConfig, DFlashFamily

__all__ = ["AssistantConfig", "AssistantFamily", "DFlashConfig", "DFlashFamily", "DraftConfig", "DraftModel"]
