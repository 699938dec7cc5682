"""The shape of a vision tower."""

from dataclasses import dataclass

from sfumato.config import Activation, AttentionConfig, ModelConfig

POOL = 3  # patches along each side of a token
ROPE_BASE = 100.0


@dataclass(frozen=True)
class VisionConfig(ModelConfig):
    """The defaults are those of DiffusionGemma, 26B-A4B and 31B. As a `ModelConfig`, its ops can be checked."""

    vocab: int = 64  # it has none
    hidden: int = 1152
    mlp_width: int = 4304
    activation: Activation = "gelu_tanh"
    depth: int = 27  # 0 in 12B, whose patches are whole tokens
    heads: int = 16
    head_size: int = 72
    patch: int = 16  # pixels
    positions: int = 10_240  # along each side
    output: int = 2816  # the text model's width
    standardizes: bool = True
    clips: bool = False  # each matrix's input and output, as in E2B and E4B
    in_gguf: bool = False  # where a patch lies channel by channel

    sandwich_norms = True

    @property
    def token_side(self) -> int:
        return self.patch * POOL if self.depth else self.patch

    @property
    def attention(self) -> AttentionConfig:
        heads = self.heads, self.heads, self.head_size
        return AttentionConfig(*heads, ROPE_BASE, scaled=False, qk_norm=True, value_norm=True)

    @property
    def layers(self) -> tuple[AttentionConfig, ...]:
        return (self.attention,) * self.depth

    @property
    def mlp_widths(self) -> tuple[int, ...]:
        """Padded with zeros to whole blocks."""
        return (self.mlp_width + -self.mlp_width % 32,) * self.depth

    @property
    def two_way_rows(self) -> int:
        return self.positions**2
