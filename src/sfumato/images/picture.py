"""An image as the model sees it: upright, in RGB, and resized to a budget of tokens. Pillow is imported late."""

import binascii
import hashlib
import io
import math
import os
import stat
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sfumato.errors import PromptError

if TYPE_CHECKING:
    from PIL.Image import Image

BUDGETS = (70, 140, 280, 560, 1120)
MAX_IMAGES = 256  # in a prompt
MAX_BYTES = 64 << 20
MAX_PIXELS, MAX_TOTAL_PIXELS = 80_000_000, 1_000_000_000  # in one image, and in all of a prompt's
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to another program

_REMEMBERED = 4096
_known = OrderedDict[bytes, bytes]()  # a history brings its images again with every turn
_known_lock = threading.Lock()


class Picture:
    """Making one reads only the header, so that limits can be checked before anything is decoded."""

    def __init__(self, source: object, where: str, budget: int, side: int) -> None:
        """A token stands for a square of `side` pixels. `source` is bytes, a path object or a Pillow image."""
        from PIL.Image import Image

        self.source: bytes | Image = source if isinstance(source, Image) else _content(source, where)
        self._where, self._budget, self._side = where, budget, side
        self._resized: Image | None = None
        with self._opened() as image:
            self.pixels = image.width * image.height
            if not 0 < self.pixels <= MAX_PIXELS:
                raise PromptError(f"{where} has {image.width:,} by {image.height:,} pixels; {_PIXEL_LIMIT}")
            self.tokens = math.prod(fitted(*image.size, budget, side)) // side**2  # which no rotation changes
        self.digest = b""

    def identify(self, salt: str | None, keep: bool) -> None:
        """Decodes it, unless this very file was seen under this salt. Without `keep`, only the digest is kept."""
        if not isinstance(self.source, bytes):
            self.source = self._resized = self.resized()  # its owner may change the original
            self.digest = _digest(self._resized)
            return
        key = hashlib.sha256(ascii((salt, self._budget, self._side)).encode() + self.source).digest()
        with _known_lock:
            self.digest = _known.pop(key, b"")
        if not self.digest:
            self.digest = _digest(resized := self.resized())
            self._resized = resized if keep else None
        with _known_lock:
            _known[key] = self.digest
            if len(_known) > _REMEMBERED:
                _known.popitem(last=False)

    def resized(self) -> "Image":
        from PIL import ImageOps
        from PIL.Image import Resampling

        if self._resized is not None:
            return self._resized
        with self._opened() as image:
            upright = _rgb(ImageOps.exif_transpose(image))
            return upright.resize(fitted(*upright.size, self._budget, self._side), Resampling.BICUBIC)

    @contextmanager
    def _opened(self) -> Iterator["Image"]:
        import PIL.Image

        source = self.source
        try:
            yield PIL.Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        except PromptError:
            raise
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise PromptError(f"{self._where} has too many pixels; {_PIXEL_LIMIT}") from None
        except PIL.UnidentifiedImageError:
            raise PromptError(f"{self._where} is not an image in one of {', '.join(FORMATS)}") from None
        except Exception as error:  # Pillow's decoders raise many types
            raise PromptError(f"{self._where} is a damaged image: {str(error)!r:.100}") from None


_PIXEL_LIMIT = f"an image may have 1 to {MAX_PIXELS:,}"


def check_total(pictures: Sequence[Picture]) -> None:
    if (total := sum(one.pixels for one in pictures)) > MAX_TOTAL_PIXELS:
        raise PromptError(f"the images have {total:,} pixels; a prompt's may have {MAX_TOTAL_PIXELS:,} in all")


def fitted(width: int, height: int, budget: int, side: int) -> tuple[int, int]:
    """The largest size in whole squares that keeps the shape and the budget. A small image is enlarged."""
    factor = math.sqrt(budget * side**2 / (width * height))
    across, down = (math.floor(factor * length / side) for length in (width, height))
    if not down:
        across, down = min(width // height, budget), 1
    elif not across:
        across, down = 1, min(height // width, budget)
    return across * side, down * side


def from_text(text: str, where: str, bare: bool = False) -> bytes:
    """The bytes of a data URL, or with `bare` of base64 alone. A string never names a file or another host."""
    head, comma, data = text.lstrip().partition(",")
    if head[:5].lower() == "data:" and comma and head.lower().endswith(";base64"):
        if (kind := head[5:10].lower()) in ("audio", "video"):
            raise PromptError(f"{where} is {kind}, and sfumato reads text and images")
    elif bare and ":" not in head[:8]:
        data = text
    else:
        instead = "URLs are not fetched, and in Python a file is a pathlib.Path"
        raise PromptError(f"{where} must be a data URL, such as data:image/png;base64,...; {instead}")
    _check_size(len(data) * 3 // 4, where)
    try:
        return binascii.a2b_base64(data + "==")  # some clients leave the padding out
    except ValueError:
        raise PromptError(f"{where} is not valid base64") from None


def _content(source: object, where: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        _check_size(len(source), where)
        return bytes(source)
    if not isinstance(source, os.PathLike):
        raise PromptError(f"{where} must be a data URL, a path, bytes or a Pillow image, not {type(source).__name__}")
    try:
        if stat.S_ISCHR(os.stat(source).st_mode):
            raise PromptError(f"{where} is a device, not a file")
        with open(source, "rb") as file:
            _check_size(len(content := file.read(MAX_BYTES + 1)), where)
    except OSError as error:
        raise PromptError(f"cannot read {where}: {error.strerror}") from None
    return content


def _check_size(size: int, where: str) -> None:
    if size > MAX_BYTES:
        raise PromptError(f"{where} is larger than {MAX_BYTES >> 20} MiB")


def _digest(image: "Image") -> bytes:
    return hashlib.sha256(ascii(image.size).encode() + image.tobytes()).digest()


def _rgb(image: "Image") -> "Image":
    """Pillow's own conversion clips 16 bits to white, and shows whatever colour lies under transparency."""
    import numpy as np
    import PIL.Image

    if image.mode[0] in "IF":
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65_535 if image.mode.startswith("I;16") or values.max() > 255 else 255 if values.max() > 1 else 1
        image = PIL.Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
