"""Reading images as people have them."""

import os
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from seeing import data_url, encoded, picture
from transformers import Gemma4ImageProcessorPil

from sfumato import PromptError
from sfumato.images import BUDGETS, Picture, check_total
from sfumato.images.picture import from_text


def read(source, budget=70):
    return Picture(source, "it", budget, 48)


def claiming(width, height):
    """A PNG with a header of this size, and one pixel's data."""
    content, header = encoded(Image.new("L", (1, 1))), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("budget", BUDGETS)
def test_pixels_and_tokens_equal_transformers(budget):
    processor = Gemma4ImageProcessorPil(max_soft_tokens=budget)
    for size in ((640, 480), (1, 1), (4000, 10), (3, 900)):
        ours, theirs = read(encoded(picture(*size)), budget), processor([picture(*size)], return_tensors="np")
        pixels = np.asarray(ours.resized())
        patches = pixels.reshape(len(pixels) // 16, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 768)
        assert ours.tokens == theirs["num_soft_tokens_per_image"][0] == len(patches) // 9
        assert np.array_equal(patches, np.rint(255 * theirs["pixel_values"][0, : len(patches)]))


def test_token_counts_equal_transformers_at_any_size():
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size as theirs

    from sfumato.images.picture import fitted

    sizes = [*np.random.default_rng(0).integers(1, 5000, (2000, 2)).tolist(), *((n, n) for n in range(1, 2000))]
    for budget in BUDGETS:
        assert all(fitted(w, h, budget, 48)[::-1] == theirs(h, w, 16, 9 * budget, 3) for w, h in sizes)


def test_files_as_people_have_them():
    upright = Image.new("RGB", (60, 40), (200, 40, 40))
    upright.paste((40, 40, 200), (0, 0, 30, 40))
    grey, exif, holed = upright.convert("L"), Image.Exif(), upright.convert("RGBA")
    exif[274] = 6
    holed.paste((0, 0, 0, 0), (0, 0, 30, 40))
    on_white = Image.alpha_composite(Image.new("RGBA", holed.size, "white"), holed).convert("RGB")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for content, wanted in [
        (encoded(upright.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=95), upright),
        (encoded(upright.convert("CMYK"), "JPEG", quality=95), upright),
        (encoded(grey, "JPEG"), grey),
        *((encoded(deep, format), grey) for format in ("PNG", "TIFF")),
        (encoded(Image.fromarray(np.asarray(grey) / np.float32(255)), "TIFF"), grey),
        *((encoded(holed, format), on_white) for format in ("PNG", "GIF")),
        (encoded(upright, "GIF", save_all=True, append_images=[grey]), upright),
        *((encoded(upright, format, quality=95), upright) for format in ("WEBP", "BMP", "AVIF")),
    ]:
        ours, theirs = (np.asarray(read(one).resized(), float) for one in (content, wanted.convert("RGB")))
        assert ours.shape == theirs.shape and abs(ours - theirs).mean() < 4


def test_an_image_is_known_by_its_pixels_and_budget(tmp_path):
    def digest(source, budget=70):
        (found := read(source, budget)).identify(None, keep=False)
        return found.digest

    (tmp_path / "a.bmp").write_bytes(encoded(picture(), "BMP"))
    same = {digest(one) for one in (picture(), encoded(picture()), encoded(picture()), tmp_path / "a.bmp")}
    assert len(same) == 1 and len(same | {digest(picture(seed=1)), digest(encoded(picture()), 140)}) == 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not an image in one of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(picture())[:900], "damaged"),
        *((claiming(side, side), "may have 1 to 80,000,000") for side in (9000, 13_000, 100_000)),
        (Image.new("RGB", (0, 5)), "0 by 5 pixels"),
        (Path("no such file.png"), "No such file"),
        (Path(os.devnull), "a device"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_one_error(source, cause):
    with pytest.raises(PromptError, match=cause):
        read(source).resized()


def test_pixels_are_counted_before_anything_is_decoded():
    with pytest.raises(PromptError, match="1,000,000,000 in all"):
        check_total([read(claiming(8000, 8000))] * 16)


def test_a_string_is_only_ever_data():
    content = encoded(picture())
    assert from_text(data_url(content).rstrip("="), "it") == from_text(data_url(content)[22:], "it", True) == content
    for text in ("http://127.0.0.1/a.png", "file:///a.png", "data:,", "/a.png"):
        with pytest.raises(PromptError, match="must be a data URL"):
            from_text(text, "it")
    with pytest.raises(PromptError, match="is video"):
        from_text("data:video/mp4;base64,AAAA", "it")
