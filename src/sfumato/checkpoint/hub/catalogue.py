"""The releases that people use. Any other repository in a supported layout works too, by its full name."""

from typing import NamedTuple

from sfumato.checkpoint.hub.names import Name

REAL_MODEL = "google/diffusiongemma-26B-A4B-it"
VISION_GB = 1.15  # downloaded with a folder, and loaded at the first image


class Release(NamedTuple):
    short: str
    name: Name
    gigabytes: float  # to download
    trade_off: str

    @property
    def packed_bytes(self) -> int | None:
        """Of the text weights; None if they are unquantised."""
        if self.short.startswith("bf16"):
            return None
        return round((self.gigabytes - (0 if self.name.tag else VISION_GB)) * 1e9)


def _folder(short: str, owner: str, suffix: str, gigabytes: float, trade_off: str) -> Release:
    return Release(short, Name(f"{REAL_MODEL.replace('google', owner)}-{suffix}"), gigabytes, trade_off)


def _gguf(tag: str, gigabytes: float, trade_off: str, short: str | None = None) -> Release:
    return Release(short or tag, Name(f"{REAL_MODEL.replace('google', 'unsloth')}-GGUF", tag), gigabytes, trade_off)


_MORE_STEPS = "4-bit attention, which can raise the step count"
_SLOW_ON_CPU = "slow on a CPU"
RELEASES = (
    _gguf("Q4_K_M", 16.81, f"{_MORE_STEPS}; `sfumato quantize` makes a better mix, from Q8_0 or bf16"),
    _gguf("Q5_K_M", 19.15, "mostly 5 bits, attention included"),
    _gguf("Q6_K", 22.654, "6 and 8 bits"),
    _gguf("Q8_0", 26.88, "8 bits throughout, and the closest to the original that is fast on a CPU"),
    _gguf("BF16", 50.54, f"the original weights without the vision tower; {_SLOW_ON_CPU}", "bf16-gguf"),
    Release("bf16", Name(REAL_MODEL), 51.65, f"the original weights; {_SLOW_ON_CPU}"),
    _folder("fp8", "RedHatAI", "FP8-dynamic", 27.20, f"8 bits, for GPUs that multiply in FP8; {_SLOW_ON_CPU}"),
    _folder("nvfp4", "nvidia", "NVFP4", 18.82, f"4-bit experts, the rest at 16 bits, which is {_SLOW_ON_CPU}"),
    _folder("nvfp4-redhat", "RedHatAI", "NVFP4", 18.05, "4-bit experts and dense MLP, which can raise the step count"),
    _folder("awq", "cyankiwi", "AWQ-INT4", 17.22, f"4-bit experts and {_MORE_STEPS}"),
    _folder("mlx-4bit", "mlx-community", "4bit", 16.5, "4-bit experts and self-conditioning, the rest at 8 bits"),
    _folder("mlx-8bit", "mlx-community", "8bit", 27.97, "8 bits throughout, the router included"),
)


def release_named(text: str) -> Release | None:
    """By its short or its full name, in any case."""
    return next((one for one in RELEASES if text.lower() in (one.short.lower(), str(one.name).lower())), None)
